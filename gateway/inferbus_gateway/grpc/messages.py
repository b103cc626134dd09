"""Cuts a call's bytes into gRPC messages, and counts them until they are taken. A large one goes to shared memory."""

from collections import deque
from collections.abc import Callable

from inferbus.protocol.segments import Shared
from inferbus.transfer.pool import SHARE_FROM_BYTES
from inferbus_gateway.access.identity import Peer
from inferbus_gateway.core.admission import Reservation
from inferbus_gateway.core.compression import too_large
from inferbus_gateway.core.context import COUNT_FROM_BYTES, QUICK_BYTES, Context, client_of
from inferbus_gateway.core.large_bodies import Body
from inferbus_gateway.grpc.fields import first_tensor_offset

PREFIX_BYTES = 5

_ALIGNMENT = 64
_MESSAGE_BYTES = 128  # of the objects around one that waits


class MessageReader:
    def __init__(self, context: Context, peer: Peer) -> None:
        self.whole: deque[tuple[bool, Body]] = deque()  # with whether each is compressed
        self.unfinished_bytes = 0
        self._context = context
        self._tenant = peer.identity.tenant
        self._reservation = Reservation(context.budget, client_of(peer))
        self._whole_bytes = 0
        self._unread = bytearray()
        self._large: tuple[bool, Shared, Callable[[int], None]] | None = None
        self._unfilled = memoryview(b"")  # the rest of `_large`

    def feed(self, data: bytes) -> None:
        """Raises `InferError` past a limit."""
        unread = self._unread
        unread += data if self._large is None else self._fill(memoryview(data))
        while len(unread) >= PREFIX_BYTES:
            size = int.from_bytes(unread[1:PREFIX_BYTES])
            if size > self._context.limits.request_bytes:
                raise too_large(f"{size} bytes", self._context.limits.request_bytes)
            if size > QUICK_BYTES and len(unread) >= SHARE_FROM_BYTES:  # to announce a size must cost nothing
                begun = memoryview(bytes(unread))[PREFIX_BYTES:]
                self._begin_large(bool(unread[0]), size, begun)
                unread[:] = self._fill(begun)
            elif len(unread) >= (end := PREFIX_BYTES + size):
                self._add(bool(unread[0]), bytes(unread[PREFIX_BYTES:end]))
                del unread[:end]
            else:
                break
        self._count()

    def take(self) -> tuple[bool, Body]:
        message = self.whole.popleft()
        self._whole_bytes -= len(message[1]) + _MESSAGE_BYTES
        if self._reservation.size:
            self._reservation.resize(min(self._reservation.size, self._held_bytes()))
        return message

    def clear(self) -> None:
        self.whole.clear()
        self._unread.clear()
        self._large, self._unfilled, self._whole_bytes = None, memoryview(b""), 0
        self._count()

    def _begin_large(self, compressed: bool, size: int, begun: memoryview) -> None:
        padding = 0 if compressed else -first_tensor_offset(begun) % _ALIGNMENT
        block, charge = self._context.pool.allocate_unfilled(padding + size, self._tenant)
        self._large = compressed, block.part(padding, size), charge
        self._unfilled = self._large[1].view()

    def _fill(self, data: memoryview) -> memoryview:
        """Give what belongs to later messages."""
        assert self._large is not None
        (compressed, body, charge), piece = self._large, data[: len(self._unfilled)]
        charge(len(piece))
        self._unfilled[: len(piece)] = piece
        self._unfilled = self._unfilled[len(piece) :]
        if not self._unfilled:
            self._large, self._unfilled = None, memoryview(b"")
            self._add(compressed, body)
        return data[len(piece) :]

    def _add(self, compressed: bool, body: Body) -> None:
        self.whole.append((compressed, body))
        self._whole_bytes += len(body) + _MESSAGE_BYTES

    def _count(self) -> None:
        unfinished = len(self._unread) if self._large is None else len(self._large[1]) - len(self._unfilled)
        self.unfinished_bytes = unfinished
        self._reservation.resize(self._held_bytes())

    def _held_bytes(self) -> int:
        held = self.unfinished_bytes + self._whole_bytes
        return held if held >= COUNT_FROM_BYTES else 0
