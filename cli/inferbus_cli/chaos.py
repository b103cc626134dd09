"""`inferbus chaos`."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import uvloop

from inferbus_cli import OWN_COMMAND
from inferbus_cli.local_brokers import require_programs
from inferbus_cli.settings import ChaosSettings
from inferbus_cli.tables import as_table
from inferbus_loadtest.chaos import scenarios
from inferbus_loadtest.chaos.cluster import Cluster, Programs
from inferbus_loadtest.chaos.ledger import Report


def run(settings: ChaosSettings, as_json: bool) -> None:
    report = uvloop.run(_run(settings))
    if as_json:
        print(json.dumps(report))
    else:
        for name, rows in report.items():
            if rows and name != "broken":
                print("\n".join(["", *as_table([list(rows[0]), *([str(v) for v in row.values()] for row in rows)])]))
        print("\n".join(["", *(f"BROKEN: {what}" for what in report["broken"])]) or "\nEvery promise held.")
    sys.exit(bool(report["broken"]))


async def _run(settings: ChaosSettings) -> Report:
    programs = Programs(OWN_COMMAND, *require_programs())
    with tempfile.TemporaryDirectory(prefix="inferbus-chaos-") as folder:
        cluster = Cluster(programs, Path(folder), settings.nats_nodes)
        try:
            async with cluster.running():
                if settings.scenario == "overload":
                    return await scenarios.overloaded(cluster, _say, settings.seconds or 30, settings.patience_secs)
                if settings.scenario == "soak":
                    return await scenarios.soaked(cluster, _say, settings.seconds or 600, settings.rate)
                return await scenarios.with_faults(
                    cluster, _say, settings.seed, settings.faults, settings.requests, settings.rate
                )
        finally:
            for log in Path(folder).glob("*.log") if settings.logs else ():
                Path(settings.logs).mkdir(parents=True, exist_ok=True)
                shutil.copy(log, settings.logs)


def _say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
