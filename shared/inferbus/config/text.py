"""Reads config.pbtxt and label files as people and their editors save them."""

import copy
import dataclasses
import functools
import re
from pathlib import Path

from google.protobuf import text_format

from inferbus.config.mistakes import MAX_MISTAKES, PLACEHOLDER, Salvage, placeholders_in_strings
from inferbus.config.problems import FieldPath, Problem, describe
from inferbus.config.syntax import COMMENT, STRING, Outline, read_outline
from inferbus.protocol.protos import Message, model_config_pb2
from inferbus.system.errors import MAX_MESSAGE_CHARS, LoadError
from inferbus.system.text import decode_text, marked_encoding

MAX_FILE_BYTES = 64 * 2**20
_ZERO = -(2**63)  # stands for version 0 while a config is printed

# Strings and comments are matched first, so that nothing inside them is taken for the last two.
_UNTIDY = re.compile(rf"(?P<kept>{STRING}|{COMMENT})|,(?=(?:\s|{COMMENT})*+\])|[\xa0\u200b\ufeff]")
_COMMENTS = re.compile(rf"(?P<string>{STRING})|#[^\r\n]*+".encode())


@dataclasses.dataclass
class Reading:
    """As much of a config as can be made out, and the mistakes in its text."""

    text: str
    config: Message
    problems: list[Problem] = dataclasses.field(default_factory=list)
    unread: list[FieldPath] = dataclasses.field(default_factory=list)  # fields whose values are lost; () is any

    @functools.cached_property
    def outline(self) -> Outline:
        return read_outline(_tidy(self.text))

    def locate(self, problem: Problem) -> Problem:
        return problem if problem.line else dataclasses.replace(problem, line=self.outline.line_of(problem.at))


def read_text(path: Path, has_comments: bool = True) -> str:
    """As in Triton, a comment may hold any bytes."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ValueError(f"larger than the limit of {MAX_FILE_BYTES} bytes")
        if has_comments and not marked_encoding(raw):
            raw = _COMMENTS.sub(lambda match: match["string"] or match[0].decode(errors="replace").encode(), raw)
        return re.sub(r"\r\n?", "\n", decode_text(raw)).removesuffix("\x1a")
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise LoadError(f"{path}: {error}") from None


def parse_config(text: str, source: str) -> Message:
    reading = examine_config(text)
    if reading.problems:
        raise LoadError(describe(source, reading.problems))
    return reading.config


def examine_config(text: str, free_text_too: bool = False) -> Reading:
    """With `free_text_too`, a placeholder in the strings of `parameters` is also a problem."""
    reading = Reading(text, model_config_pb2.ModelConfig())
    # Protobuf's parser decides what is valid. Ours only explains, and so cannot refuse a good file.
    if refusal := _parse(_tidy(text), reading.config):
        salvage = Salvage(reading.outline)
        reading.config, reading.problems, reading.unread = salvage.config, salvage.problems, salvage.unread
    if PLACEHOLDER.search(text):
        reading.problems += placeholders_in_strings(reading.outline.entries, free_text_too)
    if refusal and not reading.problems:
        reading.problems, reading.unread = [refusal], [()]
    reading.problems.sort(key=lambda problem: (problem.line or 0, problem.column or 0))
    del reading.problems[MAX_MISTAKES:]
    _default_step_versions(reading)
    return reading


def config_text(config: Message) -> str:
    """Protobuf's own text leaves out a step's version 0, which would then be read as the highest."""
    marked = copy.deepcopy(config)
    for step in marked.ensemble_scheduling.step:
        step.model_version = step.model_version or _ZERO
    return re.sub(rf"(?m)^( +model_version: ){_ZERO}$", r"\g<1>0", text_format.MessageToString(marked, as_utf8=True))


def read_labels(path: Path) -> list[str]:
    """One label a line. Blank lines count, because a label's position is its class."""
    return read_text(path, has_comments=False).removesuffix("\n").split("\n")


def _default_step_versions(reading: Reading) -> None:
    """A step that names no version gets -1. Protobuf makes it 0, which is a version like any other."""
    steps = reading.config.ensemble_scheduling.step
    if all(step.model_version for step in steps):
        return
    blocks = (entry for entry in reading.outline.entries if entry.name == "ensemble_scheduling")
    written = (entry for block in blocks for entry in block.children or () if entry.name == "step")
    for step, entry in zip(steps, written, strict=False):
        if not step.model_version and all(child.name != "model_version" for child in entry.children or ()):
            step.model_version = -1


def _tidy(text: str) -> str:
    return _UNTIDY.sub(lambda match: match["kept"] or " ", text)


def _parse(text: str, config: Message) -> Problem | None:
    fix = "correct it to protobuf's text format"
    try:
        text_format.Parse(text, config)
    except text_format.ParseError as error:
        cause = re.sub(r"^(\d+(:\d+)? : )+", "", str(error))
        return Problem(cause[:MAX_MESSAGE_CHARS], fix, line=error.GetLine(), column=error.GetColumn())
    except (ValueError, RecursionError) as error:
        return Problem(str(error), fix)
    return None
