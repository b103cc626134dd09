"""Logs the exceptions of a model's process. Once it takes requests, their messages may quote tensors."""

import logging
import sys
import threading
import traceback

from inferbus.system import logs

WITHHELD = "(--log-error-text would log its message, which may quote a request)"

_log = logs.own_logger("inferbus.backend")
_withholding = False


def withhold_messages() -> None:
    """From now on, and for the exceptions that end a model's own threads too."""
    global _withholding
    _withholding = not logs.choices.error_text
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = _log_for_thread
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = lambda _, error, __: log_exception(error)


def log_exception(error: BaseException) -> None:
    text = _without_messages(error) if _withholding else "".join(traceback.format_exception(error))
    _log.log(logging.ERROR, "%s", text.rstrip(), stacklevel=2)


def causes_of(error: BaseException, suppressed_too: bool = False) -> list[BaseException]:
    """The exception itself comes first."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is seen for seen in chain):
        chain.append(link)
        link = link.__cause__ or (link.__context__ if suppressed_too or not link.__suppress_context__ else None)
    return chain


def _log_for_thread(ended: threading.ExceptHookArgs) -> None:
    if ended.exc_value is not None and not isinstance(ended.exc_value, SystemExit):
        log_exception(ended.exc_value)


def _without_messages(error: BaseException) -> str:
    return "\nThat led to:\n".join(
        f"Traceback (most recent call last):\n{''.join(traceback.format_tb(link.__traceback__))}"
        f"{type(link).__name__} {WITHHELD}"
        for link in reversed(causes_of(error))
    )
