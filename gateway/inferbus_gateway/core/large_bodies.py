"""Reads a request that is too much work for one turn of the event loop, and counts what it holds meanwhile."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar

from inferbus.protocol.messages import Request
from inferbus.protocol.segments import Shared, view_of
from inferbus.protocol.tensors import Buffer
from inferbus.system.errors import invalid
from inferbus.system.tasks import spawn
from inferbus.transfer.pool import SHARE_FROM_BYTES
from inferbus_gateway.access.identity import Peer
from inferbus_gateway.core.admission import Reservation
from inferbus_gateway.core.compression import inflated_pieces
from inferbus_gateway.core.context import MAX_TEXT_BYTES, QUICK_BYTES, STEP_BYTES, Context, Limits, client_of
from inferbus_gateway.core.io_options import IoOptions

T = TypeVar("T")

Body = Buffer | Shared
Decoded = tuple[Request, IoOptions]


def spawn_for(work: Coroutine[Any, Any, None], fail: Callable[[Exception], None]) -> asyncio.Task[None]:
    """Do a request's work in a task, and tell its caller of any failure."""

    async def guarded() -> None:
        try:
            await work
        except Exception as error:
            fail(error)

    task = spawn(guarded())
    task.add_done_callback(lambda _: work.close())  # it may be cancelled before it begins
    return task


def worth_keeping(body_bytes: int, text_bytes: int) -> bool:
    """Whether tensors may stay in their body. They keep all of it, and no limit counts its text."""
    return text_bytes <= body_bytes // 8


class LargeBodyReader:
    """Leave it before the request is queued, where its bytes are counted anew."""

    def __init__(self, context: Context, peer: Peer) -> None:
        self._context = context
        self._tenant = peer.identity.tenant
        self._client = client_of(peer)
        self._reservation = Reservation(context.budget, self._client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reservation.resize(0)

    async def unpack(self, body: Body, encoding: str | None) -> Body:
        """Give the body inflated, and in shared memory if it is large."""
        self.count(len(body))
        if encoding is None:
            return body if isinstance(body, Shared) else await self._shared([body])
        pieces: list[Buffer] = []
        steps = inflated_pieces(view_of(body), encoding, self._context.limits.inflated_bytes)
        while piece := await asyncio.to_thread(next, steps, b""):
            self.count(len(piece))
            pieces.append(piece)
        return await self._shared(pieces)

    async def parse(self, size: int, parse: Callable[..., T], *arguments: object) -> T:
        return await self._context.offload.run(self._client, size, parse, *arguments)

    async def decode(self, size: int, decode: Callable[..., Decoded], *arguments: object) -> Decoded:
        """Decode in another process, and leave no large tensor for the bus to copy."""
        request, io_options = await self.parse(size, _decode_within, self._context.limits, decode, *arguments)
        self.count(sum(len(tensor.data) for tensor in request.inputs))
        for tensor in request.inputs:
            if len(tensor.data) >= SHARE_FROM_BYTES:
                tensor.data = await self._shared([tensor.view()])
        return request, io_options

    def count(self, more_bytes: int) -> None:
        self._reservation.resize(self._reservation.size + more_bytes)

    async def _shared(self, pieces: list[Buffer]) -> Body:
        """Empties `pieces` as it goes."""
        if (size := sum(map(len, pieces))) < SHARE_FROM_BYTES:
            return b"".join(pieces)
        shared = self._context.pool.allocate(size, self._tenant)
        unfilled = shared.view()
        pieces.reverse()
        while pieces:
            piece = memoryview(pieces.pop())
            for start in range(0, len(piece), STEP_BYTES):
                step = piece[start : start + STEP_BYTES]
                unfilled[: len(step)] = step
                unfilled = unfilled[len(step) :]
                if size > QUICK_BYTES:
                    await asyncio.sleep(0)
        return shared


def _decode_within(limits: Limits, decode: Callable[..., Decoded], *arguments: object) -> Decoded:
    """Unbounded text would stall the gateway as it came back."""
    request, io_options = decode(*arguments)
    limits.checked_size(request)
    regions = [part.region for part in (*io_options.sources.values(), *io_options.targets.values())]
    if len(request.model) + sum(map(len, regions)) > MAX_TEXT_BYTES:
        raise invalid(f"the names of the request's model and regions exceed {MAX_TEXT_BYTES} characters")
    return request, io_options
