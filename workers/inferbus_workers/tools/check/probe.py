"""Has a child process read a model's file, so that no runtime and no model's code runs in this one."""

import asyncio
import dataclasses
import subprocess
import sys

import msgspec

from inferbus.config.as_json import config_from_json, config_to_json
from inferbus.config.problems import Problem
from inferbus.config.rules import fill_defaults
from inferbus.system.errors import LoadError, SetupError
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.environments.choice import interpreter_for
from inferbus_workers.environments.interpreter import Interpreter
from inferbus_workers.environments.variables import variables_for
from inferbus_workers.tools.check.verdict import Verdict
from inferbus_workers.tools.subprocess_call import TooSlow, ask_apart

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
    command, question = interpreter.command("-P", "-m", f"{__package__}.{module}"), msgspec.json.encode(spec)
    try:
        answer = ask_apart(command, question, interpreter.variables, subprocess.DEVNULL, PATIENCE_S)
    except SetupError as error:
        alone = "load it in Python by itself, to see the runtime's output"
        fix = "move slow work into initialize" if isinstance(error, TooSlow) else alone
        return Verdict(failure=Problem(f"was not read, since {error}", fix))
    return msgspec.json.decode(answer, type=Verdict)  # not a pickle, which would run what the model put in it
