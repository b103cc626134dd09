"""Answers what models ask of their worker: calls to other models, loads and unloads, and metrics."""

import socket
from collections.abc import Callable
from functools import partial

from inferbus import audit, tasks
from inferbus.bus.base import Bus
from inferbus.caller import Caller
from inferbus.errors import InferError
from inferbus.messages import DEFAULT_TIMEOUT_S, Reply
from inferbus.registry import orders
from inferbus.registry.base import Registry
from inferbus.registry.catalog import ready_versions
from inferbus_workers.instance import frames
from inferbus_workers.instance.frames import Answer, Failure
from inferbus_workers.instance.lane import Lane
from inferbus_workers.reporting.custom_metrics import CustomMetrics
from inferbus_workers.tracing.tracer import Tracer


class Services:
    def __init__(
        self,
        bus: Bus,
        registry: Registry,
        metrics: CustomMetrics,
        is_local: Callable[[str], bool],
        tracer: Tracer,
        timeout_s: float,
    ) -> None:
        self.called: set[str] = set()  # the models of this worker that others have called
        self._caller = Caller(bus)
        self._registry = registry
        self._metrics = metrics
        self._is_local = is_local
        self._tracer = tracer
        self._timeout_s = timeout_s

    def handle(self, lane: Lane, frame: frames.Question) -> None:
        if isinstance(frame, frames.UpdateMetric):
            self._metrics.update(frame.metric, frame.action, frame.value)
            return
        try:
            if isinstance(frame, frames.Infer):
                self._infer(lane, frame)
            elif isinstance(frame, frames.Abandon):
                lane.grants.pop(frame.call, None)
                lane.at_end.pop(frame.call, lambda: None)()
                lane.send(Answer(frame.call))
            elif isinstance(frame, frames.Control):
                tasks.spawn(self._control(lane, frame))
            elif isinstance(frame, frames.OpenMetric):
                metric = self._metrics.open(frame.definition, lane)
                lane.at_end["metrics"] = partial(self._metrics.close, lane)
                lane.send(Answer(frame.call, value=metric))
            else:
                lane.send(Answer(frame.call, value=self._metrics.read(frame.metric)))
        except InferError as error:
            lane.send(Answer(frame.call, failure=Failure.of(error)))

    def _infer(self, lane: Lane, frame: frames.Infer) -> None:
        """As in Triton, the call goes on if the request that led to it is cancelled, since it may have side effects."""
        if self._is_local(frame.request.model):  # the catalog may trail a model that has only just loaded
            self.called.add(frame.request.model)
        else:
            self._registry.catalog.serving(frame.request.model)
        frame.request.background = lane.background
        # A short timeout is meant for live requests, which background ones must wait behind.
        frame.request.timeout_s = max(self._timeout_s, DEFAULT_TIMEOUT_S) if lane.background else self._timeout_s
        on_reply: Callable[[Reply], None] = partial(_pass_reply, lane, frame.call, frame.request.streamed)
        if self._tracer.open or frame.request.trace:
            on_reply = self._tracer.continue_in(frame.request, on_reply, lane)
        call = self._caller.call(frame.request, on_reply)
        lane.at_end[frame.call] = call.cancel
        if frame.request.streamed:
            call.hold(True)
            lane.grants[frame.call] = call.grant

    async def _control(self, lane: Lane, frame: frames.Control) -> None:
        answer = Answer(frame.call)
        actor = audit.Actor(f"model {lane.model}", f"worker on {socket.gethostname()}")
        try:
            if frame.action == "load":
                detail = "with an override" * bool(frame.argument or frame.files)
                async with audit.recording(self._registry, actor, "model.load", frame.model, detail):
                    await orders.load_model(self._registry, frame.model, frame.argument, frame.files)
            elif frame.action == "unload":
                async with audit.recording(self._registry, actor, "model.unload", frame.model):
                    await orders.unload_model(self._registry, frame.model, with_dependents=bool(frame.argument))
            elif record := self._registry.catalog.models.get(frame.model):
                answer.value = float(any(frame.argument in ("", "-1", str(n)) for n in ready_versions(record)))
        except InferError as error:
            answer.failure = Failure.of(error)
        lane.send(answer)


def _pass_reply(lane: Lane, call: int, streamed: bool, reply: Reply) -> None:
    if reply.final:
        lane.at_end.pop(call, None)
        lane.grants.pop(call, None)
    failure = Failure.of(reply.error) if reply.error else None
    answer = Answer(call, reply.outputs, failure, reply.final, parameters=reply.parameters)
    if streamed:  # by value, since descriptors that the model is slow to take would fill their socket
        lane.send(answer)
    else:
        lane.give(answer)
