"""Which requests a model's code is working for, so that its calls to other models are made in their context.

It is the running batch. Asyncio tasks inherit that by themselves, and threads are made to.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from inferbus.protocol.messages import Parameters

Origins = Mapping[int, Parameters | None]  # each request's parameters, by its number

_INHERITED = "_inferbus_origins"
_current = ContextVar[Origins | None]("origins", default=None)
_start, _submit = threading.Thread.start, ThreadPoolExecutor.submit

work_for = _current.set
has_tenants = False  # whether any request has named one


def current() -> Origins:
    """Empty if there is no telling, as in a thread that `initialize` started."""
    origins = _current.get()
    return getattr(threading.current_thread(), _INHERITED, {}) if origins is None else origins


def note_response(number: int) -> None:
    """Code that answers a request of another batch serves many, whichever of them started it."""
    if number not in current():
        _current.set({})


def follow_into_threads() -> None:
    threading.Thread.start = _start_for_origins  # type: ignore[method-assign,assignment]
    ThreadPoolExecutor.submit = _submit_for_origins  # type: ignore[method-assign,assignment]


def _start_for_origins(thread: threading.Thread) -> None:
    setattr(thread, _INHERITED, current())
    _start(thread)


def _submit_for_origins(pool: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **named: Any) -> Future[Any]:
    origins = current()

    def run() -> Any:
        _current.set(origins)
        return work(*args, **named)

    return _submit(pool, run)
