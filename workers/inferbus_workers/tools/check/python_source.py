"""What can be told about a model.py without running it, and so without its packages."""

import ast
import warnings
from collections.abc import Iterator
from pathlib import Path

from inferbus.config.problems import Problem

MAX_SOURCE_BYTES = 16 * 2**20

CLASS = "TritonPythonModel"
NO_EXECUTE = Problem(f"{CLASS} has no execute method", "add def execute(self, requests)")


def source_problems(path: Path) -> Iterator[Problem]:
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:  # left to the import
            return
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(path.read_bytes(), str(path))
            compile(module, str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        yield Problem(f"{type(error).__name__}: {error.msg}", "correct the Python", line=error.lineno)
        return
    except (OSError, ValueError, RecursionError, MemoryError) as error:
        yield Problem(f"cannot be compiled: {error}", "make it a readable Python file")
        return
    if not {CLASS, "*"} & _names_in(module):
        classes = [node for node in module.body if isinstance(node, ast.ClassDef)]
        likely = next((node for node in classes if "execute" in _names_in(node)), None)
        fix = f"rename {likely.name} to {CLASS}" if likely else "add one, with an execute method"
        yield Problem(f"has no class named {CLASS}", fix, line=likely.lineno if likely else None)
    for node in module.body:
        plain = isinstance(node, ast.ClassDef) and node.name == CLASS and not (node.bases or node.decorator_list)
        if plain and "execute" not in _names_in(module):
            yield Problem(NO_EXECUTE.message, NO_EXECUTE.fix, line=node.lineno)


def _names_in(tree: ast.AST) -> set[object]:
    """Whatever is defined, imported or assigned anywhere inside."""
    return {getattr(node, field, None) for node in ast.walk(tree) for field in ("name", "asname", "id", "attr")}
