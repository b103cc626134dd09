"""Runs batches on a version's instances, and turns what comes back into replies. A scheduler chooses the batches."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from msgspec import Struct

from inferbus.bus.base import MAX_QUEUED, Bus, Delivery, queue_full
from inferbus.protocol.context import tenant_in
from inferbus.protocol.messages import NO_COMPUTE, NO_PINS, PINS, TENANT, Compute, Pins, Reply, Request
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
    Respond,
    Result,
    Results,
    Scope,
    request_numbers,
)
from inferbus_workers.repository.signature import Accepted
from inferbus_workers.scheduling.tenant_errors import ErrorScreen
from inferbus_workers.scheduling.version import CANCELLED, ServedVersion

log = logging.getLogger(__name__)

SLOW_FETCH_S = 0.5


class PendingRequest(Struct, eq=False):
    delivery: Delivery
    payload: Request  # what an instance is sent
    rows: int
    shapes: Hashable
    arrived_ns: int
    sent_ns: int  # when it joined the model's queue, which is where statistics count from
    count: int = 1  # the requests in its group, which `rows` are those of
    may_rerun: bool = True
    only_with: Hashable = None  # what its batch must have in common beside shapes, and part of `shapes` if set
    rank: int = 0  # the lowest runs first
    length: int = 0  # along the padded dimension
    background: bool = False
    crashes: int = 0
    instance: InstanceHandle | None = None  # while it runs, or streams
    timer: asyncio.TimerHandle | None = None
    calls: dict[int, Callable[[], None]] | None = None  # see OpenRequest
    called: Pins | None = None
    # Of a decoupled request:
    started_ns: int = 0
    compute: Compute | None = None  # once `execute` has returned
    responses: int = 0
    ended: bool = False
    error: InferError | None = None


class BatchExecutor:
    def __init__(
        self,
        version: ServedVersion,
        pool: InstancePool,
        bus: Bus,
        dispatch: Callable[[], None],
        run_alone: Callable[[PendingRequest], bool] = lambda _: False,
        on_response: Callable[[PendingRequest, Respond], None] | None = None,
    ) -> None:
        """`run_alone` has a request run again in a batch of its own, if that is safe.

        `on_response` sees each response of a decoupled model, and must pass it on to `respond`.
        """
        self.stopped_with: InferError | None = None
        self._version = version
        self._pool = pool
        self._bus = bus
        self._dispatch = dispatch
        self._run_alone = run_alone
        self._on_response = on_response or self.respond
        self._loop = asyncio.get_running_loop()
        self._wake_up: asyncio.Handle | None = None
        self._fetching = self._running = self._streaming = 0
        self._screen = ErrorScreen(version.config.name, self._loop.call_later)
        self._calls_models = False

    @property
    def busy(self) -> bool:
        return bool(self._fetching or self._running or self._streaming)

    @property
    def calls_models(self) -> bool:
        self._calls_models = self._calls_models or any(instance.calls_models for instance in self._pool.instances)
        return self._calls_models

    def prepare(self, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> PendingRequest | None:
        """None if it has been refused."""
        request = delivery.request
        if self._streaming >= MAX_QUEUED:
            self._version.fail(delivery, queue_full(request.model), arrived_ns, "REJECTED")
            return None
        outputs, rows, shapes = accepted
        count, may_rerun = 1, not self._version.runs_once
        if request.other_ids:
            count, may_rerun = 1 + len(request.other_ids), False
            rows *= count
            if rows > self._version.config.max_batch_size:  # an earlier step has made more rows of each
                self._version.fail(delivery, queue_full(request.model), arrived_ns)
                return None
        payload = Request(request.model, request.inputs, None, outputs, request.id, request.parameters)
        payload.other_ids, payload.number, payload.rows = request.other_ids, next(request_numbers), rows
        sent_ns = arrived_ns - delivery.queued_ns
        pending = PendingRequest(delivery, payload, rows, shapes, arrived_ns, sent_ns, count, may_rerun)
        if (parameters := request.parameters) and (TENANT in parameters or parameters.get(PINS, NO_PINS) != NO_PINS):
            if TENANT in parameters:
                self._screen.note_tenant()
            if self.calls_models:  # a call may be for any request of its batch, and has one tenant
                pending.only_with = parameters.get(TENANT), parameters.get(PINS, NO_PINS)
                pending.shapes = pending.only_with, shapes
        return pending

    async def stop(self, error: InferError | None) -> None:
        self.stopped_with = error
        await self._pool.stop()

    def fail(self, pending: PendingRequest, error: InferError, reason: str = "OTHER") -> None:
        if not pending.started_ns:
            self._version.fail(pending.delivery, error, pending.arrived_ns, reason, pending.called)
        elif not pending.ended:
            self._on_response(pending, Respond(pending.payload.number, Failure.of(error), final=True))

    def dispatch_at(self, due_ns: int | None) -> None:
        """In place of any earlier time."""
        if self._wake_up is not None:
            self._wake_up.cancel()
            self._wake_up = None
        if due_ns is not None:
            self._wake_up = self._loop.call_later((due_ns - time.monotonic_ns()) / 1e9, self._dispatch)

    def fetch_inputs(self, pending: PendingRequest, then: Callable[[InferError | None], None]) -> None:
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
            self._fetching -= 1
            then(failure)

        self._fetching += 1
        spawn(fetch())

    def run(
        self, instance: InstanceHandle, batch: Sequence[PendingRequest], requests: list[Request], done: OnDone
    ) -> None:
        """`instance` must have been acquired, and the batch started on its device."""
        self._pool.take(instance)
        self._running += 1
        failed_in_batch, decoupled = None, self._version.decoupled
        if self._screen.has_tenants:
            done, failed_in_batch = self._screen.watch(requests, done)
        for pending in batch:
            pending.instance = instance
        instance.track(batch)
        for pending in batch if decoupled else ():
            if not pending.started_ns:
                pending.started_ns = time.monotonic_ns()
                self._streaming += 1
                respond = partial(self._respond_unless_ended, pending)
                screened = self._screen.watch_stream(pending.payload, failed_in_batch, respond)
                instance.open_stream(pending.payload.number, screened)
                pending.delivery.on_credit = partial(self._pass_credit, instance, pending.payload.number)
        if self._version.tracer.open:
            sent = {request.number: request for request in requests}
            self._version.tracer.note_batch(
                [(pending.delivery.request, sent[pending.payload.number]) for pending in batch]
            )
        instance.execute(requests, done)

    def _pass_credit(self, instance: InstanceHandle, number: int, taken: int) -> None:
        instance.send(Credit(number, taken))

    def came_back(self, instance: InstanceHandle, batch: Sequence[PendingRequest], crashed: bool) -> None:
        self._running -= 1
        self._pool.give_back(instance, alive=not crashed)
        if self._version.decoupled:
            for pending in batch:
                if pending.ended:
                    pending.instance = None
                    instance.forget(pending.payload.number)
        else:
            instance.forget_all()
            for pending in batch:
                pending.instance = None

    def tell_cancelled(self, pending: PendingRequest) -> None:
        if pending.instance is not None:
            pending.instance.send(Cancel(pending.payload.number))
        for end_if_abandoned in list(pending.calls.values()) if pending.calls else ():
            end_if_abandoned()

    def answer(
        self,
        batch: Sequence[PendingRequest],
        results: Sequence[Sequence[Result]],
        started_ns: int,
        outcome: Results,
    ) -> None:
        compute, parameters = outcome.compute, outcome.parameters
        rows = all_rows = 0
        sent: list[int] = []
        finish, number, drift = self._version.signature.finish, self._version.number, self._version.drift
        for pending, own in zip(batch, results, strict=True):
            result = own[0]
            all_rows += pending.rows
            try:
                if pending.delivery.cancelled:
                    raise InferError(CANCELLED.code, CANCELLED.message)
                if len(own) > 1:
                    reply = Reply([], each=(each := [self._reply_to_member(pending, one, compute) for one in own]))
                    answered = sum(one.error is None for one in each)
                    rows += pending.rows * answered // pending.count
                elif isinstance(result, Failure):
                    if result.scope is Scope.BATCH and self._run_alone(pending):
                        continue
                    raise result.as_error()
                else:
                    finish(result)
                    reply, answered = Reply(result, number, compute), pending.count
                    rows += pending.rows
            except InferError as error:
                self.fail(pending, error, "BACKEND")
                continue
            sent += [pending.sent_ns] * answered
            reply.called = pending.called
            if parameters:
                reply.parameters = parameters.get(pending.payload.number)
            if drift is not None:
                drift.offer(pending.delivery.request, pending.payload.inputs, reply.outputs)
            pending.delivery.respond(reply)
        if sent:
            self._version.statistics.succeeded(sent, rows, started_ns, compute)
            self._version.statistics.executed(all_rows, compute)

    def _reply_to_member(self, pending: PendingRequest, result: Result, compute: Compute) -> Reply:
        try:
            if isinstance(result, Failure):
                raise result.as_error()
            self._version.signature.finish(result)
        except InferError as error:
            self._version.statistics.failed(error, time.monotonic_ns() - pending.sent_ns, "BACKEND")
            return Reply.failure(error)
        return Reply(result, self._version.number, compute)

    def fail_in_model(self, pending: PendingRequest, error: InferError) -> None:
        if error.code is Code.INTERNAL and pending.count == 1:
            reason = quoted(error.message) if logs.choices.error_text else f"its caller was told why {WITHHELD}"
            log.error("model %s failed a request: %s", quoted(self._version.config.name), reason)
        self.fail(pending, self.stopped_with or error, "BACKEND")

    def executed_streams(self, batch: Sequence[PendingRequest], outcome: Results) -> None:
        """A decoupled request goes on after its batch, but no longer keeps others out."""
        self._version.statistics.executed(sum(pending.rows for pending in batch), outcome.compute)
        for pending in batch:
            first, pending.compute = pending.compute is None, outcome.compute
            pending.delivery.leave_window()
            if pending.ended and first:
                self._count_stream(pending)
            elif not pending.ended and outcome.failure is not None:
                self.fail_in_model(pending, outcome.failure.as_error())

    def _respond_unless_ended(self, pending: PendingRequest, frame: Respond) -> None:
        if not pending.ended:  # its batch may have failed while the response was held
            self._on_response(pending, frame)

    def respond(self, pending: PendingRequest, frame: Respond) -> None:
        result, reply = frame.result, Reply([], self._version.number, final=frame.final, bare=frame.result is None)
        try:
            if isinstance(result, Failure):
                raise result.as_error()
            self._version.signature.finish(result or [])
            reply.outputs, reply.parameters = result or [], frame.parameters
        except InferError as error:
            reply.error = pending.error = error.with_traceback(None)
        if result is not None:
            if self._version.drift is not None and reply.outputs and not pending.responses:
                self._version.drift.offer(pending.delivery.request, pending.payload.inputs, reply.outputs)
            self._version.statistics.responded(pending.responses, time.monotonic_ns() - pending.sent_ns)
            pending.responses += 1
        if frame.final:
            self._streaming -= 1
            if pending.instance is not None:
                pending.instance.forget(pending.payload.number)
            pending.ended, pending.instance = True, None
            if pending.compute is not None:
                self._count_stream(pending)
        if frame.final or result is not None:
            reply.called = pending.called
            pending.delivery.respond(reply)

    def _count_stream(self, pending: PendingRequest) -> None:
        total_ns, compute = time.monotonic_ns() - pending.sent_ns, pending.compute or NO_COMPUTE
        if error := CANCELLED if pending.delivery.cancelled else pending.error:
            self._version.statistics.failed(error, total_ns, "BACKEND")
            return
        self._version.statistics.succeeded([pending.sent_ns], pending.rows, pending.started_ns, compute)
