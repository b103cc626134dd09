"""`inferbus chaos`."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Literal

import uvloop
from pydantic import BaseModel, Field

from inferbus_cli import OWN_COMMAND
from inferbus_cli.launch.local_brokers import require_programs
from inferbus_cli.settings.flags import add_flags, read_settings
from inferbus_cli.settings.load_flags import say
from inferbus_cli.tables import table_of
from inferbus_loadtest.chaos import scenarios
from inferbus_loadtest.chaos.cluster import Cluster
from inferbus_loadtest.chaos.ledger import Report
from inferbus_loadtest.members import Programs


class ChaosSettings(BaseModel):
    scenario: Literal["faults", "overload", "soak"] = Field("faults", description="faults, overload or soak")
    seed: int = Field(0, description="chooses the faults")
    faults: int = Field(18, ge=0, description="how many faults; 18 is one of each kind")
    requests: int = Field(0, ge=0, description="go on until at least this many requests have ended")
    rate: float = Field(400, gt=0, description="the most requests a second, for faults and soak")
    nats_nodes: int = Field(1, ge=1, le=5, description="how many NATS servers; 3 makes a cluster that can lose one")
    seconds: float = Field(0, ge=0, description="how long to run; 0 is 30 for overload, and 600 for soak")
    patience_secs: float = Field(1, gt=0, description="how long an overload's callers wait before they give up")
    logs: str = Field("", description="a folder in which to keep the servers' logs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ChaosSettings)
    parser.add_argument("--json", action="store_true", help="print the ledger as JSON")


def run(flags: argparse.Namespace) -> None:
    report = uvloop.run(_run(read_settings(ChaosSettings, flags)))
    if flags.json:
        print(json.dumps(report))
    else:
        for name, rows in report.items():
            if rows and name != "broken":
                print("\n".join(["", *table_of(rows)]))
        print("\n".join(["", *(f"BROKEN: {what}" for what in report["broken"])]) or "\nEvery promise held.")
    sys.exit(bool(report["broken"]))


async def _run(settings: ChaosSettings) -> Report:
    programs = Programs(OWN_COMMAND, *require_programs())
    with tempfile.TemporaryDirectory(prefix="inferbus-chaos-") as folder:
        cluster = Cluster(programs, Path(folder), settings.nats_nodes)
        try:
            async with cluster.running():
                if settings.scenario == "overload":
                    return await scenarios.overloaded(cluster, say, settings.seconds or 30, settings.patience_secs)
                if settings.scenario == "soak":
                    return await scenarios.soaked(cluster, say, settings.seconds or 600, settings.rate)
                return await scenarios.with_faults(
                    cluster, say, settings.seed, settings.faults, settings.requests, settings.rate
                )
        finally:
            for log in Path(folder).glob("*.log") if settings.logs else ():
                Path(settings.logs).mkdir(parents=True, exist_ok=True)
                shutil.copy(log, settings.logs)
