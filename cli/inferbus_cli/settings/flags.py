"""Between settings and the flags and variables that set them. A flag wins over its variable."""

import argparse
import json
import os
from collections.abc import Mapping
from typing import Any, TypeVar, get_origin

import pydantic
from pydantic import BaseModel

from inferbus.system.errors import SetupError, quoted

S = TypeVar("S", bound=BaseModel)

# tritonserver's, which also takes any unambiguous start of a flag.
_ALIASES = {"model_repository": ["--model-store", "--model-repo"], "max_request_bytes": ["--http-max-input-size"]}


def add_flags(parser: argparse.ArgumentParser, kind: type[BaseModel]) -> None:
    for name, field in kind.model_fields.items():
        options: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
        if get_origin(field.annotation) is list:
            options["action"] = "append"
        elif field.annotation is bool:
            options |= {"nargs": "?", "const": "true", "metavar": "true|false"}
        shown = "" if field.is_required() or field.default in ("", []) else f" (default: {str(field.default).lower()})"
        parser.add_argument(_flag(name), *_ALIASES.get(name, ()), help=f"{field.description}{shown}", **options)
    parser.epilog = "Each flag can also be set by a variable: --http-port by INFERBUS_HTTP_PORT, and so on."


def add_actions(parser: argparse.ArgumentParser, summaries: Mapping[str, str]) -> dict[str, argparse.ArgumentParser]:
    """For a command such as `inferbus keys create`. The one that is chosen is `flags.action`."""
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    return {
        name: actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in summaries.items()
    }


def read_settings(kind: type[S], flags: argparse.Namespace, environment: Mapping[str, str] = os.environ) -> S:
    values: dict[str, object] = {}
    for name, field in kind.model_fields.items():
        if (given := getattr(flags, name, None)) is not None:
            values[name] = given
        elif text := environment.get(_variable(name), "").strip():
            values[name] = _read_list(text) if get_origin(field.annotation) is list else text
    try:
        return kind(**values)
    except pydantic.ValidationError as error:
        raise SetupError("; ".join(map(_describe, error.errors()))) from None


def as_variables(settings: BaseModel) -> dict[str, str]:
    """Give the variables from which a child process reads the same settings."""
    values = settings.model_dump(mode="json")
    return {_variable(name): value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}


def _read_list(text: str) -> object:
    """A JSON list, one KEY=VALUE, or words with commas between."""
    try:
        if isinstance(value := json.loads(text), list):
            return value
    except ValueError:
        pass
    return [text] if "=" in text else [word.strip() for word in text.split(",")]


def _describe(problem: Any) -> str:
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    name = f"{_flag(problem['loc'][0])} ({_variable(problem['loc'][0])})"
    if problem["type"] == "missing":
        return f"{name} is required"
    return (
        f"{name} is {quoted(problem['input'])}: {problem['msg'].removeprefix('Input ').removeprefix('Value error, ')}"
    )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _variable(name: str) -> str:
    return f"INFERBUS_{name.upper()}"
