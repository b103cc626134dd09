"""Calls a function in a process of its own, so that a command imports no runtime and outlives one that crashes."""

import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from inferbus.errors import InferError, LoadError, SetupError
from inferbus.host import describe_exit, die_with_parent


def call_apart(
    function: str,
    argument: object,
    variables: Mapping[str, str],
    output: IO[Any] | int = 2,
    patience_s: float | None = None,
) -> Any:
    """`function` is module:name. Raises `SetupError` for whatever goes wrong there."""
    with tempfile.TemporaryDirectory(prefix="inferbus-") as scratch:
        answer = Path(scratch, "answer")
        command = [sys.executable, "-P", "-m", __name__, function, str(os.getpid()), str(answer)]
        try:
            child = subprocess.run(
                command, input=pickle.dumps(argument), stdout=output, stderr=output, env=variables, timeout=patience_s
            )
        except subprocess.TimeoutExpired:
            raise SetupError(f"its process did not finish within {patience_s:g} s") from None
        if not answer.exists():
            raise SetupError(f"its process {describe_exit(child.returncode)}")
        result, problem = pickle.loads(answer.read_bytes())
    if problem:
        raise SetupError(problem)
    return result


def _answer(function: str, parent: str, answer: str) -> None:
    die_with_parent(int(parent))
    result, problem = None, ""
    try:
        result = pkgutil.resolve_name(function)(pickle.load(sys.stdin.buffer))
    except (InferError, LoadError, SetupError) as error:
        problem = str(error)
    except Exception as error:  # the runtimes' errors share no other base
        problem = f"{type(error).__name__}: {error}"
    Path(answer).write_bytes(pickle.dumps((result, problem)))
    sys.stdout.flush()
    os._exit(0)  # a GPU's libraries may hang or crash as they unload


if __name__ == "__main__":
    _answer(*sys.argv[1:])
