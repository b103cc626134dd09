"""How many requests share a message, and how many messages a worker asks for. No I/O."""

import math

GROUP_BYTES = 256 * 1024
MAX_GROUP = 64
GROUP_WORTH_S = 0.02
MEASURE_S = 0.1


class GroupSize:
    """A message goes to one worker whole, so it holds only as much as the fleet answers in a moment.

    A slow model therefore gets one request a message, and its queue stays evenly shared.
    """

    def __init__(self) -> None:
        self.answered = 0
        self._since = 0.0
        self._size = 1

    def at(self, now: float) -> int:
        elapsed = now - self._since
        if elapsed >= MEASURE_S:
            self._size = max(1, min(MAX_GROUP, int(self.answered / elapsed * GROUP_WORTH_S)))
            self.answered, self._since = 0, now
        return self._size


class PullWindow:
    """Keeps a standing pull as large as the room left in a window of requests."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.asked = 0  # messages pulled for and not yet seen
        self._per_message = 1.0

    def received(self, requests: int) -> None:
        self.asked = max(0, self.asked - 1)
        self._per_message += (max(requests, 1) - self._per_message) / 8

    def top_up(self, held: int) -> int:
        """How many more messages to pull now. Waiting until half are gone saves a pull for each one."""
        missing = math.ceil((self.size - held) / self._per_message) - self.asked
        if missing <= 0 or missing < self.asked:
            return 0
        self.asked += missing
        return missing
