"""Where the time went, from the server's own counters before and after."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from inferbus.samples.requests import Config
from inferbus.system.errors import InferError, quoted
from inferbus_loadtest.perf.target import Model, Target

PATIENCE_S = 2
SINGLES_BELOW = 1.1  # the mean number of requests in a batch

Readings = dict[Model, Counter[str]]

_COMPUTE = ("compute_input", "compute_infer", "compute_output")


@dataclass(frozen=True)
class Stage:
    """The means of one model, or of one step of an ensemble. What the server does not tell is None."""

    model: str
    queue_ms: float | None
    compute_ms: float
    batch_size: float | None
    requests_in_batch: float | None


async def read_counters(target: Target, models: Iterable[Model]) -> Readings:
    """A model is left out if the server has no statistics, or is slow to give them."""
    readings: Readings = {}

    async def read(model: Model) -> None:
        with contextlib.suppress(InferError, TimeoutError):
            totals = Counter[str]()
            for version in await asyncio.wait_for(target.statistics(model), PATIENCE_S):
                totals.update({name: int(version.get(name, 0)) for name in ("inference_count", "execution_count")})
                for name, duration in version.get("inference_stats", {}).items():
                    totals.update({f"{name} {unit}": int(amount) for unit, amount in duration.items()})
            readings[model] = totals

    await asyncio.gather(*map(read, models))
    return readings


def stages_between(before: Readings, after: Readings, configs: Mapping[Model, Config]) -> list[Stage]:
    """An ensemble's own counters hide its steps' queues, so its steps stand for it."""
    steps = [model for model, config in configs.items() if "ensemble_scheduling" not in config]
    stages = []
    for model in steps:
        spent = _spent(before, after, model)
        if compute_ms := sum(_mean_ms(spent, phase) or 0 for phase in _COMPUTE):
            batches = spent["execution_count"]
            sizes = [round(spent[n] / batches, 2) if batches else None for n in ("inference_count", "success count")]
            stages.append(Stage(model.name, _mean_ms(spent, "queue"), round(compute_ms, 3), sizes[0], sizes[1]))
    return stages


def server_ms_between(before: Readings, after: Readings, model: Model) -> float | None:
    return _mean_ms(_spent(before, after, model), "success")


def batching_warnings(stages: list[Stage], configs: Mapping[Model, Config], latency_ms: float) -> Iterator[str]:
    by_name = {model.name: config for model, config in configs.items()}
    for stage in stages:
        config, queue_ms = by_name[stage.model], stage.queue_ms or 0
        delay_ms = int(config.get("dynamic_batching", {}).get("max_queue_delay_microseconds", 0)) / 1000
        piles_up = queue_ms > 2 * stage.compute_ms + delay_ms and queue_ms > latency_ms / 2
        alone = stage.requests_in_batch is not None and stage.requests_in_batch < SINGLES_BELOW
        if piles_up and alone and config.get("max_batch_size", 0) > 1:
            cause = "their shapes may differ" if "dynamic_batching" in config else "it has no dynamic_batching"
            yield f"most of the time is spent waiting for {quoted(stage.model)}, whose requests run one by one: {cause}"


def _spent(before: Readings, after: Readings, model: Model) -> Counter[str]:
    return after[model] - before[model] if model in before and model in after else Counter()


def _mean_ms(spent: Counter[str], name: str) -> float | None:
    return round(spent[f"{name} ns"] / count / 1e6, 3) if (count := spent[f"{name} count"]) else None
