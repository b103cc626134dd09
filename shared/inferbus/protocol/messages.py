"""A call to a model and its outcome, the same on every transport."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from inferbus.protocol.tensors import Tensor
from inferbus.protocol.traces import Trace, Visit
from inferbus.system.errors import InferError, invalid, quoted

DEFAULT_TIMEOUT_S = 300.0
MAX_TIMEOUT_S = 7 * 24 * 3600.0
MAX_TENSORS = 4096
MAX_PARAMETERS = 1024

Parameters = dict[str, str | int | float | bool]
SequenceId = str | int | float
TENANT = "inferbus.tenant"  # a gateway with keys sets it, whatever the caller sent
TRACEPARENT = "inferbus.traceparent"  # how a worker tells an instance that a request is traced
PINS = "inferbus.pins"  # the only versions that may answer; see inferbus.protocol.pins
NO_PINS = "{}"  # what a BLS call has, at the least
TENANTS_SEQUENCE_IDS = range(2**62, 2**63)  # where that gateway moves its callers' numbers
# Triton's own and ours, which models are not shown.
PROTOCOL_PARAMETERS = frozenset(
    ("priority", "timeout", "sequence_id", "sequence_start", "sequence_end", "triton_enable_empty_final_response")
) | {TENANT, TRACEPARENT, PINS}


class Request(Struct, array_like=True):
    model: str
    inputs: list[Tensor]
    version: int | None = None  # None asks for the highest that is loaded
    outputs: tuple[str, ...] = ()  # none asks for all
    id: str = ""
    parameters: Parameters | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S  # until the reply, or in a stream until the next
    streamed: bool = False  # the caller takes any number of replies
    repeated: bool = False  # a worker may have begun it before
    background: bool = False  # it waits in a queue of its own, and runs on what live requests leave
    trace: Trace | None = None
    other_ids: Sequence[str] = ()  # of the rest of its group; see inferbus_workers.instance.request_groups
    # Only in the copy that a scheduler sends to an instance:
    number: int = 0  # by which the two speak of it
    rows: int = 1  # of its whole group


class Compute(Struct, array_like=True, frozen=True):
    """The time that a batch spent in each phase."""

    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0


NO_COMPUTE = Compute()


class Pin(Struct, array_like=True, frozen=True):
    version: int
    fingerprint: str  # empty if its worker is of release 0.1.0, and then any files will do


Pins = dict[str, Pin]  # by `pins.key_of`, except that the model which takes the rows is under its name


class Reply(Struct):
    outputs: list[Tensor]
    version: int = 0
    compute: Compute = NO_COMPUTE
    error: InferError | None = None
    final: bool = True
    bare: bool = False  # no response of the model's: it only ends a stream, or says that a worker holds the request
    parameters: Parameters | None = None
    visits: list[Visit] | None = None  # of a traced request, on their way back to its gateway
    each: "list[Reply] | None" = None  # in place of `outputs`, to a group whose answers cannot be joined
    called: Pins | None = None  # the versions that answered BLS calls for it, at any depth, unless they were pinned

    @classmethod
    def failure(cls, error: InferError, called: Pins | None = None) -> "Reply":
        # A traceback would keep its frames' tensors, and so their shared memory, alive.
        return cls([], error=error.with_traceback(None), called=called)


def sequence_of(request: Request) -> SequenceId | None:
    return (request.parameters.get("sequence_id") or None) if request.parameters else None


def checked_parameters(parameters: Any) -> Parameters:
    if not isinstance(parameters, dict) or len(parameters) > MAX_PARAMETERS:
        raise invalid(f"parameters are {quoted(parameters)}; expected a map of at most {MAX_PARAMETERS} entries")
    for key, value in parameters.items():
        fits = -(2**63) <= value < 2**64 if isinstance(value, int) else isinstance(value, str | float)
        if not (fits and isinstance(key, str)):
            raise invalid(
                f"parameter {quoted(key)} is {quoted(value)}; expected a string, a 64-bit number or a boolean"
            )
    return parameters
