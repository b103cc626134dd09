"""What a request with a key goes through before it is queued: it is marked as its tenant's, and it pays."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Protocol

from inferbus.caller import OnEnd
from inferbus.protocol.context import confine_sequence
from inferbus.protocol.messages import TENANT, Parameters, Reply, Request
from inferbus.registry.records import ModelRecord
from inferbus.system.errors import InferError, OverLimitError
from inferbus_gateway.access.accounts import Accounts
from inferbus_gateway.access.guard import Keyring, revoked
from inferbus_gateway.access.identity import Identity, as_infer_error
from inferbus_gateway.access.limiter import Account, Limiter, Waiter

OnReply = Callable[[Reply], None]


class Handle(Protocol):
    def cancel(self) -> None: ...

    def hold(self, held: bool) -> None: ...


Start = Callable[[OnReply, OnEnd | None], Handle]


class Tenancy:
    def __init__(self, keyring: Keyring, accounts: Accounts, limiter: Limiter) -> None:
        self.keyring = keyring
        self.accounts = accounts
        self.limiter = limiter

    def screen(self, identity: Identity, model: str) -> None:
        """Refuses a flood before its requests are decoded. Only for a caller that `was_over_limit`."""
        if account := self.accounts.by_use.get((identity.tenant, model)):
            self.limiter.refuse_if_over(account, 1)
        identity.was_over_limit = False

    def screen_message(self, identity: Identity, model: str) -> None:
        """Where the model is named in the message and not in the route, this refuses before the rest is decoded."""
        identity.require_model(model)
        if identity.was_over_limit:
            self.screen(identity, model)

    def call(self, request: Request, identity: Identity, model: ModelRecord, start: Start, on_reply: OnReply) -> Handle:
        identity.require_model(request.model)  # whether or not its route has
        account, limiter = self.accounts.of(identity.tenant, request.model), self.limiter
        if account.record is not model:
            _read_record(account, model)
            account.tenant.on_end = partial(limiter.leave, account.tenant.slots)
        if request.parameters:
            on_reply = _confine(request.parameters, account, model, on_reply)
        else:
            request.parameters = {TENANT: identity.tenant}
        rows = 1
        if request.inputs and (shape := request.inputs[0].shape) and shape[0] > 1:
            rows = min(shape[0], account.max_rows)  # a worker refuses more, and that must not empty a bucket first
        try:
            entered = limiter.enter(account, rows)
        except OverLimitError:
            identity.was_over_limit = True
            raise
        if entered and not request.streamed:
            try:
                return start(on_reply, account.tenant.on_end)
            except BaseException:
                limiter.leave(account.tenant.slots)
                raise
        call = _TenantCall(limiter, account, start, on_reply)
        if request.streamed:
            call.end_if_revoked(identity)
        if entered:
            call.start()
        else:
            call.wait(rows)
        return call

    async def admit_job(self, identity: Identity, name: str, model: ModelRecord | None, parameters: Parameters) -> None:
        """It counts as one request, since its rows run only on what live requests leave. Changes `parameters`."""
        account = self.accounts.of(identity.tenant, name if model else "")  # or any name would be a label
        _confine(parameters, account, model or ModelRecord(), lambda _: None)
        decided: asyncio.Future[InferError | None] = asyncio.get_running_loop().create_future()

        def on_decided(refusal: InferError | None) -> None:
            if refusal is None:
                self.limiter.leave(account.tenant.slots)
            if not decided.done():
                decided.set_result(refusal)

        if self.limiter.enter(account, 1):
            on_decided(None)
        else:
            self.limiter.wait(Waiter(account, 1, on_decided))
        if refusal := await decided:
            raise refusal


class _TenantCall:
    """One that waits for Redis, or streams."""

    __slots__ = ("_account", "_call", "_held", "_limiter", "_on_reply", "_start", "_waiter")

    def __init__(self, limiter: Limiter, account: Account, start: Start, on_reply: OnReply) -> None:
        self._limiter = limiter
        self._account = account
        self._start: Start | None = start
        self._on_reply: OnReply | None = on_reply
        self._call: Handle | None = None
        self._waiter: Waiter | None = None
        self._held = False

    def end_if_revoked(self, identity: Identity) -> None:
        """A stream of responses can go on for ever."""
        on_reply = self._on_reply
        assert on_reply is not None

        def check_and_pass_on(reply: Reply) -> None:
            if identity.revoked and not reply.final:
                self.cancel()
                reply = Reply.failure(revoked())
            on_reply(reply)

        self._on_reply = check_and_pass_on

    def start(self) -> None:
        start, on_reply, self._start, self._on_reply = self._start, self._on_reply, None, None
        assert start is not None and on_reply is not None
        try:
            self._call = start(on_reply, self._end)
        except BaseException:
            self._end(True)
            raise

    def wait(self, rows: int) -> None:
        self._waiter = Waiter(self._account, rows, self._go_on)
        self._limiter.wait(self._waiter)

    def cancel(self) -> None:
        if self._call is not None:
            self._call.cancel()
        elif self._waiter is not None:
            self._waiter.on_decided = self._waiter = self._start = self._on_reply = None

    def hold(self, held: bool) -> None:
        self._held = held
        if self._call is not None:
            self._call.hold(held)

    def _go_on(self, refusal: InferError | None) -> None:
        on_reply, self._waiter = self._on_reply, None
        assert on_reply is not None
        try:
            if refusal is None:
                self.start()
                self.hold(self._held)
                return
        except Exception as error:
            refusal = as_infer_error(error)
        self._start = self._on_reply = None
        on_reply(Reply.failure(refusal))

    def _end(self, _answered: bool) -> None:
        self._call = None  # or a cycle would keep the request's tensors until the next collection
        self._limiter.leave(self._account.tenant.slots)


def _confine(parameters: Parameters, account: Account, model: ModelRecord, on_reply: OnReply) -> OnReply:
    parameters[TENANT] = account.tenant.name
    best, claimed = account.tenant.best_priority, parameters.get("priority")
    if type(claimed) is int and 0 < claimed < best:
        # A level that the model lacks would mean its default, and that may be the best.
        levels = (v.config.get("dynamic_batching", {}).get("priority_levels") for v in model.versions.values())
        parameters["priority"] = min([best, *map(int, filter(None, levels))])
    return confine_sequence(parameters, on_reply)


def _read_record(account: Account, model: ModelRecord) -> None:
    configs = [version.config for version in model.versions.values()]
    account.record = model
    account.max_rows = max([1, *(config.get("max_batch_size", 0) for config in configs)])
