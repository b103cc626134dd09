"""Folders that are built once, whoever else is building and whoever was killed while they did."""

import asyncio
import fcntl
import hashlib
import os
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO

from inferbus.system.errors import LoadError

_COMPLETE = ".inferbus-complete"
_LOCK_POLL_S = 0.1
_CHUNK_BYTES = 16 << 20

_digests: dict[Path, tuple[tuple[int, ...], str]] = {}


def cache_home() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "inferbus")
    return Path(os.environ.get("INFERBUS_CACHE_DIR") or home).absolute()


def entry(kind: str, *key: object) -> Path:
    return cache_home() / "environments" / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"


def is_built(folder: Path) -> bool:
    return os.path.exists(folder / _COMPLETE)


async def build_once(folder: Path, build: Callable[[], Awaitable[object]]) -> None:
    """Environments hold their own path, so they are built in place and marked, rather than renamed."""
    if is_built(folder):
        return
    with _open_lock(folder) as lock:
        while not _try_lock(lock):  # a thread that waited in flock could not be cancelled
            await asyncio.sleep(_LOCK_POLL_S)
        if is_built(folder):
            return
        await remove(folder)
        folder.mkdir()
        try:
            await build()
        except Exception:  # a cancelled build must end at once, so the next one clears up after it
            await remove(folder)
            raise
        (folder / _COMPLETE).touch()


async def remove(folder: Path) -> None:
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


async def digest_of(path: Path) -> str:
    """Remembered, since every instance of a model asks and an archive may hold gigabytes."""
    status = path.stat()
    stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if path not in _digests or _digests[path][0] != stamp:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
                await asyncio.to_thread(digest.update, chunk)
        _digests[path] = stamp, digest.hexdigest()
    return _digests[path][1]


def _open_lock(folder: Path) -> IO[bytes]:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        return folder.with_suffix(".lock").open("ab")
    except OSError as error:
        raise LoadError(
            f"cannot write to {folder.parent}: {error.strerror}; set INFERBUS_CACHE_DIR to a writable folder"
        ) from None


def _try_lock(lock: IO[bytes]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
