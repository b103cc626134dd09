"""A server of the tuner's own, whose models are reloaded with each config that is tried. No file is changed."""

import contextlib
import math
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from inferbus.config.as_json import config_to_json
from inferbus.config.text import parse_config, read_text
from inferbus.system.errors import InferError, SetupError, quoted
from inferbus.system.host import usable_cores
from inferbus.system.sizes import shown_size
from inferbus_loadtest import LOOPBACK, usage
from inferbus_loadtest.members import Member, free_ports
from inferbus_loadtest.perf.measure import measure
from inferbus_loadtest.perf.over_http import HttpTarget
from inferbus_loadtest.perf.runs import Load, Run
from inferbus_loadtest.perf.target import Access, Model
from inferbus_loadtest.perf.traffic import Inputs, configs_within, prepare_traffic, requests_for
from inferbus_loadtest.perf.windows import Rule
from inferbus_loadtest.tune.answers import Answers
from inferbus_loadtest.tune.editing import with_settings
from inferbus_loadtest.tune.space import Point, space_for
from inferbus_loadtest.tune.trials import Trial, climb, p99_of

FIRST_ANSWER_S = 120
LEAST_REQUESTS = 50  # in a run, unless that takes three times its length


@dataclass(frozen=True)
class Job:
    model: str
    serve: Sequence[str]  # the command, with its repositories
    config_file: Callable[[str], Path]  # of a model; it need not exist
    inputs: Inputs
    limit_ms: float  # for p99; may be infinite
    run_s: float
    memory_bytes: float = math.inf
    steps: Sequence[str] = ()  # the models to change; by default the model, or all its steps
    values: Mapping[str, Sequence[int]] = field(default_factory=dict)


class Rig:
    def __init__(self, job: Job, log_file: Path) -> None:
        self.job = job
        [port] = free_ports(1)
        flags = [f"--http-address={LOOPBACK}", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
        flags += ["--model-control-mode=explicit", *(f"--load-model={name}" for name in (job.model, *job.steps))]
        self._server = Member("the server", [*job.serve, *flags], f"HTTP     http://{LOOPBACK}:{port}", log_file)
        self._target = HttpTarget(f"{LOOPBACK}:{port}", Access())
        self._rule = Rule(job.run_s / 6, job.run_s, 1, math.inf, LEAST_REQUESTS, most_s=3 * job.run_s)

    async def start(self) -> None:
        job = self.job
        self._server.start()
        await self._server.ready()
        self.traffic = await prepare_traffic(self._target, Model(job.model), job.inputs, FIRST_ANSWER_S)
        configs = {} if job.steps else dict(self.traffic.configs)
        for step in job.steps:
            configs |= await configs_within(self._target, Model(step))
        self._served = {model.name: config for model, config in configs.items() if "ensemble_scheduling" not in config}
        self.space = space_for(self._served, usable_cores(), job.limit_ms, job.values)
        self.files = {name: job.config_file(name) for name in self._served}
        self.texts = {name: read_text(path) if path.exists() else "" for name, path in self.files.items()}
        self._loaded = dict(self.texts)
        model = self.traffic.model
        requests = requests_for(model, self.traffic.configs[model], job.inputs)
        asks = (partial(self._target.outputs, self._target.encode(model, tensors)) for tensors in requests)
        self._answers = await Answers.learn(asks, job.run_s)
        if not self._answers.compared:
            self.traffic.notes.append("no output was the same twice, so the configs' answers were not compared")

    def texts_at(self, point: Point) -> dict[str, str]:
        """Of the configs that it changes."""
        changes = self.space.changes(point).items()
        return {name: with_settings(self.texts[name], self._served[name], settings) for name, settings in changes}

    async def trial(self, point: Point, callers: int) -> Trial:
        job = self.job
        try:
            await self._load(self.texts | self.texts_at(point))
        except InferError as error:
            return Trial(point, job.limit_ms, problem=f"it does not load: {error}")
        if changed := await self._answers.changed():
            return Trial(point, job.limit_ms, problem=f"it changes the answers in {quoted(changed)}")
        runs = await climb(self._run_at, callers, job.limit_ms)
        memory_bytes, problem = usage.memory_bytes(self._server.family()), ""
        if memory_bytes > job.memory_bytes:
            problem = f"it needs {shown_size(memory_bytes)}, over the budget of {shown_size(job.memory_bytes)}"
        elif not any(math.isfinite(p99_of(run)) for run in runs):
            problem = f"requests fail: {next(iter(runs[0].errors), 'none was answered in time')}"
        return Trial(point, job.limit_ms, runs, memory_bytes, problem)

    async def stop(self) -> None:
        await self._target.close()
        await self._server.stop()

    async def _load(self, texts: Mapping[str, str]) -> None:
        """What is loaded is parsed from the very text that would be written."""
        if not self._server.running:  # the config before this one was too much for it
            self._server.start()
            await self._server.ready()
            self._loaded = dict(self.texts)
        for name, text in texts.items():
            if self._loaded.get(name) != text:
                self._loaded.pop(name, None)
                await self._target.load(name, config_to_json(parse_config(text, quoted(name))) | {"name": name})
                self._loaded[name] = text

    async def _run_at(self, callers: int) -> Run:
        return (await measure(self._target, [self.traffic], Load(callers), self._rule))[0]


@contextlib.asynccontextmanager
async def running(job: Job) -> AsyncIterator[Rig]:
    with tempfile.TemporaryDirectory(prefix="inferbus-tune-") as scratch:
        rig = Rig(job, Path(scratch, "server.log"))
        try:
            await rig.start()
            if not rig.space.knobs:
                raise SetupError(f"model {quoted(job.model)} has no setting that can be tuned")
            yield rig
        finally:
            await rig.stop()
