"""Keeps a model's error text, which may quote any request that the model holds, from other tenants.

Everything that an instance says about a request passes through here.
"""

import logging
import re
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from inferbus.protocol.context import tenant_in
from inferbus.protocol.messages import Request
from inferbus.system import logs
from inferbus.system.errors import quoted
from inferbus_workers.backends.tracebacks import WITHHELD
from inferbus_workers.executor.instance_handle import OnDone
from inferbus_workers.instance.frames import Failure, Respond, Result, Results, Scope

log = logging.getLogger(__name__)

HOLD_S = 0.1  # how long a stream's error waits, to see whether another tenant gets one like it
MAX_COMPARED_CHARS = 2048

OnRespond = Callable[[Respond], None]
Tenants = set[str]


class _Held(NamedTuple):
    frame: Respond
    failed_together: Sequence[Tenants] = ()


class ErrorScreen:
    def __init__(self, model: str, call_later: Callable[[float, Callable[[], None]], object]) -> None:
        self.has_tenants = False  # until then there is nothing to do
        self._model = quoted(model)
        self._call_later = call_later
        self._failed_with = weakref.WeakValueDictionary[str, Tenants]()  # by word, while any such error is held

    def note_tenant(self) -> None:
        self.has_tenants = True

    def watch(self, requests: Sequence[Request], done: OnDone) -> tuple[OnDone, Tenants | None]:
        """Give what takes a batch's results and, if it has several tenants, a set for those whose streams fail."""
        # A request that wants no outputs only fills a sequence's slot.
        tenants = {index: tenant_in(request.parameters) for index, request in enumerate(requests) if request.outputs}
        if len(set(tenants.values())) <= 1:
            return done, None
        return partial(self._screen_results, tenants, done), set()

    def watch_stream(self, request: Request, failed_in_batch: Tenants | None, respond: OnRespond) -> OnRespond:
        return partial(self._screen_response, tenant_in(request.parameters), failed_in_batch, deque[_Held](), respond)

    def _screen_results(self, tenants: dict[int, str], done: OnDone, outcome: Results, crashed: bool) -> None:
        if failure := _by_model(outcome.failure):
            outcome.failure = self._withheld(failure)
        elif outcome.failure is None:
            failures = {index: found for index in tenants if (found := _first_by_model(outcome.results[index]))}
            if len({tenants[index] for index in failures}) > 1:  # as when a model catches an exception itself
                for index, failure in failures.items():
                    outcome.results[index] = [self._withheld(failure)]
        done(outcome, crashed)

    def _screen_response(
        self, tenant: str, failed_in_batch: Tenants | None, held: deque[_Held], respond: OnRespond, frame: Respond
    ) -> None:
        failure = _by_model(frame.result) if self.has_tenants else None
        if failure is not None and failure.scope is Scope.REQUEST:
            groups = [self._failed_with.setdefault(word, set()) for word in _words_of(failure)]
            groups += [] if failed_in_batch is None else [failed_in_batch]
            for group in groups:
                group.add(tenant)
            held.append(_Held(frame, groups))
            self._call_later(HOLD_S, partial(self._let_go, held, respond))
            return
        if failure is not None and failed_in_batch is not None:
            frame.result = self._withheld(failure)
        held.append(_Held(frame)) if held else respond(frame)

    def _let_go(self, held: deque[_Held], respond: OnRespond) -> None:
        frame, groups = held.popleft()
        if isinstance(frame.result, Failure) and any(len(group) > 1 for group in groups):
            frame.result = self._withheld(frame.result)
        respond(frame)
        while held and not held[0].failed_together:
            respond(held.popleft().frame)

    def _withheld(self, failure: Failure) -> Failure:
        if failure.scope is Scope.REQUEST:  # an exception has been logged where it was raised
            text = quoted(failure.message) if logs.choices.error_text else WITHHELD
            log.warning("model %s failed the requests of several tenants together: %s", self._model, text)
        problem = f"model {self._model} failed while it also held other tenants' requests, so its message is withheld"
        return Failure(failure.code, f"{problem}; retry, or see the worker's log", Scope.BATCH)


def _words_of(failure: Failure) -> set[str]:
    """Errors that share one may have one cause, however the model has worded each. There is always one."""
    return set(re.findall(r"\w+", failure.message[:MAX_COMPARED_CHARS])) or {""}


def _by_model(result: object) -> Failure | None:
    return result if isinstance(result, Failure) and result.scope is not Scope.SERVER else None


def _first_by_model(results: Sequence[Result]) -> Failure | None:
    return next(filter(None, map(_by_model, results)), None)
