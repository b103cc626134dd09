"""Reads the `parameters` of a config, which are all text. A config may be a message, or in Triton's JSON form."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from inferbus.system.errors import LoadError, quoted

T = TypeVar("T")
D = TypeVar("D")

OWN_PREFIX = "inferbus."
SWITCHES = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


class ParameterError(LoadError):
    def __init__(self, key: str, complaint: str) -> None:
        super().__init__(f"parameter {key} {complaint}")
        self.key = key


def parameter_text(config: Any, key: str) -> str | None:
    if isinstance(config, dict):
        entry = config.get("parameters", {}).get(key)
        return None if entry is None else str(entry.get("string_value", "")).strip()
    return str(config.parameters[key].string_value).strip() if key in config.parameters else None


def read_parameter(config: Any, key: str, default: D, convert: Callable[[str], T], expected: str) -> T | D:
    """`convert` refuses a text by raising `ValueError` or `KeyError`."""
    if (text := parameter_text(config, key)) is None:
        return default
    try:
        return convert(text)
    except (ValueError, KeyError):
        raise ParameterError(key, f"is {quoted(text)}; expected {expected}") from None


def read_switch(config: Any, key: str, default: bool = False) -> bool:
    return read_parameter(config, key, default, one_of(SWITCHES), "true or false")


def one_of(meanings: Mapping[str, T]) -> Callable[[str], T]:
    """Its keys are in lower case, and the text may be in any."""
    return lambda text: meanings[text.lower()]


def number(allowed: Callable[[float], bool] = lambda value: value >= 0) -> Callable[[str], float]:
    def convert(text: str) -> float:
        if not (math.isfinite(value := float(text)) and allowed(value)):
            raise ValueError(text)
        return value

    return convert


def whole_number(lowest: int = 0, highest: int = 2**64 - 1) -> Callable[[str], int]:
    """It may be written as 4e9."""

    def convert(text: str) -> int:
        value = int(text) if text.isdecimal() else float(text)
        if not lowest <= value <= highest or value != int(value):
            raise ValueError(text)
        return int(value)

    return convert
