"""What a model can learn from, and say to, the process that runs it."""

import enum
import logging
from typing import NamedTuple, Protocol

from inferbus.protocol.arrays import Array
from inferbus.protocol.messages import Parameters, Request
from inferbus.system import logs
from inferbus.system.errors import InferError
from triton_python_backend_utils._errors import TritonModelException
from triton_python_backend_utils._origins import Origins


class Response(NamedTuple):
    outputs: dict[str, Array]
    error: InferError | None
    final: bool
    parameters: Parameters | None


class Call(Protocol):
    def next(self) -> Response: ...

    def cancel(self) -> None: ...


class Server(Protocol):
    """Any of these may raise `InferError`."""

    def infer(self, request: Request, inputs: dict[str, Array], named: Origins) -> Call: ...

    def control(self, action: str, model: str, argument: str, files: dict[str, bytes]) -> float: ...

    def open_metric(self, definition: str) -> int: ...

    def update_metric(self, metric: int, action: str, value: float) -> None: ...

    def read_metric(self, metric: int) -> float: ...


# Set in an instance process.
model_dir = ""
server: Server | None = None

_log = logs.own_logger("inferbus.model")


def get_model_dir() -> str:
    return model_dir


def the_server(needed_by: str) -> Server:
    if server is None:
        raise TritonModelException(f"{needed_by} needs a running server; in a unit test, patch it")
    return server


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    _control("load", model_name, config, {name: bytes(data) for name, data in (files or {}).items()})


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    _control("unload", model_name, "dependents" if unload_dependents else "", {})


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(_control("ready", model_name, model_version, {}))


def _control(action: str, model: str, argument: str, files: dict[str, bytes]) -> float:
    try:
        return the_server("asking about another model").control(action, str(model), str(argument), files)
    except InferError as error:
        raise TritonModelException(error.message) from None


class _Level(enum.IntEnum):
    VERBOSE = logging.DEBUG
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR


class Logger:
    LogLevel = _Level
    VERBOSE, INFO, WARNING, ERROR = _Level

    @staticmethod
    def log(message: str, level: _Level = _Level.INFO) -> None:
        _log.log(level, "%s", message, stacklevel=2)

    @staticmethod
    def log_verbose(message: str) -> None:
        _log.debug("%s", message, stacklevel=2)

    @staticmethod
    def log_info(message: str) -> None:
        _log.info("%s", message, stacklevel=2)

    @staticmethod
    def log_warn(message: str) -> None:
        _log.warning("%s", message, stacklevel=2)

    @staticmethod
    def log_error(message: str) -> None:
        _log.error("%s", message, stacklevel=2)
