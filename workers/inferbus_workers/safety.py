"""The parameters that say what may be done to a model when things go wrong."""

import contextlib

from inferbus.errors import LoadError, quoted
from inferbus.protos import Message

AT_MOST_ONCE = "inferbus.at_most_once"
HANG_TIMEOUT = "inferbus.hang_timeout_secs"

_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


def runs_at_most_once(config: Message) -> bool:
    return read_switch(config, AT_MOST_ONCE)


def read_switch(config: Message, key: str) -> bool:
    text = text_of(config, key, "false")
    if text.lower() not in _SWITCHES:
        raise LoadError(f"parameter {key} is {quoted(text)}; expected true or false")
    return _SWITCHES[text.lower()]


def hang_timeout_s(config: Message, default_s: float) -> float:
    text = text_of(config, HANG_TIMEOUT, str(default_s))
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise LoadError(f"parameter {HANG_TIMEOUT} is {quoted(text)}; expected seconds, or 0 for no limit")


def text_of(config: Message, key: str, default: str) -> str:
    return str(config.parameters[key].string_value.strip()) if key in config.parameters else default
