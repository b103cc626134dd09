"""The sequences that have passed through this gateway and not ended, which a shutdown lets finish."""

from collections.abc import Callable, Hashable

_FIRST_SWEEP = 1024


class OpenSequences:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._idle_at: dict[Hashable, float] = {}  # when its worker will close each
        self._sweep_at = _FIRST_SWEEP

    def __contains__(self, key: Hashable) -> bool:
        return self._idle_at.get(key, 0) > self._clock()

    def __bool__(self) -> bool:
        self._sweep()
        return bool(self._idle_at)

    def keep(self, key: Hashable, for_s: float) -> None:
        self._idle_at[key] = self._clock() + for_s
        if len(self._idle_at) >= self._sweep_at:
            self._sweep()

    def _sweep(self) -> None:
        now = self._clock()
        self._idle_at = {key: idle_at for key, idle_at in self._idle_at.items() if idle_at > now}
        self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._idle_at))
