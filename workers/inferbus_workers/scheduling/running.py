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
from inferbus.protocol.tensors import Tensor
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
    Results,
    Scope,
    task_numbers,
)
from inferbus_workers.repository.signature import Accepted
from inferbus_workers.scheduling.tenant_errors import ErrorScreen
from inferbus_workers.scheduling.version import CANCELLED, ServedVersion
from inferbus_workers.telemetry.statistics import Statistics

log = logging.getLogger(__name__)

SLOW_FETCH_S = 0.5


class PendingRequest(Struct, eq=False):
    delivery: Delivery
    task: InstanceRequest
    rows: int
    shapes: Hashable
    arrived_ns: int
    sent_ns: int  # when it joined the model's queue, which is where statistics count from
    only_with: Hashable = None  # what its batch must have in common beside shapes, and part of `shapes` if set
    rank: int = 0  # the lowest runs first
    length: int = 0  # along the padded dimension
    crashes: int = 0
    lane: InstanceHandle | None = None  # while it runs, or streams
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
        self, number: int, instances: InstancePool, labels: dict[str, list[str]], statistics: Statistics, bus: Bus
    ) -> None:
        super().__init__(number, instances.config, labels, statistics)
        self._bus = bus
        self._instances = instances
        self._loop = asyncio.get_running_loop()
        self._wake_up: asyncio.Handle | None = None
        self._running = self._streaming = 0
        self._stopped_with: InferError | None = None
        self._screen = ErrorScreen(self.config.name, self._loop.call_later)
        self._calls_models = False
        instances.on_idle = self._dispatch
        instances.on_restart = partial(statistics.count, counters.RESTARTS)

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._running or self._streaming)

    @property
    def pids(self) -> list[int]:
        return self._instances.pids

    @property
    def trouble(self) -> str:
        return self._instances.trouble

    @property
    def calls_models(self) -> bool:
        self._calls_models = self._calls_models or any(lane.calls_models for lane in self._instances.lanes)
        return self._calls_models

    def tell_instances(self, frame: Frame) -> None:
        self._instances.tell(frame)

    def schedule(self, delivery: Delivery, accepted: Accepted, arrived_ns: int) -> None:
        request = delivery.request
        if self._streaming >= MAX_QUEUED:
            self.fail(delivery, queue_full(request.model), arrived_ns, "REJECTED")
            return
        outputs, rows, shapes = accepted
        if members := request.members:
            rows *= len(members)
            if rows > self.config.max_batch_size:  # an earlier step has made more rows of each
                self.fail(delivery, queue_full(request.model), arrived_ns)
                return
        task = InstanceRequest(
            next(task_numbers), request.inputs, outputs, rows, request.id, request.parameters, members
        )
        job = PendingRequest(delivery, task, rows, shapes, arrived_ns, arrived_ns - delivery.queued_ns)
        if (parameters := request.parameters) and (TENANT in parameters or PINS in parameters):
            self._screen.has_tenants |= TENANT in parameters
            if self.calls_models:  # a call may be for any request of its batch, and has one tenant
                job.only_with = parameters.get(TENANT), parameters.get(PINS)
                job.shapes = job.only_with, shapes
        self._admit(job)

    async def stop(self, error: InferError | None = None) -> None:
        self._stopped_with = error
        await self._instances.stop()
        if error is not None:
            self._fail_waiting(error)

    @abc.abstractmethod
    def _admit(self, job: PendingRequest) -> None: ...

    @abc.abstractmethod
    def _dispatch(self) -> None:
        """Start whatever can run now."""

    @abc.abstractmethod
    def _fail_waiting(self, error: InferError) -> None: ...

    def _run_alone(self, job: PendingRequest) -> bool:
        """Have it run again in a batch of its own, if that is safe."""
        return False

    def _fail(self, job: PendingRequest, error: InferError, reason: str = "OTHER") -> None:
        if not job.started_ns:
            self.fail(job.delivery, error, job.arrived_ns, reason)
        elif not job.ended:
            self._respond(job, Respond(job.task.number, Failure.of(error), final=True))

    def _dispatch_at(self, due_ns: int | None) -> None:
        if self._wake_up is not None:
            self._wake_up.cancel()
        delay_s = None if due_ns is None else (due_ns - time.monotonic_ns()) / 1e9
        self._wake_up = None if delay_s is None else self._loop.call_later(delay_s, self._dispatch)

    def _fetch_inputs(self, job: PendingRequest, then: Callable[[InferError | None], None]) -> None:
        async def fetch() -> None:
            # Inputs whose owner is slow, or gone, must not keep other requests out.
            failure, timer = None, self._loop.call_later(SLOW_FETCH_S, job.delivery.leave_window)
            try:
                job.task.inputs = await self._bus.fetch(job.task.inputs, tenant_in(job.task.parameters))
            except InferError as error:
                failure = error.with_traceback(None)
            timer.cancel()
            self._preparing -= 1
            then(failure)

        self._preparing += 1
        spawn(fetch())

    def _run(
        self, lane: InstanceHandle, batch: Sequence[PendingRequest], tasks: list[InstanceRequest], done: OnDone
    ) -> None:
        """`lane` must have been reserved."""
        self._running += 1
        lane.runs_once, failed_in_batch = self.runs_once, None
        if self._screen.has_tenants:
            done, failed_in_batch = self._screen.watch(tasks, done)
        for job in batch:
            job.lane, lane.requests[job.task.number] = lane, job
            if self.decoupled and not job.started_ns:
                job.started_ns = time.monotonic_ns()
                self._streaming += 1
                respond = partial(self._respond_unless_ended, job)
                lane.streams[job.task.number] = self._screen.watch_stream(job.task, failed_in_batch, respond)
                job.delivery.on_credit = partial(self._pass_credit, lane, job.task.number)
        if self.tracer.open:
            sent = {task.number: task for task in tasks}
            self.tracer.note_batch([(job.delivery.request, sent[job.task.number]) for job in batch])
        lane.execute(tasks, done)

    def _pass_credit(self, lane: InstanceHandle, number: int, taken: int) -> None:
        lane.send(Credit(number, taken))

    def _came_back(self, lane: InstanceHandle, batch: Sequence[PendingRequest], crashed: bool) -> None:
        self._running -= 1
        self._instances.give_back(lane, alive=not crashed)
        for job in batch:
            if job.ended or not self.decoupled:
                job.lane = None
                lane.requests.pop(job.task.number, None)

    def _tell_cancelled(self, job: PendingRequest) -> None:
        if job.lane is not None:
            job.lane.send(Cancel(job.task.number))
        for end_if_abandoned in list(job.calls.values()) if job.calls else ():
            end_if_abandoned()

    def _answer(
        self,
        batch: Sequence[PendingRequest],
        results: Sequence[list[Tensor] | Failure],
        started_ns: int,
        outcome: Results,
    ) -> None:
        compute, parameters = outcome.compute, outcome.parameters
        rows = all_rows = 0
        sent: list[int] = []
        for job, result in zip(batch, results, strict=True):
            all_rows += job.rows
            try:
                if job.delivery.cancelled:
                    raise InferError(CANCELLED.code, CANCELLED.message)
                if isinstance(result, Failure):
                    if result.scope is Scope.BATCH and self._run_alone(job):
                        continue
                    raise result.as_error()
                self.signature.finish(result)
            except InferError as error:
                self._fail(job, error, "BACKEND")
                continue
            reply = Reply(result, self.number, compute)
            if members := job.task.members:
                if outcome.apart and (responses := outcome.apart.get(job.task.number)):
                    reply.members = [self._reply_to_member(job, each, compute) for each in responses]
                answered = sum(not each.error for each in reply.members) if reply.members else len(members)
                rows += job.rows // len(members) * answered
                sent += [job.sent_ns] * answered
            else:
                rows += job.rows
                sent.append(job.sent_ns)
                if parameters:
                    reply.parameters = parameters.get(job.task.number)
                if self.drift is not None:
                    self.drift.offer(job.delivery.request, job.task.inputs, result)
            job.delivery.respond(reply)
        if sent:
            self.statistics.succeeded(sent, rows, started_ns, compute)
            self.statistics.executed(all_rows, compute)

    def _reply_to_member(self, job: PendingRequest, result: list[Tensor] | Failure, compute: Compute) -> Reply:
        try:
            if isinstance(result, Failure):
                raise result.as_error()
            self.signature.finish(result)
        except InferError as error:
            self.statistics.failed(error, time.monotonic_ns() - job.sent_ns, "BACKEND")
            return Reply.failure(error)
        return Reply(result, self.number, compute)

    def _fail_in_model(self, job: PendingRequest, error: InferError) -> None:
        if error.code is Code.INTERNAL:
            reason = quoted(error.message) if logs.choices.error_text else f"its caller was told why {WITHHELD}"
            log.error("model %s failed a request: %s", quoted(self.config.name), reason)
        self._fail(job, self._stopped_with or error, "BACKEND")

    def _executed_streams(self, batch: Sequence[PendingRequest], outcome: Results) -> None:
        """A decoupled request goes on after its batch, but no longer keeps others out."""
        self.statistics.executed(sum(job.rows for job in batch), outcome.compute)
        for job in batch:
            first, job.compute = job.compute is None, outcome.compute
            job.delivery.leave_window()
            if job.ended and first:
                self._count_stream(job)
            elif not job.ended and outcome.failure is not None:
                self._fail_in_model(job, outcome.failure.as_error())

    def _respond_unless_ended(self, job: PendingRequest, frame: Respond) -> None:
        if not job.ended:  # its batch may have failed while the response was held
            self._respond(job, frame)

    def _respond(self, job: PendingRequest, frame: Respond) -> None:
        result, reply = frame.result, Reply([], self.number, final=frame.final, bare=frame.result is None)
        try:
            if isinstance(result, Failure):
                raise result.as_error()
            self.signature.finish(result or [])
            reply.outputs, reply.parameters = result or [], frame.parameters
        except InferError as error:
            reply.error = job.error = error.with_traceback(None)
        if result is not None:
            if self.drift is not None and reply.outputs and not job.responses:
                self.drift.offer(job.delivery.request, job.task.inputs, reply.outputs)
            self.statistics.responded(job.responses, time.monotonic_ns() - job.sent_ns)
            job.responses += 1
        if frame.final:
            self._streaming -= 1
            if job.lane is not None:
                job.lane.streams.pop(job.task.number, None)
                job.lane.requests.pop(job.task.number, None)
            job.ended, job.lane = True, None
            if job.compute is not None:
                self._count_stream(job)
        if frame.final or result is not None:
            job.delivery.respond(reply)

    def _count_stream(self, job: PendingRequest) -> None:
        total_ns, compute = time.monotonic_ns() - job.sent_ns, job.compute or NO_COMPUTE
        if error := CANCELLED if job.delivery.cancelled else job.error:
            self.statistics.failed(error, total_ns, "BACKEND")
            return
        self.statistics.succeeded([job.sent_ns], job.rows, job.started_ns, compute)
