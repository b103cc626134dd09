"""Triton's rate and count. A model with no count of its own draws on the server's."""

from collections import Counter
from typing import Protocol

from inferbus.tracing.settings import Setting, TraceSettings


class Tallies(Protocol):
    def add(self, name: str, amount: int) -> int:
        """Give the new total."""


class OwnTallies:
    def __init__(self) -> None:
        self._totals = Counter[str]()

    def add(self, name: str, amount: int) -> int:
        self._totals[name] += amount
        return self._totals[name]


class Sampler:
    def __init__(self, settings: TraceSettings, tallies: Tallies) -> None:
        self._settings = settings
        self._add = tallies.add

    def takes(self, model: str) -> bool:
        setting, owner = self._settings.of(model), self._settings.owner(model)
        if not setting.rate or not self.remaining(setting) or self._add(f"seen:{owner}", 1) % setting.rate:
            return False
        # Another process of the group may have taken the last one meanwhile.
        return setting.count < 0 or self._add(f"taken:{setting.count_revision}", 1) <= setting.count

    def remaining(self, setting: Setting) -> int:
        """-1 for no limit."""
        return -1 if setting.count < 0 else max(0, setting.count - self._add(f"taken:{setting.count_revision}", 0))
