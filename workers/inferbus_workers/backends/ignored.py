"""Warns of the settings of Triton's that a backend does not act on."""

import logging
from collections.abc import Mapping

from inferbus.errors import quoted
from inferbus.logs import add_handler
from inferbus_workers.backends.base import ModelSpec

_log = logging.getLogger("inferbus.backend")
_log.propagate = False  # runtimes put handlers of their own on the root
add_handler(_log, logging.INFO)


def warn_of_ignored(spec: ModelSpec, reasons: Mapping[str, str]) -> None:
    """`reasons` says, by parameter, why it does nothing."""
    for key, reason in reasons.items():
        if spec.parameter(key) is not None:
            _log.warning("model %s: parameter %s has no effect; %s", quoted(spec.name), key, reason)


def warn_of_others(spec: ModelSpec, *known: str) -> None:
    """A known name that ends with a dot stands for all that begin with it."""
    prefixes = ("inferbus.", *(name for name in known if name.endswith(".")))
    others = [key for key in spec.config["parameters"] if key not in known and not key.startswith(prefixes)]
    warn_of_ignored(spec, dict.fromkeys(others, f"this backend reads {', '.join(known)}"))
