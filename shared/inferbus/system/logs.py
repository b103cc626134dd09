"""One log format for every process, under Triton's log settings."""

import datetime
import functools
import json
import logging
import os
import re
from typing import Annotated, Literal, TextIO

import msgspec

from inferbus.system.redaction import redacted

FORMAT = 1  # of a JSON line
MAX_MESSAGE_CHARS = 65536
AUDIT_LOGGER = "inferbus.audit"
AUDIT_FIELD = "audit"
OUTPUT_LOGGER = "inferbus.output"  # for what models print
STREAM_VARIABLE = "INFERBUS_LOG_DESCRIPTOR"  # the server's standard error, in a model's process

# Terminals act on these, or readers of logs take them for the end of a line.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LEVELS = ("verbose", "verbose", "info", "warning", "error")
_UNFILTERED = {AUDIT_LOGGER: "audit", OUTPUT_LOGGER: "output"}
VARIABLES = _VARIABLE, _CHOICES_VARIABLE = "INFERBUS_LOG_SETTINGS", "INFERBUS_LOG_CHOICES"  # for models' processes


class LogSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    log_file: str = ""
    log_info: bool = True
    log_warning: bool = True
    log_error: bool = True
    log_verbose_level: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    log_format: Literal["default", "ISO8601", "json"] = "default"


class Choices(msgspec.Struct, frozen=True):
    """What only the server's flags can change, since they weaken what the log promises."""

    error_text: bool = False
    raw_model_output: bool = False


current = msgspec.json.decode(os.environ.get(_VARIABLE, "{}"), type=LogSettings)
choices = msgspec.json.decode(os.environ.get(_CHOICES_VARIABLE, "{}"), type=Choices)


def apply(settings: LogSettings) -> None:
    global current
    current = settings
    os.environ[_VARIABLE] = msgspec.json.encode(settings).decode()


def choose(chosen: Choices) -> None:
    global choices
    choices = chosen
    os.environ[_CHOICES_VARIABLE] = msgspec.json.encode(chosen).decode()


@functools.cache
def own_logger(name: str) -> logging.Logger:
    """For a model's process, whose root logger is the model's or its runtime's to configure."""
    logger = logging.getLogger(name)
    logger.propagate = False
    add_handler(logger, logging.DEBUG)
    return logger


def add_handler(logger: logging.Logger, level: int) -> None:
    path = current.log_file
    handler = logging.FileHandler(path, encoding="utf-8") if path else logging.StreamHandler(_server_stream())
    handler.setFormatter(_Formatter())
    handler.addFilter(_is_wanted)
    logger.addHandler(handler)
    logger.setLevel(level)


def on_one_line(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def as_one_record(text: str) -> str:
    """Only its first line starts at the margin, so users' text cannot pass for another record."""
    return "\n    ".join(map(on_one_line, text.splitlines()))


@functools.cache
def _server_stream() -> TextIO | None:
    if not (number := os.environ.pop(STREAM_VARIABLE, "")):  # the programs that a model starts will not have it
        return None
    os.set_inheritable(int(number), False)
    return open(int(number), "w", encoding="utf-8", closefd=False)


def _is_wanted(record: logging.LogRecord) -> bool:
    if record.name in _UNFILTERED:
        return True
    if record.levelno < logging.INFO:
        return current.log_verbose_level > 0
    return {logging.INFO: current.log_info, logging.WARNING: current.log_warning}.get(record.levelno, current.log_error)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        source = f"{record.filename}:{record.lineno}"
        audited = getattr(record, AUDIT_FIELD, None) if record.name == AUDIT_LOGGER else None
        level = _UNFILTERED.get(record.name) or _LEVELS[min(record.levelno // 10, 4)]
        message = _shortened(redacted(super().format(record)))
        if current.log_format == "json":
            head = {"format": FORMAT, "time": f"{time:%FT%T.%fZ}", "level": level, "pid": record.process}
            return json.dumps(head | {"source": source} | ({"audit": audited} if audited else {"message": message}))
        # Only an audit record has the letter A, which a message that reads "audit" therefore cannot imitate.
        letter = "I" if level in ("verbose", "output") else level[0].upper()
        start = f"{letter}{time:%m%d %T.%f}" if current.log_format == "default" else f"{time:%FT%TZ} {letter}"
        return as_one_record(f"{start} {record.process} {source}] {json.dumps(audited) if audited else message}")


def _shortened(message: str) -> str:
    excess = len(message) - MAX_MESSAGE_CHARS
    return f"{message[:MAX_MESSAGE_CHARS]}... ({excess} more characters)" if excess > 0 else message
