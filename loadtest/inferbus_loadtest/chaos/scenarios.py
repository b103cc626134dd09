"""The three runs: faults, overload and a soak. Each gives a report."""

import asyncio
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable

import numpy as np

from inferbus.protocol.protos import service_pb2
from inferbus_loadtest.chaos import faults, ledger
from inferbus_loadtest.chaos.calls import Line, Outcome, request_for
from inferbus_loadtest.chaos.cluster import Cluster
from inferbus_loadtest.chaos.ledger import Report
from inferbus_loadtest.chaos.models import changed_config
from inferbus_loadtest.chaos.traffic import Traffic

TOLERANCE = 0.1
OVERLOAD = 10
SETTLE_S = 2  # between faults, so that a request meets only one
RELOAD_EVERY_S = 5

_CAPACITY_S = 5
_CAPACITY_CALLERS = 16
_OVERLOAD_LINES = 16  # a connection carries at most 8192 calls

Say = Callable[[str], None]


async def with_faults(cluster: Cluster, say: Say, seed: int, count: int, requests: int, rate: float) -> Report:
    traffic, planned, stuck = Traffic(cluster.gateways, rate), faults.plan(cluster, seed, count), []
    async with traffic.flowing():
        await traffic.recovered()
        for number, fault in enumerate(planned, 1):
            if _deaths(cluster):  # a later fault would start it again
                planned = planned[: number - 1]
                break
            say(f"fault {number} of {count}, after {len(traffic.entries)} requests: {fault}")
            await faults.inflict(fault, cluster)
            await asyncio.sleep(SETTLE_S)
            if not await traffic.recovered():
                stuck, planned = [f"{fault}: service did not resume"], planned[:number]
                break
        while len(traffic.entries) < requests and not (stuck or _deaths(cluster)):
            await asyncio.sleep(0.1)
    report = ledger.add_up(traffic.entries, planned)
    report["broken"] += stuck + _deaths(cluster)
    return report


async def overloaded(cluster: Cluster, say: Say, seconds: float, patience_s: float) -> Report:
    """Open loop on one gateway. The figures are those of the last third, once the queue has filled."""
    lines, counts = [Line(cluster.gateways[0].port) for _ in range(_OVERLOAD_LINES)], Counter[Outcome]()
    numbers, calls = itertools.count(), set[asyncio.Task[None]]()

    async def call() -> None:
        x = np.array([number := next(numbers)])
        counts[(await lines[number % len(lines)].ask(request_for("slow", x), [2 * x], patience_s=patience_s))[0]] += 1

    async def call_until(end: float) -> None:
        while time.monotonic() < end:
            await call()

    async def offer(rate: float, for_s: float) -> float:
        began_at, sent = time.monotonic(), 0
        for outcome in (Outcome.RIGHT, Outcome.ERROR, Outcome.UNANSWERED):  # a wrong answer counts whenever it came
            counts[outcome] = 0
        while (elapsed_s := time.monotonic() - began_at) < for_s:
            for _ in range(due := int(elapsed_s * rate) - sent):
                calls.add(task := asyncio.create_task(call()))
                task.add_done_callback(calls.discard)
            sent += due
            await asyncio.sleep(0.005)
        return elapsed_s

    began_at = time.monotonic()
    await asyncio.gather(*(call_until(began_at + _CAPACITY_S) for _ in range(_CAPACITY_CALLERS)))
    capacity = counts[Outcome.RIGHT] / (time.monotonic() - began_at)
    say(f"capacity is {capacity:.0f} requests a second; offering {OVERLOAD} times that for {seconds:g} s")
    await offer(OVERLOAD * capacity, seconds * 2 / 3)
    memory_before, _ = cluster.memory_and_files()
    elapsed_s = await offer(OVERLOAD * capacity, seconds / 3)
    rates, (memory_after, _) = {each: counts[each] / elapsed_s for each in Outcome}, cluster.memory_and_files()
    for task in calls:
        task.cancel()
    for line in lines:
        await line.close()
    checks = {
        "nothing was answered": not capacity,
        "useful throughput fell below capacity": rates[Outcome.RIGHT] < (1 - TOLERANCE) * capacity,
        "memory kept growing": memory_after > (1 + TOLERANCE / 5) * memory_before,
        "an answer was wrong": rates[Outcome.WRONG] > 0,
    }
    shown = {"capacity": capacity, "useful": rates[Outcome.RIGHT], "refused": rates[Outcome.ERROR]}
    row = {f"{name}/s": round(rate, 1) for name, rate in (shown | {"given up": rates[Outcome.UNANSWERED]}).items()}
    row |= {"MB at two thirds": memory_before // 10**6, "MB at the end": memory_after // 10**6}
    return {"overload": [row], "broken": [what for what, failed in checks.items() if failed] + _deaths(cluster)}


async def soaked(cluster: Cluster, say: Say, seconds: float, rate: float) -> Report:
    """Compares the end with the point a tenth of the way in."""
    traffic, control, samples = Traffic(cluster.gateways, rate), Line(cluster.gateways[0].port), []
    async with traffic.flowing():
        began_at = time.monotonic()
        for revision, model in enumerate(itertools.cycle(("double", "count", "total", "chain"))):
            load = service_pb2.RepositoryModelLoadRequest(model_name=model)
            load.parameters["config"].string_param = changed_config(model, revision)
            await control.stub.RepositoryModelLoad(load)
            await asyncio.sleep(began_at + (revision + 1) * RELOAD_EVERY_S - time.monotonic())
            samples.append(cluster.memory_and_files())
            say(f"reload {revision + 1}: {samples[-1][0] // 10**6} MB, {samples[-1][1]} open files")
            if time.monotonic() - began_at >= seconds:
                break
    await control.close()
    report, early = ledger.add_up(traffic.entries, []), samples[: max(1, len(samples) // 10)]
    report["broken"] += _deaths(cluster)
    report["soak"] = []
    for index, (name, unit) in enumerate((("MB", 10**6), ("open files", 1))):
        first, last = (statistics.median(each[index] for each in part[-3:]) / unit for part in (early, samples))
        report["soak"].append({"measure": name, "at a tenth": round(first), "at the end": round(last)})
        report["broken"] += [f"{name} grew from {first:.0f} to {last:.0f}"] * (last > (1 + TOLERANCE) * first)
    return report


def _deaths(cluster: Cluster) -> list[str]:
    return [f"{member.name} has died" for member in cluster.members if not member.running]
