"""A server made of arithmetic, for the tuner to search. Each run moves a fake clock."""

import math
import random

from inferbus_loadtest.perf.breakdown import Stage
from inferbus_loadtest.perf.runs import Run
from inferbus_loadtest.tune.search import Search
from inferbus_loadtest.tune.space import space_for
from inferbus_loadtest.tune.trials import Trial, climb

CORES = 8
RUN_S = 2


def served(count=1, batching=None, **fields):
    config = {"backend": "onnxruntime", "max_batch_size": 32, "parameters": {}} | fields
    config["instance_group"] = [{"kind": "KIND_CPU", "count": count}]
    defaults = {"preferred_batch_size": [config["max_batch_size"]], "max_queue_delay_microseconds": 0}
    return config if batching is None else config | {"dynamic_batching": defaults | batching}


def run_of(callers, throughput, p99_ms, failed=0, stages=()):
    latency = {"p50": p99_ms / 2, "p99": p99_ms}
    return Run("m", "http", callers, None, 1, throughput, latency, 100, 2, True, failed, {}, None, list(stages), 0.1)


def batching_model(fixed_ms, row_ms, parallel_share):
    """Gives the mean latency. Threads share out part of a batch's work, and slow each other once cores run short."""

    def latency_ms(callers, instances, batch_size, queue_delay_us, threads):
        busy, threads = min(instances, callers), threads or max(1, CORES // instances)
        rows = min(batch_size, callers / busy if queue_delay_us else max(1, callers / busy / 2))
        speed = 1 / (1 - parallel_share + parallel_share / threads) / max(1, busy * threads / CORES) ** 1.2
        batch_ms = (fixed_ms + row_ms * rows) / speed + (queue_delay_us / 1000 if rows < batch_size else 0)
        return batch_ms * callers / (busy * rows)

    return latency_ms


class Surface:
    """Requests pass through `models` in turn, each given as its latency for some callers and settings."""

    def __init__(self, models, limit_ms=100, noise=0, seed=0, config=None, problem=lambda settings: ""):
        self.models, self.limit_ms, self.problem = models, limit_ms, problem
        self.space = space_for({name: config or served() for name in models}, CORES, limit_ms, {})
        self.noise, self._random, self.now = noise, random.Random(seed), 0

    def settings(self, point, model="m"):
        return {knob.name: value for knob, value in zip(self.space.knobs, point, strict=True) if knob.model == model}

    async def trial(self, point, callers=1):
        if problem := self.problem(self.settings(point)):
            return Trial(point, self.limit_ms, problem=problem)
        slowdown = math.exp(self._random.gauss(0, self.noise))

        async def run_at(callers):
            self.now += RUN_S
            times = {name: model(callers, **self.settings(point, name)) for name, model in self.models.items()}
            stages = [Stage(name, 0, ms, 1, 1) for name, ms in times.items()]
            mean_ms = slowdown * sum(times.values())
            return run_of(callers, 1000 * callers / mean_ms, 1.5 * mean_ms, stages=stages)

        return Trial(point, self.limit_ms, await climb(run_at, callers, self.limit_ms), 2**28)

    async def search(self, budget_s=300):
        return await Search(self.space, self.trial, lambda: self.now, budget_s).run()

    async def true_score(self, point):
        self.noise = 0
        return (await self.trial(point)).score
