"""Hands visits to OpenTelemetry on a thread, so that neither its import nor a collector can hold up a request."""

import asyncio
import importlib.util
import logging
import queue
import threading
from collections.abc import Sequence

from inferbus.protocol.traces import Visit
from inferbus.system.errors import SetupError, install_command
from inferbus.tracing.settings import TraceOptions

log = logging.getLogger(__name__)

MAX_WAITING = 4096  # requests' worth of visits
FLUSH_PATIENCE_S = 3

_NEEDED = ("opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http")


class Exporter:
    def __init__(self, options: TraceOptions) -> None:
        if not all(map(_is_installed, _NEEDED)):
            raise SetupError(f"--trace-config mode=opentelemetry needs its SDK; run {install_command('tracing')}")
        self._options = options
        self._waiting = queue.SimpleQueue[Sequence[Visit] | None]()
        self._thread: threading.Thread | None = None
        self._has_dropped = False

    def add(self, visits: Sequence[Visit]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._export, name="traces", daemon=True)
            self._thread.start()
        if self._waiting.qsize() < MAX_WAITING:
            self._waiting.put(visits)
        elif not self._has_dropped:
            self._has_dropped = True
            log.warning("traces come faster than they can be exported, so some are dropped; trace fewer requests")

    async def close(self) -> None:
        if self._thread is not None:
            self._waiting.put(None)
            await asyncio.to_thread(self._thread.join, FLUSH_PATIENCE_S)

    def _export(self) -> None:
        try:
            from inferbus.tracing.spans import Spans

            spans = Spans(self._options)
        except Exception as error:  # such as a bad OTEL_ variable
            log.error("cannot export traces: %s", error)
            return
        while (visits := self._waiting.get()) is not None:
            try:
                for visit in visits:
                    spans.add(visit)
            except (KeyError, ValueError) as error:
                log.warning("a trace is malformed, and is left out: %r", error)
        spans.flush()


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False
