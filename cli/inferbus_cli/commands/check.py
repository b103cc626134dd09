"""`inferbus check`: prints what is wrong with a model repository, a model or a config."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from inferbus.system.errors import sendable
from inferbus_workers.tools.check.findings import Finding
from inferbus_workers.tools.check.paths import check_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a model repository, one model's folder, or a .pbtxt file")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(flags: argparse.Namespace) -> None:
    findings = check_path(Path(flags.path))
    errors = sum(finding.severity == "error" for finding in findings)
    warnings = len(findings) - errors
    if flags.json:
        rows = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"errors": errors, "warnings": warnings, "findings": rows}, indent=2))
    else:
        for finding in findings:
            print(sendable(_as_text(finding)))
        print(f"{errors} error{'s' * (errors != 1)}, {warnings} warning{'s' * (warnings != 1)}")
    if errors:
        sys.exit(1)


def _as_text(finding: Finding) -> str:
    where = f"{finding.file}:{finding.line}" if finding.line else finding.file
    return f"{where}: {finding.severity}: {finding.message}\n    fix: {finding.fix}"
