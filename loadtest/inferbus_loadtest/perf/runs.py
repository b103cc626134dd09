"""The figures of one model at one level of load, and what should make a reader doubt them."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from inferbus_loadtest.perf.breakdown import Readings, Stage, batching_warnings, server_ms_between, stages_between
from inferbus_loadtest.perf.loops import percentile
from inferbus_loadtest.perf.traffic import Traffic
from inferbus_loadtest.perf.windows import Answers, Edge

FORMAT = 1
PERCENTILES = (50, 90, 95, 99, 99.9)
BUSY_SHARE = 0.8  # of one core, from which the generator is the limit
LATE_MS, LATE_SHARE = 2, 0.2  # of the mean latency; past both, the generator's own delay spoils the figures
BEHIND_SHARE, BEHIND_REQUESTS = 0.05, 20  # past both, a backlog is more than chance


@dataclass(frozen=True)
class Load:
    """One of the two is set."""

    concurrency: int = 0
    rate: float = 0  # requests a second
    even: bool = False  # arrivals, in place of Poisson's


@dataclass(frozen=True)
class Mark:
    """Everything that is counted, at the edge of a window."""

    edges: list[Edge]  # for each model
    counters: Readings
    cpu_s: float
    looks: int  # how often the generator woke on a timer
    late_s: float  # and how late, in all


@dataclass
class Run:
    model: str
    protocol: str
    concurrency: int | None
    rate: float | None
    batch_size: int
    throughput: float  # inferences a second: requests times their rows
    latency_ms: dict[str, float]  # empty if nothing was answered
    requests: int
    seconds: float
    stable: bool
    failed: int  # in the warm-up too
    errors: dict[str, int]
    server_ms: float | None
    stages: list[Stage]
    generator_cpu: float
    warnings: list[str] = field(default_factory=list)
    format: int = FORMAT


def summarise(
    protocol: str, traffic: Traffic, load: Load, answers: Answers, index: int, first: Mark, last: Mark, steady: bool
) -> Run:
    start, end = first.edges[index], last.edges[index]
    latencies, latency = answers.latencies(start, end), {}
    if latencies:
        latency = {"mean": statistics.fmean(latencies)}
        latency |= {f"p{percent:g}": percentile(latencies, percent) for percent in PERCENTILES} | {"max": latencies[-1]}
    run = Run(
        model=traffic.model.name,
        protocol=protocol,
        concurrency=load.concurrency or None,
        rate=load.rate or None,
        batch_size=traffic.batch_size,
        throughput=round(answers.throughput(start, end) * traffic.batch_size, 3),
        latency_ms={name: round(1000 * seconds, 3) for name, seconds in latency.items()},
        requests=len(latencies),
        seconds=round(end.at - start.at, 3),
        stable=steady and bool(latencies),
        failed=answers.errors.total(),
        errors=dict(answers.errors.most_common()),
        server_ms=server_ms_between(first.counters, last.counters, traffic.model),
        stages=stages_between(first.counters, last.counters, traffic.configs),
        generator_cpu=round((last.cpu_s - first.cpu_s) / (end.at - start.at), 3),
    )
    late_ms = 1000 * (last.late_s - first.late_s) / max(1, last.looks - first.looks)
    run.warnings = list(warnings_of(run, late_ms, end.sent - start.sent, end.answered - start.answered))
    run.warnings += batching_warnings(run.stages, traffic.configs, run.latency_ms.get("mean", 0))
    return run


def warnings_of(run: Run, late_ms: float, sent: int, answered: int) -> Iterator[str]:
    if run.errors:
        yield f"requests failed, and are not in the figures; the commonest cause: {next(iter(run.errors))}"
    if run.generator_cpu >= BUSY_SHARE:
        yield "the generator is the limit: it filled its core. Run several, and add up their throughput"
    elif late_ms > max(LATE_MS, LATE_SHARE * run.latency_ms.get("mean", 0)):
        yield "the generator is the limit: it had to wait for the CPU. Give it a core, or a machine, of its own"
    if run.rate and sent - answered > max(BEHIND_REQUESTS, BEHIND_SHARE * sent):
        yield "answers fell behind the rate, so the latency depends on how long the run lasts"
    elif not run.stable:
        yield "the figures did not settle; raise --window or --max-time" + ", or lower the rate" * bool(run.rate)
