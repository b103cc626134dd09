"""A server's answers to an orchestrator's probes. A hung event loop gives none."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterable

from inferbus.system.errors import SetupError
from inferbus.system.urls import host_and_port

PATIENCE_S = 5
MAX_HEAD_BYTES = 2**14


@contextlib.asynccontextmanager
async def answering_probes(address: str, port: int, why_not_ready: Callable[[], Iterable[str]]) -> AsyncIterator[None]:
    """With a port of 0 it does nothing."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        broken = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)
        with contextlib.closing(writer), contextlib.suppress(*broken):
            async with asyncio.timeout(PATIENCE_S):
                writer.write(_response(await reader.readuntil(b"\r\n\r\n"), next(iter(why_not_ready()), "")))

    if not port:
        yield
        return
    try:
        server = await asyncio.start_server(answer, address, port, limit=MAX_HEAD_BYTES)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        raise SetupError(f"cannot listen for probes on {host_and_port(address, port)}: {cause}") from None
    with contextlib.closing(server):
        yield


def _response(head: bytes, problem: str) -> bytes:
    method, _, rest = head.partition(b" ")
    match rest.partition(b" ")[0].partition(b"?")[0]:
        case b"/v2/health/ready" if problem:
            status, text = "503 Service Unavailable", f"{problem}\n"
        case b"/v2/health/ready" | b"/v2/health/live":
            status, text = "200 OK", ""
        case _:
            status, text = "404 Not Found", "expected /v2/health/live or /v2/health/ready\n"
    body = text.encode(errors="backslashreplace")
    answer = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode()
    return answer if method == b"HEAD" else answer + body
