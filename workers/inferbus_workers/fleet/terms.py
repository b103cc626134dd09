"""The parameters by which a model says where it may run, and when it is loaded."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from inferbus.errors import LoadError, quoted
from inferbus.labels import read_labels
from inferbus.protos import Message
from inferbus.sizes import read_size

T = TypeVar("T")

LABELS = "inferbus.labels"
REPLICAS = "inferbus.replicas"
MEMORY = "inferbus.memory"
LOAD = "inferbus.load"
IDLE_UNLOAD = "inferbus.idle_unload_secs"
OF_INSTANCES = (REPLICAS, MEMORY, LOAD, IDLE_UNLOAD)  # so an ensemble has no use for them


@dataclass(frozen=True)
class Terms:
    """None leaves the choice to the worker."""

    labels: Mapping[str, str]
    replicas: int | None
    memory_bytes: int | None
    on_demand: bool | None
    idle_unload_s: float | None


def read_terms(config: Message) -> Terms:
    def read(key: str, convert: Callable[[str], T], expected: str) -> T | None:
        if key not in config.parameters:
            return None
        text = config.parameters[key].string_value.strip()
        try:
            return convert(text)
        except (ValueError, KeyError):
            raise LoadError(f"parameter {key} is {quoted(text)}; expected {expected}") from None

    return Terms(
        read(LABELS, read_labels, "labels such as gpu=a100,zone=west") or {},
        read(REPLICAS, lambda text: int(_within(int(text), 1)), "a number of workers, 1 or more"),
        read(MEMORY, read_size, "a size such as 512MiB or 8GB"),
        read(LOAD, lambda text: {"on_demand": True, "pinned": False}[text.lower()], "on_demand or pinned"),
        read(IDLE_UNLOAD, lambda text: _within(float(text), 0), "seconds, or 0 for never"),
    )


def _within(number: float, lowest: float) -> float:
    if not lowest <= number < math.inf:
        raise ValueError(number)
    return number
