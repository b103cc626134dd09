"""One log format for every process, under Triton's log settings."""

import datetime
import logging
import os
from typing import Annotated, Literal

import msgspec

_VARIABLE = "INFERBUS_LOG_SETTINGS"  # how a model's process starts with its server's


class LogSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    log_file: str = ""
    log_info: bool = True
    log_warning: bool = True
    log_error: bool = True
    log_verbose_level: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    log_format: Literal["default", "ISO8601"] = "default"


current = msgspec.json.decode(os.environ.get(_VARIABLE, "{}"), type=LogSettings)


def apply(settings: LogSettings) -> None:
    global current
    current = settings
    os.environ[_VARIABLE] = msgspec.json.encode(settings).decode()


def add_handler(logger: logging.Logger, level: int) -> None:
    path = current.log_file
    handler = (
        logging.FileHandler(path, encoding="utf-8", errors="backslashreplace") if path else logging.StreamHandler()
    )
    handler.setFormatter(_Formatter())
    handler.addFilter(_is_wanted)
    logger.addHandler(handler)
    logger.setLevel(level)


def _is_wanted(record: logging.LogRecord) -> bool:
    if record.levelno < logging.INFO:
        return current.log_verbose_level > 0
    return {logging.INFO: current.log_info, logging.WARNING: current.log_warning}.get(record.levelno, current.log_error)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time, letter = datetime.datetime.fromtimestamp(record.created, datetime.UTC), "IIIWEE"[record.levelno // 10 % 6]
        start = f"{letter}{time:%m%d %T.%f}" if current.log_format == "default" else f"{time:%FT%TZ} {letter}"
        text = f"{start} {record.process} {record.filename}:{record.lineno}] {super().format(record)}"
        # Only a record's first line starts at the margin, so users' text cannot pass for another record.
        return "\n    ".join(text.splitlines())
