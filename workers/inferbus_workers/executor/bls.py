"""The calls that a model makes to other models, each in the context of the requests that it is made for."""

import secrets
from collections.abc import Sequence

from inferbus.bus.base import Bus
from inferbus.caller import Caller
from inferbus.protocol.context import CallContext, OnReply, confine_sequence, tenant_in
from inferbus.protocol.messages import DEFAULT_TIMEOUT_S, Reply, Request, sequence_of
from inferbus.protocol.pins import called_by, merged
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus_workers.executor.instance_handle import InstanceHandle, OpenRequest
from inferbus_workers.instance.frames import Answer, Failure, Infer
from inferbus_workers.telemetry.tracing.tracer import Tracer

DEADLINE_MARGIN_S = 1  # so that a caller hears of its own deadline, and not of the model's failed call


class BlsCaller:
    def __init__(self, bus: Bus, tracer: Tracer, timeout_s: float) -> None:
        self._caller = Caller(bus)
        self._tracer = tracer
        self._timeout_s = timeout_s

    def call(self, instance: InstanceHandle, frame: Infer) -> None:
        """Raises `InferError` if the call is refused."""
        request, origins = frame.request, frame.origins
        served = [instance.requests[origin.number] for origin in origins if origin.number in instance.requests]
        if frame.named or (frame.sure and served):
            candidates = served
        else:  # code that was given no request, or has outlived its own, may be working for any that is open
            candidates = list(instance.requests.values())
            served = candidates if served else []
        callers = [each.delivery.request for each in candidates]
        tenants = {origin.tenant for origin in origins} | {tenant_in(each.parameters) for each in callers}
        contexts = [CallContext.of(each.delivery.request, each.arrived_ns) for each in candidates]
        CallContext.common_to(contexts, _sole_tenant(tenants, instance, request)).pass_to(request)

        ends_sequence = (request.parameters or {}).get("sequence_end")
        if instance.runs_once or ends_sequence:  # side effects and clean-ups must finish
            served = []
        # A short timeout is meant for live requests, which background ones must wait behind.
        limit_s = max(self._timeout_s, DEFAULT_TIMEOUT_S) if request.background else self._timeout_s
        request.timeout_s = min(limit_s, request.timeout_s + DEADLINE_MARGIN_S) if served else limit_s

        call = _BlsCall(instance, frame, served, candidates)
        on_reply: OnReply = call.pass_reply
        own_ids = {*(origin.sequence_id for origin in origins), *map(sequence_of, callers)}
        if request.parameters and tenant_in(request.parameters) and sequence_of(request) not in own_ids:
            on_reply = confine_sequence(request.parameters, on_reply)
        if request.trace is not None:
            on_reply = self._tracer.continue_in(request, on_reply)
        try:
            call.start(self._caller, on_reply)
        except InferError as error:
            call.note_versions(Reply([], error=error))
            raise


class _BlsCall:
    def __init__(
        self, instance: InstanceHandle, frame: Infer, served: Sequence[OpenRequest], affected: Sequence[OpenRequest]
    ) -> None:
        """It is cancelled with those `served`. The answers to those `affected` may depend on it."""
        self._instance = instance
        self._number = frame.call
        self._request = frame.request
        self._served = served
        self._affected = affected

    def start(self, caller: Caller, on_reply: OnReply) -> None:
        if self._is_abandoned():
            raise _abandoned()
        call = caller.call(self._request, on_reply)

        def cancel() -> None:
            self._forget()
            call.cancel()

        def end_if_abandoned() -> None:
            if self._is_abandoned():
                call.abort(_abandoned())

        self._instance.open_call(self._number, cancel, call.grant if self._request.streamed else None)
        if self._request.streamed:
            call.hold(True)
        for each in self._served:
            each.calls = each.calls or {}
            each.calls[self._number] = end_if_abandoned

    def note_versions(self, reply: Reply) -> None:
        if called := called_by(self._request, reply):
            for each in self._affected:
                each.called = merged(each.called, called)

    def pass_reply(self, reply: Reply) -> None:
        self.note_versions(reply)
        if reply.final:
            self._forget()
        failure = Failure.of(reply.error) if reply.error else None
        answer = Answer(self._number, reply.outputs, failure, reply.final, parameters=reply.parameters)
        if self._request.streamed:  # by value, since descriptors that the model is slow to take would fill their socket
            self._instance.send(answer)
        else:
            self._instance.give(answer)

    def _is_abandoned(self) -> bool:
        return bool(self._served) and all(each.delivery.cancelled for each in self._served)

    def _forget(self) -> None:
        self._instance.close_call(self._number)
        for each in self._served:
            if each.calls:
                each.calls.pop(self._number, None)


def _sole_tenant(tenants: set[str], instance: InstanceHandle, request: Request) -> str:
    """A call that could be for several gets a tenant of its own, so that it shares nothing with any."""
    if len(tenants) <= 1:
        return next(iter(tenants), "")
    if sequence_of(request) is not None:
        raise invalid(
            f"model {quoted(instance.model)} serves several tenants at once, so there is no telling whose sequence of "
            f"model {quoted(request.model)} this call is in; make its InferenceRequest with trace=request.trace()"
        )
    return f"?{secrets.token_hex(8)}"


def _abandoned() -> InferError:
    return InferError(Code.CANCELLED, "the request that this call was made for has been cancelled")
