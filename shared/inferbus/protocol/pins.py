"""Holds the requests of one file or job to the model versions that it began with. No I/O.

The pins travel as one parameter, which an ensemble passes on to its steps. Each model looks itself up there, and
refuses a request that is pinned to a version or to files that it does not have.
"""

import hashlib
from functools import lru_cache

import msgspec
from msgspec import Struct

from inferbus.protocol.messages import PINS, Request
from inferbus.system.errors import Code, InferError, invalid, quoted

MAX_PINS_CHARS = 256 * 1024

# Ensembles and Python models put an error in their own words and codes, so a refusal is known by this phrase.
_REPLACED = "has been replaced since these rows began"


class Pin(Struct, array_like=True, frozen=True):
    version: int
    fingerprint: str  # empty if its worker is of release 0.1.0, and then any files will do


Pins = dict[str, Pin]  # by `key_of`, except that the model which takes the rows is under its name


class ReplacedError(InferError):
    """No worker serves a pinned version any longer."""

    def __init__(self, refusal: InferError) -> None:
        super().__init__(Code.NOT_FOUND, refusal.message)


def key_of(model: str, version: int | None) -> str:
    """How a caller asks for a model."""
    return model if version is None else f"{model}/{version}"


def as_parameter(model: str, pins: Pins) -> str:
    """For requests that name the pinned version of `model`."""
    return msgspec.json.encode(pins | {key_of(model, pins[model].version): pins[model]}).decode()


def joint_fingerprint(pins: Pins) -> str:
    return hashlib.sha256(msgspec.json.encode(pins, order="sorted")).hexdigest()[:32]


def pin_of(request: Request) -> Pin | None:
    """Raises `InferError` if the parameter cannot be read."""
    if not request.parameters or (text := request.parameters.get(PINS)) is None:
        return None
    if type(text) is not str or len(text) > MAX_PINS_CHARS or (pins := _read(text)) is None:
        raise invalid(f'parameter {PINS} is {quoted(text)}; expected JSON such as {{"MODEL": [1, "FINGERPRINT"]}}')
    return pins.get(key_of(request.model, request.version))


def check_pin(request: Request, version: int | None, fingerprint: str = "") -> None:
    """Raises `InferError` unless this version may answer. None stands for a version that is not loaded."""
    if (pin := pin_of(request)) and (pin.version != version or pin.fingerprint not in ("", fingerprint)):
        raise InferError(Code.NOT_FOUND, f"version {pin.version} of model {quoted(request.model)} {_REPLACED}")


def is_refusal(error: InferError) -> bool:
    return _REPLACED in error.message


@lru_cache(64)
def _read(text: str) -> Pins | None:
    try:
        return msgspec.json.decode(text, type=Pins)
    except (msgspec.DecodeError, UnicodeError):
        return None
