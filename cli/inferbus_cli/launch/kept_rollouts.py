"""`inferbus serve` keeps its rollouts in the user's state folder, so that a restart does not undo a rollback.

A rollout belongs to the model's folder, whatever the server's ports and other repositories.
"""

import asyncio
import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from inferbus.registry import rollouts
from inferbus.registry.memory import MemoryRegistry
from inferbus.system.cluster_file import state_folder
from inferbus.system.errors import Code, InferError, SetupError
from inferbus_workers.repository.addresses import is_bucket


class RegistryWithRollouts(MemoryRegistry):
    def __init__(self, repositories: Sequence[str]) -> None:
        super().__init__()
        self._repositories = repositories
        self._writing = asyncio.Lock()

    async def restore(self) -> None:
        try:
            folders = [folder for repository in self._repositories for folder in _folders_of(repository)]
            files = [file for folder in folders for file in folder.glob("*.json")]
        except (OSError, RuntimeError):  # a user with no home has kept none
            return
        for file in sorted(files, key=os.path.getmtime):
            try:
                kept = json.loads(file.read_text())
                await super().put_order(rollouts.PREFIX + kept["model"], kept["rollout"])
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise SetupError(f"cannot read the rollout in {file} ({error}); remove it to forget it") from None

    async def put_order(self, key: str, text: str | None) -> None:
        if key.startswith(rollouts.PREFIX):
            try:
                async with self._writing:
                    await asyncio.to_thread(self._keep, key.removeprefix(rollouts.PREFIX), text)
            except (OSError, RuntimeError) as error:
                problem = f"cannot keep the rollout for the next start ({error})"
                raise InferError(Code.UNAVAILABLE, f"{problem}; set XDG_STATE_HOME to a writable folder") from None
        await super().put_order(key, text)

    def _keep(self, model: str, text: str | None) -> None:
        for repository in self._repositories:
            for folder in _folders_of(repository):
                file = folder / f"{_digest_of(model)}.json"
                if text is None:
                    file.unlink(missing_ok=True)
                elif is_bucket(repository) or os.path.isdir(os.path.join(repository, model)) or file.exists():
                    state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
                    folder.mkdir(parents=True, exist_ok=True)
                    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as new:
                        json.dump({"model": model, "rollout": text}, new)
                        new.flush()
                        os.fsync(new)
                    os.replace(new.name, file)


def _folders_of(repository: str) -> set[Path]:
    """A link that is pointed at each new release keeps its own name."""
    names = [os.path.abspath(repository), os.path.realpath(repository)]
    if is_bucket(repository):
        names = [repository.rstrip("/")]
    return {state_folder() / "rollouts" / _digest_of(name) for name in names}


def _digest_of(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:24]
