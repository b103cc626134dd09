"""A traced request's time with one model.

A worker that can export does so itself. Otherwise its visits go back with the final reply, gathering those of
ensemble steps and BLS calls on the way, until they reach the gateway.
"""

import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec

from inferbus.bus.base import Delivery, Relay
from inferbus.protocol.messages import TRACEPARENT, Reply, Request
from inferbus.protocol.traces import MAX_ID_CHARS, MAX_VISITS, Purpose, Trace, Visit
from inferbus.tracing.exporter import Exporter
from inferbus.tracing.settings import TraceSettings
from inferbus_workers.telemetry.tracing import tensors

OnReply = Callable[[Reply], None]


@dataclass(eq=False)
class _Open:
    visit: Visit
    with_tensors: bool
    gathered: list[Visit] = field(default_factory=list)


class Tracer:
    def __init__(self, settings: TraceSettings | None = None) -> None:
        self.open: dict[str, _Open] = {}  # by traceparent
        self._settings = settings
        self._exporter = Exporter(settings.options) if settings and settings.options.exports else None
        self._host = socket.gethostname()

    def follow(self, delivery: Delivery, version: int) -> Delivery:
        """Give a delivery whose request names this visit as the parent of any calls, or is not traced at all."""
        request, now_ns = delivery.request, time.time_ns()
        if (caller := self._accepted(request)) is None:
            request.trace = None
            return delivery
        sent_ns = now_ns - delivery.queued_ns
        times = {"REQUEST_START": sent_ns, "QUEUE_START": sent_ns, "WORKER_START": now_ns}
        visit = Visit(caller.child(), caller.span_id, request.model, request.id[:MAX_ID_CHARS], times, version=version)
        visit.facts = {"inferbus.worker_host": self._host, "inferbus.redelivered": request.repeated}
        # A producer can ask for anything, so this worker must have been told too.
        allowed = self._settings is not None and self._settings.any_tensors
        state = self.open[visit.context.parent] = _Open(visit, allowed and caller.purpose == Purpose.FILE_WITH_TENSORS)
        if state.with_tensors:
            visit.tensors += tensors.traced("TENSOR_QUEUE_INPUT", request.inputs)
        relay = Relay(delivery, partial(self._pass_on, state, delivery))
        relay.request = msgspec.structs.replace(request, trace=visit.context)
        return relay

    def note_batch(self, batch: Sequence[tuple[Request, Request]]) -> None:
        rows, now_ns = sum(task.rows for _, task in batch), time.time_ns()
        for request, task in batch:
            if request.trace and (state := self.open.get(request.trace.parent)):
                state.visit.times.setdefault("COMPUTE_START", now_ns)
                state.visit.facts |= {"inferbus.batch_rows": rows, "inferbus.batch_requests": len(batch)}
                task.parameters = {**(task.parameters or {}), TRACEPARENT: request.trace.parent}

    def continue_in(self, call: Request, on_reply: OnReply) -> OnReply:
        """Make a call part of the visit that it names."""
        state = self.open.get(call.trace.parent) if call.trace else None
        call.trace = state.visit.context if state else None
        return partial(_gather, state, on_reply) if state else on_reply

    async def close(self) -> None:
        if self._exporter:
            await self._exporter.close()

    def _accepted(self, request: Request) -> Trace | None:
        given = request.trace
        caller = given and Trace.read(given.parent, given.state, given.purpose)
        if not (caller and caller.is_sampled):
            return None
        can_export = self._exporter and self._settings and self._settings.of(request.model).is_on
        return caller if caller.purpose != Purpose.OFFERED or can_export else None

    def _pass_on(self, state: _Open, delivery: Delivery, reply: Reply) -> None:
        visit = state.visit
        if state.with_tensors and len(visit.tensors) < 2 * tensors.MAX_TENSORS:
            visit.tensors += tensors.traced("TENSOR_BACKEND_OUTPUT", reply.outputs)
        if reply.final:
            self.open.pop(visit.context.parent, None)
            _conclude(visit, reply)
            if self._exporter and visit.context.purpose == Purpose.EXPORT:
                self._exporter.add([visit, *state.gathered])
            else:
                reply.visits = [visit, *state.gathered]
                tensors.trim(reply.visits)
        delivery.respond(reply)


def _gather(state: _Open, on_reply: OnReply, reply: Reply) -> None:
    state.gathered += (reply.visits or [])[: MAX_VISITS - 1 - len(state.gathered)]
    on_reply(reply)


def _conclude(visit: Visit, reply: Reply) -> None:
    times, now_ns = visit.times, time.time_ns()
    if started_ns := times.get("COMPUTE_START"):
        compute = reply.compute
        times["COMPUTE_INPUT_END"] = min(started_ns + compute.input_ns, now_ns)
        times["COMPUTE_OUTPUT_START"] = max(now_ns - compute.output_ns, times["COMPUTE_INPUT_END"])
        times["COMPUTE_END"] = now_ns
    times["REQUEST_END"], visit.error = now_ns, reply.error.code.name if reply.error else ""
