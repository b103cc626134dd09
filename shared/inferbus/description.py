"""What a model takes and gives, asked of its workers through its own queue, so that a producer needs no registry."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from inferbus.protocol.datatypes import from_config_type
from inferbus.protocol.messages import PINS, Pin, Pins, Reply, Request
from inferbus.protocol.pins import as_parameter, key_of, model_in
from inferbus.protocol.tensors import Shape, Tensor, join_strings, split_strings
from inferbus.system.errors import Code, InferError, quoted

if TYPE_CHECKING:
    from inferbus.caller import Caller

DESCRIBE = "inferbus.describe"  # the parameter that makes a request with no inputs the question


class Port(Struct, frozen=True):
    name: str
    datatype: str
    dims: Shape  # of one row; -1 is any size
    optional: bool = False

    @classmethod
    def of(cls, tensor: dict[str, Any]) -> "Port":
        datatype = from_config_type(tensor["data_type"])
        return cls(tensor["name"], datatype, tuple(tensor["dims"]), tensor.get("optional", False))


class Sample(Struct, array_like=True, frozen=True):
    """A fingerprint of some of a model's bytes, which is all that release 0.1.0 kept."""

    fingerprint: str
    rest_modified_at: float  # the latest time of the files that it does not cover whole


class Description(Struct, frozen=True):
    name: str
    max_batch_size: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    decoupled: bool = False
    sequences: bool = False
    at_most_once: bool = False
    background_batch_s: float = 0.05
    fingerprint: str = ""  # of its own files and settings
    steps: tuple[tuple[str, int | None], ...] = ()  # an ensemble's models, with the versions that it asks for
    version: int = 0
    sample: Sample | None = None  # none from a worker of release 0.1.0, whose `fingerprint` is one
    changed_at: float = 0  # when its files were last put in place, or later

    @property
    def pin(self) -> Pin:
        return Pin(self.version, self.fingerprint if self.sample else "")

    @property
    def sole_input(self) -> Port | None:
        """The input that a value without a name is for."""
        candidates = [port for port in self.inputs if not port.optional] or self.inputs
        return candidates[0] if len(candidates) == 1 else None

    def as_reply(self) -> Reply:
        return Reply([Tensor("description", "BYTES", (1,), join_strings([msgspec.json.encode(self)]))], self.version)


def question(model: str, version: int | None, timeout_s: float) -> Request:
    return Request(model, [], version, parameters={DESCRIBE: True}, timeout_s=timeout_s)


async def describe(
    caller: "Caller", model: str, version: int | None, timeout_s: float, pins: Pins | None = None
) -> Description:
    request = question(model, version, timeout_s)
    if pins:
        request.version, request.parameters = pins[model].version, {DESCRIBE: True, PINS: as_parameter(model, pins)}
    reply = await caller.wait_for(request)
    if reply.error:
        raise reply.error
    try:
        described = msgspec.json.decode(split_strings(reply.outputs[0])[0], type=Description)
        return msgspec.structs.replace(described, version=reply.version)
    except (IndexError, InferError, msgspec.DecodeError):
        problem = f"the worker of model {quoted(model)} did not describe it; upgrade the worker"
        raise InferError(Code.UNIMPLEMENTED, problem) from None


async def describe_all(caller: "Caller", model: Description, timeout_s: float) -> dict[str, Description]:
    """A model, and its steps at any depth, which other workers may serve. The keys are those of `Pins`."""
    found, ensembles = {model.name: model}, [model]
    for each in ensembles:
        for name, version in each.steps:
            if (key := key_of(name, version)) not in found:
                found[key] = await describe(caller, name, version, timeout_s)
                ensembles.append(found[key])
    return found


async def describe_called(caller: "Caller", keys: Iterable[str], timeout_s: float) -> dict[str, Description]:
    """Those that are served just now, of the models that earlier rows have called."""
    found = {}
    for key in keys:
        try:
            found[key] = await describe(caller, *model_in(key), timeout_s)
        except InferError as error:
            if error.code not in (Code.NOT_FOUND, Code.UNAVAILABLE):
                raise
    return found


def pins_of(models: dict[str, Description]) -> Pins:
    return {key: model.pin for key, model in models.items()}
