"""When background requests may run, and how many rows at a time. No I/O, and it is told the time."""

from dataclasses import dataclass

from inferbus.config.parameters import number, read_parameter
from inferbus.protocol.protos import Message
from inferbus_workers.devices.batch_times import BatchTimes

BATCH_MS, MIN_SHARE = "inferbus.background.batch_ms", "inferbus.background.min_share"

_SLACK = 1.25  # on the time of a single row, where even that is too long: more rows may come almost free


@dataclass(frozen=True)
class BackgroundPolicy:
    batch_s: float = 0.05
    min_share: float = 0.05  # of the instances' time, while live requests could fill it all


def read_background_policy(config: Message) -> BackgroundPolicy:
    default, fraction = BackgroundPolicy(), number(lambda value: 0 <= value < 1)
    batch_ms = read_parameter(config, BATCH_MS, default.batch_s * 1000, number(), "milliseconds, such as 50")
    min_share = read_parameter(config, MIN_SHARE, default.min_share, fraction, "a share below 1, such as 0.05")
    return BackgroundPolicy(batch_ms / 1000, min_share)


class BackgroundShare:
    """Live batches that pass waiting background ones run up a debt, which any background batch pays off."""

    def __init__(self, policy: BackgroundPolicy, times: BatchTimes) -> None:
        self._batch_s = policy.batch_s
        self._rate = policy.min_share / (1 - policy.min_share)
        self._times = times
        self._owed_s = 0.0

    def rows(self, most: int) -> int:
        single_s = self._times.seconds_for(1) or 0
        return self._times.rows_within(self._batch_s if single_s < self._batch_s else single_s * _SLACK, most)

    def passed_over(self, live_s: float) -> None:
        self._owed_s += live_s * self._rate

    def is_owed(self, rows: int) -> bool:
        """Only once a whole batch is, so that under light load no live request waits behind two."""
        return self._owed_s > 0 and self._owed_s >= max(self._times.seconds_for(rows) or 0, self._batch_s)

    def started(self, rows: int) -> None:
        self._owed_s = max(0, self._owed_s - (self._times.seconds_for(rows) or self._batch_s))
