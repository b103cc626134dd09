"""One budget for the bytes of all the requests in a process, from their first byte to their answer. No I/O.

Three quarters of it go to whoever comes first. The rest is kept for those who hold little, so a flood is refused
while other models and clients still find room.
"""

from inferbus.system.errors import Code, InferError, quoted

Holder = tuple[str, str]  # a client, and the model that it calls; no model for a request that is still being read

_OPEN_FRACTION = 0.75
_HOLDERS_PART = 8  # past the open fraction, a holder may have an eighth of what is free
_FIRST_REQUESTS_PART = 2  # or half of it, for a single request


class Budget:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.held_bytes: dict[Holder, int] = {}
        self._open_bytes = int(limit_bytes * _OPEN_FRACTION)

    def take(self, holder: Holder, size: int, taken: int = 0) -> None:
        """`taken` is what the same request has already. A request that is alone is never refused."""
        held, used = self.held_bytes.get(holder, 0), self.used_bytes + size
        if used > self._open_bytes and self.used_bytes > taken:
            free = self.limit_bytes - self.used_bytes + taken
            if held + size > free // (_HOLDERS_PART if held > taken else _FIRST_REQUESTS_PART):
                raise self._refusal(holder, held, size)
        self.used_bytes, self.held_bytes[holder] = used, held + size

    def give_back(self, holder: Holder, size: int) -> None:
        self.used_bytes -= size
        if left := self.held_bytes[holder] - size:
            self.held_bytes[holder] = left
        else:
            del self.held_bytes[holder]

    def _refusal(self, holder: Holder, held: int, size: int) -> InferError:
        where = f"for model {quoted(holder[1])}" if holder[1] else "on their way here"
        return InferError(
            Code.UNAVAILABLE,
            f"the server has no room for {size} more bytes: requests hold {self.used_bytes}, of which {held} are this "
            f"client's {where}, and --max-total-queued-bytes is {self.limit_bytes}; retry later, or add workers",
        )


class Reservation:
    """What one request holds until it is queued."""

    __slots__ = ("_budget", "_holder", "size")

    def __init__(self, budget: Budget, client: str) -> None:
        self._budget = budget
        self._holder = client, ""
        self.size = 0

    def resize(self, size: int) -> None:
        """Only growing can raise."""
        if size > self.size:
            self._budget.take(self._holder, size - self.size, self.size)
        elif size < self.size:
            self._budget.give_back(self._holder, self.size - size)
        self.size = size
