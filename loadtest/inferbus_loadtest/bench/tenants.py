"""How closely three gateways keep a tenant's rate, what its flood does to another, and what keys and limits cost."""

import asyncio
import itertools
import statistics
from collections.abc import Sequence

from pydantic import BaseModel, Field

from inferbus_loadtest.bench import Report, say
from inferbus_loadtest.bench.kit.load import Timings, closed_loop, open_loop
from inferbus_loadtest.bench.kit.plain_http import Connections
from inferbus_loadtest.bench.kit.simulated import write_simulated
from inferbus_loadtest.bench.kit.testbed import Endpoint, Testbed

SIMULATED, INSTANT = "simulated", "instant"
FLOOD = 10  # times the limit
CALLERS = 64
OUT_OF_REACH = ("--rate=1000000", "--model-rate=*=1000000", "--max-in-flight=10000", "--best-priority=2")

_Rows = list[dict[str, object]]


class Settings(BaseModel):
    rate: int = Field(100, ge=1, description="the limit of the tenant that floods, in requests a second")
    seconds: float = Field(4, gt=0, description="how long each measurement lasts")
    rounds: int = Field(5, ge=1, description="how often each comparison alternates")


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
    return {
        f"Three gateways, offered {FLOOD} times a tenant's rate": await _accuracy(keyed, noisy, settings),
        "Another tenant of the same model (simulated)": await _neighbour(keyed, noisy, quiet, settings),
        "Small requests through one gateway": await _cost(unkeyed, keyed[0], busy, settings),
    }


async def _accuracy(gateways: Sequence[Endpoint], key: str, settings: Settings) -> _Rows:
    say("measuring the admitted rate")
    admitted = await _offer(gateways, key, FLOOD * settings.rate, settings.seconds * 2, 0)
    return [
        {
            "limit": settings.rate,
            "admitted a second": round(admitted.throughput, 1),
            "of the limit": round(admitted.throughput / settings.rate, 3),
            "failed, other than by 429": sum(n for error, n in admitted.errors.items() if error != "HTTP 429"),
        }
    ]


async def _neighbour(gateways: Sequence[Endpoint], noisy: str, quiet: str, settings: Settings) -> _Rows:
    loads = {"silent": 0, "at its limit": 1, f"at {FLOOD} times its limit": FLOOD}
    totals = {name: Timings(settings.seconds * settings.rounds) for name in loads}
    for seed, (name, times) in itertools.product(range(settings.rounds), loads.items()):
        say(f"measuring a tenant while the other is {name}")
        noise = [_offer(gateways, noisy, times * settings.rate, settings.seconds, seed + 1000)] if times else []
        timings, *_ = await asyncio.gather(_offer(gateways, quiet, 2 * settings.rate, settings.seconds, seed), *noise)
        totals[name].latencies += timings.latencies
        totals[name].errors += timings.errors
    alone_ms = totals["silent"].percentile_ms(99)
    return [
        {"the other is": name, **each.figures(), "p99, times that alone": round(each.percentile_ms(99) / alone_ms, 3)}
        for name, each in totals.items()
    ]


async def _cost(unkeyed: Endpoint, keyed: Endpoint, key: str, settings: Settings) -> _Rows:
    sides = {"no keys": (unkeyed, ""), "a key, two buckets and two caps": (keyed, key)}
    runs: dict[str, list[Timings]] = {name: [] for name in sides}
    cpu_s = dict.fromkeys(sides, 0.0)
    for _, (name, (gateway, secret)) in itertools.product(range(settings.rounds), sides.items()):
        say(f"measuring with {name}")
        with Connections([gateway.http_port], INSTANT, secret) as connections:
            await closed_loop(connections.call, CALLERS, 0.5, warm_up_s=0)
            cpu_s[name] -= _cpu_s(gateway)
            runs[name].append(await closed_loop(connections.call, CALLERS, settings.seconds, warm_up_s=0))
            cpu_s[name] += _cpu_s(gateway)
    rates = {name: statistics.median(each.throughput for each in timings) for name, timings in runs.items()}
    return [
        {
            "gateway": name,
            "a second": round(rate),
            "of that with no keys": round(rate / rates["no keys"], 3),
            "its CPU, µs a request": round(1e6 * cpu_s[name] / sum(len(each.latencies) for each in runs[name]), 1),
            "failed": sum(each.errors.total() for each in runs[name]),
        }
        for name, rate in rates.items()
    ]


def _cpu_s(gateway: Endpoint) -> float:
    return sum(gateway.member.family()[0].cpu_times()[:2])


async def _offer(gateways: Sequence[Endpoint], key: str, rate: float, seconds: float, seed: int) -> Timings:
    """The warm-up lets a flood use up its burst."""
    with Connections([gateway.http_port for gateway in gateways], SIMULATED, key) as connections:
        return await open_loop(connections.call, rate, seconds, warm_up_s=1, seed=seed)
