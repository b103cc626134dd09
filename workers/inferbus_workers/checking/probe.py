"""Has a child process read a model's file, so that no runtime and no model's code runs in this one."""

import asyncio
import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from inferbus.config.as_json import config_from_json, config_to_json
from inferbus.config.problems import Problem
from inferbus.config.rules import fill_defaults
from inferbus.errors import LoadError
from inferbus.host import describe_exit
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.checking.verdict import Verdict
from inferbus_workers.environments.choice import interpreter_for
from inferbus_workers.environments.interpreter import Interpreter
from inferbus_workers.instance.variables import variables_for

PATIENCE_S = 300


def probe(spec: ModelSpec) -> Verdict:
    variables = variables_for(spec)
    if spec.config["backend"] != "python":
        return _ask("child", Interpreter(sys.executable, variables), spec)
    try:
        verdict = _ask("python_child", asyncio.run(interpreter_for(spec, variables)), spec)
        if verdict.completed is None:
            return verdict
        fill_defaults(config := config_from_json(verdict.completed))
    except LoadError as error:
        return Verdict(failure=Problem.from_error(error, (), "correct it"))
    return dataclasses.replace(verdict, completed=config_to_json(config))


def _ask(module: str, interpreter: Interpreter, spec: ModelSpec) -> Verdict:
    # A file, because models print, and may leave processes behind that would hold a pipe open.
    with tempfile.TemporaryDirectory(prefix="inferbus-check-") as scratch:
        answer = Path(scratch, "verdict.json")
        command = interpreter.command("-P", "-m", f"{__package__}.{module}", str(os.getpid()), answer)
        try:
            child = subprocess.run(
                command,
                input=msgspec.json.encode(spec),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=interpreter.variables,
                timeout=PATIENCE_S,
            )
        except subprocess.TimeoutExpired:
            return Verdict(failure=Problem(f"was not read within {PATIENCE_S} s", "move slow work into initialize"))
        if answer.exists():
            return msgspec.json.decode(answer.read_bytes(), type=Verdict)
    message = f"the process that read it {describe_exit(child.returncode)}"
    return Verdict(failure=Problem(message, "load it in Python by itself, to see the runtime's output"))
