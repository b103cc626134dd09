"""Live latency beside a job, and the job's share of what live requests leave, on a simulated GPU."""

import asyncio
import json
import time
from typing import NamedTuple

from pydantic import BaseModel, Field

from inferbus import AsyncClient
from inferbus.system.errors import SetupError
from inferbus_loadtest.bench import Report, say
from inferbus_loadtest.bench.kit.load import Timings, open_loop
from inferbus_loadtest.bench.kit.simulated import call_doubler, write_simulated
from inferbus_loadtest.bench.kit.testbed import Endpoint, Testbed
from inferbus_loadtest.chaos.calls import Line

MODEL = "simulated"
MAX_BATCH_SIZE = 64  # which would take far longer than a job's batch may
WARM_UP_S = 3


class Settings(BaseModel):
    seconds: float = Field(40, gt=0, description="how long each measurement of latency lasts")
    live_share: float = Field(0.2, gt=0, lt=1, description="of the GPU's time, if each live request ran alone")
    batch_ms: float = Field(4, ge=0, description="the fixed time of a batch")
    row_ms: float = Field(2, gt=0, description="the time of each row")


class _Usage(NamedTuple):
    at: float
    rows: int
    batches: dict[int, tuple[int, float]]  # by size: how many, and their seconds

    def since(self, before: "_Usage") -> "_Usage":
        old = before.batches
        batches = {n: (k - old.get(n, (0, 0))[0], s - old.get(n, (0, 0))[1]) for n, (k, s) in self.batches.items()}
        return _Usage(self.at - before.at, self.rows - before.rows, {n: each for n, each in batches.items() if each[0]})


async def run(bed: Testbed, settings: Settings) -> Report:
    write_simulated(bed.repository, MODEL, settings.batch_ms, settings.row_ms, MAX_BATCH_SIZE)
    await bed.worker(f"--model-repository={bed.repository}")
    gateway, seconds = await bed.gateway(), settings.seconds
    rate = settings.live_share * 1000 / (settings.batch_ms + settings.row_ms)
    say("measuring live requests alone")
    idle, live_usage = await _measure(gateway, rate, seconds)
    async with AsyncClient(bed.nats_url) as client:
        job = await client.jobs.submit(MODEL, range(int((2 * seconds + 10 * WARM_UP_S) * 1000 / settings.row_ms)))
        say("measuring the job alone")
        await asyncio.sleep(WARM_UP_S)
        _, job_usage = await _measure(gateway, 0, seconds / 4)
        say("measuring both")
        beside, both_usage = await _measure(gateway, rate, seconds)
        if (job := await client.jobs.cancel(job.id)).failed or job.state != "cancelled":
            raise SetupError(f"the job failed, or ended before the measurement did: {job}")
    if failures := idle.errors + beside.errors:  # they have no latency, and so would flatter the percentiles
        raise SetupError(f"live requests failed: {dict(failures)}")
    # The same arrivals are sent both times, so the live rows are those of the first.
    job_rate, full_rate = (both_usage.rows - live_usage.rows) / both_usage.at, job_usage.rows / job_usage.at
    left = 1 - sum(spent_s for _, spent_s in live_usage.batches.values()) / live_usage.at
    size, (count, spent_s) = max(job_usage.batches.items(), key=lambda each: each[1][1])
    # Not the job's own rate alone, or a job that always left the GPU half idle would get full marks.
    gpu_rate = size * count / spent_s
    batch_ms, longest_ms = 1000 * spent_s / count, 1000 * max(s / k for k, s in both_usage.batches.values())
    bound_ms = round(idle.percentile_ms(99) + batch_ms, 1)
    return {
        "Live requests (simulated)": [
            {"load": "alone", **idle.figures()},
            {"load": "beside the job", **beside.figures(), "idle p99 and a job batch, ms": bound_ms},
        ],
        "The job (simulated)": [
            {
                "usual batch, ms": round(batch_ms, 1),
                "longest, ms": round(longest_ms, 1),
                "rows a second with no pause": round(gpu_rate, 1),
                "the job alone": round(full_rate, 1),
                "beside live": round(job_rate, 1),
                "GPU left by live": round(left, 3),
                "share of that": round(job_rate / (gpu_rate * left), 3),
            }
        ],
    }


async def _measure(gateway: Endpoint, rate: float, seconds: float) -> tuple[Timings, _Usage]:
    async with Line(gateway.grpc_port) as line:
        await call_doubler(line, MODEL)
        before = await _usage(gateway)
        if rate:
            timings = await open_loop(lambda: call_doubler(line, MODEL), rate, seconds, warm_up_s=0)
        else:
            timings = await asyncio.sleep(seconds, Timings(seconds))
        return timings, (await _usage(gateway)).since(before)


async def _usage(gateway: Endpoint) -> _Usage:
    page = await gateway.get(f"/v2/models/{MODEL}/stats")
    stats = json.loads(page)["model_stats"][0]
    batches = {
        each["batch_size"]: (each["compute_infer"]["count"], each["compute_infer"]["ns"] / 1e9)
        for each in stats["batch_stats"]
    }
    return _Usage(time.monotonic(), stats["inference_count"], batches)
