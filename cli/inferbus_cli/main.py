"""The entry point. A command imports what it needs only once it is chosen, so that each process stays small."""

import argparse
import importlib
import logging
import os
import select
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from inferbus import __version__
from inferbus.system import logs
from inferbus.system.errors import InferError, SetupError
from inferbus.system.redaction import redacted
from inferbus_cli.launch.hide_credentials import hide_credentials
from inferbus_cli.launch.lifecycle import CANNOT_START, CRASHED, run_until_signalled, start_logging
from inferbus_cli.settings.flags import add_flags, read_settings
from inferbus_cli.settings.server import Common, GatewaySettings, ServeSettings, UpSettings, WorkerSettings
from inferbus_cli.settings.triton_flags import add_triton_flags, warnings_for

_SERVERS: dict[str, tuple[type[Common], str]] = {
    "serve": (ServeSettings, "inferbus_cli.commands.serve"),
    "up": (UpSettings, "inferbus_cli.commands.up"),
    "gateway": (GatewaySettings, "inferbus_cli.commands.gateway"),
    "worker": (WorkerSettings, "inferbus_cli.commands.worker"),
}
# Each module has `add_arguments(parser)` and `run(flags)`.
_TOOLS = {
    "infer": ("inferbus_cli.commands.infer", "Call a model, and print its outputs as JSON."),
    "batch": ("inferbus_cli.commands.batch", "Run a model on every row of a file, and resume if interrupted."),
    "keys": ("inferbus_cli.commands.keys", "Make, list and revoke API keys, and set tenants' limits."),
    "jobs": (
        "inferbus_cli.commands.jobs",
        "Submit rows that a cluster keeps on disk and works through, and read their results.",
    ),
    "check": (
        "inferbus_cli.commands.check",
        "Find the mistakes in a model repository, a model or a config, without serving it.",
    ),
    "optimize": (
        "inferbus_cli.commands.optimize.command",
        "Add a version of an ONNX model in FP16 or INT8, or as a plan.",
    ),
    "doctor": (
        "inferbus_cli.commands.doctor",
        "Show versions, GPUs and clashing packages, and try every installed backend.",
    ),
    "models": ("inferbus_cli.commands.models", "Push models to a cluster, list them, or remove them."),
    "status": (
        "inferbus_cli.commands.status",
        "Show a server's workers, models and queues, and why anything is not ready.",
    ),
    "rollout": (
        "inferbus_cli.commands.rollout",
        "Try a model's new version on some requests, then promote it or roll it back.",
    ),
    "audit": ("inferbus_cli.commands.audit", "List who loaded, unloaded or changed what in a cluster."),
    "brokers": ("inferbus_cli.commands.brokers", "Write passwords, users and configuration for a NATS and a Redis."),
    "demo": ("inferbus_cli.commands.demo.run", "Serve a pretrained text model, and send it a sentence."),
    "perf": (
        "inferbus_cli.commands.perf",
        "Measure models' throughput and latency under load, on any KServe v2 server.",
    ),
    "tune": ("inferbus_cli.commands.tune", "Search for the batching, instances and threads that serve a model best."),
    "bench": ("inferbus_cli.commands.bench", "Run one of the project's benchmarks on this machine."),
    "chaos": (
        "inferbus_cli.commands.chaos",
        "Break a cluster on loopback under traffic, and account for every request.",
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redacted(message))  # it repeats the value of a misspelt flag


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    flags = _parser(chosen=arguments[0] if arguments else "").parse_args(arguments)
    try:
        _run(flags)
    except (SetupError, InferError) as error:
        if logs.current.log_format == "json" and logging.getLogger().handlers:
            logging.getLogger(__name__).error("inferbus %s: %s", flags.command, error)
        else:
            print(logs.as_one_record(redacted(f"inferbus {flags.command}: {error}")), file=sys.stderr)
        sys.exit(CANNOT_START)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _has_no_reader(1):  # as under `head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the interpreter's last flush would complain
            sys.exit(128 + signal.SIGPIPE)
        logging.getLogger(__name__).exception("inferbus %s failed", flags.command)
        sys.exit(CRASHED)


def _has_no_reader(descriptor: int) -> bool:
    (pipe := select.poll()).register(descriptor, select.POLLERR)
    return bool(pipe.poll(0))


def _parser(chosen: str = "") -> argparse.ArgumentParser:
    parser = _Parser(prog="inferbus", description="Serve Triton model repositories behind a queue.")
    parser.add_argument("--version", action="version", version=f"inferbus {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str | None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    for name, (kind, _) in _SERVERS.items():
        add_flags(command := add_command(name, kind.__doc__), kind)
        add_triton_flags(command)
    for name, (module, summary) in _TOOLS.items():
        command = add_command(name, summary)
        if name == chosen:
            importlib.import_module(module).add_arguments(command)
    return parser


def _run(flags: argparse.Namespace) -> None:
    if flags.command in _TOOLS:
        try:
            importlib.import_module(_TOOLS[flags.command][0]).run(flags)
        finally:
            print(end="", flush=True)  # so that a closed pipe is met here, and not as the interpreter ends
        return
    kind, module = _SERVERS[flags.command]
    settings = read_settings(kind, flags)
    hide_credentials(settings)
    start_logging(settings)
    for warning in warnings_for(flags):
        logging.getLogger(__name__).warning(warning)
    run_until_signalled(lambda stopping: importlib.import_module(module).run(settings, stopping), settings)
