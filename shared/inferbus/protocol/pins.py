"""Holds the requests of one file or job to the model versions that it began with. No I/O.

The pins travel as one parameter, which an ensemble passes on to its steps. Each model looks itself up there, and
refuses a request that is pinned to a version or to files that it does not have.

Which models a Python model calls is known only once it has called them. So a BLS call always has the parameter, and a
model that does not find itself there names itself in `Reply.called`. That travels back to whoever began the request:
a file or job adds it to its pins, and a response cache keeps it with the answer.
"""

import hashlib
from functools import lru_cache

import msgspec

from inferbus.protocol.messages import NO_PINS, PINS, Pin, Pins, Reply, Request
from inferbus.system.errors import Code, InferError, invalid, quoted

MAX_PINS_CHARS = 256 * 1024

# Ensembles and Python models put an error in their own words and codes, so a refusal is known by this phrase.
_REPLACED = "has been replaced since these rows began"


UNKNOWN = Pin(-1, "")  # a call was made, and no version said that it answered
MIXED = Pin(-2, "mixed")  # a call was refused, or two versions answered


class ReplacedError(InferError):
    """No worker serves a pinned version any longer."""

    def __init__(self, refusal: InferError) -> None:
        super().__init__(Code.NOT_FOUND, refusal.message)


def key_of(model: str, version: int | None) -> str:
    """How a caller asks for a model."""
    return model if version is None else f"{model}/{version}"


def model_in(key: str) -> tuple[str, int | None]:
    model, _, version = key.rpartition("/")
    return (model, int(version)) if model and version.isdecimal() else (key, None)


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
    if (pin := pin_of(request)) and (version is None or not _admits(pin, Pin(version, fingerprint))):
        raise refusal(request.model, pin)


def is_pinned(request: Request) -> bool:
    """Whether it is for a file or a job, whether or not that has called this model before."""
    return request.parameters is not None and request.parameters.get(PINS, NO_PINS) != NO_PINS


def called_by(call: Request, reply: Reply) -> Pins:
    """What a BLS call has shown. The model that made it may hide an error, but cannot hide this."""
    key, called = key_of(call.model, call.version), reply.called or {}
    if reply.error and is_refusal(reply.error):
        return called | {key: MIXED}
    return called if key in called or (reply.error is None and pin_of(call)) else called | {key: UNKNOWN}


def merged(first: Pins | None, second: Pins) -> Pins:
    """What the calls for one request have shown together."""
    both = dict(first or {})
    for key, pin in second.items():
        if both.get(key, UNKNOWN) == UNKNOWN:
            both[key] = pin
        elif pin not in (UNKNOWN, both[key]):
            both[key] = MIXED
    return both


def extended(pins: Pins, called: Pins) -> Pins:
    """`pins` itself if nothing is new. Raises a refusal if other versions than those have answered."""
    new = {}
    for key, pin in called.items():
        if pin == MIXED or (key in pins and pin != UNKNOWN and not _admits(pins[key], pin)):
            raise refusal(model_in(key)[0], pins.get(key, MIXED))
        if key not in pins and pin != UNKNOWN:
            new[key] = pin
    return pins | new if new else pins


def refusal(model: str, pin: Pin) -> InferError:
    version = "" if pin == MIXED else f"version {pin.version} of "
    return InferError(Code.NOT_FOUND, f"{version}model {quoted(model)} {_REPLACED}")


def is_refusal(error: InferError) -> bool:
    return _REPLACED in error.message


def _admits(pin: Pin, found: Pin) -> bool:
    return pin.version == found.version and pin.fingerprint in ("", found.fingerprint)


@lru_cache(64)
def _read(text: str) -> Pins | None:
    try:
        return msgspec.json.decode(text, type=Pins)
    except (msgspec.DecodeError, UnicodeError):
        return None
