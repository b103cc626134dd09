"""Gets the nats-server of `inferbus up` through a full disk. Only a restart changes what it may store."""

import asyncio
import contextlib
import json
import logging
import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote, urlsplit

log = logging.getLogger(__name__)

LIMIT_VARIABLE = "NATS_MAX_FILE_STORE"  # a file could not be rewritten on a full disk
ROOM_BYTES = 4 * 2**20  # a disk with less is full
FREE_PART = 0.75  # that NATS may take, as it does by default
LOOK_EVERY_S = 2
PATIENCE_S = 5


class NatsStore:
    def __init__(self, folder: Path, url: str, may_lock_up: bool) -> None:
        """Before 2.9.12, a write that fails halfway locks its stream for ever."""
        self._folder = folder
        self._url = urlsplit(url)
        self._may_lock_up = may_lock_up
        self._limit = self._free_at_start = 0

    def variables(self) -> dict[str, str]:
        """For a start. NATS's own limit forgets what is stored, and with a limit of 0 it opens no stream at all."""
        free = self._free_at_start = self._free()
        self._limit = self._stored() + int(free * FREE_PART) if free >= ROOM_BYTES else 1
        if free < ROOM_BYTES:
            log.warning("the disk of %s is full; jobs and pushes wait until there is room on it", self._folder)
        return {LIMIT_VARIABLE: str(self._limit)}

    async def watch(self, server: "subprocess.Popen[bytes]") -> None:
        """Ends the server when it needs a restart."""
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            if self._may_lock_up and await self._is_locked_up():
                log.error("nats-server has locked up, as 2.9 does when the disk of %s fills; ending it", self._folder)
                return server.kill()
            if self._has_outgrown_limit():
                log.warning("restarting nats-server, so that it uses the room that has been made in %s", self._folder)
                return server.terminate()

    def _has_outgrown_limit(self) -> bool:
        return self._free() >= 2 * max(self._free_at_start, ROOM_BYTES) and self._stored() >= 0.9 * self._limit

    async def _is_locked_up(self) -> bool:
        """It answers a ping, but not one behind a question about its streams. So a frozen server is left alone."""
        streams = {path.name for path in self._folder.glob("jetstream/*/streams/*")}
        questions = "".join(f"PUB $JS.API.STREAM.INFO.{name} _INBOX.unread 0\r\n\r\n" for name in streams)
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            if questions and not await self._answers_after(questions, PATIENCE_S):
                return await self._answers_after("", 1) and not await self._answers_after(questions, 1)
        return False

    async def _answers_after(self, commands: str, patience_s: float) -> bool:
        """By hand, as a NATS client would add to the memory and the start of every `inferbus up`."""
        login = json.dumps({"user": self._url.username, "pass": unquote(self._url.password or ""), "verbose": False})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                reader, writer = await asyncio.open_connection(self._url.hostname, self._url.port)
                with contextlib.closing(writer):
                    writer.write(f"CONNECT {login}\r\n{commands}PING\r\n".encode())
                    await reader.readuntil(b"PONG\r\n")
                    return True
        return False

    def _free(self) -> int:
        return shutil.disk_usage(next(filter(Path.exists, (self._folder, *self._folder.parents)))).free

    def _stored(self) -> int:
        total = 0
        for folder, _, names in os.walk(self._folder):
            for name in names:
                with contextlib.suppress(OSError):  # NATS may have just removed it
                    total += os.path.getsize(os.path.join(folder, name))
        return total
