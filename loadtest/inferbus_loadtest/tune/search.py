"""Which config to try next, and which wins. It does no I/O of its own, and is told the time."""

import asyncio
import contextlib
import itertools
import math
import operator
import random
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

from inferbus.system.errors import SetupError
from inferbus_loadtest.tune.space import BATCH, DELAY, INSTANCES, THREADS, Point, Space
from inferbus_loadtest.tune.trials import Trial, beats

STEP_GAIN = 0.03  # for the search to move
FINAL_GAIN = 0.05  # for a config to be recommended
LEVEL_STEPS = 2  # taken along one setting without a gain
MINOR_SHARE = 0.05  # of the time in an ensemble's steps; a step with less is left alone
SHOTS = 6  # random configs, tried when no step leads higher
FINAL_SHARE = 0.25  # of the time
FINALISTS, ROUNDS = 3, 3

_PAIRS = ((INSTANCES, THREADS), (BATCH, DELAY), (INSTANCES, BATCH))

Try = Callable[[Point, int], Awaitable[Trial]]  # also given the number of callers to begin with


@dataclass(frozen=True)
class Outcome:
    trials: Sequence[Trial]
    original: Trial  # the median of its final rounds, as `best` is
    best: Trial  # the original, if nothing beats it
    rounds: int
    ran_out: bool  # of time, before the search had ended


class _OutOfTimeError(Exception):
    pass


class Search:
    def __init__(self, space: Space, try_point: Try, clock: Callable[[], float], deadline: float) -> None:
        self._space, self._try_point, self._clock, self._deadline = space, try_point, clock, deadline
        self._stop_at = deadline
        self._trials: list[Trial] = []
        self._durations: list[float] = []
        self._best = space.original
        self._random = random.Random(0)

    async def run(self) -> Outcome:
        self._stop_at, spare_s = self._deadline, FINAL_SHARE * (self._deadline - self._clock())
        try:
            await self._measure(self._best, 1)
        except _OutOfTimeError:
            raise SetupError("the time ran out before the current config was measured; raise --time-budget") from None
        self._stop_at, ran_out = self._deadline - spare_s, False
        try:
            while (
                await self._walk() or await self._first_gain(self._diagonals()) or await self._first_gain(self._shots())
            ):
                await self._measure(self._best)  # again, or one lucky trial could block every later move
                self._best = max((trial.point for trial in self._trials), key=self._score)
        except _OutOfTimeError:
            ran_out = True
        self._stop_at = self._deadline
        return await self._final(ran_out)

    async def _walk(self) -> bool:
        """Moves along each setting in turn, for as long as that is not clearly worse."""
        began_at = self._best
        for index in self._worthwhile():
            for direction in (1, -1):
                level_steps = 0
                for value in self._space.knobs[index].beyond(self._best[index], direction):
                    if not self._can_differ(point := self._space.moved(self._best, {index: value})):
                        continue
                    level_steps = 0 if await self._gains(point) else level_steps + 1
                    if level_steps >= LEVEL_STEPS or beats(self._score(self._best), self._score(point), 3 * STEP_GAIN):
                        break
        return self._best != began_at

    def _diagonals(self) -> Iterator[Point]:
        """Steps in two settings that act on each other."""
        knobs = self._space.knobs
        for a, b in itertools.permutations(self._worthwhile(), 2):
            if knobs[a].model == knobs[b].model and (knobs[a].name, knobs[b].name) in _PAIRS:
                near = [[v for way in (1, -1) for v in knobs[i].beyond(self._best[i], way)[:1]] for i in (a, b)]
                yield from (self._space.moved(self._best, {a: x, b: y}) for x, y in itertools.product(*near))

    def _shots(self) -> Iterator[Point]:
        for _ in range(SHOTS):
            values = {index: self._random.choice(self._space.knobs[index].values) for index in self._worthwhile()}
            yield self._space.moved(self._best, values)

    async def _first_gain(self, points: Iterator[Point]) -> bool:
        for point in points:
            if self._can_differ(point) and await self._gains(point):
                return True
        return False

    async def _gains(self, point: Point) -> bool:
        if not self._trials_of(point):
            await self._measure(point)
        if gained := beats(self._score(point), self._score(self._best), STEP_GAIN):
            self._best = point
        return gained

    def _worthwhile(self) -> list[int]:
        """The knobs' indexes, those of the slowest step first."""
        spent = defaultdict[str, float](float)
        for run in self._trials_of(self._best)[-1].runs[-1:]:
            for stage in run.stages:
                spent[stage.model] += (stage.queue_ms or 0) + stage.compute_ms
        knobs, least = self._space.knobs, MINOR_SHARE * sum(spent.values())
        models = {knob.model for knob in knobs}
        major = {model for model in models if model not in spent or spent[model] >= least} or models
        return sorted((i for i, knob in enumerate(knobs) if knob.model in major), key=lambda i: -spent[knobs[i].model])

    def _can_differ(self, point: Point) -> bool:
        """Two batch sizes that the callers cannot fill are the same."""
        runs = self._trials_of(self._best)[-1].runs
        rows = max((run.batch_size * (run.concurrency or 1) for run in runs), default=math.inf)
        return any(
            new != old and not (knob.name == BATCH and min(new, old) > rows)
            for knob, new, old in zip(self._space.knobs, point, self._best, strict=True)
        )

    async def _final(self, ran_out: bool) -> Outcome:
        """The highest of many noisy scores is partly luck, so the leaders are measured afresh, in alternation."""
        original, searched = self._space.original, len(self._trials)
        ranked = sorted(dict.fromkeys(trial.point for trial in self._trials), key=self._score, reverse=True)
        affordable = (self._deadline - self._clock()) / max(self._trial_s(), 1e-3) / ROUNDS - 1
        leaders = [point for point in ranked if point != original and self._score(point) > -math.inf]
        leaders = leaders[: int(max(1, min(FINALISTS, affordable)))]
        rounds: list[dict[Point, Trial]] = []
        with contextlib.suppress(_OutOfTimeError):
            while leaders and len(rounds) < ROUNDS:
                order = [original, *leaders][:: -1 if len(rounds) % 2 else 1]
                rounds.append({point: await self._measure(point) for point in order})
        earlier = self._trials[:searched]
        results = rounds or [{p: _median([t for t in earlier if t.point == p]) for p in (original, *leaders)}]
        medians = {point: _median([each[point] for each in results]) for point in (original, *leaders)}
        winners = [
            point
            for point in leaders
            if beats(medians[point].score, medians[original].score, FINAL_GAIN)
            and all(each[point].score > each[original].score for each in results)
        ]
        winners.sort(key=lambda point: medians[point].score, reverse=True)
        level = [point for point in winners if not beats(medians[winners[0]].score, medians[point].score, STEP_GAIN)]
        best = min(level, key=lambda point: sum(map(operator.ne, point, original)), default=original)  # least changed
        return Outcome(self._trials, medians[original], medians[best], len(rounds), ran_out)

    async def _measure(self, point: Point, callers: int = 0) -> Trial:
        began_at = self._clock()
        if began_at + self._trial_s() > self._stop_at:
            raise _OutOfTimeError
        if not callers:
            run = (self._trials_of(point) or self._trials_of(self._best))[-1].best_run
            callers = (run and run.concurrency) or 1
        try:
            async with asyncio.timeout(self._stop_at - began_at):
                self._trials.append(trial := await self._try_point(point, callers))
        except TimeoutError:
            raise _OutOfTimeError from None
        self._durations.append(self._clock() - began_at)
        return trial

    def _trial_s(self) -> float:
        return statistics.median(self._durations) if self._durations else 0

    def _trials_of(self, point: Point) -> list[Trial]:
        return [trial for trial in self._trials if trial.point == point]

    def _score(self, point: Point) -> float:
        return _median(self._trials_of(point)).score


def _median(trials: Sequence[Trial]) -> Trial:
    return sorted(trials, key=lambda trial: trial.score)[(len(trials) - 1) // 2]
