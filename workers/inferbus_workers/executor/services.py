"""Answers what models ask of their worker: calls to other models, loads and unloads, and metrics."""

import socket
from collections.abc import Callable
from functools import partial

from inferbus.bus.base import Bus
from inferbus.registry import audit, orders
from inferbus.registry.base import Registry
from inferbus.registry.catalog import ready_versions
from inferbus.system import tasks
from inferbus.system.errors import InferError
from inferbus_workers.executor.bls import BlsCaller
from inferbus_workers.executor.instance_handle import InstanceHandle
from inferbus_workers.instance import frames
from inferbus_workers.instance.frames import Answer, Failure
from inferbus_workers.telemetry.custom_metrics import CustomMetrics
from inferbus_workers.telemetry.tracing.tracer import Tracer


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
        self._bls = BlsCaller(bus, tracer, timeout_s)
        self._registry = registry
        self._metrics = metrics
        self._is_local = is_local

    def handle(self, instance: InstanceHandle, frame: frames.Question) -> None:
        if isinstance(frame, frames.UpdateMetric):
            self._metrics.update(frame.metric, frame.action, frame.value)
            return
        try:
            if isinstance(frame, frames.Infer):
                self._infer(instance, frame)
            elif isinstance(frame, frames.Abandon):
                instance.abandon_call(frame.call)
                instance.send(Answer(frame.call))
            elif isinstance(frame, frames.Control):
                tasks.spawn(self._control(instance, frame))
            elif isinstance(frame, frames.OpenMetric):
                metric = self._metrics.open(frame.definition, instance)
                instance.undo_at_end("metrics", partial(self._metrics.close, instance))
                instance.send(Answer(frame.call, value=metric))
            else:
                instance.send(Answer(frame.call, value=self._metrics.read(frame.metric)))
        except InferError as error:
            instance.send(Answer(frame.call, failure=Failure.of(error)))

    def _infer(self, instance: InstanceHandle, frame: frames.Infer) -> None:
        if self._is_local(frame.request.model):  # the catalog may trail a model that has only just loaded
            self.called.add(frame.request.model)
        else:
            self._registry.catalog.serving(frame.request.model)
        self._bls.call(instance, frame)

    async def _control(self, instance: InstanceHandle, frame: frames.Control) -> None:
        answer = Answer(frame.call)
        actor = audit.Actor(f"model {instance.model}", f"worker on {socket.gethostname()}")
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
        instance.send(answer)
