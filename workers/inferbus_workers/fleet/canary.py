"""Shares a model's requests between its stable version and a candidate. The candidate's failures stay unseen."""

import asyncio
import copy
import hashlib
import logging
import random
import time
from collections.abc import Callable
from functools import partial

import msgspec

from inferbus.bus.base import Delivery, Relay
from inferbus.bus.local import LocalDelivery
from inferbus.protocol.messages import Reply, Request, sequence_of
from inferbus.registry.rollouts import Rollout
from inferbus.system import logs
from inferbus.system.errors import Code, InferError, quoted
from inferbus_workers.backends.tracebacks import WITHHELD
from inferbus_workers.fleet.canary_analysis import CanaryAnalysis
from inferbus_workers.fleet.lazy_version import LazyVersion
from inferbus_workers.scheduling.version import ServedVersion
from inferbus_workers.telemetry.drift.disagreement import Comparer, Pair

log = logging.getLogger(__name__)

JUDGE_EVERY_S = 0.25

_BLAMELESS = (Code.CANCELLED, Code.ABORTED)  # the caller left, or its tensor was lost


class Split:
    """Which requests the candidate gets. Raising its share moves no key back to the stable version."""

    def __init__(self, rollout: Rollout) -> None:
        self._share, self._key, self._salt = rollout.trial.percent / 100, rollout.trial.parameter, rollout.candidate
        self._owed = random.random()

    def takes(self, request: Request) -> bool:
        if request.parameters:
            value = request.parameters.get(self._key, sequence_of(request)) if self._key else sequence_of(request)
            if value is not None:
                digest = hashlib.sha256(f"{self._salt} {value}".encode(errors="surrogatepass")).digest()
                return int.from_bytes(digest[:6]) < self._share * 2**48
        # A step of the golden ratio is as even as counting, and cannot fall in with a pattern in the traffic.
        self._owed = (self._owed + 0.6180339887498949) % 1
        return self._owed < self._share


class Canary:
    def __init__(
        self,
        rollout: Rollout,
        stable: ServedVersion,
        candidate: ServedVersion,
        on_failure: Callable[[str], None],
        default: Callable[[], ServedVersion | None],
    ) -> None:
        """A request may outlast the trial, and `stable` too, so it falls back on the model's `default` of that time."""
        self.rollout, self.stable, self.candidate = rollout, stable, candidate
        self._on_failure, self._default = on_failure, default
        self._split, self._analysis = Split(rollout), CanaryAnalysis(rollout.trial)
        self._repeatable = not any(each.decoupled or each.keeps_state or each.runs_once for each in (stable, candidate))
        self._trying: dict[Delivery, tuple[Delivery | None, float]] = {}  # each with its caller's, and since when
        self._shadows, self._comparer = 0, Comparer(candidate.statistics)
        self._judging = asyncio.get_running_loop().call_later(JUDGE_EVERY_S, self._judge)

    def submit(self, delivery: Delivery) -> None:
        began_at, chosen = time.monotonic(), self._split.takes(delivery.request)
        if chosen and self.rollout.trial.shadow:
            if pair := self._shadow(delivery.request, began_at):
                delivery = Relay(delivery, partial(_compare, pair, delivery.respond))
        elif chosen and self._repeatable:
            relay = Relay(delivery, lambda reply: self._tried(relay, reply))
            relay.request, self._trying[relay] = _copy_of(delivery.request), (delivery, began_at)
            self.candidate.submit(relay)
            return
        elif chosen:
            self.candidate.submit(Relay(delivery, partial(self._observe, True, began_at, delivery)))
            return
        self.stable.submit(Relay(delivery, partial(self._observe, False, began_at, delivery)))

    def end(self, lost: bool) -> None:
        """If the candidate has lost, the stable version takes over what it has yet to answer."""
        self._judging.cancel()
        for attempt in list(self._trying) if lost else ():
            if attempt in self._trying:
                self._give_up(attempt, None)

    def _shadow(self, request: Request, began_at: float) -> Pair | None:
        if not self._repeatable or self._shadows >= max(self.candidate.window, 1):  # one that lags gets fewer copies
            return None
        pair = self._comparer.begin()

        def tried(reply: Reply) -> None:
            self._tried(attempt, reply)

        attempt = LocalDelivery(_copy_of(request), partial(_compare, pair, tried) if pair else tried)
        self._shadows += 1
        self._trying[attempt] = None, began_at
        self.candidate.submit(attempt)
        return pair

    def _observe(self, by_candidate: bool, began_at: float, delivery: Delivery, reply: Reply) -> None:
        error, arm = reply.error, self._analysis.candidate if by_candidate else self._analysis.stable
        if reply.final and not delivery.request.background:
            if error is None:
                arm.note(False, time.monotonic() - began_at)
            elif error.code not in (*_BLAMELESS, Code.INVALID_ARGUMENT) and not self._judged_by_rerun:
                arm.note_failure(error)
        delivery.respond(reply)

    @property
    def _judged_by_rerun(self) -> bool:
        """Then only what the stable version can answer counts against the candidate, and its own errors do not."""
        return self._repeatable and not self.rollout.trial.shadow

    @property
    def _is_cold(self) -> bool:
        """The time that it takes to load on demand is no fault of the candidate's."""
        return isinstance(self.candidate, LazyVersion) and self.candidate.awake is None

    def _tried(self, attempt: Delivery, reply: Reply) -> None:
        if attempt not in self._trying:
            return
        if reply.error is not None and reply.error.code not in _BLAMELESS and self._default() is not self.candidate:
            self._give_up(attempt, reply.error)
            return
        delivery, began_at = self._forget(attempt)
        if reply.error is None and not attempt.request.background:
            self._analysis.candidate.note(False, time.monotonic() - began_at)
        if delivery is not None:
            delivery.respond(reply)

    def _give_up(self, attempt: Delivery, error: InferError | None) -> None:
        delivery, _ = self._forget(attempt)
        attempt.mark_cancelled()
        if delivery is not None:
            (self._default() or self.stable).submit(Relay(delivery, partial(self._answered_instead, error, delivery)))
        elif error is not None and error.code is not Code.INVALID_ARGUMENT:
            self._blame(error)

    def _answered_instead(self, error: InferError | None, delivery: Delivery, reply: Reply) -> None:
        if error is not None and reply.error is None:
            self._blame(error)
        delivery.respond(reply)

    def _blame(self, error: InferError) -> None:
        self._analysis.candidate.note_failure(error)

    def _forget(self, attempt: Delivery) -> tuple[Delivery | None, float]:
        delivery, began_at = self._trying.pop(attempt)
        self._shadows -= delivery is None
        return delivery, began_at

    def _judge(self) -> None:
        self._judging = asyncio.get_running_loop().call_later(JUDGE_EVERY_S, self._judge)
        patience_s, now = self._analysis.stuck_after_s, time.monotonic()
        for attempt, (_, began_at) in list(self._trying.items()):
            if now - began_at > patience_s and attempt in self._trying and not attempt.request.background:
                silence = InferError(Code.DEADLINE_EXCEEDED, f"no answer within {patience_s:.0f} s")
                self._give_up(attempt, None if self._is_cold else silence)
        if reason := self._analysis.verdict():
            if error := self._analysis.candidate.last_error:
                text = quoted(error.message) if logs.choices.error_text else f"{error.code.name} {WITHHELD}"
                log.warning("the last error of the candidate of model %s: %s", quoted(self.candidate.config.name), text)
            self._on_failure(f"version {self.candidate.number} was rolled back, because {reason}")


def _compare(pair: Pair, pass_on: Callable[[Reply], None], reply: Reply) -> None:
    pair.keep(reply)
    pass_on(reply)
    asyncio.get_running_loop().call_soon(pair.settle)


def _copy_of(request: Request) -> Request:
    """A version may reshape the inputs that it is given."""
    return msgspec.structs.replace(request, inputs=[copy.copy(tensor) for tensor in request.inputs])
