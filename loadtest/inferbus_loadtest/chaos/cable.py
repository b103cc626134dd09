"""A TCP relay on loopback that can be cut. Like a real partition it closes nothing: bytes just stop arriving."""

import asyncio
import contextlib

from inferbus_loadtest import LOOPBACK


class Cable:
    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self.port = 0
        self._whole = asyncio.Event()
        self._whole.set()
        self._server: asyncio.Server | None = None

    async def lay(self) -> None:
        self._server = await asyncio.start_server(self._relay, LOOPBACK, 0, limit=2**20)
        self.port = self._server.sockets[0].getsockname()[1]

    def cut(self) -> None:
        self._whole.clear()

    def mend(self) -> None:
        self._whole.set()

    def remove(self) -> None:
        self.mend()
        if self._server is not None:
            self._server.close()

    async def _relay(self, near_reader: asyncio.StreamReader, near: asyncio.StreamWriter) -> None:
        with contextlib.closing(near), contextlib.suppress(OSError, asyncio.CancelledError):
            await self._whole.wait()
            far_reader, far = await asyncio.open_connection(LOOPBACK, self.target_port, limit=2**20)
            await asyncio.gather(self._pump(near_reader, far), self._pump(far_reader, near))

    async def _pump(self, source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        with contextlib.closing(target):
            with contextlib.suppress(OSError, RuntimeError):  # the second is uvloop's for a closed socket
                while data := await source.read(2**20):
                    await self._whole.wait()
                    target.write(data)
                    await target.drain()
            await self._whole.wait()
