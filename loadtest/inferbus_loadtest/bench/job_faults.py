"""One job, with its producer, NATS and a worker each killed on the way. Fails unless each row has one right answer."""

import asyncio
import contextlib
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable

from pydantic import BaseModel, Field

from inferbus import AsyncClient, Job
from inferbus.system import tasks
from inferbus.system.errors import SetupError
from inferbus_loadtest.bench import Report, Rows, say
from inferbus_loadtest.bench.kit.simulated import write_simulated
from inferbus_loadtest.bench.kit.testbed import Testbed
from inferbus_loadtest.members import Member

MODEL = "simulated"
WORKERS = 2
STALL_S = 120

# Given a number of rows and one at which to stall, so that the first producer is surely killed before its end.
_PRODUCER = f"""
import sys, time, inferbus
rows, stall_at = map(int, sys.argv[1:])
with inferbus.Client() as client:
    client.jobs.submit("{MODEL}", (time.sleep(3600) if n == stall_at else n for n in range(rows)), key="the job")
"""


class Settings(BaseModel):
    rows: int = Field(100_000, ge=4000, description="how many rows the job has")
    work_secs: float = Field(20, gt=0, description="about how long the model would take for them, with no fault")


async def run(bed: Testbed, settings: Settings) -> Report:
    rows = settings.rows
    write_simulated(bed.repository, MODEL, 1, 1000 * WORKERS * settings.work_secs / rows, max_batch_size=64)
    workers = await asyncio.gather(*(bed.worker(f"--model-repository={bed.repository}") for _ in range(WORKERS)))
    kills: Rows = []
    async with AsyncClient(bed.nats_url) as client, _within(STALL_S + 10 * settings.work_secs, client):

        async def kill(member: Member, when: Callable[[Job], bool]) -> Job:
            while not any(map(when, jobs := await client.jobs.list())):
                await asyncio.sleep(0.05)
            say(f"killing {member.name}")
            member.signal(signal.SIGKILL)
            await member.ended()
            kills.append({"killed": member.name, "rows stored": jobs[0].rows, "answered": jobs[0].answered})
            if jobs[0].state == "done":
                raise SetupError(f"the job was done before {member.name} was killed; raise --work-secs")
            return jobs[0]

        began_at = time.monotonic()
        job = await kill(await _producer(bed, rows, stall_at=rows * 6 // 10), lambda job: job.rows > rows // 4)
        submitting = tasks.spawn(_submit_until_done(bed, rows))
        for member, share in ((bed.nats, 0.2), (workers[0], 0.5)):
            await kill(member, lambda job, share=share: job.answered >= share * rows)  # type: ignore[misc]
            member.start()
        await submitting
        read = right = 0
        async for result in client.jobs.results(job.id):
            right += result.index == read and result.error is None and result.outputs["Y"].tolist() == [2 * read]
            read += 1
        seconds, jobs = round(time.monotonic() - began_at, 1), await client.jobs.list()
    if (read, right, [(each.answered, each.failed) for each in jobs]) != (rows, rows, [(rows, 0)]):
        raise SetupError(f"of {rows} rows, {read} have a result and {right} the right one; the jobs are {jobs}")
    return {"Faults": kills, "The job": [{"rows": rows, "results": read, "right": right, "seconds": seconds}]}


@contextlib.asynccontextmanager
async def _within(seconds: float, client: AsyncClient) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise SetupError(f"the job has not ended after {seconds:g} s: {await client.jobs.list()}") from None


async def _submit_until_done(bed: Testbed, rows: int) -> None:
    """A producer that starts just while NATS is down ends with an error, and is run again as its user would."""
    while True:
        await (producer := await _producer(bed, rows, stall_at=-1)).ended()
        if producer.child and not producer.child.returncode:
            return
        say(f"the producer failed: {producer.log_file.read_text(errors='replace').strip().splitlines()[-1:]}")


async def _producer(bed: Testbed, rows: int, stall_at: int) -> Member:
    producer = bed.member("producer", [sys.executable, "-c", _PRODUCER, str(rows), str(stall_at)])
    producer.variables |= await bed.brokers()
    producer.start()
    return producer
