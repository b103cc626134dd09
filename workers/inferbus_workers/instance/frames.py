"""What a worker and an instance process say to each other.

A frame is a length and a msgpack value. The descriptors of its shared tensors go ahead of it, on a socket of their
own. Both ends are always of one release, so frames carry no version.
"""

import enum
import itertools
import socket
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
from msgspec import Struct

from inferbus.protocol import wire
from inferbus.protocol.arrays import Array, from_array
from inferbus.protocol.messages import NO_COMPUTE, Compute, Parameters, Request, SequenceId
from inferbus.protocol.segments import Handle, Segment, Shared
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code, InferError
from inferbus.system.logs import LogSettings
from inferbus.transfer.pool import SHARE_FROM_BYTES, Pool
from inferbus_workers.backends.base import BatchError, LiteralError

_HEADER = struct.Struct("<QI")  # the bytes that follow, and the descriptors that went ahead
_PLACE = struct.Struct("<IQ")  # a shared tensor's descriptor, by its index, and its offset
_FDS_PER_MESSAGE = 250  # Linux allows 253


class Scope(enum.IntEnum):
    """Whose words an error has, which decides who may read them."""

    REQUEST = enum.auto()  # the model's, about one request
    BATCH = enum.auto()  # the model's, about them all
    SERVER = enum.auto()  # or words that stand in the model's code, and so quote no request


class Failure(Struct):
    code: Code
    message: str
    scope: Scope = Scope.REQUEST

    @classmethod
    def of(cls, error: InferError, scope: Scope = Scope.REQUEST) -> "Failure":
        return cls(
            error.code, error.message, {BatchError: Scope.BATCH, LiteralError: Scope.SERVER}.get(type(error), scope)
        )

    def as_error(self) -> InferError:
        return InferError(self.code, self.message)


Result = list[Tensor] | Failure


class _Frame(Struct, array_like=True, tag=True):
    pass


class Load(_Frame):
    """One step of loading: first a ModelSpec, then the final config. Each is answered by `Loaded`."""

    json: str


class Execute(_Frame):
    requests: list[Request]


class Cancel(_Frame):
    number: int


class Credit(_Frame):
    """For a request's responses, or from an instance for those of a call that it has made. See inferbus.flow."""

    number: int
    taken: int


class Crowded(_Frame):
    """Other requests wait for the batch that is running."""


class Stalled(_Frame):
    """The model waits for a slow reader, or has stopped waiting. It has not hung."""

    waits: bool


class Release(_Frame):
    lease: int  # descriptors from an instance are numbered as they come
    unread: bool  # no process reads its memory any more


class Configure(_Frame):
    settings: LogSettings


class Answer(_Frame):
    """To a question."""

    call: int
    outputs: list[Tensor] = msgspec.field(default_factory=list)
    failure: Failure | None = None
    final: bool = True
    value: float = 0
    parameters: Parameters | None = None


class Stop(_Frame):
    pass


class Loaded(_Frame):
    json: str = "{}"  # the completed config, if it was asked for
    problem: str = ""
    out_of_memory: bool = False  # on a GPU
    calls_models: bool = False  # by the look of its code


class Fatal(_Frame):
    """In place of results: the process can run nothing more, and waits to be ended."""

    reason: str


class Results(_Frame):
    results: list[list[Result]]  # for each request one, or one for each in a group whose answers cannot be joined
    compute: Compute = NO_COMPUTE
    failure: Failure | None = None  # of the batch as a whole
    released: tuple[int, ...] = ()  # the inputs' descriptors that the model has let go of
    rescheduled: tuple[int, ...] = ()  # the requests that are to run again, by their index
    parameters: dict[int, Parameters] | None = None  # of the responses that have any, by their request's number


class Respond(_Frame):
    """One of a decoupled model's responses, which may come at any time."""

    number: int
    result: list[Tensor] | Failure | None
    final: bool
    parameters: Parameters | None = None


class Origin(Struct, array_like=True):
    """A request that a call may be for. It may have ended, and its worker have forgotten it."""

    number: int
    tenant: str
    sequence_id: SequenceId | None


class Infer(_Frame):
    call: int
    request: Request
    origins: list[Origin]
    sure: bool  # else it may as well be for any other request
    named: bool  # the model has said which request it is for


class Abandon(_Frame):
    call: int


class Control(_Frame):
    call: int
    action: str
    model: str
    argument: str
    files: dict[str, bytes]


class OpenMetric(_Frame):
    call: int
    definition: str


class ReadMetric(_Frame):
    call: int
    metric: int


class UpdateMetric(_Frame):
    metric: int
    action: str
    value: float


Question = Infer | Abandon | Control | OpenMetric | ReadMetric | UpdateMetric
Frame = (
    Load
    | Execute
    | Cancel
    | Credit
    | Crowded
    | Stalled
    | Release
    | Configure
    | Answer
    | Stop
    | Loaded
    | Fatal
    | Results
    | Respond
    | Question
)

request_numbers = itertools.count()
_decode = msgspec.msgpack.Decoder(Frame).decode


def pack_frame(frame: Frame, segments: Sequence[Segment], fd_socket: socket.socket) -> bytes:
    """Send the frame's descriptors now, and give the bytes that must follow them."""
    body = wire.pack(frame)
    for start in range(0, len(segments), _FDS_PER_MESSAGE) if segments else ():
        socket.send_fds(fd_socket, [b"."], [each.export_fd() for each in segments[start : start + _FDS_PER_MESSAGE]])
    return _HEADER.pack(len(body), len(segments)) + body


def split_frames(
    buffer: bytearray, data: bytes | memoryview, fd_socket: socket.socket
) -> Iterable[tuple[Frame, list[int]]]:
    """Give each frame that `data` completes, with its descriptors. `buffer` keeps what is left for the next call."""
    if not buffer and len(data) > _HEADER.size and _HEADER.unpack_from(data) == (len(data) - _HEADER.size, 0):
        return [(_decode(data[_HEADER.size :]), [])]  # a read is usually one whole frame
    buffer += data
    return _take_frames(buffer, fd_socket)


def _take_frames(buffer: bytearray, fd_socket: socket.socket) -> Iterator[tuple[Frame, list[int]]]:
    while len(buffer) >= _HEADER.size:
        length, fd_count = _HEADER.unpack_from(buffer)
        if len(buffer) < _HEADER.size + length:
            return
        frame = _decode(memoryview(buffer)[_HEADER.size : _HEADER.size + length])
        del buffer[: _HEADER.size + length]
        fds: list[int] = []
        for _ in range(0, fd_count, _FDS_PER_MESSAGE) if fd_count else ():
            fds += socket.recv_fds(fd_socket, 1, _FDS_PER_MESSAGE, socket.MSG_CMSG_CLOEXEC)[1]
        if len(fds) != fd_count:
            raise OSError("too many open files to receive shared tensors; raise the limit with ulimit -n")
        yield frame, fds


def to_tensors(
    names: Sequence[str], arrays: Mapping[str, Array], pool: Pool, tenant: str | None, segments: list[Segment]
) -> list[Tensor]:
    tensors = []
    for name in names:
        if name in arrays:
            tensor = from_array(name, arrays[name])
            if len(tensor.data) >= SHARE_FROM_BYTES:
                tensor = by_reference(tensor, pool, tenant, segments)
            elif type(tensor.data) is memoryview:  # a view of an input would look like one that is kept
                tensor.data = bytes(tensor.data)
            tensors.append(tensor)
    return tensors


def by_reference(tensor: Tensor, pool: Pool, tenant: str | None, segments: list[Segment]) -> Tensor:
    """Leave large data in shared memory, and append its segment to those that go ahead of the frame."""
    if len(tensor.data) < SHARE_FROM_BYTES:
        return tensor
    shared = tensor.data if isinstance(tensor.data, Shared) else pool.share(tensor.view(), tenant)
    handle = Handle("frame", _PLACE.pack(len(segments), shared.offset), shared.length)
    segments.append(shared.segment)
    return Tensor(tensor.name, tensor.datatype, tensor.shape, handle)


def resolve_references(tensors: list[Tensor], segments: Sequence[Segment]) -> None:
    for tensor in tensors:
        if isinstance(tensor.data, Handle):
            index, offset = _PLACE.unpack(tensor.data.key)
            tensor.data = Shared(segments[index], offset, tensor.data.length)
