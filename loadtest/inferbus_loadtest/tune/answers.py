"""Whether a config changes a model's answers, as batching does to one that mixes the rows of a batch."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence

import numpy as np

from inferbus.protocol.arrays import Array
from inferbus.system.errors import InferError
from inferbus_loadtest.perf.target import Outputs

MAX_REQUESTS = 8
LEAST_REQUESTS = 3  # the first runs alone, so a batch needs two more
TOLERANCE = 0.02  # of an output's largest value, since another batch size may round otherwise

Ask = Callable[[], Awaitable[Outputs]]


class Answers:
    def __init__(self, asks: Sequence[Ask], expected: Sequence[Outputs], compared: set[str]) -> None:
        self._asks, self._expected, self.compared = asks, expected, compared

    @classmethod
    async def learn(cls, asks: Iterable[Ask], patience_s: float) -> "Answers":
        """From the current config. An output that already varies there, such as a sampled one, is not compared."""
        taken, expected, enough_at = list[Ask](), list[Outputs](), time.monotonic() + patience_s
        for ask in itertools.islice(itertools.cycle(asks), MAX_REQUESTS):
            if len(taken) >= LEAST_REQUESTS and time.monotonic() > enough_at:
                break
            taken.append(ask)
            expected.append(await _answer(ask))
        answers = cls(taken, expected, {name for outputs in expected for name in outputs})
        answers.compared -= set(await answers.changed())
        return answers

    async def changed(self) -> list[str]:
        """The names of the outputs that differ when the requests are sent together."""
        found = await asyncio.gather(*map(_answer, self._asks))
        return sorted(
            {
                name
                for now, before in zip(found, self._expected, strict=True)
                for name in self.compared & before.keys()
                if now and not (name in now and _alike(now[name], before[name]))
            }
        )


async def _answer(ask: Ask) -> Outputs:
    try:
        return await ask()
    except InferError:  # the measurement counts failures
        return {}


def _alike(now: Array, before: Array) -> bool:
    if now.shape != before.shape or before.dtype.kind in "biuO":
        return np.array_equal(now, before)
    now, before = now.astype(float), before.astype(float)
    largest = np.abs(before[np.isfinite(before)]).max(initial=0)
    return np.allclose(now, before, 0, TOLERANCE * largest, equal_nan=True)
