"""Rollouts in the user's state folder, by the model's folder, so that no restart or other command undoes a rollback.

`serve` keeps its own rollouts here, and `up` its own in its brokers. Both also leave each rollback here, for whatever
next starts on that folder without state of its own. Trials, promotions and holds are not passed on.
"""

import asyncio
import contextlib
import hashlib
import json
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from inferbus.registry.base import Registry
from inferbus.registry.memory import MemoryRegistry
from inferbus.registry.rollouts import PREFIX, Rollout, read_rollout
from inferbus.system import tasks
from inferbus.system.cluster_file import state_folder
from inferbus.system.errors import Code, InferError, SetupError, quoted
from inferbus_cli.launch.broker_configs import write_private
from inferbus_cli.launch.data_dir import DataDir
from inferbus_cli.launch.state_home import ROLLBACKS, names_of
from inferbus_workers.repository.addresses import scheme_of
from inferbus_workers.sources import pushed

log = logging.getLogger(__name__)

_OF_SERVE = "rollouts"
_PASSED_ON = "inferbus-rollouts.json"  # in a cluster's folder: its rollouts, when their rollbacks were last passed on
_FIX = "set XDG_STATE_HOME to a writable folder"
_WRITE_ERRORS = (OSError, RuntimeError, SetupError)  # the second, for a user with no home


class _Entry(BaseModel):
    model: str
    folder: set[str]  # by all its names
    stamp: str  # by which the folder is known after a move
    rollout: Rollout


class RolloutStore:
    """What one part of the state folder holds for the models of some repositories."""

    def __init__(self, part: str, repositories: Sequence[str]) -> None:
        self._part, self._repositories = part, repositories

    def read(self) -> dict[str, Rollout]:
        latest = {entry.model: entry for entry in self._entries().values()}
        for entry in latest.values():
            if not entry.folder & self._names(entry.model):
                with contextlib.suppress(*_WRITE_ERRORS):  # it has moved, and its old path may be used again
                    self.write(entry.model, entry.rollout)
        return {model: entry.rollout for model, entry in latest.items()}

    def write(self, model: str, rollout: Rollout | None) -> None:
        if rollout is None:
            for file, entry in self._entries().items():
                if entry.model == model:
                    file.unlink(missing_ok=True)
            return
        for folder in self._folders(model):
            if scheme_of(folder) or os.path.isdir(folder):
                names = sorted(names_of(folder))
                fields = {"model": model, "folder": names, "stamp": _stamp_of(folder, rollout)}
                state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
                file = state_folder() / self._part / f"{_digest_of(names)}.json"
                write_private(file, json.dumps(fields | {"rollout": rollout.model_dump()}))

    def _entries(self) -> dict[Path, _Entry]:
        """The newest comes last."""
        try:
            files = list((state_folder() / self._part).glob("*.json")) if self._repositories else []
        except (OSError, RuntimeError):  # a user with no home has kept none
            return {}
        found = []
        for file in files:
            try:
                found.append((file.stat().st_mtime_ns, file, _Entry.model_validate(json.loads(file.read_text()))))
            except FileNotFoundError:  # another server has just cleared it
                continue
            except (OSError, ValueError) as error:
                problem = error.strerror if isinstance(error, OSError) else "it is damaged"
                raise SetupError(f"cannot read the rollout in {file}: {problem}; remove it to forget it") from None
        return {file: entry for _, file, entry in sorted(found) if self._is_ours(entry)}

    def _is_ours(self, entry: _Entry) -> bool:
        if entry.folder & self._names(entry.model):
            return True
        may_have_moved = entry.stamp and not any(map(os.path.exists, entry.folder))  # a copy is another model
        return bool(may_have_moved) and any(
            _stamp_of(folder, entry.rollout) == entry.stamp for folder in self._folders(entry.model)
        )

    def _folders(self, model: str) -> list[str]:
        return [os.path.join(repository, model) for repository in self._repositories]

    def _names(self, model: str) -> set[str]:
        return {name for folder in self._folders(model) for name in names_of(folder)}


def pass_on(rollbacks: RolloutStore, model: str, before: Rollout | None, after: Rollout | None) -> None:
    """Note a server's rollback, or that its user has taken one back. Another server's rollbacks stay."""
    kept = rollbacks.read().get(model)
    rejected = set(kept.rejected if kept else ())
    if after is None:
        if before and rejected & {*before.rejected, *before.rejected_before}:
            rollbacks.write(model, None)
    elif after.phase == "rolled back":
        rollbacks.write(model, _also_rejecting(after, kept))
    elif after.phase != "trying" and after.stable in rejected and not (before and before.stable == after.stable):
        rest = _also_rejecting(after, kept).model_copy(update={"lapses_above": after.lapses_above or after.stable})
        rollbacks.write(model, rest if rest.rejected else None)


def report_followed(model: str, rollback: Rollout, in_force: Rollout | None) -> None:
    """Say which of the versions that were rolled back on this machine stay out here, and which do not."""
    for version in rollback.rejected:
        if in_force and version in in_force.rejected:
            outcome = "so it stays out; `inferbus rollout clear` lets it answer"
        else:
            outcome = "but this server goes by its own state; `inferbus rollout hold` keeps another version answering"
        log.warning("version %d of model %s was rolled back on this machine, %s", version, quoted(model), outcome)


class RegistryWithRollouts(MemoryRegistry):
    """The registry of `serve`, and of `batch` when it runs the models itself."""

    def __init__(self, repositories: Sequence[str]) -> None:
        super().__init__()
        self._own, self._rollbacks = RolloutStore(_OF_SERVE, repositories), RolloutStore(ROLLBACKS, repositories)
        self._writing = asyncio.Lock()

    async def restore(self, *, own: bool) -> None:
        """`own` adds the rollouts of `serve` to the rollbacks."""
        rollouts = self._own.read() if own else {}
        for model, rollback in self._rollbacks.read().items():
            kept = rollouts.get(model)
            # Only a version that was chosen here, by a trial, a promotion or a hold, outweighs its rollback elsewhere.
            if kept is None or (kept.phase == "rolled back" and kept.stable in rollback.rejected):
                rollouts[model] = _also_rejecting(rollback, kept)
            else:
                rollouts[model] = _also_rejecting(kept, rollback)
            report_followed(model, rollback, rollouts[model])
        for model, rollout in rollouts.items():
            await super().put_order(PREFIX + model, rollout.model_dump_json())

    async def put_order(self, key: str, text: str | None) -> None:
        if key.startswith(PREFIX):
            try:
                async with self._writing:
                    await asyncio.to_thread(self._keep, key.removeprefix(PREFIX), read_rollout(text) if text else None)
            except _WRITE_ERRORS as error:
                problem = f"cannot keep the rollout for the next start ({error})"
                raise InferError(Code.UNAVAILABLE, f"{problem}; {_FIX}") from None
        await super().put_order(key, text)

    def _keep(self, model: str, rollout: Rollout | None) -> None:
        pass_on(self._rollbacks, model, self.catalog.rollout(model), rollout)
        self._own.write(model, rollout)


def rollbacks_for(data: DataDir) -> RolloutStore:
    return RolloutStore(ROLLBACKS, sorted(name for names in data.record.repositories for name in names))


@contextlib.asynccontextmanager
async def passing_on_rollbacks(registry: Registry, data: DataDir) -> AsyncIterator[None]:
    """For the gateway of `up`. It also passes on what happened while it was away."""
    changed, writing, seen = asyncio.Event(), asyncio.Lock(), None

    async def catch_up() -> None:
        nonlocal seen
        async with writing:
            if registry.is_read and (orders := registry.catalog.orders) != seen:
                seen = orders
                try:
                    await asyncio.to_thread(_pass_on_changes, data, orders)
                except (*_WRITE_ERRORS, ValueError, InferError) as error:
                    log.warning("only this cluster knows of its rollbacks (%s); %s", error, _FIX)

    async def follow() -> None:
        while True:
            changed.clear()
            await asyncio.shield(catch_up())
            await changed.wait()

    registry.on_change.append(changed.set)
    following = tasks.spawn(follow())
    try:
        yield
    finally:
        await tasks.end_loops(following)
        await catch_up()


def _pass_on_changes(data: DataDir, orders: Mapping[str, str]) -> None:
    file = data.path / _PASSED_ON
    before = json.loads(file.read_text()) if file.exists() else {}
    after = {key.removeprefix(PREFIX): text for key, text in orders.items() if key.startswith(PREFIX)}
    if before == after:
        return
    # The versions of a model that was pushed are not those of its folder.
    for model in (before.keys() | after.keys()) - pushed.read_index(orders.get(pushed.INDEX, "")).models.keys():
        if (old := before.get(model, "")) != (new := after.get(model, "")):
            pass_on(rollbacks_for(data), model, read_rollout(old), read_rollout(new))
    write_private(file, json.dumps(after))


def _also_rejecting(rollout: Rollout, other: Rollout | None) -> Rollout:
    """Its own stable version and candidate are still served."""
    numbers = {*rollout.rejected_before, *(other.rejected if other else ())}
    return rollout.model_copy(update={"rejected_before": tuple(sorted(numbers))})


def _stamp_of(folder: str, rollout: Rollout) -> str:
    """The sizes and times of the files of the version that it is about, which a move leaves as they are."""
    version = Path(folder, str(max(rollout.rejected, default=rollout.stable)))
    with contextlib.suppress(OSError):
        files = [path for path in version.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
        stats = {str(path.relative_to(folder)): path.stat() for path in files or [version]}
        return _digest_of(sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()))
    return ""


def _digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
