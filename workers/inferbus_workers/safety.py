"""The parameters that say what may be done to a model when things go wrong."""

import contextlib

from inferbus.errors import LoadError, quoted
from inferbus.protos import Message

AT_MOST_ONCE = "inferbus.at_most_once"
HANG_TIMEOUT = "inferbus.hang_timeout_secs"

_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


def runs_at_most_once(config: Message) -> bool:
    text = _text(config, AT_MOST_ONCE, "false")
    if text.lower() not in _SWITCHES:
        raise LoadError(f"parameter {AT_MOST_ONCE} is {quoted(text)}; expected true or false")
    return _SWITCHES[text.lower()]


def hang_timeout_s(config: Message, default_s: float) -> float:
    text = _text(config, HANG_TIMEOUT, str(default_s))
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise LoadError(f"parameter {HANG_TIMEOUT} is {quoted(text)}; expected seconds, or 0 for no limit")


def _text(config: Message, key: str, default: str) -> str:
    return str(config.parameters[key].string_value.strip()) if key in config.parameters else default
