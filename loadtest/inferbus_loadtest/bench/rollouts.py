"""Rollouts of good and broken versions under load, on two workers with simulated GPUs."""

import asyncio
import json
import random
from collections import Counter
from pathlib import Path

from pydantic import BaseModel, Field

from inferbus_loadtest.bench import Report, say
from inferbus_loadtest.bench.kit.simulated import call_doubler, write_simulated
from inferbus_loadtest.bench.kit.testbed import Endpoint, Testbed
from inferbus_loadtest.chaos.calls import Line
from inferbus_loadtest.perf.loops import keep_busy

MODEL = "simulated"
CALLERS = 32
PERCENT = 10
SAMPLE = 600  # answers over which a canary's share is counted
VERDICT_PATIENCE_S = 60

_EXECUTE = "        inputs = [request"
# Each is a line that the new version gets, and the line before which it goes.
_FLAWS = {
    "good": ("", _EXECUTE),
    "does not load": ("        raise RuntimeError('no weights')\n", "        given = "),
    "raises": ("        raise RuntimeError('a bug')\n", _EXECUTE),
    "crashes": ("        os._exit(1)\n", _EXECUTE),
    "is slow": ("        time.sleep(1)\n", _EXECUTE),
    "hangs": ("        time.sleep(3600)\n", _EXECUTE),
}


class Settings(BaseModel):
    rollouts: int = Field(20, ge=1, description="how many; every second one is broken")
    seed: int = Field(0, description="chooses their order")


class _Traffic:
    def __init__(self, line: Line) -> None:
        self.versions: list[int] = []  # of each answer
        self.errors = Counter[str]()
        self.stopping = False
        self._line = line

    async def call(self, _: float) -> None:
        try:
            self.versions.append(int((await call_doubler(self._line, MODEL)).model_version))
        except Exception as error:
            self.errors[str(error)[:300]] += 1
            await asyncio.sleep(0.01)

    async def next_answers(self, count: int) -> list[int]:
        first = len(self.versions) + CALLERS  # those before may have been on their way
        while len(self.versions) < first + count and self.errors.total() < SAMPLE:
            await asyncio.sleep(0.05)
        return self.versions[first : first + count]


async def run(bed: Testbed, settings: Settings) -> Report:
    folder, flaws = write_simulated(bed.repository, MODEL), list(_FLAWS)[1:]
    kinds = [flaws[index // 2 % len(flaws)] if index % 2 else "good" for index in range(settings.rollouts)]
    random.Random(settings.seed).shuffle(kinds)
    await asyncio.gather(*(bed.worker(f"--model-repository={bed.repository}") for _ in range(2)))
    gateway = await bed.gateway()
    traffic = _Traffic(line := Line(gateway.grpc_port))
    callers = asyncio.create_task(keep_busy(traffic.call, CALLERS, lambda _: not traffic.stopping))
    rows = []
    try:
        for version, kind in enumerate(kinds, 2):
            say(f"version {version} {kind.replace('good', 'is good')}")
            _write_version(folder, version, kind)
            rows.append({"version": version, "kind": kind, **await _roll_out(bed, gateway, traffic, version, kind)})
    finally:
        traffic.stopping = True
        await callers
        await line.close()
    for error, count in traffic.errors.items():
        say(f"{count} x {error}")
    return {
        "Rollouts (simulated)": rows,
        "Requests": [{"answered": len(traffic.versions), "failed": traffic.errors.total()}],
    }


def _write_version(folder: Path, version: int, kind: str) -> None:
    flaw, before = _FLAWS[kind]
    (folder / str(version)).mkdir()
    (folder / str(version) / "model.py").write_text(
        (folder / "1" / "model.py").read_text().replace(before, flaw + before)
    )


async def _roll_out(bed: Testbed, gateway: Endpoint, traffic: _Traffic, version: int, kind: str) -> dict[str, object]:
    """A good version is promoted. A broken one is left to the workers."""
    url, share = f"--url={gateway.http_url}", "-"
    await bed.command("rollout", "start", MODEL, str(version), f"--percent={PERCENT}", url, check=False)
    if kind == "good":
        share = f"{100 * (await traffic.next_answers(SAMPLE)).count(version) / SAMPLE:.1f}%"
        await bed.command("rollout", "promote", MODEL, url, check=False)
    for _ in range(VERDICT_PATIENCE_S * 10):
        (rollout,) = json.loads(await gateway.get("/v2/rollouts"))
        if rollout["phase"] != "trying":
            break
        await asyncio.sleep(0.1)
    await asyncio.sleep(1)
    answering = " ".join(map(str, sorted(set(await traffic.next_answers(100)))))
    return {"canary's share": share, "outcome": rollout["phase"], "then answers": answering}
