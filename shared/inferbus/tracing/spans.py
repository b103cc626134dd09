"""Visits as OpenTelemetry spans, named as Triton names them. Only this module imports the SDK."""

import os
import socket
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, ParentBased

from inferbus.protocol.traces import Visit
from inferbus.system import __version__
from inferbus.tracing.settings import TraceOptions


class _ChosenIds(RandomIdGenerator):
    """A visit's ids were sent on to its children long before its span is made."""

    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        chosen, self.span_id = self.span_id, 0
        return chosen or super().generate_span_id()


class Spans:
    def __init__(self, options: TraceOptions) -> None:
        ours = {"service.name": "inferbus", "service.version": __version__, "host.name": socket.gethostname()}
        given = {**OTELResourceDetector().detect().attributes, **options.resource}
        resource = Resource.create({**ours, "process.pid": os.getpid(), **given})
        self._ids = _ChosenIds()
        self._provider = TracerProvider(ParentBased(ALWAYS_ON), resource, False, id_generator=self._ids)
        batching = options.batching.get
        self._provider.add_span_processor(
            BatchSpanProcessor(
                OTLPSpanExporter(options.url or None),
                batching("max_queue_size"),
                batching("schedule_delay"),
                batching("max_export_batch_size"),
            )
        )
        self._tracer = self._provider.get_tracer("inferbus", __version__)

    def add(self, visit: Visit) -> None:
        times, ids = visit.times, self._ids
        ids.trace_id, ids.span_id = int(visit.context.trace_id, 16), int(visit.context.span_id, 16)
        attributes = {"triton.model_name": visit.model, "triton.request_id": visit.request_id, **visit.facts}
        if not visit.protocol:
            attributes["triton.model_version"] = visit.version
        span = self._tracer.start_span(
            "InferRequest" if visit.protocol else visit.model,
            _parent_of(visit),
            trace.SpanKind.SERVER if visit.protocol else trace.SpanKind.CONSUMER,
            attributes,
            start_time=min(times.values()),
        )
        if visit.error:
            span.set_status(trace.StatusCode.ERROR, visit.error)
        computing = {name: ns for name, ns in times.items() if name.startswith("COMPUTE_")}
        if not visit.protocol:
            self._add_stage("queue", span, times["QUEUE_START"], times.get("COMPUTE_START", times["WORKER_START"]), {})
        if computing:
            self._add_stage("compute", span, times["COMPUTE_START"], times["COMPUTE_END"], computing)
        _end(span, {name: ns for name, ns in times.items() if name not in computing}, max(times.values()))

    def flush(self) -> None:
        self._provider.shutdown()

    def _add_stage(self, name: str, parent: trace.Span, start_ns: int, end_ns: int, events: Mapping[str, int]) -> None:
        _end(self._tracer.start_span(name, trace.set_span_in_context(parent), start_time=start_ns), events, end_ns)


def _parent_of(visit: Visit) -> Context:
    if not visit.parent_id:
        return Context()
    state = trace.TraceState.from_header([visit.context.state])
    ids = int(visit.context.trace_id, 16), int(visit.parent_id, 16)
    parent = trace.SpanContext(*ids, True, trace.TraceFlags(trace.TraceFlags.SAMPLED), state)
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())


def _end(span: trace.Span, events: Mapping[str, int], end_ns: int) -> None:
    for name, ns in events.items():
        span.add_event(name, timestamp=ns)
    span.end(end_ns)
