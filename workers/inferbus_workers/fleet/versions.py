"""Which of a model's versions to load, and which answers the requests that name none. No I/O."""

import contextlib
from collections.abc import Collection, Sequence

from inferbus.config.problems import ConfigError
from inferbus.errors import LoadError
from inferbus.protos import Message
from inferbus.registry.rollouts import Rollout
from inferbus_workers.repository import pick_versions


def pick_for(rollout: Rollout | None, loaded: Collection[int], config: Message, on_disk: list[int]) -> list[int]:
    """Under a rollout, the version policy does not see the versions above the stable one."""
    if rollout is None or rollout.has_lapsed(max(on_disk, default=0)):
        return pick_versions(config, on_disk)
    if loaded and rollout.stable not in (*loaded, *on_disk):
        raise LoadError(f"the rollout asks for version {rollout.stable}, and the repository has {on_disk}")
    picked = {rollout.stable, rollout.on_trial} & set(on_disk)
    with contextlib.suppress(ConfigError):
        picked.update(pick_versions(config, [number for number in on_disk if number <= rollout.stable]))
    return [number for number in on_disk if number in picked] or pick_versions(config, on_disk)


def is_everywhere(number: int | None, peers: Sequence[Collection[int]]) -> bool:
    return all(number in versions for versions in peers)


def choose_default(wanted: int, current: int | None, peers: Sequence[Collection[int]]) -> int:
    """The workers change over together: none leaves a version that all have for one that some lack."""
    if current is not None and is_everywhere(current, peers) and not is_everywhere(wanted, peers):
        return current
    return wanted
