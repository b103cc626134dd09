"""Triton's trace files: one JSON list each, written on a thread."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from inferbus.protocol.traces import Visit
from inferbus.tracing.settings import Setting

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 64 * 2**20  # a file is written at this size, whatever the log frequency
MAX_UNWRITTEN_BYTES = 4 * MAX_FILE_BYTES
FLUSH_PATIENCE_S = 10

_NOT_TRITONS = ("WORKER_START",)


class TraceFiles:
    def __init__(self, path: str) -> None:
        self._path = path
        self._ids, self._indexes = itertools.count(1), itertools.count()
        self._traces: list[bytes] = []
        self._bytes = 0
        self._numbered = False
        self._added = Counter[str]()  # by the count's revision
        self._writer = ThreadPoolExecutor(1, "trace-files")
        self._writes: dict[asyncio.Future[None], int] = {}

    def add(self, visits: Sequence[Visit], setting: Setting) -> None:
        """The first visit is the gateway's."""
        self._traces.append(msgspec.json.encode(list(self._entries(visits)))[1:-1])
        self._bytes += len(self._traces[-1])
        self._numbered = bool(setting.log_frequency)
        self._added[setting.count_revision] += 1
        is_last = self._added[setting.count_revision] == setting.count
        if is_last or 0 < setting.log_frequency <= len(self._traces) or self._bytes >= MAX_FILE_BYTES:
            self._save(numbered=True)

    async def close(self) -> None:
        if self._traces:
            self._save(self._numbered)
        if self._writes:
            await asyncio.wait(list(self._writes), timeout=FLUSH_PATIENCE_S)
        self._writer.shutdown(wait=False, cancel_futures=True)

    def _save(self, numbered: bool) -> None:
        traces, size, self._traces, self._bytes = self._traces, self._bytes, [], 0
        path = f"{self._path}.{next(self._indexes)}" if numbered else self._path
        if sum(self._writes.values()) > MAX_UNWRITTEN_BYTES:
            log.warning("the disk is behind, so %s is not written; trace fewer requests", path)
            return
        write = asyncio.get_running_loop().run_in_executor(self._writer, _write, path, traces)
        self._writes[write] = size
        write.add_done_callback(self._writes.pop)

    def _entries(self, visits: Sequence[Visit]) -> Iterator[dict[str, object]]:
        """Triton gives a request one id, which the gateway and its first model therefore share."""
        gateway, *models = sorted(visits, key=lambda visit: (not visit.protocol, visit.times.get("REQUEST_START", 0)))
        ids = {gateway.context.span_id: (root := next(self._ids))}
        first = next((visit for visit in models if visit.parent_id == gateway.context.span_id), gateway)
        ids |= {visit.context.span_id: root if visit is first else next(self._ids) for visit in models}
        to_steady_ns = time.monotonic_ns() - time.time_ns()
        for visit in (gateway, *models):
            number = ids[visit.context.span_id]
            if visit is first or visit is not gateway:
                names = {"model_name": visit.model, "model_version": visit.version}
                request = {"request_id": visit.request_id} if visit.request_id else {}
                parent = {} if visit is first else {"parent_id": ids.get(visit.parent_id, root)}
                yield {"id": number, **names, **request, **parent}
            for name, ns in visit.times.items():
                if name not in _NOT_TRITONS:
                    yield {"id": number, "timestamps": [{"name": name, "ns": ns + to_steady_ns}]}
            for each in visit.tensors:
                shape, cut = ",".join(map(str, each.shape)), {} if each.is_whole else {"truncated": True}
                tensor = {"name": each.name, "data": each.text, "shape": shape, "dtype": each.datatype, **cut}
                yield {"id": number, "activity": each.activity, "tensor": tensor}


def _write(path: str, traces: list[bytes]) -> None:
    try:
        Path(path).write_bytes(b"[%s]" % b",".join(traces))
    except OSError as error:
        log.error("cannot write the trace file %s: %s; correct --trace-config triton,file=", path, error.strerror)
