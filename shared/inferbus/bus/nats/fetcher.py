"""Turns handles into data: by mapping the owner's memory on this host, and in chunks over NATS from any other."""

import asyncio
import weakref
from collections.abc import Callable, Iterator, Sequence

from inferbus.bus.nats import subjects
from inferbus.bus.nats.exporter import TensorExporter
from inferbus.bus.nats.link import LINK_ERRORS, RETRY_S, Link
from inferbus.protocol import wire
from inferbus.protocol.segments import Handle, Shared
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code, InferError, quoted
from inferbus.transfer.handover import HandoverClient
from inferbus.transfer.pool import Pool

CHUNK_BYTES = 512 * 1024
CHUNKS_PER_TENSOR = 4
CHUNKS_IN_FLIGHT = 8  # from each owner: NATS drops a client that falls 64 MB behind
CHUNK_TIMEOUT_S = 5
CHUNK_PATIENCE_S = 2  # lets either end reconnect


class _Owner:
    """Lives while any of its tensors is being copied. One that is silent must hold up no other."""

    def __init__(self) -> None:
        self.slots = asyncio.Semaphore(CHUNKS_IN_FLIGHT)
        self.lost = False


class TensorFetcher:
    def __init__(self, link: Link, exporter: TensorExporter, pool: Pool) -> None:
        self._link = link
        self._exporter = exporter
        self._pool = pool
        self._owners = weakref.WeakValueDictionary[str, _Owner]()
        self._handover = HandoverClient()

    def close(self) -> None:
        self._handover.close()

    async def fetch(self, tensors: Sequence[Tensor], tenant: str | None) -> list[Tensor]:
        fetched = []
        for tensor in tensors:
            data = tensor.data
            if isinstance(data, Handle):
                data = await self._fetch(tensor.name, data, tenant)
            fetched.append(Tensor(tensor.name, tensor.datatype, tensor.shape, data))
        return fetched

    async def _fetch(self, name: str, handle: Handle, tenant: str | None) -> Shared:
        if handle.owner == self._link.id:
            data = self._exporter.find(handle.key)
        else:
            data = await self._handover.receive(handle) or await self._copy(handle, tenant)
        if data is None or data.length != handle.length:
            raise InferError(
                Code.ABORTED, f"tensor {quoted(name)} was lost with the process that held it; retry the request"
            )
        return data

    async def _copy(self, handle: Handle, tenant: str | None) -> Shared | None:
        copy, charge = self._pool.allocate_unfilled(handle.length, tenant)
        step = min(CHUNK_BYTES, self._link.max_message_bytes)
        offsets = iter(range(0, handle.length, step))
        copiers = (self._copy_chunks(handle, copy.view(), charge, offsets, step) for _ in range(CHUNKS_PER_TENSOR))
        return copy if all(await asyncio.gather(*copiers)) else None

    async def _copy_chunks(
        self, handle: Handle, target: memoryview, charge: Callable[[int], None], offsets: Iterator[int], step: int
    ) -> bool:
        for offset in offsets:
            end = min(offset + step, handle.length)
            while offset < end:  # the owner's server may allow less than ours
                chunk = await self._read(handle, offset, end - offset)
                if not 0 < len(chunk) <= end - offset:
                    return False
                charge(len(chunk))
                target[offset : offset + len(chunk)] = chunk
                offset += len(chunk)
        return True

    async def _read(self, handle: Handle, offset: int, length: int) -> bytes:
        subject, question = (
            subjects.tensor_reads(handle.owner),
            wire.pack(wire.ChunkRequest(handle.key, offset, length)),
        )
        loop, owner = asyncio.get_running_loop(), self._owners.setdefault(handle.owner, _Owner())
        give_up_at = loop.time() + CHUNK_PATIENCE_S
        while True:
            try:
                async with owner.slots:
                    return b"" if owner.lost else await self._link.request(subject, question, CHUNK_TIMEOUT_S)
            except LINK_ERRORS:
                if loop.time() >= give_up_at:
                    owner.lost = True
                    self._owners.pop(handle.owner, None)  # later copies try it afresh
                    return b""
                await asyncio.sleep(RETRY_S)
