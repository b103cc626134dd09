"""The operations of the protocol. Descriptions are given as the dicts that HTTP sends as JSON."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from inferbus import __version__, tasks
from inferbus.bus.base import Bus
from inferbus.caller import Call, Caller, OnEnd
from inferbus.datatypes import from_config_type
from inferbus.errors import Code, InferError, invalid, quoted
from inferbus.messages import Reply, Request, sequence_of
from inferbus.registry.base import Registry
from inferbus.registry.records import ModelRecord, State, VersionRecord
from inferbus.tensors import Tensor, check_size
from inferbus_gateway import statistics
from inferbus_gateway.access.auditor import Auditor
from inferbus_gateway.access.identity import ANYONE, Identity
from inferbus_gateway.access.tenancy import Handle, Tenancy
from inferbus_gateway.actions import Actions
from inferbus_gateway.admission import Admission
from inferbus_gateway.classification import classify
from inferbus_gateway.context import Context, as_infer_error
from inferbus_gateway.cuda_regions import has_cupy
from inferbus_gateway.live_settings import LiveSettings
from inferbus_gateway.open_sequences import OpenSequences
from inferbus_gateway.regions import Place
from inferbus_gateway.trust import Peer
from inferbus_gateway.wishes import Wishes

EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "generate",
    "logging",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
    "system_shared_memory",
    "trace",
]

DEMAND_S = 60  # longer than an autoscaler takes to look

Json = dict[str, Any]


class Service:
    def __init__(
        self,
        bus: Bus,
        registry: Registry,
        context: Context,
        admission: Admission,
        settings: LiveSettings,
        min_workers: int,
        strict_readiness: bool,
        tenancy: Tenancy,
    ) -> None:
        self.tenancy = tenancy
        self._pool = context.pool
        self._limits = context.limits
        self._admission = admission
        self.auditor = Auditor(registry)
        self.actions = Actions(registry, self.auditor, settings)
        self.bus = bus
        self.registry = registry
        self._caller = Caller(bus)
        self._min_workers = min_workers
        self._strict_readiness = strict_readiness
        self._draining = False
        self._jobs = context.jobs
        self._asked_in_vain_until = 0.0
        self._sequences = OpenSequences(time.monotonic)

    @property
    def started(self) -> bool:
        has_workers = self.registry.catalog.started_workers >= self._min_workers
        return self.bus.connected and has_workers and self.tenancy.keyring.is_known

    @property
    def wants_a_worker(self) -> bool:
        """With none running, only a worker can say whether a model that is not remembered exists."""
        catalog = self.registry.catalog
        return not catalog.workers and (not catalog.models or time.monotonic() < self._asked_in_vain_until)

    def is_ready(self) -> bool:
        return not any(self.why_not_ready())

    def why_not_ready(self) -> Iterator[str]:
        catalog = self.registry.catalog
        if not self.bus.connected:
            yield "the gateway cannot reach NATS"
        if not self.tenancy.keyring.is_known:
            yield "the gateway has yet to learn from Redis whether there are keys"
        if catalog.started_workers < self._min_workers:
            yield f"{catalog.started_workers} workers have started, and --min-workers is {self._min_workers}"
        if self._strict_readiness and not catalog.all_ready():
            yield "a model that was asked for is not ready, and --strict-readiness is on"
        if self._draining:
            yield "the gateway is shutting down"

    async def job_rows_waiting(self) -> dict[str, int]:
        if self._jobs is None:
            return {}
        from inferbus.jobs.queue import waiting_rows  # `serve` loads no NATS client

        return await waiting_rows(self._jobs.shelf)

    def is_model_ready(self, name: str, version: str) -> bool:
        try:
            _, found = self._find_version(name, parse_version(version))
        except InferError:
            return False
        return found.state is State.READY and self.bus.connected and not self._draining

    def server_metadata(self) -> Json:
        extensions = [*EXTENSIONS, "cuda_shared_memory"] if has_cupy() else EXTENSIONS
        return {"name": "inferbus", "version": __version__, "extensions": extensions}

    def model_metadata(self, name: str, version: str) -> Json:
        number, found = self._find_version(name, parse_version(version))
        config = found.config
        batch = [-1] if config["max_batch_size"] else []
        inputs, outputs = (
            [
                {"name": t["name"], "datatype": from_config_type(t["data_type"]), "shape": batch + t["dims"]}
                for t in side
            ]
            for side in (config["input"], config["output"])
        )
        versions = [number] if version else _loaded_versions(self.registry.catalog.serving(name))
        return {
            "name": name,
            "versions": list(map(str, versions)),
            "platform": config["platform"] or config["backend"],
            "inputs": inputs,
            "outputs": outputs,
        }

    def model_config(self, name: str, version: str) -> Json:
        return self._find_version(name, parse_version(version))[1].config

    def repository_index(self, only_ready: bool, identity: Identity = ANYONE) -> list[Json]:
        catalog = self.registry.catalog
        rows: list[Json] = []
        for name, model in catalog.models.items():
            states: list[Json] = [
                {"version": str(number), **_state(version.state, version.reason)}
                for number, version in model.versions.items()
            ]
            without_versions = _state(State.UNAVAILABLE, model.reason) if model.reason else {}
            rows += [{"name": name, **state} for state in states or [without_versions]]
        rows += [{"name": name, **_state(State.UNAVAILABLE, reason)} for name, reason in catalog.orphans.items()]
        return [
            row for row in rows if identity.sees(row["name"]) and (row.get("state") == State.READY or not only_ready)
        ]

    async def model_statistics(self, name: str, version: str, identity: Identity) -> Json:
        if not name:
            chosen = [key for key in self.served_versions() if identity.sees(key[0])]
        elif version:
            chosen = [(name, self._find_version(name, parse_version(version))[0])]
        else:
            chosen = [(name, number) for number in _loaded_versions(self.registry.catalog.serving(name))]
        counts = statistics.by_version(await self.registry.counts())
        return {"model_stats": [statistics.describe(*key, counts[key]) for key in chosen]}

    def served_versions(self) -> list[tuple[str, int]]:
        models = self.registry.catalog.models
        return [(name, number) for name, model in models.items() for number in _loaded_versions(model)]

    def infer(self, request: Request, wishes: Wishes, peer: Peer, on_done: Callable[[Reply], None]) -> Handle:
        if peer.identity is ANYONE:
            return self._start(request, wishes, peer, on_done, None)
        start = partial(self._start, request, wishes, peer)
        return self.tenancy.call(request, peer.identity, self._serving(request.model), start, on_done)

    def _serving(self, name: str) -> ModelRecord:
        try:
            return self.registry.catalog.serving(name)
        except InferError:
            self._asked_in_vain_until = time.monotonic() + DEMAND_S
            raise

    def _start(
        self, request: Request, wishes: Wishes, peer: Peer, on_done: Callable[[Reply], None], on_end: OnEnd | None
    ) -> Call:
        if self._draining and not self._continues_sequence(request):
            raise InferError(Code.UNAVAILABLE, "this server is shutting down; retry on another")
        model = self._serving(request.model)
        if request.parameters and sequence_of(request) is not None:
            on_done = self._following_sequence(request, on_done)
        if wishes.classes or wishes.sources or wishes.targets:
            targets = self._use_regions(request, wishes, peer) if wishes.sources or wishes.targets else {}
            on_done = partial(_finish_reply, model, wishes.classes, targets, on_done)
        leave = self._admission.enter(request.model, self._checked_size(request))
        try:
            return self._caller.call(request, on_done, partial(_call_both, leave, on_end) if on_end else leave)
        except BaseException:
            leave(True)
            raise

    async def drain(self, timeout_s: float) -> None:
        """Refuse new work, and see that what has been accepted gets an answer or an error."""
        self._draining = True
        await tasks.poll_until(lambda: not self.tenancy.limiter.waiters, timeout_s)
        await tasks.poll_until(lambda: not (self._caller.unanswered() or self._sequences), timeout_s)
        for call in self._caller.unanswered():
            call.abort(InferError(Code.UNAVAILABLE, "this server shut down before the answer came; retry on another"))

    def config_for(self, request: Request) -> Json:
        return self._find_version(request.model, request.version)[1].config

    def _continues_sequence(self, request: Request) -> bool:
        starts = (request.parameters or {}).get("sequence_start")
        return not starts and (request.model, sequence_of(request)) in self._sequences

    def _following_sequence(self, request: Request, on_done: Callable[[Reply], None]) -> Callable[[Reply], None]:
        batching = self.config_for(request).get("sequence_batching", {})  # an ensemble has none
        ends = (request.parameters or {}).get("sequence_end")
        idle_s = 0 if ends else batching.get("max_sequence_idle_microseconds", 10**6) / 1e6
        self._sequences.keep(key := (request.model, sequence_of(request)), idle_s)

        def note_and_pass_on(reply: Reply) -> None:
            self._sequences.keep(key, 0 if reply.error else idle_s)
            on_done(reply)

        return note_and_pass_on

    def _checked_size(self, request: Request) -> int:
        """Text counts too, since it waits in memory beside the tensors."""
        size, limits = len(request.id) + sum(map(len, request.outputs)), self._limits
        if (count := max(len(request.inputs), len(request.outputs))) > limits.tensors:
            raise invalid(f"the request names {count} inputs or outputs; the limit, --max-tensors, is {limits.tensors}")
        for tensor in request.inputs:
            if len(tensor.shape) > limits.nesting:
                raise invalid(
                    f"input {quoted(tensor.name)} has over {limits.nesting} dimensions, the limit of --max-nesting"
                )
            size += len(tensor.name) + len(tensor.data)
        if request.parameters:
            for key, value in request.parameters.items():
                size += len(key) + (len(value) if type(value) is str else 0)
        return size

    def _use_regions(self, request: Request, wishes: Wishes, peer: Peer) -> dict[str, Place]:
        """Read the inputs that are in regions, and give the places of the outputs."""
        regions = self.actions.regions_for(peer)
        for index, part in wishes.sources.items():
            tensor = request.inputs[index]
            place = regions.locate(tensor.name, part)
            check_size(tensor.name, tensor.datatype, tensor.shape, part.size)
            tensor.data = place.read(self._pool)
        return {name: regions.locate(name, part) for name, part in wishes.targets.items()}

    def _find_version(self, name: str, number: int | None) -> tuple[int, VersionRecord]:
        model = self.registry.catalog.serving(name)
        loaded = _loaded_versions(model)
        if number is None:
            number = model.default if model.default in loaded else max(loaded)
        elif number not in loaded:
            raise InferError(Code.NOT_FOUND, f"model {quoted(name)} has no version {number} loaded; it serves {loaded}")
        return number, model.versions[number]


def parse_version(text: str) -> int | None:
    if text in ("", "-1"):
        return None
    if text.isascii() and text.isdigit() and len(text) <= 18:
        return int(text)
    raise invalid(f"the model version is {quoted(text)}; expected a whole number")


def is_decoupled(config: Json) -> bool:
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


def _call_both(first: OnEnd, second: OnEnd, answered: bool) -> None:
    first(answered)
    second(answered)


def _finish_reply(
    model: ModelRecord,
    classes: Mapping[str, int],
    targets: Mapping[str, Place],
    on_done: Callable[[Reply], None],
    reply: Reply,
) -> None:
    # A worker that has only just joined may answer with a version that this gateway has yet to hear of.
    version = model.versions.get(reply.version) or model.versions[max(_loaded_versions(model))]
    try:
        for index, tensor in enumerate(reply.outputs):
            if count := classes.get(tensor.name):
                tensor = classify(
                    tensor, count, version.labels.get(tensor.name, ()), version.config["max_batch_size"] > 0
                )
            if tensor.name in targets:
                targets[tensor.name].write(tensor)
                tensor = Tensor(tensor.name, tensor.datatype, tensor.shape, b"")
            reply.outputs[index] = tensor
    except Exception as error:
        reply = Reply([], error=as_infer_error(error).with_traceback(None), final=reply.final)
    on_done(reply)


def _loaded_versions(model: ModelRecord) -> list[int]:
    return [number for number, version in model.versions.items() if version.config]


def _state(state: State, reason: str) -> Json:
    return {"state": state.value, "reason": reason} if reason else {"state": state.value}
