"""What can be done to a cluster, and in what order a seed does it."""

import asyncio
import contextlib
import itertools
import math
import random
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from inferbus_loadtest.chaos.cluster import Cluster
from inferbus_loadtest.members import Member

_ANY = ("kill", "stop", "freeze", "partition")
_ACTIONS = {"worker": (*_ANY, "kill models of"), "gateway": _ANY, "nats": _ANY, "redis": (*_ANY, "wipe")}
_SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGTERM}
_HOLDS_S = (0.5, 2, 4, 8)  # on both sides of every timeout


@dataclass(eq=False)
class Fault:
    action: str
    role: str
    victim: Member
    hold_s: float
    began_at: float = math.inf
    healed_at: float = math.inf

    def __str__(self) -> str:
        lasts = f" for {self.hold_s:g} s" if self.action in _ANY else ""
        return f"{self.action} {self.victim.name}{lasts}"

    @property
    def ends_gateway(self) -> bool:
        return self.role == "gateway" and self.action in _SIGNALS

    @property
    def counts_from(self) -> float:
        """Nothing can answer for NATS, or on a gateway's own connections, until it is back."""
        return self.healed_at if self.role in ("nats", "gateway") else self.began_at


def plan(cluster: Cluster, seed: int, count: int) -> list[Fault]:
    """Every kind of fault comes once before any comes again."""
    chance = random.Random(seed)
    members = {"worker": cluster.workers, "gateway": cluster.gateways, "nats": cluster.nats, "redis": [cluster.redis]}
    kinds = [(action, role) for role, actions in _ACTIONS.items() for action in actions]

    def endless() -> Iterator[Fault]:
        while True:
            for action, role in chance.sample(kinds, len(kinds)):
                yield Fault(action, role, chance.choice(members[role]), chance.choice(_HOLDS_S))

    return list(itertools.islice(endless(), count))


async def inflict(fault: Fault, cluster: Cluster) -> None:
    """Returns once the fault is over, and its victim ready again."""
    victim, fault.began_at = fault.victim, time.monotonic()
    if fault.action in _SIGNALS:
        victim.signal(_SIGNALS[fault.action])
        await asyncio.gather(victim.ended(), asyncio.sleep(fault.hold_s))
        victim.start()
        await victim.ready()
    elif fault.action == "freeze":
        _signal_all(family := victim.family(), signal.SIGSTOP)
        try:
            await asyncio.sleep(fault.hold_s)
        finally:
            _signal_all(family, signal.SIGCONT)
    elif fault.action == "partition":
        for cable in cluster.cables[victim]:
            cable.cut()
        await asyncio.sleep(fault.hold_s)
        for cable in cluster.cables[victim]:
            cable.mend()
    elif fault.action == "wipe":
        await cluster.wipe_redis()
    else:
        _signal_all(victim.family()[1:], signal.SIGKILL)
    fault.healed_at = time.monotonic()


def _signal_all(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
