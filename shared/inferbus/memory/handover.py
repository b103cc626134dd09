"""Passes a memfd to another process of the same user on this host, over an abstract Unix socket."""

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Callable

from inferbus.memory.segments import Handle, Segment, Shared

PATIENCE_S = 1.5  # then the bytes are asked for over NATS
MAX_IDLE = 16  # connections to one owner

_PLACE = struct.Struct("<QQ")  # offset and length
_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid
_KIND = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK


class HandoverServer:
    def __init__(self, owner: str, find: Callable[[bytes], Shared | None]) -> None:
        self._owner = owner
        self._find = find
        self._loop = asyncio.get_running_loop()
        self._sockets: set[socket.socket] = set()

    def start(self) -> None:
        listener = socket.socket(socket.AF_UNIX, _KIND)
        listener.bind(_address(self._owner))
        listener.listen(socket.SOMAXCONN)
        self._watch(listener, self._accept)

    def close(self) -> None:
        for each in list(self._sockets):
            self._drop(each)

    def _watch(self, sock: socket.socket, on_readable: Callable[[socket.socket], None]) -> None:
        self._sockets.add(sock)
        self._loop.add_reader(sock.fileno(), on_readable, sock)

    def _drop(self, sock: socket.socket) -> None:
        self._sockets.remove(sock)
        self._loop.remove_reader(sock.fileno())
        sock.close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            peer, _ = listener.accept()
        except OSError:
            return
        if _is_own_user(peer):
            peer.setblocking(False)
            self._watch(peer, self._answer)
        else:
            peer.close()

    def _answer(self, peer: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the peer asks over NATS instead
            if data := self._find(peer.recv(64)):
                socket.send_fds(peer, [_PLACE.pack(data.offset, data.length)], [data.lease.fd])
                return
        self._drop(peer)


class HandoverClient:
    """Keeps its connections for the next tensor, since opening one costs more than the handover."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._idle: dict[str, list[socket.socket]] = {}  # by owner
        self._asking: dict[socket.socket, tuple[Handle, asyncio.Future[Shared | None]]] = {}

    async def receive(self, handle: Handle) -> Shared | None:
        """Map a handle's memory, if its owner is within reach."""
        if (line := self._take_idle(handle.owner) or self._connect(handle.owner)) is None:
            return None
        _, answer = self._asking[line] = handle, self._loop.create_future()
        timer, shared = self._loop.call_later(PATIENCE_S, _settle, answer, None), None
        try:
            with contextlib.suppress(OSError):
                line.send(handle.key)
                shared = await answer
        finally:
            timer.cancel()
            del self._asking[line]
            if shared is not None and len(self._idle.get(handle.owner, ())) < MAX_IDLE:
                self._idle.setdefault(handle.owner, []).append(line)
            else:
                self._hang_up(line)
        return shared

    def close(self) -> None:
        while self._idle:
            for line in self._idle.popitem()[1]:
                self._hang_up(line)

    def _take_idle(self, owner: str) -> socket.socket | None:
        if (lines := self._idle.get(owner)) is None:
            return None
        if len(lines) == 1:
            del self._idle[owner]
        return lines.pop()

    def _connect(self, owner: str) -> socket.socket | None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_kept:
            line = unless_kept.enter_context(socket.socket(socket.AF_UNIX, _KIND))
            line.connect(_address(owner))
            if _is_own_user(line):
                self._loop.add_reader(line.fileno(), self._readable, owner, line)
                unless_kept.pop_all()
                return line
        return None

    def _readable(self, owner: str, line: socket.socket) -> None:
        """It reads at once, or asyncio's own loop would call it again for the same answer."""
        if line in self._asking:
            handle, answer = self._asking[line]
            _settle(answer, _read_answer(line, handle))
        else:  # the owner has gone
            for each in self._idle.pop(owner, ()):
                self._hang_up(each)

    def _hang_up(self, line: socket.socket) -> None:
        self._loop.remove_reader(line.fileno())
        line.close()


def _settle(future: "asyncio.Future[Shared | None]", result: Shared | None) -> None:
    if not future.done():
        future.set_result(result)


def _read_answer(line: socket.socket, handle: Handle) -> Shared | None:
    with contextlib.suppress(OSError):
        place, fds, _, _ = socket.recv_fds(line, _PLACE.size, 1, socket.MSG_CMSG_CLOEXEC)
        if fds:
            segment = Segment.received(fds[0], handle.lease)
            if len(place) == _PLACE.size and sum(_PLACE.unpack(place)) <= os.fstat(segment.fd).st_size:
                return Shared(segment, *_PLACE.unpack(place))
    return None


def _is_own_user(peer: socket.socket) -> bool:
    """A memfd is filled again with other callers' tensors, so no other user may hold one."""
    _, uid, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(uid == os.geteuid())


def _address(owner: str) -> str:
    return f"\0inferbus.v1.{owner}"
