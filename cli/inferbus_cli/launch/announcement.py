"""Tells the user what a server that has started serves, and where."""

import asyncio
import logging

from inferbus.system import logs
from inferbus.system.redaction import redacted
from inferbus_cli.launch.lifecycle import settle_heap
from inferbus_cli.tables import as_table, printable
from inferbus_gateway.core.descriptions import IndexEntry
from inferbus_gateway.server import Gateway

log = logging.getLogger(__name__)

MAX_TABLE_ROWS = 40

_SHOWN_AS = {"http": "HTTP     http://{}", "grpc": "gRPC     {}", "metrics": "metrics  http://{}/metrics"}
_SHOWN_WITH_TLS = {"http": "HTTP     https://{}", "grpc": "gRPC     {} (TLS)"}


async def announce_when_started(gateway: Gateway, quietly: bool = False) -> None:
    service, pause_s = gateway.service, 0.01
    while not service.started:
        await asyncio.sleep(pause_s := min(pause_s * 1.05, 0.5))
    settle_heap()
    if quietly:
        return
    rows = [
        (printable(row["name"]), row.get("version", "-"), printable(_status(row)))
        for row in service.descriptions.repository_index(only_ready=False)
    ]
    lines = [
        *as_table([("model", "version", "status"), *rows[:MAX_TABLE_ROWS]]),
        *([f"... and {len(rows) - MAX_TABLE_ROWS} more"] if len(rows) > MAX_TABLE_ROWS else []),
        "",
        *(
            (_SHOWN_WITH_TLS if name in gateway.tls else _SHOWN_AS)[name].format(address)
            for name, address in gateway.addresses.items()
        ),
    ]
    if address := gateway.addresses.get("http"):
        lines.append(f"console  http{'s' * ('http' in gateway.tls)}://{address}/ui")
    if logs.current.log_format == "json":  # a container's two streams are read as one
        log.info("%s", "\n".join(["the server has started", *lines]))
    else:
        print(redacted("\n".join(["", *lines, ""])), flush=True)


def _status(row: IndexEntry) -> str:
    return ": ".join(filter(None, (row.get("state", "not loaded"), row.get("reason"))))
