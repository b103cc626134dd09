"""How much to put in a request, and how much to have unanswered. No I/O, and it is told the time.

Amounts are weights, in bytes of input, since a long text costs more than a short one.
"""

import math

MIN_REQUESTS = 4  # unanswered, however slow the model: enough to keep the steps of an ensemble busy
MAX_REQUEST_BYTES = 8 * 2**20
MAX_BLOCK_ROWS = 1024
BLOCK_WORTH_S = 3.0
MEASURE_S = 0.1
SPARE_S = 0.25  # of queued work, which covers this process's own pauses
_FREE_GROWTH = 1.5  # where even the quickest batch is over the target, a request may take this much longer
_NEAR_LIMIT = 1.25
_FORGETTING = 1.002  # for each answer, so that one slow batch does not cap requests for ever


class Pace:
    """The window holds what the fleet answers in a little over two round trips.

    While workers are idle, that is more than was sent, so it grows. Once they are busy, it stays in step with them.
    """

    def __init__(self, target_s: float, now: float) -> None:
        self.request_weight = 0.0  # a request always has one row
        self.window_weight = 0.0
        self.block_rows = MIN_REQUESTS  # read and sorted together
        self._target_s = target_s
        self._quickest_trip_s = self._quickest_compute_s = math.inf
        self._compute_s = 0.0
        self._too_heavy = math.inf
        self._since = now
        self._rows = self._weight = 0

    def answered(self, rows: int, weight: int, trip_s: float, compute_s: float, now: float) -> None:
        self._quickest_trip_s = min(self._quickest_trip_s, trip_s)
        if compute_s:  # an answer from a cache says nothing of the model
            self._resize_requests(weight, compute_s)
        self._rows += rows
        self._weight += weight
        elapsed_s, round_s = now - self._since, self._quickest_trip_s + self._compute_s
        if elapsed_s >= max(MEASURE_S, round_s):  # any less would see only one batch's burst of answers
            self.window_weight = self._weight / elapsed_s * (2 * round_s + SPARE_S)
            self.block_rows = max(MIN_REQUESTS, min(MAX_BLOCK_ROWS, int(self._rows / elapsed_s * BLOCK_WORTH_S)))
            self._since, self._rows, self._weight = now, 0, 0

    def back_off(self) -> None:
        self.window_weight /= 2

    def _resize_requests(self, weight: int, compute_s: float) -> None:
        self._compute_s += (compute_s - self._compute_s) / 4
        self._quickest_compute_s = min(self._quickest_compute_s, compute_s)
        limit_s = max(self._target_s, self._quickest_compute_s * _FREE_GROWTH)
        fitting = min(weight * limit_s / compute_s, MAX_REQUEST_BYTES)
        self._too_heavy *= _FORGETTING
        if compute_s > limit_s:
            self._too_heavy = min(self._too_heavy, weight / _FREE_GROWTH)
            self.request_weight = max(self.request_weight / 2, min(self.request_weight, fitting))
        else:  # where a batch's cost is mostly fixed, only trying shows that more rows are almost free
            untried = weight * 2 < min(self._too_heavy, MAX_REQUEST_BYTES) and compute_s < limit_s / _NEAR_LIMIT
            self.request_weight = max(self.request_weight, weight * 2 if untried else min(weight * 2, fitting))
