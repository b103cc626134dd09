"""The scheduler of a model with sequence_batching: a sequence stays on one instance, and runs in order, once."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from inferbus.bus.base import MAX_QUEUED, Bus, queue_full
from inferbus.protocol.messages import TENANT, Parameters, Request, SequenceId, sequence_of
from inferbus.protocol.protos import Message
from inferbus.protocol.tensors import Tensor, has_handles
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus_workers.executor.instance_handle import InstanceHandle
from inferbus_workers.executor.instance_pool import InstancePool
from inferbus_workers.instance.frames import Failure, Respond, Results, request_numbers
from inferbus_workers.repository import samples
from inferbus_workers.scheduling.batch_executor import BatchExecutor, PendingRequest
from inferbus_workers.scheduling.batcher import BatchPolicy
from inferbus_workers.scheduling.sequence_inputs import SequenceInputs, State
from inferbus_workers.scheduling.slots import Sequence, SlotPolicy, Slots
from inferbus_workers.scheduling.version import CANCELLED, ServedVersion

STALL_S = 0.05


@dataclass(eq=False)
class _Open(Sequence[PendingRequest]):
    id: SequenceId
    fitted_id: SequenceId = 0  # for the control input
    tenant: object = None
    give_up_claim: Callable[[], None] = lambda: None
    takes_more: bool = True  # no END has come
    awaits_state: bool = False  # from the responses of a decoupled request, whose batch has ended
    state: State = field(default_factory=dict)
    expiry: asyncio.TimerHandle | None = None


class SequenceScheduler:
    takes_all_waiting = False

    def __init__(self, version: ServedVersion, pool: InstancePool, bus: Bus, folder: Path) -> None:
        self.executor = BatchExecutor(version, pool, bus, self.dispatch, on_response=self._respond)
        self._version = version
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        batching = self._version.config.sequence_batching
        self._model = quoted(self._version.config.name)
        self._iterative: bool = batching.iterative_sequence
        self._idle_s: float = batching.max_sequence_idle_microseconds / 1e6
        self._inputs = SequenceInputs(self._version.config, folder)
        self._policy = _slot_policy(self._version.config)
        self._slots = Slots[PendingRequest](self._policy)
        self._open: dict[object, _Open] = {}
        self._waiting = 0

    @property
    def window(self) -> int:
        """In sequences, so that a worker with free slots takes the next."""
        return self._pool.count * self._policy.slots

    @property
    def waiting(self) -> int:
        return self._waiting

    @property
    def open_ids(self) -> Collection[object]:
        return self._open.keys()

    def admit(self, pending: PendingRequest) -> None:
        try:
            sequence = self._sequence_for(pending)
        except InferError as error:
            self.executor.fail(pending, error, "REJECTED" if error.code is Code.UNAVAILABLE else "OTHER")
            return
        if not self._iterative:  # there the request itself stands for its sequence
            pending.delivery.leave_window()
        pending.delivery.on_cancel = partial(self._cancel, sequence, pending)
        sequence.takes_more = not _flag(pending, "sequence_end")
        sequence.waiting.append(pending)
        self._waiting += 1
        if sequence.expiry is not None:
            sequence.expiry.cancel()
        if has_handles(pending.payload.inputs):
            self.executor.fetch_inputs(pending, partial(self._fetched, sequence, pending, pending.shapes))
            pending.shapes = None
        self.executor.dispatch_at(0)

    def _sequence_for(self, pending: PendingRequest) -> _Open:
        parameters: Parameters = dict(pending.payload.parameters or {})
        sequence_id = asked_id = sequence_of(pending.delivery.request)
        if sequence_id is None and self._iterative:
            sequence_id = 2**31 - 1 - pending.payload.number % 2**30  # far from the numbers that callers choose
            parameters |= {"sequence_id": sequence_id, "sequence_start": True}
        if sequence_id is None:
            raise invalid(f"model {self._model} runs sequences, so a request needs a sequence_id other than 0")
        self._inputs.check_id(sequence_id)
        pending.payload.parameters = parameters
        if pending.rows != 1:
            raise invalid(
                f"the request has a batch of {pending.rows}; model {self._model} takes sequences one row at a time"
            )
        if self._waiting >= MAX_QUEUED:
            raise queue_full(self._version.config.name)
        sequence = self._open.get(sequence_id)
        if sequence is not None and sequence.tenant != parameters.get(TENANT):
            raise invalid(f"sequence_id {quoted(sequence_id)} cannot be used with model {self._model} now; use another")
        if not _flag(pending, "sequence_start") and not (sequence and sequence.takes_more):
            raise invalid(
                f"sequence {quoted(sequence_id)} of model {self._model} is not open: it has ended, was idle for "
                f"{self._idle_s:g} s, or was lost; its first request must set the START flag, sequence_start"
            )
        if sequence is None:
            fitted_id = self._inputs.fitted_id(sequence_id, (each.fitted_id for each in self._open.values()))
            sequence = self._open[sequence_id] = _Open(sequence_id, fitted_id=fitted_id, tenant=parameters.get(TENANT))
            if asked_id is not None:
                sequence.give_up_claim = pending.delivery.claim_sequence(partial(self._lose_link, sequence))
            self._slots.add(sequence)
        return sequence

    def _fetched(self, sequence: _Open, pending: PendingRequest, shapes: object, error: InferError | None) -> None:
        if pending not in sequence.waiting:
            return
        if error is not None:
            self._close(sequence, error)
        pending.shapes = shapes
        self.dispatch()

    def _cancel(self, sequence: _Open, pending: PendingRequest) -> None:
        # To leave out one request, or the calls that the model makes for it, would give wrong answers for the rest.
        if pending in sequence.waiting or (
            pending is sequence.running and self.executor.calls_models and not self._version.runs_once
        ):
            problem = f"sequence {quoted(sequence.id)} was ended, because one of its requests was cancelled"
            self._close(sequence, InferError(Code.CANCELLED, f"{problem}; start it again"))
        self.executor.tell_cancelled(pending)

    def lose_instances(self, instances: Iterable[InstanceHandle], reason: str) -> None:
        for assigned in [each for instance in instances for each in self._slots.on(instance)]:
            self._close(self._open[assigned.id], InferError(Code.UNAVAILABLE, f"{reason}; start the sequence again"))

    def _lose_link(self, sequence: _Open) -> None:
        problem = f"the worker that had sequence {quoted(sequence.id)} was cut off from NATS"
        self._close(sequence, InferError(Code.UNAVAILABLE, f"{problem}; start the sequence again"))

    def fail_waiting(self, error: InferError) -> None:
        for sequence in list(self._open.values()):
            self._close(sequence, error)

    def _close(self, sequence: _Open, error: InferError = CANCELLED) -> None:
        if self._open.get(sequence.id) is not sequence:
            return
        del self._open[sequence.id]
        self._slots.remove(sequence)
        sequence.give_up_claim()
        if sequence.expiry is not None:
            sequence.expiry.cancel()
        self._waiting -= len(sequence.waiting)
        while sequence.waiting:
            self.executor.fail(sequence.waiting.popleft(), error)
        self._loop.call_soon(self.dispatch)

    def dispatch(self) -> None:
        self._version.statistics.on_change()
        self._slots.assign_backlog(self._pool.instances)
        now_ns, dues = time.monotonic_ns(), []
        for instance in list(self._pool.idle):
            for assigned in self._slots.on(instance) if self._inputs.initial_state else ():
                self._add_state(self._open[assigned.id])
            chosen, due_ns = self._slots.next_batch(instance, now_ns)
            if due_ns is not None:
                dues.append(due_ns)
            elif (
                chosen and instance.device.scheduler.ranked and (wait_s := instance.device.ask(False, 1, now_ns / 1e9))
            ):
                dues.append(now_ns + math.ceil(wait_s * 1e9))
            elif chosen and self._pool.acquire(instance):
                instance.device.start(len(chosen), False, now_ns / 1e9)
                self._start(instance, [self._open[assigned.id] if assigned else None for assigned in chosen], now_ns)
        self.executor.dispatch_at(min(dues, default=None))

    def _add_state(self, sequence: _Open) -> None:
        """States may differ in shape, and then cannot share a batch."""
        if sequence.waiting and (pending := sequence.waiting[0]).shapes is not None:
            if _flag(pending, "sequence_start"):
                sequence.state = dict(self._inputs.initial_state)
            inputs = *pending.payload.inputs, *sequence.state.values()
            pending.shapes = pending.only_with, frozenset((tensor.name, tensor.shape) for tensor in inputs)

    def _start(self, instance: InstanceHandle, places: list[_Open | None], now_ns: int) -> None:
        running = {index: (each, each.waiting.popleft()) for index, each in enumerate(places) if each is not None}
        self._waiting -= len(running)
        for sequence, pending in running.values():
            sequence.running = pending
        sequence, pending = next(iter(running.values()))
        template = [*pending.payload.inputs, *sequence.state.values()]
        requests = [
            self._with_controls(*running[i]) if i in running else self._filler(template) for i in range(len(places))
        ]
        self.executor.run(
            instance,
            [pending for _, pending in running.values()],
            requests,
            partial(self._finished, instance, running, now_ns),
        )

    def _with_controls(self, sequence: _Open, pending: PendingRequest) -> Request:
        request, state = pending.payload, sequence.state
        controls = self._inputs.controls(
            sequence.fitted_id, _flag(pending, "sequence_start"), _flag(pending, "sequence_end")
        )
        outputs = (*request.outputs, *sorted(state.keys() - request.outputs))
        return replace(request, inputs=[*request.inputs, *controls, *state.values()], outputs=outputs, rows=1)

    def _filler(self, template: list[Tensor]) -> Request:
        blanks = [samples.zeros(tensor.name, tensor.datatype, tensor.shape) for tensor in template]
        inputs = [*blanks, *self._inputs.controls(None, False, False)]
        return Request(self._version.config.name, inputs, number=next(request_numbers))

    def _finished(
        self,
        instance: InstanceHandle,
        running: dict[int, tuple[_Open, PendingRequest]],
        started_ns: int,
        outcome: Results,
        crashed: bool,
    ) -> None:
        batch = [pending for _, pending in running.values()]
        self.executor.came_back(instance, batch, crashed)
        done = {}
        for index, (sequence, pending) in running.items():
            result = outcome.failure or outcome.results[index][0]
            if not isinstance(result, Failure):
                result = _take_state(sequence.state, result, pending.payload.outputs)
            if index in outcome.rescheduled and not pending.ended:
                self._reschedule(sequence, pending)
            else:
                done[pending] = [result]
                sequence.awaits_state = self._version.decoupled and bool(sequence.state) and not pending.ended
                if not sequence.awaits_state:
                    self._move_on(sequence, pending)
        if self._version.decoupled:
            self.executor.executed_streams(batch, outcome)
        elif outcome.failure is not None:  # no rerun: the model's state may have changed
            for pending in batch:
                self.executor.fail_in_model(pending, outcome.failure.as_error())
        else:
            self.executor.answer(list(done), list(done.values()), started_ns, outcome)
        self.dispatch()

    def _respond(self, pending: PendingRequest, frame: Respond) -> None:
        sequence = self._open.get((pending.payload.parameters or {}).get("sequence_id"))
        if sequence is not None and sequence.running is not pending:
            sequence = None
        if self._inputs.initial_state and isinstance(frame.result, list):
            frame.result = _take_state(sequence.state if sequence else {}, frame.result, pending.payload.outputs)
        self.executor.respond(pending, frame)
        if frame.final and sequence is not None and sequence.awaits_state:
            self._move_on(sequence, pending)
            self.executor.dispatch_at(0)

    def _reschedule(self, sequence: _Open, pending: PendingRequest) -> None:
        if pending.delivery.cancelled or self._open.get(sequence.id) is not sequence:
            self._close(sequence)
            self.executor.fail(pending, CANCELLED)
            return
        pending.payload.parameters = (pending.payload.parameters or {}) | {"sequence_start": False}
        sequence.running = None
        sequence.waiting.appendleft(pending)
        self._waiting += 1

    def _move_on(self, sequence: _Open, pending: PendingRequest) -> None:
        sequence.running, sequence.awaits_state = None, False
        if sequence.waiting or self._open.get(sequence.id) is not sequence:
            return
        if self._iterative or _flag(pending, "sequence_end"):
            self._close(sequence)
        else:
            self._start_idling(sequence)

    def _start_idling(self, sequence: _Open) -> None:
        sequence.expiry = self._loop.call_later(self._idle_s, self._expire, sequence, time.monotonic() + self._idle_s)

    def _expire(self, sequence: _Open, due_at: float) -> None:
        """A late timer means that this process stalled, and the next request may be waiting unread."""
        if time.monotonic() - due_at > STALL_S:
            self._start_idling(sequence)
        else:
            self._close(sequence)


def _flag(pending: PendingRequest, name: str) -> bool:
    return bool(pending.payload.parameters and pending.payload.parameters.get(name))


def _take_state(state: State, outputs: list[Tensor], wanted: tuple[str, ...]) -> list[Tensor]:
    """Keep the outputs that are state, and give those that the caller wants."""
    for tensor in outputs:
        if before := state.get(tensor.name):
            state[tensor.name] = Tensor(before.name, tensor.datatype, tensor.shape, tensor.data)
    return [tensor for tensor in outputs if tensor.name in wanted]


def _slot_policy(config: Message) -> SlotPolicy:
    batching, rows = config.sequence_batching, max(1, config.max_batch_size)
    if not batching.HasField("oldest"):
        direct = batching.direct
        return SlotPolicy(rows, None, direct.minimum_slot_utilization, direct.max_queue_delay_microseconds * 1000)
    oldest = batching.oldest
    policy = BatchPolicy(
        config.max_batch_size, frozenset(oldest.preferred_batch_size), oldest.max_queue_delay_microseconds * 1000
    )
    return SlotPolicy(oldest.max_candidate_sequences if oldest.max_candidate_sequences > 0 else rows, policy)
