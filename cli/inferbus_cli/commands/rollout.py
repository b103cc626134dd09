"""`inferbus rollout`."""

import argparse
import json
from typing import Any

from inferbus.registry.rollouts import Trial
from inferbus_cli.http_client import add_server_flags, escaped, server_from
from inferbus_cli.settings.flags import add_actions, add_flags, read_settings
from inferbus_cli.tables import printable, table_of

LOAD_PATIENCE_S = 3700  # past the server's own

_ACTIONS = {
    "start": "Load a version beside the one that answers, and try it on some of the requests.",
    "set": "Change the share or the limits of the version on trial.",
    "promote": "Make the version on trial the one that answers.",
    "rollback": "End a trial, or undo a promotion.",
    "hold": "Keep one version answering, whatever newer ones arrive.",
    "clear": "Forget a model's rollout, so that its version policy alone decides again.",
    "list": "Show the rollouts, and how their versions have fared.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, action in add_actions(parser, _ACTIONS).items():
        if name != "list":
            action.add_argument("model")
        if name == "start":
            action.add_argument("version", type=int, help="the version to try")
            action.add_argument("--stable", type=int, metavar="N", help="the other (default: the one that answers)")
        if name == "hold":
            action.add_argument("version", type=int, nargs="?", help="(default: the one that answers)")
        if name in ("start", "set"):
            add_flags(action, Trial)
        add_server_flags(action)
        action.add_argument("--json", action="store_true", help="print the result as JSON")


def run(flags: argparse.Namespace) -> None:
    server = server_from(flags)
    if flags.action == "list":
        rollouts = server.send("/v2/rollouts")
    else:
        command = {key: value for key in ("action", "version", "stable") if (value := vars(flags).get(key)) is not None}
        command["trial"] = read_settings(Trial, flags, {}).model_dump(exclude_unset=True)
        path = f"/v2/repository/models/{escaped(flags.model)}/rollout"
        rollouts = server.send(path, json.dumps(command).encode(), timeout_s=LOAD_PATIENCE_S)
    if flags.json:
        print(json.dumps(rollouts))
    else:
        print("\n\n".join("\n".join(_described(rollout)) for rollout in rollouts) or "There is no rollout.")


def _described(rollout: dict[str, Any]) -> list[str]:
    trial, words = rollout["trial"], [f"version {rollout['stable']} answers"]
    if rollout["phase"] == "trying":
        sticky = f", by {trial['parameter']}" if trial["parameter"] else ""
        share = f"{'copies of ' * trial['shadow']}{trial['percent']:g}% of the requests{sticky}"
        words.append(f"version {rollout['candidate']} gets {share}")
    elif rollout["lapses_above"] is not None:
        words[0] += f" until one above {rollout['lapses_above']} arrives"
    summary = "; ".join(filter(None, [f"{rollout['model']}: {rollout['phase']}", *words, rollout["reason"]]))
    rows = [
        {
            "version": each["version"],
            "answered": each["answered"],
            "failed": each["failed"],
            "mean, ms": each["mean_ms"] or "-",
        }
        for each in rollout["versions"]
    ]
    compared = [_disagreement(each["disagreement"]) for each in rollout["versions"] if each.get("disagreement")]
    return [printable(summary), *(table_of(rows) if rows else []), *compared]


def _disagreement(found: dict[str, Any]) -> str:
    differed, top = (found[key] / found["compared"] for key in ("differed", "top_class_differed"))
    return (
        f"Of {found['compared']} shadow answers compared, {differed:.1%} differed, {top:.1%} in their top class; "
        f"the mean gap was {found['mean_gap']:.2%}."
    )
