"""What a model takes and gives, asked of its workers through its own queue, so that a producer needs no registry."""

from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from inferbus.datatypes import from_config_type
from inferbus.errors import Code, InferError, quoted
from inferbus.messages import Reply, Request
from inferbus.tensors import Shape, Tensor, join_strings, split_strings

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


class Description(Struct, frozen=True):
    name: str
    max_batch_size: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    decoupled: bool = False
    sequences: bool = False
    at_most_once: bool = False
    background_batch_s: float = 0.05
    fingerprint: str = ""  # of its own files and parameters
    steps: tuple[tuple[str, int | None], ...] = ()  # an ensemble's models, with the versions that it asks for

    @property
    def sole_input(self) -> Port | None:
        """The input that a value without a name is for."""
        candidates = [port for port in self.inputs if not port.optional] or self.inputs
        return candidates[0] if len(candidates) == 1 else None

    def as_reply(self, version: int) -> Reply:
        return Reply([Tensor("description", "BYTES", (1,), join_strings([msgspec.json.encode(self)]))], version)


def question(model: str, version: int | None, timeout_s: float) -> Request:
    return Request(model, [], version, parameters={DESCRIBE: True}, timeout_s=timeout_s)


async def describe(caller: "Caller", model: str, version: int | None, timeout_s: float) -> Description:
    reply = await caller.wait_for(question(model, version, timeout_s))
    if reply.error:
        raise reply.error
    try:
        return msgspec.json.decode(split_strings(reply.outputs[0])[0], type=Description)
    except (IndexError, InferError, msgspec.DecodeError):
        problem = f"the worker of model {quoted(model)} did not describe it; upgrade the worker"
        raise InferError(Code.UNIMPLEMENTED, problem) from None


async def fingerprints(caller: "Caller", model: Description, timeout_s: float) -> dict[str, str]:
    """Of a model and of its steps at any depth, which other workers may serve. By name, and any version asked for."""
    found, steps = {model.name: model.fingerprint}, list(model.steps)
    for name, version in steps:
        if (key := name if version is None else f"{name}/{version}") not in found:
            step = await describe(caller, name, version, timeout_s)
            found[key] = step.fingerprint
            steps += step.steps
    return found
