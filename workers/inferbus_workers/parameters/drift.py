"""The parameters that turn drift monitoring on."""

from typing import NamedTuple

from inferbus.config.parameters import number, read_parameter, read_switch, whole_number
from inferbus.protocol.protos import Message
from inferbus.registry.drift import SWITCH

PERCENT = "inferbus.drift_percent"
WINDOW = "inferbus.drift_window"
DRIFT_PARAMETERS = (SWITCH, PERCENT, WINDOW)

MIN_WINDOW, MAX_WINDOW = 20, 5000


class DriftPolicy(NamedTuple):
    share: float  # of the requests
    window: int  # samples in the baseline, and in what is compared with it


def read_drift_policy(config: Message) -> DriftPolicy | None:
    percent = read_parameter(config, PERCENT, 10, number(lambda n: 0.001 <= n <= 100), "a number from 0.001 to 100")
    expected = f"a whole number from {MIN_WINDOW} to {MAX_WINDOW}"
    window = read_parameter(config, WINDOW, 1000, whole_number(MIN_WINDOW, MAX_WINDOW), expected)
    return DriftPolicy(percent / 100, window) if read_switch(config, SWITCH) else None
