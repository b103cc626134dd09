"""An instance's end of its line to the worker."""

import socket
import threading
from collections import deque
from collections.abc import Sequence

from inferbus.memory.segments import Segment
from inferbus_workers.instance.frames import Cancel, Frame, Release, Stop, pack_frame, split_frames

_READ_BYTES = 256 * 1024


class Line:
    def __init__(self, frames_fd: int, fds_fd: int) -> None:
        self._frames = socket.socket(fileno=frames_fd)
        self._fds = socket.socket(fileno=fds_fd)
        self._frames.set_inheritable(False)
        self._fds.set_inheritable(False)
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._buffer = bytearray()
        self._orders: deque[tuple[Frame, list[int]]] = deque()
        self._cancelled: set[int] = set()
        self._lent: dict[int, Segment] = {}  # outputs that the worker has yet to release
        self.next_lease = 0
        self._reading = threading.Lock()  # a model's own threads may ask about cancellation

    def next_order(self) -> tuple[Frame, list[int]]:
        with self._reading:
            while not self._orders:
                self._read(0)
            return self._orders.popleft()

    def is_cancelled(self, index: int) -> bool:
        if self._reading.acquire(blocking=False):
            try:
                self._read(socket.MSG_DONTWAIT)
            except BlockingIOError:
                pass
            finally:
                self._reading.release()
        return index in self._cancelled

    def send(self, frame: Frame, segments: Sequence[Segment] = ()) -> None:
        for segment in segments:
            self._lent[self.next_lease] = segment
            self.next_lease += 1
        self._frames.sendall(pack_frame(frame, segments, self._fds))

    def _read(self, flags: int) -> None:
        count = self._frames.recv_into(self._scratch, 0, flags)
        if not count:
            self._orders.append((Stop(), []))
        self._buffer += self._scratch[:count]
        for frame, fds in split_frames(self._buffer, self._fds):
            if isinstance(frame, Cancel):
                self._cancelled.add(frame.index)
            elif isinstance(frame, Release):
                self._lent.pop(frame.lease).reusable = frame.reusable
            else:
                self._cancelled.clear()
                self._orders.append((frame, fds))
