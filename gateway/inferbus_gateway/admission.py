"""Bounds what each model has unanswered, and refuses the rest at once. No I/O, and it is handed its clock.

A queue that is longer than its callers' patience does only useless work: each request is given up just as its turn
comes. So once answers have dwindled and most callers give up, a model is sent only what it can answer in half the time
that they waited.
"""

from collections.abc import Callable
from functools import partial

from inferbus.errors import Code, InferError, quoted

ROUND_S = 0.5
ROUND_OUTCOMES = 8
WASTED_ROUNDS = 4  # in a row, before anything is shed; a single burst of give-ups needs no cure
CALM_S = 2.0
MIN_LIMIT = 4
_CAPACITY_DECAY = 0.8


class Admission:
    def __init__(self, max_requests: int, max_bytes: int, clock: Callable[[], float]) -> None:
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self._clock = clock
        self._loads: dict[str, _Load] = {}

    def enter(self, model: str, size: int) -> Callable[[bool], None]:
        """Give what to call when the request ends, with whether its caller had an answer."""
        now = self._clock()
        load = self._loads.get(model) or self._loads.setdefault(model, _Load(self._clock))
        if not load.requests and now - load.left_at > CALM_S:
            load.start_afresh(now)
        if load.requests >= self._max_requests:
            raise _full(model, f"{load.requests} requests, the limit of --max-queued-requests")
        if load.requests and load.size + size > self._max_bytes:
            raise _full(model, f"{load.size} bytes, and --max-queued-bytes is {self._max_bytes}")
        if load.patience_s and load.requests >= max(MIN_LIMIT, load.capacity * load.patience_s / 2):
            load.troubled_at = now
            raise _full(model, f"{load.requests} requests, and its callers give up after {load.patience_s:.2g} s")
        load.requests += 1
        load.size += size
        return partial(load.leave, size, now)


class _Load:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.requests = self.size = 0
        self._clock = clock
        self.start_afresh(clock())

    def start_afresh(self, now: float) -> None:
        self.capacity = 0.0  # answers a second
        self._usual_capacity = 0.0  # before the rounds that are being wasted
        self.patience_s = 0.0  # none unless load is being shed
        self.left_at = self.troubled_at = self._began_at = now
        self._answered = self._gave_up = self._wasted_rounds = 0
        self._waited_s = 0.0

    def leave(self, size: int, entered_at: float, answered: bool) -> None:
        now = self.left_at = self._clock()
        self.requests -= 1
        self.size -= size
        if answered:
            self._answered += 1
        else:
            self._gave_up += 1
            self._waited_s += now - entered_at
        if now - self._began_at >= ROUND_S and self._answered + self._gave_up >= ROUND_OUTCOMES:
            self._end_round(now)

    def _end_round(self, now: float) -> None:
        rate = self._answered / (now - self._began_at)
        self.capacity = max(rate, self.capacity * _CAPACITY_DECAY)
        # While the others are answered as usual, callers who allow too little time harm only themselves.
        if self._gave_up > self._answered and (self.patience_s or rate <= self._usual_capacity / 2):
            self._wasted_rounds += 1
        else:
            self._wasted_rounds, self._usual_capacity = 0, self.capacity
        if self._wasted_rounds >= WASTED_ROUNDS:
            self.patience_s, self.troubled_at = self._waited_s / self._gave_up, now
        elif now - self.troubled_at > CALM_S:
            self.patience_s = 0
        self._began_at, self._answered, self._gave_up, self._waited_s = now, 0, 0, 0


def _full(model: str, what: str) -> InferError:
    problem = f"the queue of model {quoted(model)} is full: it holds {what}"
    return InferError(Code.UNAVAILABLE, f"{problem}; retry later, or add workers")
