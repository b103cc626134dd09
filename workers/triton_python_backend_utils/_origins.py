"""Which requests a model's code is working for, so that its calls to other models are made in their context.

`execute` works for its batch. A thread or an asyncio task works for the requests that it was given, if any. Who started
it proves nothing, since one that the first request started may go on to serve all the others.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from inferbus.protocol.messages import Parameters

Origins = Mapping[int, Parameters | None]  # each request's parameters, by its number

MAX_DEPTH = 3  # of the closures, tuples and objects that a request is looked for in


class Work(Struct):
    origins: Origins
    sure: bool  # else it was given only data, by code that worked for these
    task: object = None  # that this was found out for


class Batch(list[Any]):
    """What `execute` is given. Any other list may be one that later requests join."""


_SHARED = Work({}, False)
_ATTRIBUTE = "_inferbus_work"
_in_task = ContextVar[Work | None]("work", default=None)
_start, _submit = threading.Thread.start, ThreadPoolExecutor.submit

has_called = False  # whether the model has called another. Until then, few models need any of this
has_tenants = False  # whether any request has named one


def work_for(origins: Origins) -> None:
    _in_task.set(work := Work(origins, True))
    setattr(threading.current_thread(), _ATTRIBUTE, work)


def current() -> Work:
    of_thread: Work = getattr(threading.current_thread(), _ATTRIBUTE, _SHARED)
    try:
        task = asyncio.current_task()
    except RuntimeError:  # no loop runs
        return of_thread
    work = _in_task.get() or of_thread
    if task is None:
        return Work(work.origins, False)
    if work.task is not task:
        _in_task.set(work := replace(_work_on([task.get_coro()], work), task=task))
    return work


def note_response(number: int) -> None:
    """Code that answers another request serves many, whichever it was given."""
    if (work := current()).origins and number not in work.origins:
        if work.task is None:
            setattr(threading.current_thread(), _ATTRIBUTE, _SHARED)
        else:
            _in_task.set(replace(_SHARED, task=work.task))


def follow_into_threads() -> None:
    threading.Thread.start = _start_with_work  # type: ignore[method-assign,assignment]
    ThreadPoolExecutor.submit = _submit_with_work  # type: ignore[method-assign,assignment]


def _start_with_work(thread: threading.Thread) -> None:
    # Those of Thread, and then those of Timer.
    given = [getattr(thread, name, None) for name in ("_target", "_args", "_kwargs", "function", "args", "kwargs")]
    given = [part for each in given for part in (_values(each) if isinstance(each, list | dict) else [each])]
    setattr(thread, _ATTRIBUTE, _work_on([thread, *given], current()))
    _start(thread)


def _submit_with_work(pool: ThreadPoolExecutor, call: Callable[..., Any], /, *args: Any, **named: Any) -> Future[Any]:
    work = _work_on([call, *args, *named.values()], current())

    def run() -> Any:
        setattr(threading.current_thread(), _ATTRIBUTE, work)
        return call(*args, **named)

    return _submit(pool, run)


def _work_on(given: Iterable[object], parent: Work) -> Work:
    values = list(_within(given, MAX_DEPTH))
    held = [field for value in values if _may_hold_a_request(value) for field in _fields(value).values()]
    if origins := dict(filter(None, map(_origin_of, values + held))):
        return Work(origins, True)
    return Work(parent.origins, False) if any(map(_is_data, values)) else _SHARED


def _within(values: Iterable[object], depth: int) -> Iterator[object]:
    for value in values:
        yield value
        if depth:
            yield from _within(_parts(value), depth - 1)


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, tuple | Batch):
        return value
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if inspect.ismethod(value):
        return (value.__self__,)
    if inspect.isfunction(value):
        return [*(value.__defaults__ or ()), *map(_contents, value.__closure__ or ())]
    if inspect.iscoroutine(value) and (frame := value.cr_frame):
        arguments = inspect.getargvalues(frame)
        return map(arguments.locals.get, [*arguments.args, arguments.varargs or "", *frame.f_code.co_freevars])
    return ()


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # it is yet to be assigned
        return None


def _values(holder: list[object] | dict[str, object]) -> Iterable[object]:
    return holder.values() if isinstance(holder, dict) else holder


def _fields(value: object) -> Mapping[str, object]:
    return vars(value) if type(value).__dictoffset__ else {}


def _may_hold_a_request(value: object) -> bool:
    """What the model itself holds is shared by all its threads."""
    return type(value).__name__ != "TritonPythonModel"


def _origin_of(value: Any) -> tuple[int, Parameters | None] | None:
    is_ours = type(value).__name__ in ("InferenceRequest", "InferenceResponseSender", "InferenceTrace")
    return getattr(value, "_origin", None) if is_ours else None


def _is_data(value: object) -> bool:
    is_plain = isinstance(value, str | bytes | int | float | list | dict) and not isinstance(value, bool)
    return is_plain or type(value).__name__ in ("ndarray", "Tensor", "InferenceRequest", "InferenceResponse")
