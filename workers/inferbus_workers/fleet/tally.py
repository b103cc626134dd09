"""Gathers the counts of the versions that have been in use, so that an idle model costs nothing. No I/O."""

from collections.abc import Callable
from functools import partial

from inferbus.registry.records import WAITING, Counter, Counts
from inferbus_workers.fleet.model import Model
from inferbus_workers.telemetry.statistics import Statistics


class Tally:
    def __init__(self, summarises: bool, on_news: Callable[[], None]) -> None:
        """`on_news` tells that `take` should be called again."""
        self._summarises = summarises
        self._on_news = on_news
        self._in_use: set[tuple[Model, int]] = set()

    def statistics_of(self, model: Model, number: int) -> Statistics:
        """They outlast reloads of the version."""
        if number not in model.statistics:
            model.statistics[number] = Statistics(partial(self._note, (model, number)), self._summarises)
        return model.statistics[number]

    def take(self) -> Counts:
        counts: Counts = {}
        in_use, self._in_use = self._in_use, set()
        for model, number in in_use:
            versions = [version for version in model.all_versions if version.number == number]
            taken = model.statistics[number].take() | {WAITING: sum(version.waiting for version in versions)}
            counts.update({Counter(model.name, number, name): value for name, value in taken.items() if value})
            if any(version.busy for version in versions):  # what waits is told each time, and a stream ends unannounced
                self._note((model, number))
        return counts

    def _note(self, key: tuple[Model, int]) -> None:
        if key not in self._in_use:
            self._in_use.add(key)
            self._on_news()
