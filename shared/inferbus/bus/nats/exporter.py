"""Keeps the tensors that are too large for a message, and serves them to whoever holds their handle."""

import asyncio
import contextlib
import secrets

from nats.aio.msg import Msg

from inferbus.bus.nats import producers, subjects
from inferbus.bus.nats.link import Link
from inferbus.bus.nats_users import is_producer
from inferbus.protocol import wire
from inferbus.protocol.segments import Handle, Shared
from inferbus.protocol.tensors import ALWAYS_INLINE_BYTES, Tensor
from inferbus.system import tasks
from inferbus.transfer.handover import HandoverServer
from inferbus.transfer.pool import Pool

KEY_BYTES = 16


class Export:
    """The large tensors of one request or reply. It keeps handles that are only passed on alive too."""

    def __init__(self, exporter: "TensorExporter") -> None:
        self.key = secrets.token_bytes(KEY_BYTES)
        self.keys: list[bytes] = []
        self.passed_on: list[Handle] = []
        self.expiry: asyncio.TimerHandle | None = None
        self._exporter = exporter

    def end(self) -> None:
        """No more readers are served. Those that have mapped a tensor hold it until they release it."""
        if self.expiry is not None:
            self.expiry.cancel()
        self.passed_on.clear()
        self._exporter.forget(self)


class TensorExporter:
    def __init__(self, link: Link, pool: Pool) -> None:
        self._link = link
        self._pool = pool
        self._exported: dict[bytes, Shared] = {}
        self._reply_exports: dict[bytes, Export] = {}
        self._none_exported = asyncio.Event()
        self._handover = HandoverServer(link.id, self.find)

    async def start(self) -> None:
        self._handover.start()
        if is_producer(self._link.user):
            await self._link.subscribe(subjects.tensor_reads(self._link.id), self._read)
        else:
            await producers.answer_all(self._link, subjects.tensor_reads(self._link.id), self._read)
        await self._link.subscribe(subjects.tensor_releases(self._link.id), self._release)

    async def close(self, patience_s: float = 5) -> None:
        """Give callers a moment to fetch the outputs that they have been promised."""
        if self._reply_exports:
            self._none_exported.clear()
            await tasks.wait_for(self._none_exported, patience_s)
        for export in list(self._reply_exports.values()):
            export.end()
        self._handover.close()

    def export_large(
        self, tensors: list[Tensor], for_s: float | None = None, tenant: str | None = None
    ) -> tuple[list[Tensor], Export | None]:
        """Put handles in place of the data that cannot travel in a message.

        With `for_s`, the reader ends the export, or time does. Otherwise the caller must.
        """
        room = self._link.max_inline_bytes
        large: dict[int, Shared | Handle] = {}
        for index, tensor in enumerate(tensors):
            data = tensor.data
            if isinstance(data, Handle):
                large[index] = data
            elif len(data) < room or len(data) <= ALWAYS_INLINE_BYTES:
                room -= len(data)
            else:
                large[index] = data if isinstance(data, Shared) else self._pool.share(data, tenant)
        export, exported = Export(self), list(tensors)
        for index, held in large.items():
            if isinstance(held, Handle):
                export.passed_on.append(held)
            else:
                tensor = tensors[index]
                exported[index] = Tensor(tensor.name, tensor.datatype, tensor.shape, self._add(held, export))
        if for_s is not None:
            self._reply_exports[export.key] = export
            export.expiry = asyncio.get_running_loop().call_later(for_s, export.end)
        return exported, export

    def forget(self, export: Export) -> None:
        for key in export.keys:
            self._exported.pop(key, None)
        if self._reply_exports.pop(export.key, None) and not self._reply_exports:
            self._none_exported.set()

    def find(self, key: bytes) -> Shared | None:
        return self._exported.get(key)

    def _add(self, data: Shared, export: Export) -> Handle:
        key = secrets.token_bytes(KEY_BYTES)
        self._exported[key] = data
        export.keys.append(key)
        return Handle(self._link.id, key, data.length)

    def _read(self, message: Msg) -> None:
        if not subjects.is_private(message.reply):
            return
        chunk = b""  # says that the handle is not known
        with contextlib.suppress(wire.MalformedError):
            asked = wire.unpack(message.data, wire.ChunkRequest)
            if data := self.find(asked.key):
                chunk = bytes(data.view()[asked.offset :][: min(asked.length, self._link.max_message_bytes)])
        self._link.post(message.reply, chunk)

    def _release(self, message: Msg) -> None:
        with contextlib.suppress(wire.MalformedError):
            release = wire.unpack(message.data, wire.Release)
            if export := self._reply_exports.get(release.loan):
                export.end()
