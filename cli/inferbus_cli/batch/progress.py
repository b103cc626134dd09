"""How far a run is, on standard error: one line that changes on a terminal, and a line now and then in a log."""

import sys
import threading
import time
from collections import deque
from typing import Self

MAX_REPORTED = 100
RATE_OVER_S = 30


class Progress:
    def __init__(self, total: int, done: int, failed: int, quiet: bool) -> None:
        self.done, self.failed = done, failed
        self._total, self._quiet, self._reported = total, quiet, 0
        self._on_terminal = sys.stderr.isatty()
        self._samples = deque([(time.monotonic(), done)])
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._keep_showing, daemon=True)  # so that a stall shows too

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()
        self._show("", ending="")

    def report(self, problem: str) -> None:
        self.failed += 1
        self._reported += 1
        if self._reported <= MAX_REPORTED:
            first_line = problem.partition("\n")[0]
            self._show(first_line if first_line.isprintable() else repr(first_line))
        elif self._reported == MAX_REPORTED + 1:
            self._show("more rows have failed; their errors are only in the output")

    def status(self, now: float) -> str:
        samples = self._samples
        samples.append((now, self.done))
        while len(samples) > 2 and now - samples[1][0] > RATE_OVER_S:
            samples.popleft()
        rate = (self.done - samples[0][1]) / (now - samples[0][0])
        left = "waiting"
        if rate:
            left = f"{rate:,.{0 if rate >= 10 else 1}f} rows/s, {duration((self._total - self.done) / rate)} left"
        failed = f", {self.failed:,} failed" if self.failed else ""
        return f"{self.done:,} of {self._total:,} rows ({self.done * 100 // max(1, self._total)}%){failed}, {left}"

    def _keep_showing(self) -> None:
        pause_s = 0.5 if self._on_terminal else 2.0
        while not self._over.wait(pause_s) and not self._quiet:
            self._show(self.status(time.monotonic()), ending="" if self._on_terminal else "\n")
            pause_s = pause_s if self._on_terminal else min(pause_s * 2, 30)

    def _show(self, text: str, ending: str = "\n") -> None:
        sys.stderr.write(("\r\x1b[K" if self._on_terminal else "") + text + ending)
        sys.stderr.flush()


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
