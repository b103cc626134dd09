"""Calls a function in a process of its own, so that a command imports no runtime and outlives one that crashes."""

import contextlib
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from inferbus.system.errors import InferError, LoadError, SetupError
from inferbus.system.host import describe_exit, die_with_parent


class TooSlow(SetupError):
    pass


def call_apart(
    function: str,
    argument: object,
    variables: Mapping[str, str],
    output: IO[Any] | int = 2,
    patience_s: float | None = None,
) -> Any:
    """`function` is module:name. Raises `SetupError` for whatever goes wrong there."""
    command, question = [sys.executable, "-P", "-m", __name__], pickle.dumps((function, argument))
    result, problem = pickle.loads(ask_apart(command, question, variables, output, patience_s))
    if problem:
        raise SetupError(problem)
    return result


def ask_apart(
    command: Sequence[str],
    question: bytes,
    variables: Mapping[str, str],
    output: IO[Any] | int,
    patience_s: float | None,
) -> bytes:
    """`command` runs a program that calls `answer_apart`. Raises `SetupError` if that gives no answer."""
    # A file, because models print, and may leave processes behind that would hold a pipe open.
    with tempfile.TemporaryDirectory(prefix="inferbus-") as scratch:
        answer = Path(scratch, "answer")
        command = [*command, str(os.getpid()), str(answer)]
        try:
            child = subprocess.run(
                command, input=question, stdout=output, stderr=output, env=variables, timeout=patience_s
            )
        except subprocess.TimeoutExpired:
            raise TooSlow(f"its process did not finish within {patience_s:g} s") from None
        if not answer.exists():
            raise SetupError(f"its process {describe_exit(child.returncode)}")
        return answer.read_bytes()


def answer_apart(answer_to: Callable[[bytes], bytes]) -> None:
    parent, answer = sys.argv[1:]
    del sys.argv[1:]  # models that parse arguments must not find ours
    die_with_parent(int(parent))
    Path(answer).write_bytes(answer_to(sys.stdin.buffer.read()))
    with contextlib.suppress(Exception):  # a model may have closed it, or put anything there
        sys.stdout.flush()
    os._exit(0)  # a model's threads may never end, and a GPU's libraries may hang or crash as they unload


def _call(question: bytes) -> bytes:
    result, problem = None, ""
    try:
        function, argument = pickle.loads(question)
        result = pkgutil.resolve_name(function)(argument)
    except (InferError, LoadError, SetupError) as error:
        problem = str(error)
    except Exception as error:  # the runtimes' errors share no other base
        problem = f"{type(error).__name__}: {error}"
    return pickle.dumps((result, problem))


if __name__ == "__main__":
    answer_apart(_call)
