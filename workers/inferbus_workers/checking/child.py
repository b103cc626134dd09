"""The process that reads one model's file. Its arguments: its parent's id, and the file to write its verdict to."""

import copy
import dataclasses
import os
import re
import sys
from pathlib import Path

import msgspec

from inferbus.config.as_json import config_from_json, config_to_json
from inferbus.config.problems import Problem
from inferbus.config.rules import fill_defaults
from inferbus.errors import LoadError, quoted, sendable
from inferbus.host import die_with_parent
from inferbus_workers.backends.base import ModelSpec, describe_exception
from inferbus_workers.backends.catalog import create_backend
from inferbus_workers.checking.comparison import mismatches, place_in_config, shortened
from inferbus_workers.checking.probe import Verdict
from inferbus_workers.checking.python_source import CLASS, NO_EXECUTE


def main() -> None:
    parent, answer = sys.argv[1:]
    del sys.argv[1:]  # models that parse arguments must not find ours
    die_with_parent(int(parent))
    spec = msgspec.json.decode(sys.stdin.buffer.read(), type=ModelSpec)
    Path(answer).write_bytes(msgspec.json.encode(_examine(spec)))
    os._exit(0)  # a model's import may have started threads that never end


def _examine(spec: ModelSpec) -> Verdict:
    try:
        backend = create_backend(spec)
        config = config_from_json(backend.complete_config(copy.deepcopy(spec.config)))
        fill_defaults(config)
        completed = config_to_json(config)
        if spec.config["backend"] == "python" or spec.file.endswith(".py"):  # starting it would run its initialize
            return Verdict(completed, failure=NO_EXECUTE if _lacks_execute(spec) else None)
        return Verdict(completed, list(mismatches(backend, completed, spec)))
    except ModuleNotFoundError as error:
        message = f"needs the package {quoted(error.name)}, which is not installed here, so it was not read in full"
        missing = Problem(message, "install it wherever the model is served", line=_failure(error, spec).line)
        return Verdict(missing_package=missing)
    except Exception as error:
        if isinstance(error, LoadError) and (at := place_in_config(str(error), spec.config)):
            return Verdict(mismatches=[Problem.from_error(shortened(error, spec), at, "correct it, or remove it")])
        return Verdict(failure=_failure(error, spec))


def _lacks_execute(spec: ModelSpec) -> bool:
    modules = [module for module in list(sys.modules.values()) if getattr(module, "__dict__", {}).get(CLASS)]
    return any(module.__file__ == spec.file and not hasattr(getattr(module, CLASS), "execute") for module in modules)


def _failure(error: Exception, spec: ModelSpec) -> Problem:
    reason = sendable(str(error) if isinstance(error, LoadError) else describe_exception(error, spec))
    place = re.match(rf"{re.escape(spec.file)}(?::(\d+))?:? ", reason)
    problem = Problem.from_error(reason[place.end() if place else 0 :], (), "correct the file, or export it again")
    return dataclasses.replace(problem, line=int(place[1]) if place and place[1] else None)


if __name__ == "__main__":
    main()
