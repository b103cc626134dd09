"""An OTLP/HTTP receiver on loopback, which decodes the real protobufs."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from kit.processes import eventually


class Collector:
    def __init__(self):
        self.spans, self.bodies, self.answering = [], [], threading.Event()
        self.answering.set()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                collector._take(self.rfile.read(int(self.headers["Content-Length"])))
                collector.answering.wait()
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # an exporter may have given up
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1/traces"
        settings = "mode=opentelemetry", f"opentelemetry,url={self.url}", "opentelemetry,bsp_schedule_delay=20"
        self.flags = [f"--trace-config={each}" for each in settings]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()

    def trace(self, trace_id, count):
        """Wait for a trace's spans, and give each by the names of its ancestors and itself."""

        def found():
            return {span.id: span for span in list(self.spans) if span.trace_id == trace_id}

        def path(span):
            return f"{path(spans[span.parent])}/{span.name}" if span.parent in spans else span.name

        eventually(lambda: len(found()) >= count)
        spans = found()
        return {path(span): span for span in spans.values()}

    def _take(self, body):
        self.bodies.append(body)
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.spans += [_plain(span, group.resource) for scope in group.scope_spans for span in scope.spans]


def _plain(span, resource):
    return SimpleNamespace(
        name=span.name,
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        trace_id=span.trace_id.hex(),
        state=span.trace_state,
        start=span.start_time_unix_nano,
        end=span.end_time_unix_nano,
        error=span.status.message,
        events=[event.name for event in span.events],
        attributes=_values(span.attributes),
        resource=_values(resource.attributes),
    )


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}
