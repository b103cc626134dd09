"""One gateway's share of a limit that all gateways have in common. No I/O, and it is told the time.

Nothing is spent before Redis has granted it, so the gateways together cannot exceed a limit. A busy gateway asks for a
little more than it needs, so that few requests wait for Redis. It also knows when there can be nothing to grant, so a
flood is refused without asking, and what is admitted of one is asked for in lumps.
"""

from typing import NamedTuple

LEASE_S = 0.05  # the most of a bucket's rate that is taken ahead
LEASE_OF_BURST = 0.1
DEMAND_S = 1.0  # and the most of this gateway's own use
SPARE_OF_CAP = 0.05
PAUSE_S = 0.005  # after Redis had too little, before it is asked again
STALE_S = 1.0  # by then, another gateway may have given tokens back
SLOT_RETRY_S = 1.0


class TokenAsk(NamedTuple):
    name: str
    rate: float
    burst: float
    least: int  # fewer would be of no use
    most: int  # less than none gives tokens back


class SlotAsk(NamedTuple):
    name: str
    cap: int
    used: int
    most: int  # to hold from now on, in all


class TokenLease:
    """The tokens in hand from one bucket, and the last sight of that bucket."""

    def __init__(self, name: str, description: str, counts_rows: bool, rate: float, burst: float, now: float) -> None:
        self.name, self.description, self.counts_rows = name, description, counts_rows
        self.rate, self.burst = rate, burst
        self.tokens = 0
        self.refused = 0  # since Redis was last asked
        self.low = 0  # with fewer in hand, it is time to ask for more
        self._level, self._seen_at = burst, now
        self._paused_until = self._asked_at = 0.0
        self._had = self._lease = self._needed = self._least = 0
        self._is_flooded = False

    @property
    def has_surplus(self) -> bool:
        return self.tokens > 2 * self._lease

    def is_stale(self, now: float) -> bool:
        return now - self._seen_at > STALE_S

    def wait_s(self, cost: int, now: float) -> float:
        """How long until the bucket could make up the cost. What exceeds the burst is paid as debt, when it is full."""
        lacking = min(cost - self.tokens, self.burst) - self._level_at(now)
        return max(lacking / self.rate, self._paused_until - now, 0)

    def draw_alone(self, cost: int, now: float) -> None:
        """With no Redis, the last sight of the bucket is the bucket."""
        if cost > self.tokens and not self.wait_s(cost, now):
            self._level, self._seen_at = self._level_at(now) - (cost - self.tokens), now
            self.tokens = self._had = cost

    def ask(self, costs: list[int], now: float) -> TokenAsk:
        """`costs` are those of the requests that wait, in order."""
        spent, elapsed_s = max(self._had - self.tokens, 0), max(now - self._asked_at, 1e-6)
        demand = min(4 * spent, spent / elapsed_s * DEMAND_S)
        if spent and elapsed_s < DEMAND_S / 2:  # too short a look to say that demand has fallen
            demand = max(demand, self._lease)
        self._is_flooded, self.refused = self.refused > spent, 0
        self._lease = int(min(demand, self.rate * LEASE_S, self.burst * LEASE_OF_BURST))
        self._needed, self._asked_at = sum(costs) - self.tokens, now
        self._least, most = max(costs[0] - self.tokens, 0) if costs else 0, self._needed + self._lease
        self.tokens = self._had = self.tokens + min(most, 0)
        return TokenAsk(self.name, self.rate, self.burst, self._least, most)

    def receive(self, granted: int, level: float, now: float) -> None:
        self.tokens += granted
        self._had += granted
        self._level, self._seen_at = level, now
        self.low = min(self._lease, self.tokens) // 2 if level >= 1 else 0
        if level < min(max(self._least, 1), self.burst) and (self._is_flooded or granted < self._needed):
            # The bucket fills meanwhile, so nothing of the rate is lost.
            self._paused_until = now + min(LEASE_S if self._is_flooded else PAUSE_S, self.burst / self.rate / 2)

    def _level_at(self, now: float) -> float:
        return min(self.burst, self._level + (now - self._seen_at) * self.rate)


class Slots:
    """One tenant's requests in flight at this gateway, and how many Redis lets it have."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.used = self.held = self.cap = self.slack = 0  # a cap of 0 is none
        self._spare = self._needed = 0
        self._paused_until = 0.0

    def set_cap(self, cap: int) -> None:
        self.cap, self.held = cap, min(self.held, cap)
        self._spare = int(cap * SPARE_OF_CAP)
        self.slack = 2 * self._spare  # with more than this unused, it is time to give some back

    def is_full(self, now: float) -> bool:
        return self.used >= self.cap or now < self._paused_until

    def ask(self, waiting: int, idle: bool) -> SlotAsk:
        self._needed = self.used + waiting
        most = min(self._needed + (0 if idle else self._spare), self.cap)
        self.held = min(self.held, most)
        return SlotAsk(self.name, self.cap, self.used, most)

    def receive(self, held: int, now: float) -> None:
        self.held = min(held, self.cap)
        if held < min(self._needed, self.cap):
            self._paused_until = now + PAUSE_S
