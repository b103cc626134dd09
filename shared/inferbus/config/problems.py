"""What is wrong with a configuration. Rules yield problems; a server raises them, and `inferbus check` lists them."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from inferbus.system.errors import LoadError, quoted

MAX_RAISED = 10

FieldPath = tuple[str | int, ...]  # field names, places in repeated fields, and map keys as text


@dataclass(frozen=True)
class Problem:
    message: str
    fix: str
    at: FieldPath = ()
    line: int | None = None
    column: int | None = None
    completable: bool = False  # the model's file may supply what is missing

    @classmethod
    def from_error(cls, error: Exception | str, at: FieldPath, fix: str) -> Self:
        """Our errors give their remedy after a semicolon. `fix` is for those that have none."""
        message, _, own_fix = str(error).partition("; ")
        return cls(message, own_fix or fix, at)

    def __str__(self) -> str:
        return f"{self.message}; {self.fix}"


class ConfigError(LoadError):
    """Keeps its problems, so that a caller who has the file can add their lines."""

    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(listed(map(str, problems)))
        self.problems = problems


def raise_any(problems: Iterable[Problem]) -> None:
    if found := list(problems):
        raise ConfigError(found)


def describe(source: object, problems: Iterable[Problem]) -> str:
    return listed(f"{position(source, problem)}: {problem}" for problem in problems)


def position(source: object, problem: Problem) -> str:
    return ":".join(str(part) for part in (source, problem.line, problem.column) if part is not None)


def listed(messages: Iterable[str]) -> str:
    lines = list(messages)
    if len(lines) > MAX_RAISED:
        lines[MAX_RAISED:] = [f"and {len(lines) - MAX_RAISED} more, which `inferbus check` lists"]
    return "\n".join(lines)


def closest(word: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower()[:200], by_lower_case, 1, likeness)
    return by_lower_case[matches[0]] if matches else None


def choose_among(word: str, known: Iterable[str]) -> str:
    """The fix for a name that refers to nothing."""
    names = list(known)
    if match := closest(word, names):
        return f"write {quoted(match)}"
    return f"write one of {quoted(names)}" if names else "declare it, or remove this mention"
