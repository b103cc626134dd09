"""What producers ask about jobs over NATS, and are told, as docs/wire-format.md describes it."""

from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Raw, Struct

from inferbus.bus.base import Bus
from inferbus.jobs.records import DEFAULT_KEEP_S, Job
from inferbus.protocol.messages import Parameters
from inferbus.protocol.segments import Handle, Key
from inferbus.protocol.tensors import Data, Tensor
from inferbus.protocol.wire import Failure

MAX_ADDED_ROWS = 4096

if TYPE_CHECKING:
    Packed = Data
else:
    Packed = bytes | Handle  # a row or an answer

_Number = Annotated[int, Meta(ge=0)]


class Question(Struct, array_like=True):
    version: int
    fields: Raw


class Response(Struct, array_like=True):
    version: int
    error: Failure | None
    fields: Raw


class Open(Struct):
    model: str
    key: str
    version: int | None = None
    outputs: tuple[str, ...] = ()
    parameters: Parameters | None = None
    keep_secs: float = DEFAULT_KEEP_S
    traceparent: str = ""
    tracestate: str = ""


class Named(Struct):
    id: str


class Add(Named):
    first: _Number
    rows: Annotated[list[Packed], Meta(max_length=MAX_ADDED_ROWS)]
    more: bool = False


class Read(Named):
    start: _Number = 0


class List(Struct):
    after: str = ""


class Status(Struct):
    job: Job


class Opened(Status):
    checksum: int


class Results(Status):
    answers: list[Packed]
    loan: Key | None = None  # the key of their `Export`


class Listing(Struct):
    jobs: list[Job]
    after: str


def as_tensors(values: "list[Packed] | list[bytes]") -> list[Tensor]:
    """So that large ones are exported and fetched as tensors are."""
    return [Tensor("row", "UINT8", (len(value),), value) for value in values]


async def fetched(bus: Bus, values: list[Packed]) -> list[bytes]:
    return [bytes(tensor.view()) for tensor in await bus.fetch(as_tensors(values))]
