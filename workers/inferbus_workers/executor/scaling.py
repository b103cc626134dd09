"""When a model gains or loses an instance. No I/O, and it is told the time."""

from collections import deque

GROW_AFTER_S = 1.0
_SHRINK_AT = 0.6  # how busy one instance fewer may be; the gap to 1 keeps the count from swinging


class Scaling:
    def __init__(self, least: int, most: int, shrink_after_s: float) -> None:
        self._least = least
        self._most = most
        self._shrink_after_s = shrink_after_s
        self._backed_up_since: float | None = None
        self._busy: deque[tuple[float, int]] = deque()
        self._busy_sum = 0

    def step(self, now: float, count: int, busy: int, waiting: int) -> int:
        """1 to add an instance, -1 to end one, or 0."""
        if not (waiting and busy == count):  # beside an idle instance, requests wait for something else
            self._backed_up_since = None
        elif self._backed_up_since is None:
            self._backed_up_since = now
        if self._backed_up_since is not None and now - self._backed_up_since >= GROW_AFTER_S and count < self._most:
            self._backed_up_since, self._busy_sum = None, 0
            self._busy.clear()
            return 1
        self._busy.append((now, busy))
        self._busy_sum += busy
        if now - self._busy[0][0] < self._shrink_after_s:
            return 0
        mean_busy = self._busy_sum / len(self._busy)
        self._busy_sum -= self._busy.popleft()[1]
        return -1 if count > max(self._least, busy) and mean_busy <= _SHRINK_AT * (count - 1) else 0
