"""Orders never go back in time. Each has a stamp, a removal too, and wherever two copies meet the newer one wins.

So a store that was wiped, a replica that lagged or a process that was cut off cannot undo a rollback.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

SILENT_AFTER_S = 3  # the registry is read every second
ABSENT_AFTER_S = 5  # from then, a worker's lease may have lapsed


class Stamped(NamedTuple):
    stamp: int  # in ms on Redis's clock, and above the key's last. Release 0.1.0 leaves it as it is, or at 0
    text: str  # empty once it has been removed


def newer(these: Mapping[str, Stamped], than: Mapping[str, Stamped]) -> dict[str, Stamped]:
    return {key: order for key, order in these.items() if key not in than or order.stamp > than[key].stamp}


def texts_of(orders: Mapping[str, Stamped]) -> dict[str, str]:
    return {key: order.text for key, order in orders.items() if order.text}


@dataclass
class Contact:
    """How far a process can rely on its copy of the orders."""

    read_at: float = math.inf  # when its last reading of the registry began
    in_doubt: bool = False  # it has just started, or was cut off, and has yet to look at the orders
    is_late: bool = False  # the last change reached it when the fleet may have stopped waiting for it

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self.read_at > SILENT_AFTER_S

    @property
    def is_absent(self) -> bool:
        return time.monotonic() - self.read_at > ABSENT_AFTER_S
