"""The caller's context: what every call takes over from the request that led to it. No I/O."""

import hashlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from urllib.parse import quote

from msgspec import Struct

from inferbus.protocol.messages import (
    MAX_TIMEOUT_S,
    NO_PINS,
    PINS,
    TENANT,
    TENANTS_SEQUENCE_IDS,
    Parameters,
    Reply,
    Request,
    SequenceId,
)
from inferbus.protocol.traces import Trace
from inferbus.system.errors import InferError, invalid, quoted

OnReply = Callable[[Reply], None]

_FIXED = (TENANT, PINS)  # a call has its caller's, whatever it asks for


class CallContext(Struct, frozen=True):
    """Whoever makes calls in a context also cancels them when the caller leaves."""

    parameters: Parameters | None = None  # the caller's, which hold its tenant and its priority
    timeout_s: float = MAX_TIMEOUT_S
    since_ns: int | None = None  # a stream has none, since its time starts again with each response
    background: bool = False
    trace: Trace | None = None

    @classmethod
    def of(cls, request: Request, arrived_ns: int) -> "CallContext":
        since_ns = None if request.streamed else arrived_ns
        return cls(request.parameters, request.timeout_s, since_ns, request.background, request.trace)

    @classmethod
    def common_to(cls, contexts: Sequence["CallContext"], tenant: str) -> "CallContext":
        """For a call that may serve any of these, and so must do for the most urgent and the most patient."""
        parameters: Parameters = {TENANT: tenant} if tenant else {}
        given = [context.parameters or {} for context in contexts]
        if levels := [level for each in given if type(level := each.get("priority")) is int and level > 0]:
            parameters["priority"] = min(levels)
        pins = {each.get(PINS, NO_PINS) for each in given}
        parameters[PINS] = pins.pop() if len(pins) == 1 else NO_PINS
        timeout_s = max((context.remaining_s for context in contexts), default=MAX_TIMEOUT_S)
        background = bool(contexts) and all(context.background for context in contexts)
        return cls(parameters, timeout_s, None, background, contexts[0].trace if len(contexts) == 1 else None)

    @property
    def remaining_s(self) -> float:
        if self.since_ns is None:
            return self.timeout_s
        left_s = self.timeout_s - (time.monotonic_ns() - self.since_ns) / 1e9
        return left_s if left_s > 0 else 0.0

    def pass_to(self, call: Request) -> None:
        call.timeout_s, call.background, call.trace = self.remaining_s, self.background, call.trace or self.trace
        if call.parameters is not self.parameters:
            own = {key: value for key, value in (call.parameters or {}).items() if key not in _FIXED}
            inherited = {key: value for key, value in (self.parameters or {}).items() if key in (*_FIXED, "priority")}
            call.parameters = (inherited | own) or None


def tenant_in(parameters: Parameters | None) -> str:
    """Empty where there are no keys."""
    return str(parameters.get(TENANT, "")) if parameters else ""


def own_sequence_id(tenant: str, asked: SequenceId) -> SequenceId:
    """Models keep state by this id, and pass it on to others. So no two tenants may have the same."""
    if isinstance(asked, str):
        return f"{quote(tenant, safe='')}/{asked}"
    if type(asked) is not int or asked < 0:
        raise invalid(f"sequence_id is {quoted(asked)}; expected a string, or a whole number above 0")
    digest = int.from_bytes(hashlib.sha256(f"{asked}/{tenant}".encode()).digest())
    return TENANTS_SEQUENCE_IDS[digest % len(TENANTS_SEQUENCE_IDS)]


def confine_sequence(parameters: Parameters, on_reply: OnReply) -> OnReply:
    """Move a request's sequence among its tenant's own. The result gives errors the id that the caller knows."""
    if not (asked := parameters.get("sequence_id")):
        return on_reply
    parameters["sequence_id"] = own = own_sequence_id(tenant_in(parameters), asked)
    return partial(_in_callers_terms, quoted(own), quoted(asked), on_reply)


def _in_callers_terms(own: str, asked: str, on_reply: OnReply, reply: Reply) -> None:
    if reply.error is not None and own in reply.error.message:
        reply.error = InferError(reply.error.code, reply.error.message.replace(own, asked))
    on_reply(reply)
