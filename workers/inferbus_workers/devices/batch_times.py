"""How long a model's batches take, learnt from those that have run. No I/O."""

import math

_KEPT = 0.95  # of the weight of the older batches, at each new one
_MIN_VARIANCE = 0.01  # of their rows, to tell the fixed cost from the cost of a row
_MAX_GROWTH = 2  # a batch is trusted to fit only up to this many times the largest so far


class BatchTimes:
    """A fixed cost and a cost for each row, fitted by least squares, with recent batches weighing most."""

    def __init__(self) -> None:
        self._weight = self._rows = self._seconds = self._rows_squared = self._rows_by_seconds = 0.0
        self.batches = self._largest = 0
        # Kept while the batches are all of one size. With none, the time is taken to grow in step with the rows.
        self._fixed_in_rows: float | None = None

    def observe(self, rows: int, seconds: float) -> None:
        self.batches += 1
        self._weight = self._weight * _KEPT + 1
        self._rows = self._rows * _KEPT + rows
        self._seconds = self._seconds * _KEPT + seconds
        self._rows_squared = self._rows_squared * _KEPT + rows * rows
        self._rows_by_seconds = self._rows_by_seconds * _KEPT + rows * seconds
        if rows > self._largest:
            self._largest = rows

    def seconds_for(self, rows: int) -> float | None:
        """None until a batch has run."""
        if not self._weight:
            return None
        fixed_s, row_s = self._fit()
        return fixed_s + row_s * rows

    def rows_within(self, budget_s: float, most: int) -> int:
        """The largest batch that is expected to take no longer: from 1, even if that is too slow, up to `most`."""
        if not self._weight:
            return 1
        fixed_s, row_s = self._fit()
        most = min(most, _MAX_GROWTH * self._largest)
        if fixed_s + row_s * most <= budget_s:
            return max(1, most)
        rows = math.floor((budget_s - fixed_s) / row_s + 1e-6) if row_s else 1
        if self._fixed_in_rows is None and rows >= self._largest:
            rows = min(max(rows, self._largest + 1), most)  # only another size can show that more rows are cheap
        return max(1, rows)

    def _fit(self) -> tuple[float, float]:
        rows, seconds = self._rows / self._weight, self._seconds / self._weight
        if (variance := self._rows_squared / self._weight - rows * rows) >= _MIN_VARIANCE:
            slope = (self._rows_by_seconds / self._weight - rows * seconds) / variance
            self._fixed_in_rows = max(0, seconds / slope - rows) if slope > 0 else math.inf
        row_s = seconds / (rows + (self._fixed_in_rows or 0))
        return seconds - row_s * rows, row_s
