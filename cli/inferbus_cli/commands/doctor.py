"""`inferbus doctor`: prints what this machine has, and whether each backend works on it."""

import argparse
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from inferbus import __version__
from inferbus.system.errors import SetupError
from inferbus.system.host import usable_cores, usable_memory_bytes
from inferbus.system.logs import as_one_record
from inferbus.system.sizes import shown_size
from inferbus_cli.launch.local_brokers import find_program
from inferbus_cli.tables import as_table, table_of
from inferbus_workers.devices import nvml
from inferbus_workers.devices.inventory import choose_gpus
from inferbus_workers.tools.doctor import packages, trials
from inferbus_workers.tools.doctor.packages import Finding

FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", default="auto", help="as for a worker; with `all`, having none is an error")
    parser.add_argument("--backend", action="append", choices=trials.NAMES, help="try only this one; may be repeated")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(flags: argparse.Namespace) -> None:
    installed, driver = packages.installed(), nvml.driver()
    findings = list(packages.clashes(installed))
    gpus, why_none = _gpus(flags.gpus, findings)
    if gpus:
        findings += packages.unfit_for_gpus(installed, driver and driver.cuda[0])
    cases = list(trials.cases(flags.backend or trials.NAMES, installed, gpus))
    findings += _untried(cases, flags.backend or (), bool(gpus) and flags.gpus.strip().lower() != "auto")
    machine = _machine() | {
        "driver": f"{driver.version}, for CUDA up to {driver.cuda[0]}.{driver.cuda[1]}" if driver else "none"
    }
    devices = [_describe(index, gpu) for index, gpu in enumerate(gpus)]
    if not flags.json:  # the trials take a while
        wheels = {name: each.version + f" (CUDA {each.cuda})" * bool(each.cuda) for name, each in installed.items()}
        tables = (
            as_table(list(machine.items())),
            as_table(list(wheels.items())),
            table_of(devices) if gpus else [f"No GPU: {why_none}"],
        )
        print("\n\n".join(map("\n".join, tables)), end="\n\n", flush=True)
    outcomes = list(map(trials.attempt, cases))
    for each in outcomes:
        if each.problem:
            fix = "mend any clash above, or install that runtime again"
            findings.append(Finding("error", f"{each.backend} on {each.device}: {each.problem}", fix))
    errors = sum(finding.severity == "error" for finding in findings)
    if flags.json:
        report = {"format": FORMAT, "machine": machine, "packages": {n: p._asdict() for n, p in installed.items()}}
        report |= {"gpus": devices, "trials": [each._asdict() for each in outcomes]}
        report |= {"findings": [finding._asdict() for finding in findings], "errors": errors}
        print(msgspec.json.format(msgspec.json.encode(report), indent=2).decode())
    else:
        _print_results(outcomes, findings, errors)
    if errors:
        sys.exit(1)


def _gpus(flag: str, findings: list[Finding]) -> tuple[list[nvml.Gpu], str]:
    try:
        return choose_gpus(flag, os.environ), ""
    except nvml.NoGpus as error:
        if flag.strip().lower() == "auto" and nvml.has_driver():
            findings.append(Finding("warning", f"no GPU is used: {error}", "see what nvidia-smi says"))
        return [], str(error)
    except SetupError as error:
        findings.append(Finding("error", str(error), "see what nvidia-smi says; a container needs `--gpus all`"))
        return [], "see below"


def _untried(cases: Sequence[trials.Case], asked: Sequence[str], needs_gpu: bool) -> Iterator[Finding]:
    """What was asked for by name must not pass by being left out."""
    for backend in asked:
        if not any(case.backend == backend for case in cases):
            yield Finding("error", f"{backend} was not tried", "install its extra; TensorRT also needs a GPU")
    if needs_gpu and not any(case.gpu for case in cases):
        yield Finding("error", "no installed backend can use a GPU", "install the gpu extra")


def _machine() -> dict[str, str]:
    return {
        "inferbus": __version__,
        "Python": f"{platform.python_version()} at {sys.executable}",
        "system": platform.platform(),
        "usable": f"{usable_cores()} cores, {shown_size(usable_memory_bytes())}",
        **{name: _program(name) for name in ("nats-server", "redis-server")},
    }


def _program(name: str) -> str:
    if not (path := find_program(name)):
        return "not found; `inferbus up` needs it"
    try:
        printed = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{path} does not run: {error}"
    return f"{found[0] if (found := re.search(r'[0-9]+([.][0-9]+)+', printed)) else 'of no known version'} at {path}"


def _describe(index: int, gpu: nvml.Gpu) -> dict[str, Any]:
    total, used = gpu.memory() or (0, 0)
    facts = {"gpu": index, "name": gpu.name, "compute_capability": gpu.compute_capability() or ""}
    return facts | {"total_mib": total >> 20, "free_mib": (total - used) >> 20, "uuid": gpu.uuid}


def _print_results(outcomes: Sequence[trials.Outcome], findings: Sequence[Finding], errors: int) -> None:
    rows = [[o.backend, o.device, o.result, "" if o.error is None else f"{o.error:.1e}"] for o in outcomes]
    print("\n".join(as_table([["backend", "device", "result", "error against NumPy"], *rows])), end="\n\n")
    for finding in findings:
        print(as_one_record(f"{finding.severity}: {finding.message}\nfix: {finding.fix}"))
    warnings = len(findings) - errors
    print(f"{errors} error{'s' * (errors != 1)}, {warnings} warning{'s' * (warnings != 1)}")
