"""Tells one model from the next of the same name, on any host, by every byte that could change its answers."""

import asyncio
import contextlib
import copy
import hashlib
import os
import secrets
import time
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from inferbus.description import Sample
from inferbus.protocol.protos import Message
from inferbus.system import tasks
from inferbus_workers.repository.ensemble_graph import RUN_IF
from inferbus_workers.repository.folders import CONFIG_FILE, is_hidden
from inferbus_workers.sources.checksums import CHECKSUM_FILE

PIECE_BYTES = 64 * 2**20  # a large file's pieces are read side by side
READERS = 4
SETTLED_NS = 2 * 10**9  # file times are coarse, so a file that is younger may change again and keep its stamp
SAMPLES, SAMPLE_BYTES, MAX_SAMPLED_FILES = 32, 8192, 256

_READ_BYTES = 2**20
# These decide only how fast a model runs, or what is reported of it, so it may be tuned in the middle of a batch.
_TUNING_FIELDS = (
    *("name", "version_policy", "max_batch_size", "dynamic_batching", "instance_group", "optimization"),
    *("model_warmup", "response_cache", "metric_tags", "model_metrics", "parameters"),
)
_OURS_THAT_COUNT = (RUN_IF, "inferbus.pad")


class Stamp(NamedTuple):
    size: int
    inode: int
    modified_ns: int
    changed_ns: int


Stamps = dict[Path, Stamp]


def stamps_of(folder: Path, files: Iterable[Path]) -> Stamps:
    """Of the files that hold the model itself."""
    stamps = {}
    for path in files:
        with contextlib.suppress(OSError):
            if path.is_file() and not _is_about_the_model(path.relative_to(folder)):
                status = path.stat()
                stamps[path] = Stamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    return stamps


async def fingerprint_of(folder: Path, stamps: Stamps, config: Message) -> str:
    """It reads in threads, so the backend can load the same files meanwhile."""
    pieces = [(path, stamp, start) for path, stamp in stamps.items() for start in range(0, stamp.size, PIECE_BYTES)]
    turns = _in_turns(pieces)
    digests: dict[int, bytes] = {}

    async def read(number: int) -> None:
        digests[number] = await asyncio.to_thread(lambda: b"".join(_digest_of(*piece) for piece in turns[number]))

    await tasks.each(range(len(turns)), read, READERS)
    listing = [(str(path.relative_to(folder)), stamp.size) for path, stamp in stamps.items()]
    whole = hashlib.sha256(ascii((_settings_of(config), listing)).encode())
    for number in range(len(turns)):
        whole.update(digests[number])
    return whole.hexdigest()[:32]


def confirmed(fingerprint: str, folder: Path, stamps: Stamps) -> str:
    """If a file was written while the model loaded, nobody knows what it holds, so it is like no other."""
    now = stamps_of(folder, stamps)
    is_same = all(path in now and now[path][:3] == stamp[:3] for path, stamp in stamps.items())
    return fingerprint if is_same else secrets.token_hex(16)


def sample_of(folder: Path, files: Sequence[Path], config: Message) -> Sample:
    """What release 0.1.0 took for a fingerprint, and so what the notes of its batches hold."""
    given = sorted((key, value.string_value) for key, value in config.parameters.items())
    digest = hashlib.sha256(ascii([each for each in given if not each[0].startswith("inferbus.")]).encode())
    digest.update(config.ensemble_scheduling.SerializeToString(deterministic=True))
    hidden = {path for path in files if is_hidden(path, folder)}
    sampled = (path for path in files if path.suffix != ".pbtxt" and path not in hidden)
    shallow_first = sorted(sampled, key=lambda path: len(path.parts))
    rest_modified_at = max((stamp.modified_ns / 1e9 for stamp in stamps_of(folder, hidden).values()), default=0.0)
    for number, path in enumerate(shallow_first):
        with contextlib.suppress(OSError):
            size, samples = (status := path.stat()).st_size, b""
            digest.update(ascii((str(path.relative_to(folder)), size)).encode())
            if size and number < MAX_SAMPLED_FILES:
                digest.update(samples := _samples_of(path, size))
            if len(samples) < size:
                rest_modified_at = max(rest_modified_at, status.st_mtime)
    return Sample(digest.hexdigest()[:32], rest_modified_at)


def _is_about_the_model(relative: Path) -> bool:
    *folders, name = (part.lower() for part in relative.parts)
    if name == CONFIG_FILE:
        return not folders or (len(folders) == 1 and folders[0].isdecimal())
    return (name == CHECKSUM_FILE and not folders) or (folders == ["configs"] and name.endswith(".pbtxt"))


def _settings_of(config: Message) -> tuple[object, ...]:
    rest = copy.deepcopy(config)
    for field in _TUNING_FIELDS:
        rest.ClearField(field)
    rest.optimization.execution_accelerators.CopyFrom(config.optimization.execution_accelerators)  # its precision
    parameters = sorted(
        (key, value.string_value)
        for key, value in config.parameters.items()
        if not key.startswith("inferbus.") or key.startswith(_OURS_THAT_COUNT)
    )
    return rest.SerializeToString(deterministic=True), parameters, config.max_batch_size > 0


def _in_turns(pieces: Sequence[tuple[Path, Stamp, int]]) -> list[list[tuple[Path, Stamp, int]]]:
    """Small files share a turn on a thread."""
    turns: list[list[tuple[Path, Stamp, int]]] = []
    room = 0
    for path, stamp, start in pieces:
        if room <= 0:
            turns.append([])
            room = PIECE_BYTES
        turns[-1].append((path, stamp, start))
        room -= stamp.size - start
    return turns


def _digest_of(path: Path, stamp: Stamp, start: int) -> bytes:
    remembers = stamp.size > _READ_BYTES and time.time_ns() - stamp.changed_ns > SETTLED_NS
    try:
        return (_remembered_digest if remembers else _read_digest)(path, stamp, start)
    except OSError:  # the backend cannot read it either
        return b"unreadable"


def _read_digest(path: Path, stamp: Stamp, start: int) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for offset in range(start, min(start + PIECE_BYTES, stamp.size), _READ_BYTES):
            digest.update(os.pread(file.fileno(), _READ_BYTES, offset))
    return digest.digest()


_remembered_digest = lru_cache(16384)(_read_digest)  # for reloads, and models that load on demand


def _samples_of(path: Path, size: int) -> bytes:
    starts = range(0, size, max(SAMPLE_BYTES, size // SAMPLES))
    with path.open("rb", buffering=0) as file:
        return b"".join(os.pread(file.fileno(), SAMPLE_BYTES, start) for start in starts)
