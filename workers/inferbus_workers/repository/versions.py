"""Which of a model's versions to load, and which answers the requests that name none. No I/O."""

import contextlib
from collections.abc import Collection, Sequence

from inferbus.config.problems import ConfigError
from inferbus.protocol.protos import Message
from inferbus.registry.rollouts import Rollout
from inferbus.system.errors import LoadError
from inferbus_workers.repository.folders import pick_versions


class WithheldError(LoadError):
    """The version that may answer is not to be had. The server stays up, so that its operator can choose another."""


def pick_for(rollout: Rollout | None, config: Message, on_disk: list[int]) -> list[int]:
    """The version policy sees no version that was rolled back, and under a rollout none above the stable one."""
    if rollout is None:
        return pick_versions(config, on_disk)
    on_disk = on_disk or pick_versions(config, on_disk)  # an ensemble needs no version folder
    if problem := why_not_servable(rollout, on_disk):
        raise WithheldError(problem)
    allowed = [number for number in on_disk if number not in rollout.rejected]
    if rollout.has_lapsed(max(on_disk)):
        try:
            return pick_versions(config, allowed)
        except ConfigError:
            raise WithheldError(
                f"version_policy picks only {pick_versions(config, on_disk)}, which `inferbus rollout` rolled back; "
                "change the policy, or allow that with `inferbus rollout clear`"
            ) from None
    picked = {rollout.stable, rollout.on_trial}
    with contextlib.suppress(ConfigError):
        picked.update(pick_versions(config, [number for number in allowed if number <= rollout.stable]))
    return [number for number in on_disk if number in picked]


def why_not_servable(rollout: Rollout, versions: Collection[int]) -> str:
    """No other version stands in for the stable one."""
    if rollout.stable in versions or rollout.has_lapsed(max(versions, default=0)):
        return ""
    return (
        f"its rollout has version {rollout.stable} answer, and it has only {sorted(versions)}; "
        f"put the folder {rollout.stable} beside those, or let them answer with `inferbus rollout clear`"
    )


def is_everywhere(number: int | None, peers: Sequence[Collection[int]]) -> bool:
    return all(number in versions for versions in peers)


def choose_default(wanted: int, current: int | None, peers: Sequence[Collection[int]]) -> int:
    """The workers change over together: none leaves a version that all have for one that some lack."""
    if current is not None and is_everywhere(current, peers) and not is_everywhere(wanted, peers):
        return current
    return wanted
