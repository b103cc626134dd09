"""Triton's rate and count. A model with no count of its own draws on the server's."""

from collections import Counter

from inferbus.tracing.settings import Setting, TraceSettings


class Sampler:
    def __init__(self, settings: TraceSettings) -> None:
        self._settings = settings
        self._seen = Counter[str]()  # by the settings' owner
        self._taken = Counter[str]()  # by the count's revision

    def takes(self, model: str) -> bool:
        setting, owner = self._settings.of(model), self._settings.owner(model)
        if not setting.rate or not self.remaining(setting):
            return False
        self._seen[owner] += 1
        if self._seen[owner] % setting.rate:
            return False
        self._taken[setting.count_revision] += 1
        return True

    def remaining(self, setting: Setting) -> int:
        """-1 for no limit."""
        return -1 if setting.count < 0 else max(0, setting.count - self._taken[setting.count_revision])
