"""Passes a memfd to another process of the same user on this host, over an abstract Unix socket."""

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Callable

from inferbus.memory.segments import Handle, Segment, Shared

PATIENCE_S = 1.5  # then the bytes are asked for over NATS

_PLACE = struct.Struct("<QQ")  # offset and length
_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid
_KIND = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK


class HandoverServer:
    def __init__(self, owner: str, find: Callable[[bytes], Shared | None]) -> None:
        self._owner = owner
        self._find = find
        self._loop = asyncio.get_running_loop()
        self._listener: socket.socket | None = None

    def start(self) -> None:
        self._listener = socket.socket(socket.AF_UNIX, _KIND)
        self._listener.bind(_address(self._owner))
        self._listener.listen(socket.SOMAXCONN)
        self._loop.add_reader(self._listener.fileno(), self._accept, self._listener)

    def close(self) -> None:
        if self._listener is not None:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()
            self._listener = None

    def _accept(self, listener: socket.socket) -> None:
        try:
            peer, _ = listener.accept()
        except OSError:
            return
        if not _is_own_user(peer):
            peer.close()
            return
        peer.setblocking(False)
        self._answer(peer)

    def _answer(self, peer: socket.socket) -> None:
        try:
            if data := self._find(peer.recv(64)):
                socket.send_fds(peer, [_PLACE.pack(data.offset, data.length)], [data.lease.fd])
        except BlockingIOError:
            self._loop.add_reader(peer.fileno(), self._answer, peer)
            return
        except OSError:
            pass  # the peer asks over NATS instead
        self._loop.remove_reader(peer.fileno())
        peer.close()


async def receive(handle: Handle) -> Shared | None:
    """Map a handle's memory, if its owner is within reach."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, _KIND) as owner:
        owner.connect(_address(handle.owner))
        if not _is_own_user(owner):
            return None
        owner.send(handle.key)
        await _readable(owner)
        place, fds, _, _ = socket.recv_fds(owner, _PLACE.size, 1, socket.MSG_CMSG_CLOEXEC)
        if fds:
            segment = Segment.received(fds[0], handle.lease)
            if len(place) == _PLACE.size and sum(_PLACE.unpack(place)) <= os.fstat(segment.fd).st_size:
                return Shared(segment, *_PLACE.unpack(place))
    return None


async def _readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), ready.set)
    try:
        async with asyncio.timeout(PATIENCE_S):
            await ready.wait()
    finally:
        loop.remove_reader(sock.fileno())


def _is_own_user(peer: socket.socket) -> bool:
    """A memfd is filled again with other callers' tensors, so no other user may hold one."""
    _, uid, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(uid == os.geteuid())


def _address(owner: str) -> str:
    return f"\0inferbus.v1.{owner}"
