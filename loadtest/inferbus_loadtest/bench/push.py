"""Pushes a model with large weights to a worker that has no repository, and watches the memory of both."""

import asyncio
import contextlib
import filecmp
import os
import time

import psutil
from pydantic import BaseModel, Field

from inferbus.system.errors import SetupError
from inferbus_loadtest.bench import Report, say
from inferbus_loadtest.bench.kit.simulated import write_simulated
from inferbus_loadtest.bench.kit.testbed import Testbed
from inferbus_loadtest.members import Member

MB = 10**6


class Settings(BaseModel):
    megabytes: int = Field(2000, ge=1, description="the size of the weights; the disk needs room for three copies")


async def run(bed: Testbed, settings: Settings) -> Report:
    write_simulated(bed.repository, "large")
    with (weights := bed.repository / "large/1/weights.bin").open("wb") as file:
        for _ in range(settings.megabytes):
            file.write(os.urandom(MB))
    worker = await bed.worker(f"--model-cache-dir={(cache := bed.folder / 'cache')}")
    rows = [await _push(bed, worker, "the first time"), await _push(bed, worker, "unchanged")]
    if not any(filecmp.cmp(weights, copy, shallow=False) for copy in cache.rglob(weights.name)):
        raise SetupError("the worker's copy of the weights differs")
    return {f"Pushing {settings.megabytes} MB, until it is served; peak resident memory in MB": rows}


async def _push(bed: Testbed, worker: Member, what: str) -> dict[str, object]:
    say(f"pushing, {what}")
    pusher = bed.member("push", [*bed.programs.inferbus, "models", "push", str(bed.repository)])
    pusher.variables |= await bed.brokers()
    watched = {"models push": pusher, "worker": worker, "nats-server": bed.nats}
    peaks, began = dict.fromkeys(watched, 0), time.monotonic()
    pusher.start()
    while pusher.running:
        for name, member in watched.items():
            with contextlib.suppress(psutil.Error):
                peaks[name] = max([peaks[name], *(each.memory_info().rss for each in member.family()[:1])])
        await asyncio.sleep(0.05)
    if pusher.child is None or pusher.child.returncode:
        raise SetupError(f"the push failed:\n{pusher.log_file.read_text(errors='replace')[-2000:]}")
    seconds = round(time.monotonic() - began, 1)
    return {"push": what, "seconds": seconds, **{name: peak // MB for name, peak in peaks.items()}}
