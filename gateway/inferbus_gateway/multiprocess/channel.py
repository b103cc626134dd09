"""Messages, and the descriptors that go with them, between a coordinator and one process."""

import array
import asyncio
import itertools
import logging
import os
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from io import FileIO

import msgspec

from inferbus.system import tasks
from inferbus.system.errors import Code, InferError
from inferbus_gateway.multiprocess.messages import Answer, AnyMessage

log = logging.getLogger(__name__)

MAX_UNSENT_BYTES = 64 * 2**20
KIND = socket.SOCK_SEQPACKET

_PIECE_BYTES = 32 * 1024  # a packet must fit the socket's buffer
_MORE, _LAST = b"+", b"."
_DECODER = msgspec.msgpack.Decoder(tuple[int, AnyMessage])  # the number of a question, or 0 if it needs no answer

Handler = Callable[[AnyMessage, FileIO | None], Awaitable[Answer | None]]


class ClosedError(InferError):
    def __init__(self) -> None:
        super().__init__(Code.UNAVAILABLE, "a process of this gateway has ended; retry")


class Channel:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self.closed = asyncio.Event()
        self._socket = end
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._asked: dict[int, asyncio.Future[Answer | None]] = {}
        self._unsent = deque[tuple[bytes, FileIO | None]]()
        self._unsent_bytes = 0
        self._received = bytearray()

    @property
    def is_behind(self) -> bool:
        return bool(self._unsent)

    def start(self, handle: Handler) -> None:
        """Each message is handled in a task of its own. They begin in order."""
        self._loop.add_reader(self._socket.fileno(), self._read, handle)

    def tell(self, message: AnyMessage, descriptor: int | None = None) -> None:
        if self._unsent_bytes > MAX_UNSENT_BYTES:
            log.warning("another process of this gateway is behind, and is not told of %s", type(message).__name__)
        else:
            self._send(0, message, descriptor)

    async def ask(self, message: AnyMessage, descriptor: int | None = None) -> Answer:
        """Raises the `InferError` of the other end's handler, or `ClosedError`."""
        if self.closed.is_set():
            raise ClosedError
        answered = self._asked[number := next(self._numbers)] = self._loop.create_future()
        try:
            self._send(number, message, descriptor)
            answer: Answer | None = await answered
        finally:
            del self._asked[number]
        if answer is None:
            raise ClosedError
        if answer.failure:
            raise InferError(*answer.failure)
        return answer

    def close(self) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self._loop.remove_reader(self._socket.fileno())
            self._forget_unsent()
            self._socket.close()
            for number in self._asked:
                self._settle(number, None)

    def _send(self, number: int, message: AnyMessage, descriptor: int | None = None) -> None:
        if self.closed.is_set():
            return
        data, was_behind = msgspec.msgpack.encode((number, message)), self.is_behind
        file = None if descriptor is None else FileIO(os.dup(descriptor))
        *first, last = (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
        self._unsent += [*((_MORE + piece, None) for piece in first), (_LAST + last, file)]
        self._unsent_bytes += len(data)
        if not was_behind:
            self._write()

    def _write(self) -> None:
        try:
            while self._unsent:
                packet, file = self._unsent[0]
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file.fileno()]))] if file else []
                self._socket.sendmsg([packet], rights)
                self._unsent.popleft()
                self._unsent_bytes -= len(packet) - len(_LAST)
                if file:
                    file.close()
        except BlockingIOError:
            self._loop.add_writer(self._socket.fileno(), self._write)
            return
        except OSError:
            self._socket.shutdown(socket.SHUT_RDWR)  # what has arrived is still read, and then it closes
        self._forget_unsent()

    def _forget_unsent(self) -> None:
        self._loop.remove_writer(self._socket.fileno())
        self._unsent.clear()
        self._unsent_bytes = 0

    def _read(self, handle: Handler) -> None:
        while True:
            try:
                packet, descriptors, _, _ = socket.recv_fds(self._socket, len(_LAST) + _PIECE_BYTES, 1)
            except BlockingIOError:
                return
            except ConnectionResetError:  # said once, ahead of what the other end sent before it closed
                continue
            if not packet:
                self.close()
                return
            self._received += packet[len(_LAST) :]
            if packet.startswith(_LAST):
                (number, message), self._received = _DECODER.decode(self._received), bytearray()
                if isinstance(message, Answer):
                    self._settle(number, message)
                else:
                    file = FileIO(descriptors[0], "r+") if descriptors else None
                    tasks.spawn(self._answer(number, handle(message, file)))

    def _settle(self, number: int, answer: Answer | None) -> None:
        if (answered := self._asked.get(number)) and not answered.done():
            answered.set_result(answer)

    async def _answer(self, number: int, handling: Awaitable[Answer | None]) -> None:
        answer = Answer(failure=(Code.INTERNAL, "a process of this gateway failed; see the server's log"))
        try:
            answer = await handling or Answer()
        except InferError as error:
            answer = Answer(failure=(error.code, error.message))
        finally:
            if number:
                self._send(number, answer)
