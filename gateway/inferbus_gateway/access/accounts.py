"""Which buckets and caps apply to each tenant and model, and what each has used at this gateway. No I/O."""

import json
import math
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from weakref import WeakValueDictionary

from inferbus.system.errors import quoted
from inferbus_gateway.access.allowances import Slots, TokenLease
from inferbus_gateway.access.limiter import Account, Tenant
from inferbus_gateway.access.records import EVERYONE, Quota

MAX_ACCOUNTS = 65536  # then the oldest that are idle are forgotten

_NO_LIMITS = Quota()


class Accounts:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.by_use: dict[tuple[str, str], Account] = {}  # by tenant and model
        self.tenants: dict[str, Tenant] = {}
        self._clock = clock
        self._quotas: Mapping[str, Quota] = {}
        self._token_leases = WeakValueDictionary[str, TokenLease]()

    def set_limits(self, quotas: Mapping[str, Quota]) -> None:
        if quotas != self._quotas:
            self._quotas = quotas
            for (_, model), account in self.by_use.items():
                self._apply_limits(account, model)

    def of(self, tenant: str, model: str) -> Account:
        return self.by_use.get((tenant, model)) or self._open(tenant, model)

    def _open(self, tenant: str, model: str) -> Account:
        if len(self.by_use) >= MAX_ACCOUNTS:
            self._forget_idle()
        if tenant not in self.tenants:
            self.tenants[tenant] = Tenant(tenant, Slots(json.dumps(tenant)))
        account = self.by_use[tenant, model] = Account(self.tenants[tenant])
        self._apply_limits(account, model)
        return account

    def _apply_limits(self, account: Account, model: str) -> None:
        tenant, token_leases = account.tenant, []
        own = self._quotas.get(tenant.name, _NO_LIMITS)
        tenant.slots.set_cap(own.max_in_flight or 0)
        tenant.best_priority = own.best_priority or 0
        for owner in (tenant.name, EVERYONE):
            quota = self._quotas.get(owner, _NO_LIMITS)
            if quota.rate:
                token_leases.append(self._token_lease(owner, "", quota.unit, quota.rate, quota.burst))
            if rates := [rate for pattern, rate in quota.model_rates.items() if fnmatchcase(model, pattern)]:
                token_leases.append(self._token_lease(owner, model, quota.unit, min(rates), None))
        account.token_leases = token_leases

    def _token_lease(self, owner: str, model: str, unit: str, rate: float, burst: int | None) -> TokenLease:
        burst = burst or math.ceil(rate)
        name = json.dumps([owner, model, unit, rate, burst])  # so a limit that changes starts with a full bucket
        if (token_lease := self._token_leases.get(name)) is None:
            whose = "all tenants" if owner == EVERYONE else f"tenant {quoted(owner)}"
            description = f"{rate:g} {unit} a second for {whose}" + f" on model {quoted(model)}" * bool(model)
            token_lease = self._token_leases[name] = TokenLease(
                name, description, unit == "rows", rate, burst, self._clock()
            )
        return token_lease

    def _forget_idle(self) -> None:
        for use, account in list(self.by_use.items())[: MAX_ACCOUNTS // 2]:
            if not (account.tenant.slots.used or account.tenant.waiting):
                del self.by_use[use]
        self.tenants = {account.tenant.name: account.tenant for account in self.by_use.values()}
