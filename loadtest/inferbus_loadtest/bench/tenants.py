"""How closely three gateways keep a tenant's rate, what its flood does to another, and what keys and limits cost."""

import asyncio
import contextlib
import gc
import itertools
import math
import statistics
from collections.abc import AsyncIterator, Sequence
from functools import partial

from pydantic import BaseModel, Field

from inferbus_loadtest import usage
from inferbus_loadtest.bench import Report, Rows, say
from inferbus_loadtest.bench.kit.crowd import Crowd, crowd
from inferbus_loadtest.bench.kit.load import Call, Timings, closed_loop, open_loop
from inferbus_loadtest.bench.kit.plain_http import OVER_LIMIT, calling
from inferbus_loadtest.bench.kit.simulated import call_doubler, write_simulated
from inferbus_loadtest.bench.kit.testbed import Endpoint, Testbed
from inferbus_loadtest.chaos.calls import Line

SIMULATED, INSTANT = "simulated", "instant"
FLOOD = 10  # times the limit
CALLERS = 64
TURNS = 6  # of each gateway in a round
WARM_UP_S = 0.5  # in which a flood uses up its burst
OUT_OF_REACH = ("--rate=1000000", "--model-rate=*=1000000", "--max-in-flight=10000", "--best-priority=2")


class Settings(BaseModel):
    rate: int = Field(100, ge=1, description="the limit of the tenant that floods, in requests a second")
    seconds: float = Field(2, gt=0, description="how long a tenant is timed in each round")
    rounds: int = Field(6, ge=1, description="how often each comparison alternates")


async def run(bed: Testbed, settings: Settings) -> Report:
    write_simulated(bed.repository, SIMULATED, batch_ms=10, row_ms=0.2, max_batch_size=32)
    write_simulated(bed.repository, INSTANT, batch_ms=0, row_ms=0, max_batch_size=64)
    await bed.worker(f"--model-repository={bed.repository}")
    # Keys in a file close only the gateways that are given it, so one cluster can be measured both ways.
    keys_file = f"--keys-file={bed.folder / 'keys.json'}"

    async def key(name: str, *limits: str) -> str:
        return (await bed.command("keys", "create", name, keys_file, *limits)).stdout.strip()

    noisy, quiet = await key("noisy", f"--rate={settings.rate}"), await key("quiet", f"--rate={10 * settings.rate}")
    busy = await key("busy", *OUT_OF_REACH)
    unkeyed, *keyed = await asyncio.gather(bed.gateway(), *(bed.gateway(keys_file) for _ in range(3)))
    gc.freeze()  # a full collection here would pass for the gateway's latency
    async with crowd([gateway.http_port for gateway in keyed], SIMULATED, noisy) as other:
        return {
            f"Three gateways, offered {FLOOD} times a tenant's rate": await _accuracy(other, settings),
            "Another tenant of the same model (simulated)": await _neighbour(keyed, other, quiet, settings),
            "Small requests through one gateway": [
                row for protocol in ("HTTP", "gRPC") for row in await _cost(protocol, unkeyed, keyed[0], busy, settings)
            ],
        }


async def _accuracy(flood: Crowd, settings: Settings) -> Rows:
    say("measuring the admitted rate")
    sent = await flood.offer(FLOOD * settings.rate, 4 * settings.seconds, 2 * WARM_UP_S)
    return [
        {
            "limit": settings.rate,
            "offered a second": round(sent.rate),
            "admitted a second": round(sent.admitted_rate, 1),
            "of the limit": round(sent.admitted_rate / settings.rate, 3),
            "failed, other than by 429": sum(n for error, n in sent.errors.items() if error != OVER_LIMIT),
        }
    ]


async def _neighbour(gateways: Sequence[Endpoint], other: Crowd, key: str, settings: Settings) -> Rows:
    """Each round sends the same arrivals under every load. The second silence shows what chance alone does."""
    loads = {"silent": 0, f"at {FLOOD} times its limit": FLOOD, "at its limit": 1, "silent again": 0}
    runs: dict[str, list[Timings]] = {name: [] for name in loads}
    offered: dict[str, list[float]] = {name: [] for name in loads}
    async with calling([gateway.http_port for gateway in gateways], SIMULATED, key) as call:
        for seed, (name, times) in itertools.product(range(settings.rounds), loads.items()):
            say(f"measuring a tenant while the other is {name}")
            offer = partial(other.offer, times * settings.rate, settings.seconds, WARM_UP_S, seed + 1000)
            noise = asyncio.create_task(offer()) if times else None
            runs[name].append(await open_loop(call, 2 * settings.rate, settings.seconds, WARM_UP_S, seed))
            offered[name].append((await noise).rate if noise else 0)
    p99s = {name: [each.percentile_ms(99) for each in timings] for name, timings in runs.items()}
    totals = {name: _together(timings) for name, timings in runs.items()}
    return [
        {
            "the other is": name,
            "and sends": round(statistics.mean(offered[name])),
            **total.figures(),
            "p99, times that alone": round(total.percentile_ms(99) / totals["silent"].percentile_ms(99), 3),
            "in the median round": _median_ratio(p99s[name], p99s["silent"]),
        }
        for name, total in totals.items()
    ]


async def _cost(protocol: str, unkeyed: Endpoint, keyed: Endpoint, key: str, settings: Settings) -> Rows:
    """The gRPC client costs more than a gateway does, so there the gateway's CPU says more than the throughput."""
    sides = {"no keys": (unkeyed, ""), "a key, two buckets and two caps": (keyed, key)}
    runs: dict[str, list[Timings]] = {name: [] for name in sides}
    cpu_s = dict.fromkeys(sides, 0.0)
    say(f"measuring the cost of keys on {protocol}")
    async with contextlib.AsyncExitStack() as stack:
        calls = {name: await stack.enter_async_context(_calling(protocol, *side)) for name, side in sides.items()}
        for name, call in calls.items():
            await closed_loop(call, CALLERS, WARM_UP_S, warm_up_s=0)
            cpu_s[name] -= _cpu_s(sides[name][0])
        # In short turns, and each side first as often as the other, since a machine's speed changes within seconds.
        for name in [*sides, *reversed(sides)] * (settings.rounds * TURNS // 2):
            runs[name].append(await closed_loop(calls[name], CALLERS, settings.seconds / TURNS, warm_up_s=0))
        for name, (gateway, _) in sides.items():
            cpu_s[name] += _cpu_s(gateway)
    rates = {name: [each.throughput for each in timings] for name, timings in runs.items()}
    return [
        {
            "protocol": protocol,
            "gateway": name,
            "a second": round(statistics.median(rates[name])),
            "of that with no keys": _median_ratio(rates[name], rates["no keys"]),
            "its CPU, µs a request": round(1e6 * cpu_s[name] / max(len(total.latencies), 1), 1),
            "failed": total.errors.total(),
        }
        for name, total in zip(runs, map(_together, runs.values()), strict=True)
    ]


@contextlib.asynccontextmanager
async def _calling(protocol: str, gateway: Endpoint, key: str) -> AsyncIterator[Call]:
    if protocol == "HTTP":
        async with calling([gateway.http_port], INSTANT, key) as call:
            yield call
    else:
        async with Line(gateway.grpc_port) as line:
            yield partial(call_doubler, line, INSTANT, metadata=[("authorization", f"Bearer {key}")] * bool(key))


def _together(runs: Sequence[Timings]) -> Timings:
    total = Timings(sum(each.seconds for each in runs))
    for each in runs:
        total.latencies += each.latencies
        total.errors += each.errors
    return total


def _median_ratio(figures: Sequence[float], baselines: Sequence[float]) -> float:
    """Round by round, so that a machine whose speed drifts moves both sides."""
    ratios = [figure / baseline for figure, baseline in zip(figures, baselines, strict=True) if baseline]
    return round(statistics.median(ratios or [math.nan]), 3)


def _cpu_s(gateway: Endpoint) -> float:
    return usage.cpu_s(gateway.member.family())
