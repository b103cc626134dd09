"""What a child process says of a model's file."""

import dataclasses
import re
from collections.abc import Callable
from functools import partial

import msgspec

from inferbus.config.problems import Problem
from inferbus.system.errors import LoadError, quoted, sendable
from inferbus_workers.backends.base import Config, ModelSpec, describe_exception
from inferbus_workers.tools.subprocess_call import answer_apart


@dataclasses.dataclass
class Verdict:
    completed: Config | None = None  # None where the file could not be read
    mismatches: list[Problem] = dataclasses.field(default_factory=list)  # their place is in the config
    failure: Problem | None = None  # its place is in the model's file
    missing_package: Problem | None = None


def answer_with(examine: Callable[[ModelSpec], Verdict]) -> None:
    answer_apart(partial(_answer, examine))


def _answer(examine: Callable[[ModelSpec], Verdict], question: bytes) -> bytes:
    spec = msgspec.json.decode(question, type=ModelSpec)
    try:
        verdict = examine(spec)
    except ModuleNotFoundError as error:
        message = f"needs the package {quoted(error.name)}, which is not installed here, so it was not read in full"
        missing = Problem(message, "install it wherever the model is served", line=_failure(error, spec).line)
        verdict = Verdict(missing_package=missing)
    except Exception as error:
        verdict = Verdict(failure=_failure(error, spec))
    return msgspec.json.encode(verdict)


def _failure(error: Exception, spec: ModelSpec) -> Problem:
    reason = sendable(str(error) if isinstance(error, LoadError) else describe_exception(error, spec))
    place = re.match(rf"{re.escape(spec.file)}(?::(\d+))?:? ", reason)
    problem = Problem.from_error(reason[place.end() if place else 0 :], (), "correct the file, or export it again")
    return dataclasses.replace(problem, line=int(place[1]) if place and place[1] else None)
