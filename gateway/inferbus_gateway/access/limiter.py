"""Lets a tenant's request go, refuses it, or keeps it for the moment that it takes to ask Redis."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from inferbus.caller import OnEnd
from inferbus.system import tasks
from inferbus.system.errors import InferError, OverLimitError, quoted
from inferbus_gateway.access.allowances import SLOT_RETRY_S, Slots, TokenLease
from inferbus_gateway.access.shared_limits import SharedLimits

log = logging.getLogger(__name__)

PATIENCE_S = 0.5  # with Redis, before this gateway counts alone
TIDY_S = 1.0  # how often slots are renewed, what lies unused is given back, and a lost Redis is tried
MAX_WAITING = 65536


@dataclass(eq=False, slots=True)
class Tenant:
    name: str
    slots: Slots
    best_priority: int = 0
    waiting: int = 0
    on_end: OnEnd | None = None  # of any of its requests; made once


@dataclass(eq=False, slots=True)
class Account:
    """One tenant's use of one model."""

    tenant: Tenant
    token_leases: list[TokenLease] = field(default_factory=list)
    record: object = None  # of the model, when the next two were read from it
    max_rows: int = 1
    requests: int = 0
    rows: int = 0
    refusals: Counter[str] = field(default_factory=Counter)


@dataclass(eq=False, slots=True)
class Waiter:
    account: Account
    rows: int
    on_decided: Callable[[InferError | None], None] | None  # None once its caller has left


class Limiter:
    def __init__(self, shared_limits: SharedLimits | None, clock: Callable[[], float] = time.monotonic) -> None:
        """With no `shared_limits`, this gateway is the only one."""
        self.waiters: list[Waiter] = []
        self._shared_limits = shared_limits
        self._clock = clock
        self._alone = shared_limits is None
        self._due: set[TokenLease | Slots] = set()  # to be settled with Redis
        self._holding: set[TokenLease | Slots] = set()
        self._wake = asyncio.Event()

    def enter(self, account: Account, rows: int) -> bool:
        """Raises if the tenant is over a limit. False says that the request must `wait`. `leave` ends it."""
        return not account.tenant.waiting and self._try(account, rows)

    def wait(self, waiter: Waiter) -> None:
        """A tenant's requests go in the order in which they came."""
        if len(self.waiters) >= MAX_WAITING:
            raise OverLimitError(f"{MAX_WAITING} requests wait for their tenants' limits; retry later", PATIENCE_S)
        waiter.account.tenant.waiting += 1
        self.waiters.append(waiter)
        self._wake.set()

    def leave(self, slots: Slots, _answered: bool = True) -> None:
        slots.used -= 1
        if slots.held - slots.used > slots.slack:
            self._settle_soon(slots)

    async def run(self) -> None:
        tidied_at = self._clock()
        while True:
            if not self._wake.is_set():
                await tasks.wait_for(self._wake, TIDY_S)
            self._wake.clear()
            if tidies := self._clock() - tidied_at >= TIDY_S:
                tidied_at = self._clock()
                self._due |= self._holding
            if (tidies and self._alone) or (not self._alone and (self._due or self.waiters)):
                await self._exchange(tidies)

    async def close(self) -> None:
        self._due |= self._holding
        if self._due and not self._alone:
            await self._exchange(idle=True)

    def _try(self, account: Account, rows: int) -> bool:
        slots, token_leases = account.tenant.slots, account.token_leases
        ready = slots.used < slots.held or not slots.cap
        for token_lease in token_leases:
            if token_lease.tokens < (rows if token_lease.counts_rows else 1):
                ready = False
        if not (ready or self._make_up(account, rows)):
            return False
        for token_lease in token_leases:
            token_lease.tokens -= rows if token_lease.counts_rows else 1
            if token_lease.tokens < token_lease.low:
                self._settle_soon(token_lease)
        slots.used += 1
        account.requests += 1
        account.rows += rows
        return True

    def refuse_if_over(self, account: Account, rows: int) -> None:
        """Raises if the request is known not to fit, without spending anything or asking Redis."""
        now, tenant, slots = self._clock(), account.tenant, account.tenant.slots
        if slots.cap and slots.used >= slots.held and slots.is_full(now):
            account.refusals["in_flight"] += 1
            problem = f"tenant {quoted(tenant.name)} is at its limit of {slots.cap} requests in flight"
            raise OverLimitError(f"{problem}; retry when one has been answered", SLOT_RETRY_S)
        for token_lease in account.token_leases:
            cost = rows if token_lease.counts_rows else 1
            is_known = self._alone or not token_lease.is_stale(now)
            if token_lease.tokens < cost and is_known and (wait_s := token_lease.wait_s(cost, now)):
                account.refusals["rate"] += 1
                token_lease.refused += 1
                problem = f"over the limit of {token_lease.description}"
                raise OverLimitError(f"{problem}; retry in {max(wait_s, 0.001):.3f} s", wait_s)

    def _make_up(self, account: Account, rows: int) -> bool:
        """Raises unless what is lacking might be had. Says whether it has been."""
        self.refuse_if_over(account, rows)
        if self._alone:
            for token_lease in account.token_leases:
                token_lease.draw_alone(rows if token_lease.counts_rows else 1, self._clock())
            if account.tenant.slots.cap and self._shared_limits is not None:
                self._holding.add(account.tenant.slots)  # so that Redis learns of them when it is back
        return self._alone

    def _settle_soon(self, allowance: TokenLease | Slots) -> None:
        if allowance not in self._due and not self._alone:
            self._due.add(allowance)
            self._wake.set()

    async def _exchange(self, idle: bool) -> None:
        if self._shared_limits is None:
            return
        costs, waiter_counts = self._needs()
        now = self._clock()
        token_asks = [token_lease.ask(each, now) for token_lease, each in costs.items()]
        slot_asks = [slots.ask(count, idle and not (count or slots.used)) for slots, count in waiter_counts.items()]
        try:
            async with asyncio.timeout(PATIENCE_S):
                grants, holdings = await self._shared_limits.exchange(token_asks, slot_asks)
        except (InferError, TimeoutError) as error:
            if not self._alone:
                log.warning("applying tenants' limits at this gateway alone: %s", str(error) or "Redis is too slow")
            self._alone = True
        else:
            if self._alone:
                log.info("sharing tenants' limits through Redis again")
            self._alone, now = False, self._clock()
            for token_lease, grant in zip(costs, grants, strict=True):
                token_lease.receive(*grant, now)
                (self._holding.add if token_lease.tokens else self._holding.discard)(token_lease)
            for slots, held in zip(waiter_counts, holdings, strict=True):
                slots.receive(held, now)
                (self._holding.add if slots.held or slots.used else self._holding.discard)(slots)
        self._decide()
        # What was taken for requests that were then refused, or that ended meanwhile, goes back.
        for token_lease in costs:
            if token_lease.has_surplus:
                self._settle_soon(token_lease)
        for slots in waiter_counts:
            if slots.held - slots.used > slots.slack:
                self._settle_soon(slots)

    def _needs(self) -> tuple[dict[TokenLease, list[int]], dict[Slots, int]]:
        costs, waiter_counts = defaultdict[TokenLease, list[int]](list), defaultdict[Slots, int](int)
        for allowance in self._due:
            if isinstance(allowance, TokenLease):
                costs[allowance] = []
            else:
                waiter_counts[allowance] = 0
        self._due.clear()
        for waiter in self.waiters:
            for token_lease in waiter.account.token_leases:
                costs[token_lease].append(waiter.rows if token_lease.counts_rows else 1)
            if waiter.account.tenant.slots.cap:
                waiter_counts[waiter.account.tenant.slots] += 1
        return costs, waiter_counts

    def _decide(self) -> None:
        waiters, self.waiters = self.waiters, []
        for waiter in waiters:
            waiter.account.tenant.waiting = 0
        for waiter in waiters:
            if waiter.on_decided is None:
                continue
            refusal = None
            try:
                if not self.enter(waiter.account, waiter.rows):
                    self.wait(waiter)
                    continue
            except OverLimitError as error:
                refusal = error
            try:
                waiter.on_decided(refusal)
            except Exception:  # the others must still be decided
                log.exception("starting a request failed")
