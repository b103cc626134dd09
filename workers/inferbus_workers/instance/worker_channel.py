"""An instance's end of its channel to the worker.

Any of a model's threads may wait on it. Whichever comes first reads for all, so a batch needs no hop between threads.
"""

import itertools
import math
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from inferbus.protocol.segments import Segment
from inferbus.system import logs
from inferbus.system.errors import Code
from inferbus_workers.instance import frames
from inferbus_workers.instance.frames import Answer, Failure, Frame

_READ_BYTES = 256 * 1024
_ABANDONED = Failure(Code.CANCELLED, "the call was cancelled")


class WorkerChannel:
    def __init__(self, frames_fd: int, fds_fd: int) -> None:
        self.credits: dict[int, int] = {}  # of each request that may outlive its batch
        self.crowded = False
        self._frames = socket.socket(fileno=frames_fd)
        self._fds = socket.socket(fileno=fds_fd)
        self._frames.set_inheritable(False)
        self._fds.set_inheritable(False)
        self._readable = select.poll()
        self._readable.register(self._frames, select.POLLIN)
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._buffer = bytearray()
        self._orders: deque[tuple[Frame, list[int]]] = deque()
        self._answers: dict[int, deque[Answer]] = {}
        self._calls = itertools.count()
        self.cancelled: set[int] = set()
        self._lent: dict[int, Segment] = {}  # outputs that the worker has yet to release
        self._next_lease = 0
        self._lock = threading.Lock()
        self._read_ended = threading.Condition(self._lock)
        self._others_wait = 0
        self._reading = self._closed = False
        self._sending = threading.RLock()  # the garbage collector may end a stream while it is held

    def close(self) -> None:
        self._frames.close()
        self._fds.close()

    def next_order(self) -> tuple[Frame, list[int]]:
        self.wait_until(self._orders.__len__)
        return self._orders.popleft() if self._orders else (frames.Stop(), [])

    def open_call(self) -> int:
        call = next(self._calls)
        self._answers[call] = deque()
        return call

    def next_answer(self, call: int) -> Answer:
        if (answers := self._answers.get(call)) is None:
            return Answer(call, failure=_ABANDONED)
        self.wait_until(answers.__len__)
        answer = (
            answers.popleft() if answers else Answer(call, failure=Failure(Code.UNAVAILABLE, "the worker has gone"))
        )
        if answer.final:
            self._answers.pop(call, None)
        return answer

    def abandon_call(self, call: int) -> None:
        if (answers := self._answers.pop(call, None)) is not None:
            answers.append(Answer(call, failure=_ABANDONED))  # for a thread that waits; the worker's answer wakes it
            self.send(frames.Abandon(call))

    def open_stream(self, number: int) -> None:
        self.credits[number] = 0

    def close_stream(self, number: int) -> None:
        self.credits.pop(number, None)

    def cancel(self, number: int) -> None:
        self.cancelled.add(number)

    def is_cancelled(self, number: int) -> bool:
        with self._lock:
            try:
                while not (self._reading or self._closed):
                    self._digest(self._frames.recv_into(self._scratch, 0, socket.MSG_DONTWAIT))
            except BlockingIOError:
                pass
        return number in self.cancelled

    def send(self, frame: Frame, segments: Sequence[Segment] = ()) -> None:
        with self._sending:
            for segment in segments:
                self._lent[self._next_lease] = segment
                self._next_lease += 1
            self._frames.sendall(frames.pack_frame(frame, segments, self._fds))

    def wait_until(self, arrived: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Say whether it came in time."""
        give_up_at = None if timeout_s is None else time.monotonic() + timeout_s
        with self._lock:
            while not (arrived() or self._closed):
                if give_up_at is not None and (timeout_s := give_up_at - time.monotonic()) <= 0:
                    return False
                if self._reading:
                    self._others_wait += 1
                    self._read_ended.wait(timeout_s)
                    self._others_wait -= 1
                    continue
                self._reading = True
                self._lock.release()
                try:
                    readable = timeout_s is None or self._readable.poll(math.ceil(timeout_s * 1000))
                    count = self._frames.recv_into(self._scratch) if readable else 0
                finally:
                    self._lock.acquire()
                    self._reading = False
                    if self._others_wait:
                        self._read_ended.notify_all()
                if readable:
                    self._digest(count)
        return True

    def _release(self, segment: Segment, unread: bool) -> None:
        if unread:
            segment.readers.release()

    def _digest(self, count: int) -> None:
        self._closed = not count
        for frame, fds in frames.split_frames(self._buffer, self._scratch[:count], self._fds):
            if type(frame) is frames.Execute:
                if self.cancelled:
                    self.cancelled &= set(self.credits)
                self.crowded = len(frame.requests) > 1
                self._orders.append((frame, fds))
            elif isinstance(frame, frames.Cancel):
                self.cancelled.add(frame.number)
            elif isinstance(frame, frames.Credit):
                if frame.number in self.credits:
                    self.credits[frame.number] = frame.taken
            elif isinstance(frame, frames.Crowded):
                self.crowded = True
            elif isinstance(frame, frames.Release):
                self._release(self._lent.pop(frame.lease), frame.unread)
            elif isinstance(frame, Answer):
                frames.resolve_references(frame.outputs, [Segment.received(fd) for fd in fds])
                self._answers.get(frame.call, deque()).append(frame)
            elif isinstance(frame, frames.Configure):
                logs.apply(frame.settings)
            else:
                self._orders.append((frame, fds))
