"""Chooses the requests to trace, and records their time in the gateway."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from inferbus.protocol.messages import Reply, Request
from inferbus.protocol.traces import MAX_ID_CHARS, Purpose, Trace, Visit
from inferbus.registry.base import Registry
from inferbus.system.errors import Code, InferError
from inferbus.tracing.exporter import Exporter
from inferbus.tracing.settings import Setting, TraceOptions, TraceSettings
from inferbus_gateway.access.identity import Peer
from inferbus_gateway.access.tenancy import Handle, OnReply
from inferbus_gateway.core.tracing.files import TraceFiles

log = logging.getLogger(__name__)

_RECEIVING = {"HTTP": "HTTP_RECV", "GRPC": "GRPC_WAITREAD"}


class Counters(Protocol):
    def add(self, name: str, amount: int) -> int:
        """Give the new total."""


class Sampler:
    """Triton's rate and count. A model with no count of its own draws on the server's."""

    def __init__(self, settings: TraceSettings, counters: Counters) -> None:
        self._settings = settings
        self._add = counters.add

    def takes(self, model: str) -> bool:
        setting, owner = self._settings.of(model), self._settings.owner(model)
        if not setting.rate or not self.remaining(setting) or self._add(f"seen:{owner}", 1) % setting.rate:
            return False
        # Another process of the group may have taken the last one meanwhile.
        return setting.count < 0 or self._add(f"taken:{setting.count_revision}", 1) <= setting.count

    def remaining(self, setting: Setting) -> int:
        """-1 for no limit."""
        return -1 if setting.count < 0 else max(0, setting.count - self._add(f"taken:{setting.count_revision}", 0))


class Files(Protocol):
    def add(self, visits: list[Visit], setting: Setting) -> None: ...

    async def close(self) -> None: ...


class Tracer:
    def __init__(self, registry: Registry, options: TraceOptions, counters: Counters, files: Files | None) -> None:
        """The processes of a group have their `counters` and `files` in common."""
        self.settings = TraceSettings(registry, options)
        self.sampler = Sampler(self.settings, counters)
        self._exporter = Exporter(options) if options.exports else None
        self._files = (files or TraceFiles(options.file)) if options.writes_files else None
        self.warn_if_futile()

    def warn_if_futile(self) -> None:
        if self.settings.any_on and not (self._exporter or self._files):
            log.warning("nothing is traced until the server starts with --trace-config triton,file= or mode=")

    def call(self, request: Request, peer: Peer, on_reply: OnReply, start: Callable[[OnReply], Handle]) -> Handle:
        """Start a request, and trace it if it is one to trace."""
        setting = self.settings.of(request.model)
        context, parent_id = self._choose(request.model, setting, peer.headers)
        if context is None:
            return start(on_reply)
        protocol, now_ns = peer.protocol, time.time_ns()
        times = {f"{_RECEIVING[protocol]}_{edge}": now_ns for edge in ("START", "END")}
        visit = Visit(context, parent_id, request.model[:MAX_ID_CHARS], request.id[:MAX_ID_CHARS], times, protocol)
        request.trace, visit.version = context, -1 if request.version is None else request.version
        traced = _TracedCall(visit, on_reply, lambda visits: self._record(setting, visits))
        try:
            traced.handle = start(traced.receive)
        except Exception as error:
            traced.end(error.code if isinstance(error, InferError) else Code.INTERNAL)
            raise
        return traced

    async def close(self) -> None:
        if destination := self._exporter or self._files:
            await destination.close()

    def _choose(self, model: str, setting: Setting, headers: Mapping[bytes, bytes]) -> tuple[Trace | None, str]:
        if not (setting.is_on and (self._exporter or self._files)):
            return None, ""
        purpose = Purpose.FILE_WITH_TENSORS if "TENSORS" in setting.levels else Purpose.FILE
        if self._exporter:
            given = headers.get(b"traceparent", b"").decode("latin-1")
            if caller := given and Trace.read(given, headers.get(b"tracestate", b"").decode("latin-1")):
                return caller.child() if caller.is_sampled else None, caller.span_id
            purpose = Purpose.EXPORT
        return Trace.begin(purpose) if self.sampler.takes(model) else None, ""

    def _record(self, setting: Setting, visits: list[Visit]) -> None:
        if self._exporter:
            self._exporter.add(visits)
        elif self._files:
            self._files.add(visits, setting)


class _TracedCall:
    handle: Handle

    def __init__(self, visit: Visit, on_reply: OnReply, record: Callable[[list[Visit]], None]) -> None:
        self._visits = [visit]
        self._on_reply = on_reply
        self._record = record
        self._ending = False

    def receive(self, reply: Reply) -> None:
        if not reply.final:
            self._on_reply(reply)
            return
        self._ending, own = True, self._visits[0]  # answering may close the stream, which cancels this call
        self._visits += reply.visits or ()
        own.times["INFER_RESPONSE_COMPLETE"] = own.times[f"{own.protocol}_SEND_START"] = time.time_ns()
        try:
            self._on_reply(reply)
        finally:
            self.end(reply.error.code if reply.error else None)

    def cancel(self) -> None:
        self.handle.cancel()
        if not self._ending:
            self.end(Code.CANCELLED)

    def hold(self, held: bool) -> None:
        self.handle.hold(held)

    def end(self, failure: Code | None) -> None:
        self._ending, own, now_ns = True, self._visits[0], time.time_ns()
        own.times.setdefault(f"{own.protocol}_SEND_START", now_ns)
        own.times[f"{own.protocol}_SEND_END"], own.error = now_ns, "" if failure is None else failure.name
        self._record(self._visits)
