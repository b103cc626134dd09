"""A server in a race: its answers are checked, and then it is loaded and watched."""

import asyncio
import contextlib
import shlex
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from inferbus.system.errors import InferError, SetupError
from inferbus_loadtest import usage
from inferbus_loadtest.bench.kit.answers import agree
from inferbus_loadtest.bench.kit.testbed import Testbed
from inferbus_loadtest.bench.racing import generators
from inferbus_loadtest.bench.racing.cases import Case
from inferbus_loadtest.bench.racing.laps import Lap, Runner
from inferbus_loadtest.perf.breakdown import read_counters
from inferbus_loadtest.perf.over_grpc import GrpcTarget
from inferbus_loadtest.perf.over_http import HttpTarget
from inferbus_loadtest.perf.target import Access, Model

MODES = ("serve", "up")
TOLERANCE = 1e-3  # another build of a runtime may add in another order
QUIET_S = 0.3  # longer than a cluster's statistics lag
MAX_QUIET_WAITS = 30


@dataclass(frozen=True)
class Entrant:
    name: str
    http: HttpTarget
    grpc: GrpcTarget | None
    pid: int  # 0 if it is not known
    scratch: Path

    async def runner(self, case: Case) -> Runner:
        """Sends the very bytes that the generator will, and holds the answers against the right ones."""
        with self._blamed():
            async with asyncio.timeout(generators.ANSWER_PATIENCE_S):
                await self.http.config(case.model)  # from which it learns whether the server takes binary tensors
                target = self.grpc if case.grpc and self.grpc else self.http
                encode = target.encode if case.grpc else partial(self.http.encode, as_json=case.as_json)
                messages = [encode(case.model, inputs) for inputs in case.requests]
                for message, expected in zip(messages, case.answers, strict=False):
                    if not agree(await target.outputs(message), expected, TOLERANCE):
                        raise SetupError(f"model {case.model} gave a wrong answer")
        return partial(self._lap, case, messages)

    async def _lap(self, case: Case, messages: Sequence[bytes], seconds: int) -> Lap:
        before = await self._successes_once_quiet(case.model)
        cpu_before_s = usage.cpu_s(self._family())
        with self._blamed():
            if case.grpc and self.grpc:
                replies = await generators.h2load(self.grpc.infer_url, messages[0], case.clients, seconds, self.scratch)
            else:
                replies = await generators.wrk(self.http.origin, messages, case.clients, seconds, self.scratch)
            lap = Lap(replies)
            if family := self._family():
                lap.cpu_s, lap.memory_bytes = usage.cpu_s(family) - cpu_before_s, usage.memory_bytes(family)
            after = await self._successes_once_quiet(case.model)
            if before is not None and after is not None:
                lap.successes = after - before
                if lap.successes < replies.count:
                    raise SetupError(f"of {replies.count} replies, its statistics count {lap.successes} successes")
        return lap

    def _family(self) -> list[psutil.Process]:
        return usage.family_of(self.pid) if self.pid else []

    async def _successes(self, model: Model) -> int | None:
        counters = (await read_counters(self.http, [model])).get(model)
        return None if counters is None else counters["success count"]

    async def _successes_once_quiet(self, model: Model) -> int | None:
        """Counters lag, and the requests that a generator leaves behind must not run into the next turn."""
        count = await self._successes(model)
        for _ in range(MAX_QUIET_WAITS):
            await asyncio.sleep(QUIET_S)
            if count == (count := await self._successes(model)):
                break
        return count

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (InferError, SetupError) as error:
            raise SetupError(f"{self.name}: {error}") from None
        except TimeoutError:
            raise SetupError(f"{self.name} gave no answer in {generators.ANSWER_PATIENCE_S} s") from None


def own_commands(bed: Testbed, modes: Sequence[str]) -> dict[str, list[str]]:
    """By mode, which may have flags. With none, both."""
    if stray := [mode for mode in modes if mode.partition(" ")[0] not in MODES]:
        raise SetupError(f"--mode is {stray[0]!r}; expected serve or up, with any flags after it")
    return {mode: [*bed.programs.inferbus, *shlex.split(mode)] for mode in modes or MODES}


@contextlib.asynccontextmanager
async def started(bed: Testbed, name: str, command: Sequence[str], repository: Path) -> AsyncIterator[Entrant]:
    readable = {"INFERBUS_ALLOW_DEBUGGERS": "true"}  # or only root could see what memory its processes share
    server = await bed.server(command, f"--model-repository={repository}", variables=readable)
    try:
        async with reached(
            name, server.http_url, server.grpc_url, server.member.family()[0].pid, bed.folder
        ) as entrant:
            yield entrant
    finally:
        await bed.stop(server.member)


@contextlib.asynccontextmanager
async def reached(name: str, url: str, grpc_url: str, pid: int, scratch: Path) -> AsyncIterator[Entrant]:
    http, grpc = HttpTarget(url, Access()), GrpcTarget(grpc_url, Access()) if grpc_url else None
    try:
        yield Entrant(name, http, grpc, pid, scratch)
    finally:
        await http.close()
        if grpc:
            await grpc.close()
