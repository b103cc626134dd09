"""Passes a memfd to another process of the same user on this host, over an abstract Unix socket.

Each handover has a number, which the reader sends back when it has let go of the memory.
"""

import asyncio
import contextlib
import itertools
import os
import socket
import struct
from collections import deque
from collections.abc import Callable
from functools import partial

import msgspec

from inferbus.protocol.segments import Handle, Readers, Segment, Shared

PATIENCE_S = 1.5  # then the bytes are asked for over NATS
MAX_IDLE = 16  # connections to one owner
RELEASE_DELAY_S = 0.01  # a release waits this long for a question that it can travel with
RELEASE_WAIT_S = 2.5  # the owner waits up to twice this for one, and then never fills that block again
MAX_RELEASES = 256  # in one question

_QUESTION_BYTES = 4096
_PLACE = struct.Struct("<QQQ")  # offset, length, and the handover's number
_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid
_KIND = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK


class _Question(msgspec.Struct, array_like=True):
    key: bytes  # none wants no answer
    ended: list[tuple[int, bool]]  # earlier handovers, and whether nothing reads their memory any more


_pack, _unpack = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(_Question).decode


class HandoverServer:
    def __init__(self, owner: str, find: Callable[[bytes], Shared | None]) -> None:
        self._owner = owner
        self._find = find
        self._loop = asyncio.get_running_loop()
        self._sockets: set[socket.socket] = set()
        self._numbers = itertools.count()
        self._recent: dict[int, Readers] = {}  # of the handovers that have yet to end
        self._older: dict[int, Readers] = {}
        self._ageing: asyncio.TimerHandle | None = None

    def start(self) -> None:
        listener = socket.socket(socket.AF_UNIX, _KIND)
        listener.bind(_address(self._owner))
        listener.listen(socket.SOMAXCONN)
        self._watch(listener, self._accept)

    def close(self) -> None:
        for each in list(self._sockets):
            self._drop(each)
        if self._ageing is not None:
            self._ageing.cancel()
        self._recent, self._older = {}, {}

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
        with contextlib.suppress(OSError, msgspec.DecodeError):  # the peer asks over NATS instead
            question = _unpack(peer.recv(_QUESTION_BYTES))
            for number, released in question.ended:
                if (readers := self._recent.pop(number, None) or self._older.pop(number, None)) and released:
                    readers.release()
            if not question.key:
                return
            if data := self._find(question.key):
                self._hand_over(peer, data)
                return
        self._drop(peer)

    def _hand_over(self, peer: socket.socket, data: Shared) -> None:
        self._recent[number := next(self._numbers)] = data.segment.readers
        self._ageing = self._ageing or self._loop.call_later(RELEASE_WAIT_S, self._age)
        socket.send_fds(peer, [_PLACE.pack(data.offset, data.length, number)], [data.segment.export_fd()])

    def _age(self) -> None:
        self._recent, self._older = {}, self._recent
        self._ageing = self._loop.call_later(RELEASE_WAIT_S, self._age) if self._older else None


class HandoverClient:
    """Keeps its connections for the next tensor, since opening one costs more than the handover."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._idle: dict[str, list[socket.socket]] = {}  # by owner
        self._asking: dict[socket.socket, asyncio.Future[Shared | None]] = {}
        self._just_ended: deque[tuple[str, int, bool]] = deque()  # any thread may add to it
        self._ended: dict[str, list[tuple[int, bool]]] = {}  # by owner
        self._flush_due = self._closed = False

    async def receive(self, handle: Handle) -> Shared | None:
        """Map a handle's memory, if its owner is within reach."""
        if (line := self._take_idle(handle.owner) or self._connect(handle.owner)) is None:
            return None
        answer = self._asking[line] = self._loop.create_future()
        timer, shared = self._loop.call_later(PATIENCE_S, _settle, answer, None), None
        try:
            with contextlib.suppress(OSError):
                line.send(_pack(_Question(handle.key, self._take_ended(handle.owner))))
                shared = await answer
        finally:
            timer.cancel()
            del self._asking[line]
            self._hang_up(line) if shared is None else self._put_idle(handle.owner, line)
        return shared

    def close(self) -> None:
        self._closed = True
        while self._idle:
            for line in self._idle.popitem()[1]:
                self._hang_up(line)

    def _note_end(self, owner: str, number: int, released: bool) -> None:
        self._just_ended.append((owner, number, released))
        if not self._flush_due:
            self._flush_due = True
            with contextlib.suppress(RuntimeError):  # a lease may end even after the loop has closed
                self._loop.call_soon_threadsafe(self._loop.call_later, RELEASE_DELAY_S, self._flush)

    def _sort_ended(self) -> None:
        while self._just_ended:
            owner, number, released = self._just_ended.popleft()
            self._ended.setdefault(owner, []).append((number, released))

    def _take_ended(self, owner: str) -> list[tuple[int, bool]]:
        self._sort_ended()
        ended = self._ended.pop(owner, [])
        if len(ended) > MAX_RELEASES:
            ended, self._ended[owner] = ended[:MAX_RELEASES], ended[MAX_RELEASES:]
        return ended

    def _flush(self) -> None:
        self._flush_due = False
        self._sort_ended()
        while self._ended and not self._closed:
            ended = self._take_ended(owner := next(iter(self._ended)))
            if line := self._take_idle(owner) or self._connect(owner):
                with contextlib.suppress(OSError):  # the owner then takes new blocks
                    line.send(_pack(_Question(b"", ended)))
                self._put_idle(owner, line)

    def _put_idle(self, owner: str, line: socket.socket) -> None:
        if len(self._idle.get(owner, ())) < MAX_IDLE:
            self._idle.setdefault(owner, []).append(line)
        else:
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
            _settle(self._asking[line], _read_answer(line, partial(self._note_end, owner)))
        else:  # the owner has gone
            for each in self._idle.pop(owner, ()):
                self._hang_up(each)

    def _hang_up(self, line: socket.socket) -> None:
        self._loop.remove_reader(line.fileno())
        line.close()


def _settle(future: "asyncio.Future[Shared | None]", result: Shared | None) -> None:
    if not future.done():
        future.set_result(result)


def _read_answer(line: socket.socket, on_end: Callable[[int, bool], None]) -> Shared | None:
    with contextlib.suppress(OSError):
        place, fds, _, _ = socket.recv_fds(line, _PLACE.size, 1, socket.MSG_CMSG_CLOEXEC)
        if fds and len(place) == _PLACE.size:
            offset, length, number = _PLACE.unpack(place)
            if offset + length <= os.fstat(fds[0]).st_size:
                return Shared(Segment.received(fds[0], partial(on_end, number)), offset, length)
        for fd in fds:
            os.close(fd)
    return None


def _is_own_user(peer: socket.socket) -> bool:
    """A memfd is filled again with other requests' tensors, so no other user may hold one."""
    _, uid, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(uid == os.geteuid())


def _address(owner: str) -> str:
    return f"\0inferbus.v2.{owner}"
