"""The entry point. A command imports what it needs only once it is chosen, so that each process stays small."""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from inferbus import __version__
from inferbus.errors import InferError, SetupError
from inferbus_cli.flags import add_flags, read_settings
from inferbus_cli.lifecycle import CANNOT_START, CRASHED, run_until_signalled, start_logging
from inferbus_cli.settings import ChaosSettings, Common, GatewaySettings, ServeSettings, UpSettings, WorkerSettings
from inferbus_cli.triton_flags import add_triton_flags, warnings_for

_SERVERS: dict[str, tuple[type[Common], str]] = {
    "serve": (ServeSettings, "inferbus_cli.commands.serve"),
    "up": (UpSettings, "inferbus_cli.commands.up"),
    "gateway": (GatewaySettings, "inferbus_cli.commands.gateway"),
    "worker": (WorkerSettings, "inferbus_cli.commands.worker"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    flags = _parser().parse_args(arguments)
    try:
        _run(flags)
    except (SetupError, InferError) as error:
        print(f"inferbus {flags.command}: {error}", file=sys.stderr)
        sys.exit(CANNOT_START)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception:
        logging.getLogger(__name__).exception("inferbus %s failed", flags.command)
        sys.exit(CRASHED)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="inferbus", description="Serve Triton model repositories behind a queue.")
    parser.add_argument("--version", action="version", version=f"inferbus {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str | None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    for name, (kind, _) in _SERVERS.items():
        add_flags(command := add_command(name, kind.__doc__), kind)
        add_triton_flags(command)
    infer = add_command("infer", "Call a model, and print its outputs as JSON.")
    infer.add_argument("model")
    infer.add_argument("inputs", nargs="*", metavar="NAME=VALUE", help="text, numbers, a JSON list, or @FILE")
    infer.add_argument("--url", help="the HTTP address (default: that of a running `inferbus up`, or 127.0.0.1:8000)")
    infer.add_argument("--model-version", default="", metavar="N", help="the version (default: the highest)")
    infer.add_argument("--output", action="append", metavar="NAME", help="an output to give; may be repeated")
    infer.add_argument("--classes", type=int, metavar="N", help="give only each output's N highest scores, labelled")
    check = add_command("check", "Find the mistakes in a model repository, a model or a config, without serving it.")
    check.add_argument("path", help="a model repository, one model's folder, or a .pbtxt file")
    check.add_argument("--json", action="store_true", help="print the findings as JSON")
    add_flags(chaos := add_command("chaos", ChaosSettings.__doc__), ChaosSettings)
    chaos.add_argument("--json", action="store_true", help="print the ledger as JSON")
    demo = add_command("demo", "Serve a pretrained text model, and send it a sentence.")
    demo.add_argument("sentence", nargs="?", default="The kitten dozed on a sunny windowsill.")
    return parser


def _run(flags: argparse.Namespace) -> None:
    if flags.command == "infer":
        importlib.import_module("inferbus_cli.infer").run(flags)
    elif flags.command == "check":
        importlib.import_module("inferbus_cli.check").run(flags)
    elif flags.command == "chaos":
        importlib.import_module("inferbus_cli.chaos").run(read_settings(ChaosSettings, flags), flags.json)
    elif flags.command == "demo":
        importlib.import_module("inferbus_cli.demo.run").run(flags.sentence)
    else:
        kind, module = _SERVERS[flags.command]
        settings = read_settings(kind, flags)
        start_logging(settings)
        for warning in warnings_for(flags):
            logging.getLogger(__name__).warning(warning)
        run_until_signalled(lambda stopping: importlib.import_module(module).run(settings, stopping), settings)
