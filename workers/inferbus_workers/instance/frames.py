"""What a worker and an instance process say to each other.

A frame is a length and a msgpack list that starts with its kind. The descriptors of its shared tensors go ahead
of it, on a socket of their own. Both ends are always of one release, so frames carry no version.
"""

import enum
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgpack

from inferbus.errors import InferError
from inferbus.memory.pool import SHARE_FROM_BYTES, Pool
from inferbus.memory.segments import Segment, Shared
from inferbus.messages import NO_COMPUTE, Compute, Parameters
from inferbus.tensors import Tensor

HEADER = struct.Struct("<QI")  # the bytes that follow, and the descriptors that went ahead

_FDS_PER_MESSAGE = 250  # Linux allows 253


class Kind(enum.IntEnum):
    # From the worker
    OPEN = 1  # a ModelSpec as JSON; answered by DONE with the completed config
    START = 2  # the final config as JSON; answered by DONE
    EXECUTE = 3  # tasks; answered by RESULTS
    CANCEL = 4  # an index into the running batch
    RELEASE = 5  # an output's lease number, and whether its memory can be filled again
    STOP = 6
    # From the instance
    DONE = 7
    FAILED = 8  # why the model cannot load
    RESULTS = 9  # a failure or a result per task, the time taken, and the inputs that are still in use


@dataclass(slots=True, eq=False)
class Task:
    """A request, as much of it as a model needs."""

    inputs: list[Tensor]
    outputs: tuple[str, ...]
    rows: int
    id: str
    parameters: Parameters | None


@dataclass(slots=True)
class Outcome:
    results: list[list[Tensor] | InferError] = field(default_factory=list)
    compute: Compute = NO_COMPUTE
    failure: InferError | None = None  # of the batch as a whole
    crashed: bool = False


def pack_frame(frame: Sequence[object], segments: Sequence[Segment], fd_socket: socket.socket) -> bytes:
    """Send the frame's descriptors now, and give the bytes that must follow them."""
    body: bytes = msgpack.packb(frame)
    for start in range(0, len(segments), _FDS_PER_MESSAGE):
        socket.send_fds(fd_socket, [b"."], [segment.fd for segment in segments[start : start + _FDS_PER_MESSAGE]])
    return HEADER.pack(len(body), len(segments)) + body


def split_frames(buffer: bytearray, fd_socket: socket.socket) -> Iterator[tuple[Any, list[int]]]:
    """Take each whole frame off the front of a buffer, with its descriptors."""
    while len(buffer) >= HEADER.size:
        length, fd_count = HEADER.unpack_from(buffer)
        if len(buffer) < HEADER.size + length:
            return
        frame = msgpack.unpackb(memoryview(buffer)[HEADER.size : HEADER.size + length], use_list=False)
        del buffer[: HEADER.size + length]
        fds: list[int] = []
        for _ in range(0, fd_count, _FDS_PER_MESSAGE):
            fds += socket.recv_fds(fd_socket, 1, _FDS_PER_MESSAGE, socket.MSG_CMSG_CLOEXEC)[1]
        if len(fds) != fd_count:
            raise OSError("too many open files to receive shared tensors; raise the limit with ulimit -n")
        yield frame, fds


def tensor_fields(tensor: Tensor, pool: Pool, segments: list[Segment]) -> tuple[object, ...]:
    """Large data is left in shared memory, whose segment is appended to `segments`."""
    data = tensor.data
    if len(data) < SHARE_FROM_BYTES:
        return tensor.name, tensor.datatype, tensor.shape, tensor.view()
    shared = data if isinstance(data, Shared) else pool.share(tensor.view())
    segments.append(shared.lease)
    return tensor.name, tensor.datatype, tensor.shape, (len(segments) - 1, shared.offset, shared.length)


def read_tensor(fields: Sequence[Any], segment_at: Callable[[int], Segment]) -> Tensor:
    name, datatype, shape, data = fields
    return Tensor(name, datatype, shape, data if type(data) is bytes else Shared(segment_at(data[0]), *data[1:]))
