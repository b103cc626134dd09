"""Runs like jobs back to back at the end of a loop turn.

Python between system calls runs on cold caches, and each lone write has to wake its reader again.
"""

import asyncio
import logging
from collections.abc import Callable

log = logging.getLogger(__name__)

Job = Callable[[], None]


class DeferredCalls:
    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._is_quiet = False  # the last turn had one job
        self._loop: asyncio.AbstractEventLoop | None = None  # asking for it costs a system call

    def add(self, job: Job) -> None:
        if not self._jobs:
            self._run_soon()
        self._jobs.append(job)

    def hurry(self, job: Job) -> None:
        """As `add`, but while jobs come singly, the first of a turn runs at once."""
        if self._jobs:
            self._jobs.append(job)
        elif self._is_quiet:
            self._jobs.append(_done)
            try:
                job()
            except Exception:
                log.exception("serving a connection failed")
            self._run_soon()
        else:
            self.add(job)

    def run(self) -> None:
        jobs, self._jobs = self._jobs, []
        self._is_quiet = len(jobs) == 1
        for job in jobs:
            try:
                job()
            except Exception:  # the other jobs belong to other clients
                log.exception("serving a connection failed")

    def _run_soon(self) -> None:
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
        self._loop.call_soon(self.run)


def _done() -> None:
    """Keeps the place of a job that has run."""
