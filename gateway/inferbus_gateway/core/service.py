"""Takes requests to the bus, and says whether it is ready to.

A request goes from `infer` through the tracer if tracing is on, through its tenant's limits if it has a key, then to
`_start`, which reads its shared memory, and to `_enqueue`, which admits it and hands it to the `Caller`. Each of these
steps may wrap the callback that the replies come back through. A plain request goes straight to `_enqueue`.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

from inferbus.bus.base import Bus
from inferbus.caller import Caller, OnEnd
from inferbus.protocol.messages import Reply, Request, sequence_of
from inferbus.protocol.tensors import Tensor, check_size
from inferbus.registry.base import Registry
from inferbus.registry.records import ModelRecord, State
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError
from inferbus_gateway.access.auditor import Auditor
from inferbus_gateway.access.identity import ANYONE, Peer
from inferbus_gateway.access.tenancy import Handle, OnReply, Tenancy
from inferbus_gateway.core.actions import Actions
from inferbus_gateway.core.admission import Admission
from inferbus_gateway.core.context import Context, client_of
from inferbus_gateway.core.descriptions import Descriptions, parse_version
from inferbus_gateway.core.io_options import PLAIN, IoOptions, OutputProcessor
from inferbus_gateway.core.large_bodies import LargeBodyReader
from inferbus_gateway.core.live_settings import LiveSettings
from inferbus_gateway.core.ordered_replies import OrderedReplies
from inferbus_gateway.core.regions import MemorySlice
from inferbus_gateway.core.registrations import SequenceKey
from inferbus_gateway.core.shared_state import ProcessStatus, SharedState

DEMAND_S = 60  # longer than an autoscaler takes to look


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
        shared: SharedState,
    ) -> None:
        self.registry = registry
        self.descriptions = Descriptions(registry)
        self._shared = shared
        self.tenancy = tenancy
        self._pool = context.pool
        self._limits = context.limits
        self._offload = context.offload
        self._admission = admission
        self.auditor = Auditor(registry, shared.publish_change)
        self.actions = Actions(registry, self.auditor, settings, shared)
        self._tracer, self._trace_settings = settings.tracer, settings.tracer.settings
        self.bus = bus
        self._caller = Caller(bus)
        self._min_workers = min_workers
        self._strict_readiness = strict_readiness
        self._draining = False
        self._jobs = context.jobs
        self._asked_in_vain_until = 0.0

    @property
    def started(self) -> bool:
        return self._shared.all_started and self.status().started

    def status(self) -> ProcessStatus:
        has_workers = self.registry.catalog.started_workers >= self._min_workers
        started = self.bus.connected and has_workers and self.tenancy.keyring.is_known
        return ProcessStatus(
            started, self._draining, next(self.why_not_ready(), ""), self._draining and self._has_work()
        )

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
        if not self._shared.all_started:
            yield "the gateway's other processes are starting"

    async def job_rows_waiting(self) -> dict[str, int]:
        if self._jobs is None:
            return {}
        from inferbus.jobs.queue import waiting_rows  # `serve` loads no NATS client

        return await waiting_rows(self._jobs.storage)

    def is_model_ready(self, name: str, version: str) -> bool:
        try:
            _, found = self.descriptions.find_version(name, parse_version(version))
        except InferError:
            return False
        return found.state is State.READY and self.bus.connected and not self._draining

    def infer(
        self,
        request: Request,
        io_options: IoOptions,
        peer: Peer,
        on_done: Callable[[Reply], None],
        may_trace: bool = True,
    ) -> Handle:
        if self._trace_settings.any_on and may_trace:
            return self._tracer.call(
                request, peer, on_done, partial(self.infer, request, io_options, peer, may_trace=False)
            )
        if peer.identity is not ANYONE:
            model = self._serving(request.model)
            start = partial(self._start, request, io_options, peer, model)
            return self.tenancy.call(request, peer.identity, model, start, on_done)
        plain = io_options is PLAIN or not (io_options.sources or io_options.classes or io_options.targets)
        if self._draining or request.parameters or not plain:
            return self._start(request, io_options, peer, None, on_done, None)
        if (found := self.registry.catalog.models.get(request.model)) is None or not found.pulling:
            self._serving(request.model)  # which says why not
        return self._enqueue(request, peer, None, on_done)

    def _serving(self, name: str) -> ModelRecord:
        try:
            return self.registry.catalog.serving(name)
        except InferError:
            self._asked_in_vain_until = time.monotonic() + DEMAND_S
            raise

    def _start(
        self,
        request: Request,
        io_options: IoOptions,
        peer: Peer,
        model: ModelRecord | None,
        on_done: OnReply,
        on_end: OnEnd | None,
    ) -> Handle:
        if self._draining and not self._continues_sequence(request):
            raise InferError(Code.UNAVAILABLE, "this server is shutting down; retry on another")
        model = model or self._serving(request.model)
        if request.parameters and sequence_of(request) is not None:
            on_done = self._following_sequence(request, on_done)
        if io_options.sources:
            for tensor, place in self._sources(request, io_options, peer):
                tensor.data = place.read(self._pool, peer.identity.tenant)
        if io_options.classes or io_options.targets:
            targets = {
                name: self.actions.regions_for(peer).locate(name, part) for name, part in io_options.targets.items()
            }
            processor = OutputProcessor(model, io_options, targets, self._offload, client_of(peer), on_done)
            return OrderedReplies(processor, partial(self._enqueue, request, peer, on_end))
        return self._enqueue(request, peer, on_end, on_done)

    def _enqueue(self, request: Request, peer: Peer, on_end: OnEnd | None, on_done: OnReply) -> Handle:
        leave = self._admission.enter(request.model, self._limits.checked_size(request), client_of(peer))
        try:
            return self._caller.call(request, on_done, partial(_call_both, leave, on_end) if on_end else leave)
        except BaseException:
            leave(True)
            raise

    async def read_regions(self, reader: LargeBodyReader, request: Request, io_options: IoOptions, peer: Peer) -> None:
        """Ahead of `infer`, for a request that `reads_much`."""
        for tensor, place in self._sources(request, io_options, peer):
            reader.count(place.part.size)
            tensor.data = await place.read_in_steps(self._pool, peer.identity.tenant)
        io_options.sources.clear()

    async def drain(self, timeout_s: float) -> None:
        """Refuse new work, and see that what has been accepted gets an answer or an error."""
        give_up_at, self._draining = time.monotonic() + timeout_s, True
        self._shared.report(self.status())
        await self._finish_work(timeout_s)
        # A sequence that is open at another process may go on here, so all stay until all have drained.
        await self._shared.wait_for_others_to_drain(give_up_at - time.monotonic())
        await self._finish_work(max(give_up_at - time.monotonic(), 0))

    async def _finish_work(self, timeout_s: float) -> None:
        await tasks.poll_until(lambda: not self.tenancy.limiter.waiters, timeout_s)
        await tasks.poll_until(lambda: not self._has_work(), timeout_s)
        for call in self._caller.unanswered():
            call.abort(InferError(Code.UNAVAILABLE, "this server shut down before the answer came; retry on another"))

    def _has_work(self) -> bool:
        return bool(self._caller.unanswered() or self._shared.sequences)

    def _continues_sequence(self, request: Request) -> bool:
        starts = (request.parameters or {}).get("sequence_start")
        return not starts and sequence_of(request) is not None and self._shared.may_be_open(_sequence_key(request))

    def _keep_sequence(self, key: SequenceKey, for_s: float) -> None:
        if not for_s:
            self._shared.end_sequence(key)
            return
        self._shared.sequences.keep(key, for_s)
        if self._draining:
            self._shared.report(self.status())

    def _following_sequence(self, request: Request, on_done: Callable[[Reply], None]) -> Callable[[Reply], None]:
        batching = self.descriptions.config_for(request).get("sequence_batching", {})  # an ensemble has none
        ends = (request.parameters or {}).get("sequence_end")
        idle_s = 0 if ends else batching.get("max_sequence_idle_microseconds", 10**6) / 1e6
        self._keep_sequence(key := _sequence_key(request), idle_s)

        def note_and_pass_on(reply: Reply) -> None:
            self._keep_sequence(key, 0 if reply.error else idle_s)
            on_done(reply)

        return note_and_pass_on

    def _sources(self, request: Request, io_options: IoOptions, peer: Peer) -> Iterator[tuple[Tensor, MemorySlice]]:
        for index, part in io_options.sources.items():
            tensor = request.inputs[index]
            place = self.actions.regions_for(peer).locate(tensor.name, part)
            check_size(tensor.name, tensor.datatype, tensor.shape, part.size)
            yield tensor, place


def _call_both(first: OnEnd, second: OnEnd, answered: bool) -> None:
    first(answered)
    second(answered)


def _sequence_key(request: Request) -> SequenceKey:
    return cast(SequenceKey, (request.model, sequence_of(request)))
