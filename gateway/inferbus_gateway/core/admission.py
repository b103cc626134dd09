"""Bounds the bytes and requests that wait, and refuses the rest at once. No I/O, and it is given its clock.

A queue that is longer than its callers' patience does only useless work: each request is given up just as its turn
comes. So once answers have dwindled and most callers give up, a model is sent only what it can answer in half the time
that they waited.
"""

from collections.abc import Callable
from functools import partial

from inferbus.system.errors import Code, InferError, quoted
from inferbus.transfer.pool import SHARE_FROM_BYTES

Holder = tuple[str, str]  # a client, and the model that it calls; no model for a request that is still being read

_OPEN_FRACTION = 0.75
_HOLDERS_PART = 8  # past the open fraction, a holder may have an eighth of what is free
_FIRST_REQUESTS_PART = 2  # or half of it, for a single request

ROUND_S = 0.5
ROUND_OUTCOMES = 8
WASTED_ROUNDS = 4  # in a row, before anything is shed; a single burst of give-ups needs no cure
CALM_S = 2.0
MIN_LIMIT = 4
REQUEST_BYTES = 4096  # what the server's own objects take for each request
NATS_COPIES = 4  # what a request that travels inside its message takes here and in the broker, over its own size
_CAPACITY_DECAY = 0.8
_SPARE_PART = 8  # a queue that is full of others' bytes takes an eighth more from clients that have little in it


class Budget:
    """The bytes of all the requests in a process, from their first byte to their answer.

    Three quarters of it go to whoever comes first. The rest is kept for those who hold little, so a flood is refused
    while other models and clients still find room.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.held_bytes: dict[Holder, int] = {}
        self._open_bytes = int(limit_bytes * _OPEN_FRACTION)

    def take(self, holder: Holder, size: int, taken: int = 0) -> None:
        """`taken` is what the same request has already. A request that is alone is never refused."""
        held, used = self.held_bytes.get(holder, 0), self.used_bytes + size
        if used > self._open_bytes and self.used_bytes > taken:
            # What a lone request took beyond the open part is not at the cost of what is kept for others.
            others = (each for key, each in self.held_bytes.items() if key != holder)
            free = self.limit_bytes - self.used_bytes + taken + max(0, max(others, default=0) - self._open_bytes)
            if held + size > free // (_HOLDERS_PART if held > taken else _FIRST_REQUESTS_PART):
                raise self._refusal(holder, held, size)
        self.used_bytes, self.held_bytes[holder] = used, held + size

    def give_back(self, holder: Holder, size: int) -> None:
        self.used_bytes -= size
        if left := self.held_bytes[holder] - size:
            self.held_bytes[holder] = left
        else:
            del self.held_bytes[holder]

    def _refusal(self, holder: Holder, held: int, size: int) -> InferError:
        where = f"for model {quoted(holder[1])}" if holder[1] else "on their way here"
        return InferError(
            Code.UNAVAILABLE,
            f"the server has no room for {size} more bytes: requests hold {self.used_bytes}, of which {held} are this "
            f"client's {where}, and --max-total-queued-bytes is {self.limit_bytes}; retry later, or add workers",
        )


class Reservation:
    """What one request holds until it is queued."""

    __slots__ = ("_budget", "_holder", "size")

    def __init__(self, budget: Budget, client: str) -> None:
        self._budget = budget
        self._holder = client, ""
        self.size = 0

    def resize(self, size: int) -> None:
        """Only growing can raise."""
        if size > self.size:
            self._budget.take(self._holder, size - self.size, self.size)
        elif size < self.size:
            self._budget.give_back(self._holder, self.size - size)
        self.size = size


class Admission:
    def __init__(
        self, max_requests: int, max_bytes: int, budget: Budget, clock: Callable[[], float], copies: int = 1
    ) -> None:
        self._budget = budget
        self._copies = copies
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self._clock = clock
        self._loads: dict[str, _Load] = {}

    def enter(self, model: str, size: int, client: str) -> Callable[[bool], None]:
        """Give what to call when the request ends, with whether its caller had an answer."""
        now, holder = self._clock(), (client, model)
        load = self._loads.get(model) or self._loads.setdefault(model, _Load(self._budget, self._clock))
        if not load.requests and now - load.left_at > CALM_S:
            load.start_afresh(now)
        if load.requests >= self._max_requests:
            raise _full(model, f"{load.requests} requests, the limit of --max-queued-requests")
        if load.requests and load.size + size > self._max_bytes and not self._fits_in_spare(load, holder, size):
            raise _full(model, f"{load.size} bytes, and --max-queued-bytes is {self._max_bytes}")
        if load.patience_s and load.requests >= max(MIN_LIMIT, load.capacity * load.patience_s / 2):
            load.troubled_at = now
            raise _full(model, f"{load.requests} requests, and its callers give up after {load.patience_s:.2g} s")
        held = REQUEST_BYTES + (size * self._copies if size < SHARE_FROM_BYTES else size)
        self._budget.take(holder, held)
        load.requests += 1
        load.size += size
        return partial(load.leave, holder, held, size, now)

    def _fits_in_spare(self, load: "_Load", holder: Holder, size: int) -> bool:
        spare = self._max_bytes // _SPARE_PART
        return (
            load.size + size <= self._max_bytes + spare and self._budget.held_bytes.get(holder, 0) + size <= spare // 2
        )


class _Load:
    def __init__(self, budget: Budget, clock: Callable[[], float]) -> None:
        self._budget = budget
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

    def leave(self, holder: Holder, held: int, size: int, entered_at: float, answered: bool) -> None:
        now = self.left_at = self._clock()
        self.requests -= 1
        self.size -= size
        self._budget.give_back(holder, held)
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
