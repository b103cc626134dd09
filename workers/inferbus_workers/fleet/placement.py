"""Which workers serve a model. Each works that out for itself, from the same records. No I/O."""

import hashlib
from collections.abc import Collection, Mapping

from inferbus.protocol.protos import Message
from inferbus.system.errors import LoadError
from inferbus.system.host import usable_memory_bytes
from inferbus.system.sizes import shown_size
from inferbus_workers.backends.catalog import missing_runtime
from inferbus_workers.devices.inventory import Devices
from inferbus_workers.parameters.placement import LABELS, MEMORY, read_placement


class UnfitError(LoadError):
    """Nothing is wrong with the model, but this host cannot run it."""


class NoRoomError(LoadError):
    """This host's memory is taken."""


def why_unfit(labels: Mapping[str, str], devices: Devices, config: Message) -> str:
    placement = read_placement(config)
    if missing := [f"{key}={value}" for key, value in placement.labels.items() if labels.get(key) != value]:
        return f"{LABELS} asks for {','.join(missing)}; start a worker with that in --labels"
    if placement.memory_bytes and placement.memory_bytes > (usable := usable_memory_bytes()):
        return f"{MEMORY} asks for {shown_size(placement.memory_bytes)}, and this host has {shown_size(usable)}"
    return devices.why_not(config) or missing_runtime(config.backend)


def holds_replica(worker: str, model: str, replicas: int, eligible: Collection[str], loaded: Collection[str]) -> bool:
    """Rendezvous hashing spreads models evenly, and a worker that comes or goes moves only its own share.

    A worker that is to give a model up keeps it until its successors have loaded it.
    """
    ranked = sorted({worker, *eligible}, key=lambda each: hashlib.sha256(f"{each} {model}".encode()).digest())
    chosen = ranked[:replicas]
    return worker in chosen or (worker in loaded and not all(each in loaded for each in chosen))
