"""The errors that cross process boundaries, and the ones that stop a command."""

import enum
import reprlib
import shlex
import sys

MAX_MESSAGE_CHARS = 8000

_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 300
_REPR.maxlist = _REPR.maxtuple = 40


class Code(enum.IntEnum):
    """Why a request failed. The numbers are gRPC's, and are part of the wire format."""

    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    ABORTED = 10  # lost on its way, and worth sending again; callers see UNAVAILABLE
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class InferError(Exception):
    """A request failed. `code` says how, and `message` names the cause."""

    def __init__(self, code: Code, message: str) -> None:
        self.code = code
        self.message = sendable(message)
        super().__init__(code, self.message)

    def __str__(self) -> str:
        return self.message


class UnknownModelError(InferError):
    """The message names no other model, since it may reach any tenant. Whoever knows the caller can add `served`."""

    def __init__(self, model: str, served: list[str]) -> None:
        super().__init__(Code.NOT_FOUND, f"unknown model {quoted(model)}")
        self.served = served


class OverLimitError(InferError):
    """A tenant has used up its share for now."""

    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(Code.RESOURCE_EXHAUSTED, message)
        self.retry_after_s = retry_after_s


class LoadError(Exception):
    """A model cannot load."""


class SetupError(Exception):
    """A command cannot start. The message is all that its user needs to see."""


def invalid(message: str) -> InferError:
    return InferError(Code.INVALID_ARGUMENT, message)


def sendable(message: str) -> str:
    """Models choose their own words, and those must fit in a message on any transport."""
    return message[:MAX_MESSAGE_CHARS].encode(errors="backslashreplace").decode()


def quoted(value: object) -> str:
    """Show a user's value in a message: on one line, and of bounded length."""
    return _REPR.repr(value)


def install_command(extra: str) -> str:
    """For a message that tells users how to get an optional runtime."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"inferbus[{extra}]"])
