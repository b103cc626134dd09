"""What a check reports, and the config file that places each problem on its line."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from inferbus.config.mistakes import PLACEHOLDER
from inferbus.config.problems import FieldPath, Problem
from inferbus.config.text import Reading, examine_config, read_text
from inferbus.system.errors import LoadError

Severity = Literal["error", "warning"]

# The fields that decide which file is read, and which tensors go in and out.
_SHAPING = (
    "backend",
    "platform",
    "default_model_filename",
    "max_batch_size",
    "input",
    "output",
    "batch_input",
    "batch_output",
    "sequence_batching",
    "ensemble_scheduling",
)


@dataclass(frozen=True)
class Finding:
    severity: Severity
    file: str
    line: int | None
    message: str
    fix: str


class ConfigFile:
    """Adds its own mistakes to `findings`, and then those that it is told of."""

    def __init__(self, path: Path, findings: list[Finding], exists: bool = True) -> None:
        self.path = path
        self._findings = findings
        try:
            self._reading = examine_config(read_text(path) if exists else "", free_text_too=True)
        except LoadError as error:
            problem = Problem(str(error).removeprefix(f"{path}: "), "make it a readable text file")
            self._reading = Reading("", examine_config("").config, [problem], unread=[()])
        self.config = self._reading.config
        self.report("error", self._reading.problems)

    @property
    def tensors_are_known(self) -> bool:
        return all(lost and lost[0] not in _SHAPING for lost in self._reading.unread)

    def report(self, severity: Severity, problems: Iterable[Problem], file: Path | None = None) -> None:
        for problem in problems:
            about_a_placeholder = problem.at and PLACEHOLDER.search(problem.message)
            if file or problem.line or not (about_a_placeholder or self._follows_from_a_mistake(problem.at)):
                line = problem.line if file else self._reading.locate(problem).line
                self._findings.append(Finding(severity, str(file or self.path), line, problem.message, problem.fix))

    def _follows_from_a_mistake(self, at: FieldPath) -> bool:
        """A value that could not be read looks missing to the rules, and one report of it is enough."""
        if not at:
            return False
        for lost in self._reading.unread:
            block = lost[:2] if lost[1:] and isinstance(lost[1], int) else lost[:1]
            if at[: len(block)] == block:
                return True
        return False

    def lost(self, field: str) -> bool:
        return self._follows_from_a_mistake((field,))
