"""The parameters that say what may be done to a model when things go wrong."""

from typing import Any

from inferbus.config.parameters import number, read_parameter, read_switch

AT_MOST_ONCE = "inferbus.at_most_once"
HANG_TIMEOUT = "inferbus.hang_timeout_secs"


def runs_at_most_once(config: Any) -> bool:
    return read_switch(config, AT_MOST_ONCE)


def hang_timeout_s(config: Any, default_s: float) -> float:
    return read_parameter(config, HANG_TIMEOUT, default_s, number(), "seconds, or 0 for no limit")
