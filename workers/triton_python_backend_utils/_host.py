"""What a model can learn from, and say to, the process that runs it."""

import enum
import logging
import os

from inferbus.logs import add_stderr_handler

model_dir = ""  # set by the backend

_log = logging.getLogger("inferbus.model")
_log.propagate = False  # the root logger is the model's own to configure
add_stderr_handler(_log, verbose=os.environ.get("INFERBUS_LOG_VERBOSE", "0") != "0")


def get_model_dir() -> str:
    return model_dir


class _Level(enum.IntEnum):
    VERBOSE = logging.DEBUG
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR


class Logger:
    VERBOSE, INFO, WARNING, ERROR = _Level

    @staticmethod
    def log(message: str, level: _Level = _Level.INFO) -> None:
        _log.log(level, "%s", message)

    @staticmethod
    def log_verbose(message: str) -> None:
        _log.debug("%s", message)

    @staticmethod
    def log_info(message: str) -> None:
        _log.info("%s", message)

    @staticmethod
    def log_warn(message: str) -> None:
        _log.warning("%s", message)

    @staticmethod
    def log_error(message: str) -> None:
        _log.error("%s", message)
