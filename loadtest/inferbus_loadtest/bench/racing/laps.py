"""Measures several things in turn, so that a machine whose speed drifts moves them all."""

import statistics
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, Field

from inferbus.system.errors import SetupError
from inferbus_loadtest.bench import say
from inferbus_loadtest.bench.racing.generators import Replies


class Rounds(BaseModel):
    rounds: int = Field(5, ge=1, description="how often each is measured")
    seconds: int = Field(5, ge=1, description="how long each measurement lasts")
    warm_up_secs: int = Field(2, ge=0, description="how long each is loaded before the first round")


@dataclass
class Lap:
    replies: Replies
    cpu_s: float | None = None
    memory_bytes: int | None = None
    successes: int | None = None  # by the server's own count

    @property
    def rate(self) -> float:
        return self.replies.count / self.replies.seconds

    @property
    def cpu_us(self) -> float | None:
        """For each request."""
        return None if self.cpu_s is None else 1e6 * self.cpu_s / self.replies.count


Runner = Callable[[int], Awaitable[Lap]]  # given the seconds


async def alternate(runners: Mapping[str, Runner], settings: Rounds) -> dict[str, list[Lap]]:
    """Each round starts with the next runner."""
    names, laps = list(runners), {name: list[Lap]() for name in runners}
    for runner in runners.values() if settings.warm_up_secs else ():
        await runner(settings.warm_up_secs)
    for number in range(settings.rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            lap = await runners[name](settings.seconds)
            if not lap.replies.count:
                raise SetupError(f"{name} answered nothing in {settings.seconds} s; raise --seconds")
            laps[name].append(lap)
        say(f"round {number + 1}, a second: " + "; ".join(f"{name} {laps[name][-1].rate:.1f}" for name in names))
    return laps


def median_rate(laps: Sequence[Lap]) -> float:
    return statistics.median(lap.rate for lap in laps)


def figures(laps: Sequence[Lap]) -> dict[str, object]:
    """Medians. What is not known is left out."""
    columns: dict[str, tuple[list[float | None], int | None]] = {  # the values, and the digits to keep
        "a second": ([lap.rate for lap in laps], 1),
        "p50, ms": ([lap.replies.p50_ms for lap in laps], 2),
        "p99, ms": ([lap.replies.p99_ms for lap in laps], 2),
        "clients served": ([lap.replies.clients_served for lap in laps], None),
        "CPU, µs a request": ([lap.cpu_us for lap in laps], 1),
        "memory, MB": ([lap.memory_bytes and lap.memory_bytes / 1e6 for lap in laps], None),
    }
    known = {
        name: ([each for each in values if each is not None], digits) for name, (values, digits) in columns.items()
    }
    return {name: round(statistics.median(values), digits) for name, (values, digits) in known.items() if values}
