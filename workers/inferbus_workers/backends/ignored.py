"""Warns of the settings of Triton's that a backend does not act on."""

from collections.abc import Mapping

from inferbus.config.parameters import OWN_PREFIX
from inferbus.system.errors import quoted
from inferbus.system.logs import own_logger
from inferbus_workers.backends.base import ModelSpec

log = own_logger("inferbus.backend")


def warn(spec: ModelSpec, message: str) -> None:
    log.warning("model %s: %s", quoted(spec.name), message)


def warn_of_ignored(spec: ModelSpec, reasons: Mapping[str, str]) -> None:
    """`reasons` says, by parameter, why it does nothing."""
    for key, reason in reasons.items():
        if spec.parameter(key) is not None:
            warn(spec, f"parameter {key} has no effect; {reason}")


def warn_of_others(spec: ModelSpec, *known: str) -> None:
    """A known name that ends with a dot stands for all that begin with it."""
    prefixes = (OWN_PREFIX, *(name for name in known if name.endswith(".")))
    others = [key for key in spec.config["parameters"] if key not in known and not key.startswith(prefixes)]
    warn_of_ignored(spec, dict.fromkeys(others, f"this backend reads {', '.join(known) or 'none'}"))
