"""What a worker and an instance process say to each other.

A frame is a length and a msgpack value. The descriptors of its shared tensors go ahead of it, on a socket of their
own. Both ends are always of one release, so frames carry no version.
"""

import socket
import struct
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from inferbus import wire
from inferbus.errors import Code, InferError
from inferbus.memory.pool import SHARE_FROM_BYTES, Pool
from inferbus.memory.segments import Handle, Segment, Shared
from inferbus.messages import NO_COMPUTE, Compute, Parameters
from inferbus.tensors import Tensor

_HEADER = struct.Struct("<QI")  # the bytes that follow, and the descriptors that went ahead
_PLACE = struct.Struct("<IQ")  # a shared tensor's descriptor, by its index, and its offset
_FDS_PER_MESSAGE = 250  # Linux allows 253


class Task(Struct, array_like=True, eq=False):
    """A request, as much of it as a model needs."""

    inputs: list[Tensor]
    outputs: tuple[str, ...]
    rows: int
    id: str
    parameters: Parameters | None


class Failure(Struct):
    code: Code
    message: str

    def as_error(self) -> InferError:
        return InferError(self.code, self.message)


class _Frame(Struct, array_like=True, tag=True):
    pass


class Load(_Frame):
    """One step of loading: first a ModelSpec, then the final config. Each is answered by `Loaded`."""

    json: str


class Execute(_Frame):
    tasks: list[Task]


class Cancel(_Frame):
    index: int  # into the running batch


class Release(_Frame):
    lease: int
    reusable: bool


class Stop(_Frame):
    pass


class Loaded(_Frame):
    json: str = "{}"  # the completed config, if it was asked for
    problem: str = ""


class Results(_Frame):
    results: list[list[Tensor] | Failure]
    compute: Compute = NO_COMPUTE
    failure: Failure | None = None  # of the batch as a whole
    first_lease: int = 0  # the number by which to release the first descriptor
    retained: tuple[int, ...] = ()  # the inputs' descriptors that the model still uses


Frame = Load | Execute | Cancel | Release | Stop | Loaded | Results

_decode = msgspec.msgpack.Decoder(Frame).decode


def pack_frame(frame: Frame, segments: Sequence[Segment], fd_socket: socket.socket) -> bytes:
    """Send the frame's descriptors now, and give the bytes that must follow them."""
    body = wire.pack(frame)
    for start in range(0, len(segments), _FDS_PER_MESSAGE):
        socket.send_fds(fd_socket, [b"."], [segment.fd for segment in segments[start : start + _FDS_PER_MESSAGE]])
    return _HEADER.pack(len(body), len(segments)) + body


def split_frames(buffer: bytearray, fd_socket: socket.socket) -> Iterator[tuple[Frame, list[int]]]:
    """Take each whole frame off the front of a buffer, with its descriptors."""
    while len(buffer) >= _HEADER.size:
        length, fd_count = _HEADER.unpack_from(buffer)
        if len(buffer) < _HEADER.size + length:
            return
        frame = _decode(memoryview(buffer)[_HEADER.size : _HEADER.size + length])
        del buffer[: _HEADER.size + length]
        fds: list[int] = []
        for _ in range(0, fd_count, _FDS_PER_MESSAGE):
            fds += socket.recv_fds(fd_socket, 1, _FDS_PER_MESSAGE, socket.MSG_CMSG_CLOEXEC)[1]
        if len(fds) != fd_count:
            raise OSError("too many open files to receive shared tensors; raise the limit with ulimit -n")
        yield frame, fds


def by_reference(tensor: Tensor, pool: Pool, segments: list[Segment]) -> Tensor:
    """Leave large data in shared memory, and append its segment to those that go ahead of the frame."""
    if len(tensor.data) < SHARE_FROM_BYTES:
        return tensor
    shared = tensor.data if isinstance(tensor.data, Shared) else pool.share(tensor.view())
    handle = Handle("frame", _PLACE.pack(len(segments), shared.offset), shared.length)
    segments.append(shared.lease)
    return Tensor(tensor.name, tensor.datatype, tensor.shape, handle)


def resolve_references(tensors: list[Tensor], segments: Sequence[Segment]) -> None:
    for tensor in tensors:
        if isinstance(tensor.data, Handle):
            index, offset = _PLACE.unpack(tensor.data.key)
            tensor.data = Shared(segments[index], offset, tensor.data.length)
