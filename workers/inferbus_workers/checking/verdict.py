"""What a child process says of a model's file. Its arguments: its parent's id, and the file to write this to."""

import dataclasses
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from inferbus.config.problems import Problem
from inferbus.errors import LoadError, quoted, sendable
from inferbus.host import die_with_parent
from inferbus_workers.backends.base import Config, ModelSpec, describe_exception


@dataclasses.dataclass
class Verdict:
    completed: Config | None = None  # None where the file could not be read
    mismatches: list[Problem] = dataclasses.field(default_factory=list)  # their place is in the config
    failure: Problem | None = None  # its place is in the model's file
    missing_package: Problem | None = None


def answer_with(examine: Callable[[ModelSpec], Verdict]) -> None:
    parent, answer = sys.argv[1:]
    del sys.argv[1:]  # models that parse arguments must not find ours
    die_with_parent(int(parent))
    spec = msgspec.json.decode(sys.stdin.buffer.read(), type=ModelSpec)
    try:
        verdict = examine(spec)
    except ModuleNotFoundError as error:
        message = f"needs the package {quoted(error.name)}, which is not installed here, so it was not read in full"
        missing = Problem(message, "install it wherever the model is served", line=_failure(error, spec).line)
        verdict = Verdict(missing_package=missing)
    except Exception as error:
        verdict = Verdict(failure=_failure(error, spec))
    Path(answer).write_bytes(msgspec.json.encode(verdict))
    os._exit(0)  # a model's import may have started threads that never end


def _failure(error: Exception, spec: ModelSpec) -> Problem:
    reason = sendable(str(error) if isinstance(error, LoadError) else describe_exception(error, spec))
    place = re.match(rf"{re.escape(spec.file)}(?::(\d+))?:? ", reason)
    problem = Problem.from_error(reason[place.end() if place else 0 :], (), "correct the file, or export it again")
    return dataclasses.replace(problem, line=int(place[1]) if place and place[1] else None)
