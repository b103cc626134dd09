"""`inferbus status`."""

import argparse
import json
import sys
from typing import Any

from inferbus.system.errors import SetupError
from inferbus.system.sizes import shown_size
from inferbus_cli.http_client import add_server_flags, server_from
from inferbus_cli.tables import printable, table_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_flags(parser)
    parser.add_argument("--json", action="store_true", help="print it all as JSON")


def run(flags: argparse.Namespace) -> None:
    server = server_from(flags)
    status = server.send("/v2/fleet") | {"findings": []}
    try:
        status["findings"] = server.send("/v2/activity")["findings"]
    except SetupError as error:  # the registry is away, or statistics are restricted
        print(f"There are no findings: {printable(str(error))}", file=sys.stderr)
    if flags.json:
        print(json.dumps(status))
    else:
        tables = [list(map(_worker, status["workers"])), list(map(_model, status["models"]))]
        verdict = ["Ready." if status["ready"] else "Not ready.", *(f"- {printable(p)}" for p in status["problems"])]
        parts = [*map(table_of, filter(None, tables)), *map(_finding, status["findings"]), verdict]
        print("\n\n".join("\n".join(lines) for lines in parts))
    sys.exit(not status["ready"])


def _finding(finding: dict[str, Any]) -> list[str]:
    title = "{level}: model {model}, version {version}: {headline}".format_map(finding)
    return [printable(title), *(f"  {printable(finding[part])}" for part in ("detail", "advice"))]


def _worker(worker: dict[str, Any]) -> dict[str, object]:
    budget = f" of {shown_size(worker['memory_budget_bytes'])}" if worker["memory_budget_bytes"] else ""
    return {
        "worker": worker["id"],
        "host": worker["host"],
        "state": "started" if worker["started"] else "starting",
        "devices": "; ".join(map(_device, worker["devices"])),
        "labels": ",".join(f"{key}={value}" for key, value in worker["labels"].items()) or "-",
        "models": len(worker["loaded"]),
        "their memory": shown_size(worker["memory_bytes"]) + budget,
    }


def _device(device: dict[str, Any]) -> str:
    if device["kind"] == "cpu":
        return str(device["name"])
    used, total = (shown_size(device[f"memory_{which}_bytes"]) for which in ("used", "total"))
    return f"GPU {device['index']} {device['name']}, {used} of {total}"


def _model(model: dict[str, Any]) -> dict[str, object]:
    queue = model["queue"]
    marks = [(each["version"], "*" * (each["version"] == model["default_version"])) for each in model["versions"]]
    return {
        "model": model["name"],
        "state": model["state"],
        "versions": " ".join(f"{number}{mark * (len(marks) > 1)}" for number, mark in marks) or "-",
        "workers": model["workers"],
        "queued": queue["waiting"],
        "in workers": queue["taken"],
        "oldest": f"{queue['oldest_secs']:.1f} s" if queue["waiting"] or queue["taken"] else "-",
    }
