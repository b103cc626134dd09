"""Runs batches on a version's instances, and turns what comes back into replies. Subclasses choose the batches."""

import abc
import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from msgspec import Struct

from inferbus.bus.base import MAX_QUEUED, Bus, Delivery, queue_full
from inferbus.protocol import counters
from inferbus.protocol.context import tenant_in
from inferbus.protocol.messages import NO_COMPUTE, PINS, TENANT, Compute, Reply
from inferbus.system import logs
from inferbus.system.errors import Code, InferError, quoted
from inferbus.system.tasks import spawn
from inferbus_workers.backends.tracebacks import WITHHELD
from inferbus_workers.executor.instance_handle import InstanceHandle, OnDone
from inferbus_workers.executor.instance_pool import InstancePool
from inferbus_workers.instance.frames import (
    Cancel,
    Credit,
    Failure,
    Frame,
    InstanceRequest,
    Respond,
    Result,
    Results,
    Scope,
    request_numbers,
)
from inferbus_workers.repository.signature import Accepted
from inferbus_workers.scheduling.tenant_errors import ErrorScreen
from inferbus_workers.scheduling.version import CANCELLED, ServedVersion
from inferbus_workers.telemetry.statistics import Statistics

log = logging.getLogger(__name__)

SLOW_FETCH_S = 0.5


class PendingRequest(Struct, eq=False):
    delivery: Delivery
    payload: InstanceRequest  # what an instance is sent
    rows: int
    shapes: Hashable
    arrived_ns: int
    sent_ns: int  # when it joined the model's queue, which is where statistics count from
    count: int = 1  # the requests in its group, which `rows` are those of
    may_rerun: bool = True
    only_with: Hashable = None  # what its batch must have in common beside shapes, and part of `shapes` if set
    rank: int = 0  # the lowest runs first
    length: int = 0  # along the padded dimension
    crashes: int = 0
    instance: InstanceHandle | None = None  # while it runs, or streams
    timer: asyncio.TimerHandle | None = None
    calls: dict[int, Callable[[], None]] | None = None  # see OpenRequest
    # Of a decoupled request:
    started_ns: int = 0
    compute: Compute | None = None  # once `execute` has returned
    responses: int = 0
    ended: bool = False
    error: InferError | None = None


class InstanceScheduler(ServedVersion):
    def __init__(
        self, number: int, pool: InstancePool, labels: dict[str, list[str]], statistics: Statistics, bus: Bus
    ) -> None:
        super().__init__(number, pool.config, labels, statistics)
        self._bus = bus
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._wake_up: asyncio.Handle | None = None
        self._running = self._streaming = 0
        self._stopped_with: InferError | None = None
        self._screen = ErrorScreen(self.config.name, self._loop.call_later)
        self._calls_models = False
        pool.on_idle = self._dispatch
        pool.on_restart = partial(statistics.count, counters.RESTARTS)

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._running or self._streaming)

    @property
    def pids(self) -> list[int]:
        return self._pool.pids

    @property
    def trouble(self) -> str:
        return self._pool.trouble

    @property
    def calls_models(self) -> bool:
        self._calls_models = self._calls_models or any(instance.calls_models for instance in self._pool.instances)
        return self._calls_models

    def tell_instances(self, frame: Frame) -> None:
        self._pool.tell(frame)

    def schedule(self, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        request = delivery.request
        if self._streaming >= MAX_QUEUED:
            self.fail(delivery, queue_full(request.model), arrived_ns, "REJECTED")
            return
        outputs, rows, shapes = accepted
        count = 1 + len(request.other_ids)
        rows *= count
        if count > 1 and rows > self.config.max_batch_size:  # an earlier step has made more rows of each
            self.fail(delivery, queue_full(request.model), arrived_ns)
            return
        payload = InstanceRequest(
            next(request_numbers), request.inputs, outputs, rows, request.id, request.parameters, request.other_ids
        )
        sent_ns, may_rerun = arrived_ns - delivery.queued_ns, count == 1 and not self.runs_once
        pending = PendingRequest(delivery, payload, rows, shapes, arrived_ns, sent_ns, count, may_rerun)
        if (parameters := request.parameters) and (TENANT in parameters or PINS in parameters):
            self._screen.has_tenants |= TENANT in parameters
            if self.calls_models:  # a call may be for any request of its batch, and has one tenant
                pending.only_with = parameters.get(TENANT), parameters.get(PINS)
                pending.shapes = pending.only_with, shapes
        self._admit(pending)

    def fail(self, delivery: Delivery, error: InferError, arrived_ns: int, reason: str = "OTHER") -> None:
        """A group's failure is not rerun, logged or counted, since its ensemble sends each request again."""
        if delivery.request.other_ids:
            delivery.respond(Reply.failure(error))
        else:
            super().fail(delivery, error, arrived_ns, reason)

    async def stop(self, error: InferError | None = None) -> None:
        self._stopped_with = error
        await self._pool.stop()
        if error is not None:
            self._fail_waiting(error)

    @abc.abstractmethod
    def _admit(self, pending: PendingRequest) -> None: ...

    @abc.abstractmethod
    def _dispatch(self) -> None:
        """Start whatever can run now."""

    @abc.abstractmethod
    def _fail_waiting(self, error: InferError) -> None: ...

    def _run_alone(self, pending: PendingRequest) -> bool:
        """Have it run again in a batch of its own, if that is safe."""
        return False

    def _fail(self, pending: PendingRequest, error: InferError, reason: str = "OTHER") -> None:
        if not pending.started_ns:
            self.fail(pending.delivery, error, pending.arrived_ns, reason)
        elif not pending.ended:
            self._respond(pending, Respond(pending.payload.number, Failure.of(error), final=True))

    def _dispatch_at(self, due_ns: int | None) -> None:
        if self._wake_up is not None:
            self._wake_up.cancel()
        delay_s = None if due_ns is None else (due_ns - time.monotonic_ns()) / 1e9
        self._wake_up = None if delay_s is None else self._loop.call_later(delay_s, self._dispatch)

    def _fetch_inputs(self, pending: PendingRequest, then: Callable[[InferError | None], None]) -> None:
        async def fetch() -> None:
            # Inputs whose owner is slow, or gone, must not keep other requests out.
            failure, timer = None, self._loop.call_later(SLOW_FETCH_S, pending.delivery.leave_window)
            try:
                pending.payload.inputs = await self._bus.fetch(
                    pending.payload.inputs, tenant_in(pending.payload.parameters)
                )
            except InferError as error:
                failure = error.with_traceback(None)
            timer.cancel()
            self._preparing -= 1
            then(failure)

        self._preparing += 1
        spawn(fetch())

    def _run(
        self, instance: InstanceHandle, batch: Sequence[PendingRequest], requests: list[InstanceRequest], done: OnDone
    ) -> None:
        """`instance` must have been reserved."""
        self._running += 1
        instance.runs_once, failed_in_batch = self.runs_once, None
        if self._screen.has_tenants:
            done, failed_in_batch = self._screen.watch(requests, done)
        for pending in batch:
            pending.instance, instance.requests[pending.payload.number] = instance, pending
            if self.decoupled and not pending.started_ns:
                pending.started_ns = time.monotonic_ns()
                self._streaming += 1
                respond = partial(self._respond_unless_ended, pending)
                instance.streams[pending.payload.number] = self._screen.watch_stream(
                    pending.payload, failed_in_batch, respond
                )
                pending.delivery.on_credit = partial(self._pass_credit, instance, pending.payload.number)
        if self.tracer.open:
            sent = {request.number: request for request in requests}
            self.tracer.note_batch([(pending.delivery.request, sent[pending.payload.number]) for pending in batch])
        instance.execute(requests, done)

    def _pass_credit(self, instance: InstanceHandle, number: int, taken: int) -> None:
        instance.send(Credit(number, taken))

    def _came_back(self, instance: InstanceHandle, batch: Sequence[PendingRequest], crashed: bool) -> None:
        self._running -= 1
        self._pool.give_back(instance, alive=not crashed)
        for pending in batch:
            if pending.ended or not self.decoupled:
                pending.instance = None
                instance.requests.pop(pending.payload.number, None)

    def _tell_cancelled(self, pending: PendingRequest) -> None:
        if pending.instance is not None:
            pending.instance.send(Cancel(pending.payload.number))
        for end_if_abandoned in list(pending.calls.values()) if pending.calls else ():
            end_if_abandoned()

    def _answer(
        self,
        batch: Sequence[PendingRequest],
        results: Sequence[Sequence[Result]],
        started_ns: int,
        outcome: Results,
    ) -> None:
        compute, parameters = outcome.compute, outcome.parameters
        rows = all_rows = 0
        sent: list[int] = []
        for pending, own in zip(batch, results, strict=True):
            all_rows += pending.rows
            result, answered = own[0], pending.count
            try:
                if pending.delivery.cancelled:
                    raise InferError(CANCELLED.code, CANCELLED.message)
                if len(own) > 1:
                    each = [self._reply_to_member(pending, result, compute) for result in own]
                    reply, answered = Reply([], each=each), sum(one.error is None for one in each)
                elif isinstance(result, Failure):
                    if result.scope is Scope.BATCH and self._run_alone(pending):
                        continue
                    raise result.as_error()
                else:
                    self.signature.finish(result)
                    reply = Reply(result, self.number, compute)
            except InferError as error:
                self._fail(pending, error, "BACKEND")
                continue
            rows += pending.rows * answered // pending.count
            sent += [pending.sent_ns] * answered
            if parameters:
                reply.parameters = parameters.get(pending.payload.number)
            if self.drift is not None:
                self.drift.offer(pending.delivery.request, pending.payload.inputs, reply.outputs)
            pending.delivery.respond(reply)
        if sent:
            self.statistics.succeeded(sent, rows, started_ns, compute)
            self.statistics.executed(all_rows, compute)

    def _reply_to_member(self, pending: PendingRequest, result: Result, compute: Compute) -> Reply:
        try:
            if isinstance(result, Failure):
                raise result.as_error()
            self.signature.finish(result)
        except InferError as error:
            self.statistics.failed(error, time.monotonic_ns() - pending.sent_ns, "BACKEND")
            return Reply.failure(error)
        return Reply(result, self.number, compute)

    def _fail_in_model(self, pending: PendingRequest, error: InferError) -> None:
        if error.code is Code.INTERNAL and pending.count == 1:
            reason = quoted(error.message) if logs.choices.error_text else f"its caller was told why {WITHHELD}"
            log.error("model %s failed a request: %s", quoted(self.config.name), reason)
        self._fail(pending, self._stopped_with or error, "BACKEND")

    def _executed_streams(self, batch: Sequence[PendingRequest], outcome: Results) -> None:
        """A decoupled request goes on after its batch, but no longer keeps others out."""
        self.statistics.executed(sum(pending.rows for pending in batch), outcome.compute)
        for pending in batch:
            first, pending.compute = pending.compute is None, outcome.compute
            pending.delivery.leave_window()
            if pending.ended and first:
                self._count_stream(pending)
            elif not pending.ended and outcome.failure is not None:
                self._fail_in_model(pending, outcome.failure.as_error())

    def _respond_unless_ended(self, pending: PendingRequest, frame: Respond) -> None:
        if not pending.ended:  # its batch may have failed while the response was held
            self._respond(pending, frame)

    def _respond(self, pending: PendingRequest, frame: Respond) -> None:
        result, reply = frame.result, Reply([], self.number, final=frame.final, bare=frame.result is None)
        try:
            if isinstance(result, Failure):
                raise result.as_error()
            self.signature.finish(result or [])
            reply.outputs, reply.parameters = result or [], frame.parameters
        except InferError as error:
            reply.error = pending.error = error.with_traceback(None)
        if result is not None:
            if self.drift is not None and reply.outputs and not pending.responses:
                self.drift.offer(pending.delivery.request, pending.payload.inputs, reply.outputs)
            self.statistics.responded(pending.responses, time.monotonic_ns() - pending.sent_ns)
            pending.responses += 1
        if frame.final:
            self._streaming -= 1
            if pending.instance is not None:
                pending.instance.streams.pop(pending.payload.number, None)
                pending.instance.requests.pop(pending.payload.number, None)
            pending.ended, pending.instance = True, None
            if pending.compute is not None:
                self._count_stream(pending)
        if frame.final or result is not None:
            pending.delivery.respond(reply)

    def _count_stream(self, pending: PendingRequest) -> None:
        total_ns, compute = time.monotonic_ns() - pending.sent_ns, pending.compute or NO_COMPUTE
        if error := CANCELLED if pending.delivery.cancelled else pending.error:
            self.statistics.failed(error, total_ns, "BACKEND")
            return
        self.statistics.succeeded([pending.sent_ns], pending.rows, pending.started_ns, compute)
