"""The parameters by which a model says where it may run, and when it is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass

from inferbus.config.parameters import number, read_parameter, whole_number
from inferbus.protocol.protos import Message
from inferbus.registry.fleet_records import read_labels
from inferbus.system.sizes import read_size

LABELS = "inferbus.labels"
REPLICAS = "inferbus.replicas"
MEMORY = "inferbus.memory"
LOAD = "inferbus.load"
IDLE_UNLOAD = "inferbus.idle_unload_secs"
OF_INSTANCES = (REPLICAS, MEMORY, LOAD, IDLE_UNLOAD)  # so an ensemble has no use for them

_ON_DEMAND = {"on_demand": True, "pinned": False}


@dataclass(frozen=True)
class PlacementConfig:
    """None leaves the choice to the worker."""

    labels: Mapping[str, str]
    replicas: int | None
    memory_bytes: int | None
    on_demand: bool | None
    idle_unload_s: float | None


def read_placement(config: Message) -> PlacementConfig:
    return PlacementConfig(
        read_parameter(config, LABELS, {}, read_labels, "labels such as gpu=a100,zone=west"),
        read_parameter(config, REPLICAS, None, whole_number(1), "a number of workers, 1 or more"),
        read_parameter(config, MEMORY, None, read_size, "a size such as 512MiB or 8GB"),
        read_parameter(config, LOAD, None, lambda text: _ON_DEMAND[text.lower()], "on_demand or pinned"),
        read_parameter(config, IDLE_UNLOAD, None, number(), "seconds, or 0 for never"),
    )
