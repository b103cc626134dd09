"""The parameters that turn drift monitoring on."""

from typing import NamedTuple

from inferbus.errors import LoadError, quoted
from inferbus.protos import Message
from inferbus.registry.drift import SWITCH

PERCENT = "inferbus.drift_percent"
WINDOW = "inferbus.drift_window"
DRIFT_PARAMETERS = (SWITCH, PERCENT, WINDOW)

MIN_WINDOW, MAX_WINDOW = 20, 5000


class DriftPolicy(NamedTuple):
    share: float  # of the requests
    window: int  # samples in the baseline, and in what is compared with it


def read_drift_policy(config: Message) -> DriftPolicy | None:
    given = {key: config.parameters[key].string_value.strip() for key in DRIFT_PARAMETERS if key in config.parameters}

    def number(key: str, default: str, lowest: float, highest: float, kind: type[float] | type[int]) -> float:
        try:
            if lowest <= (value := kind(given.get(key, default))) <= highest:
                return value
        except ValueError:
            pass
        expected = f"a {'whole ' * (kind is int)}number from {lowest} to {highest}"
        raise LoadError(f"parameter {key} is {quoted(given[key])}; expected {expected}")

    percent, window = number(PERCENT, "10", 0.001, 100, float), number(WINDOW, "1000", MIN_WINDOW, MAX_WINDOW, int)
    if (switch := given.get(SWITCH, "false").lower()) not in ("true", "false"):
        raise LoadError(f"parameter {SWITCH} is {quoted(given[SWITCH])}; expected true or false")
    if given and SWITCH not in given:
        raise LoadError(f'parameter {next(iter(given))} has no effect alone; set {SWITCH} to "true" too')
    return DriftPolicy(percent / 100, int(window)) if switch == "true" else None
