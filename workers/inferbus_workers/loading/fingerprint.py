"""Tells one model from the next of the same name, on any host, without reading all of its weights."""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from inferbus.protos import Message

SAMPLES, SAMPLE_BYTES = 32, 8192  # of a file; a smaller one is read whole
MAX_SAMPLED_FILES = 256  # the rest, which are some library's, count by name and size


def fingerprint_of(folder: Path, files: Iterable[Path], config: Message) -> str:
    """Settings that only decide how fast it runs are left out, so that it may be tuned in the middle of a batch."""
    given = sorted((key, value.string_value) for key, value in config.parameters.items())
    digest = hashlib.sha256(ascii([each for each in given if not each[0].startswith("inferbus.")]).encode())
    digest.update(config.ensemble_scheduling.SerializeToString(deterministic=True))
    shallow_first = sorted((path for path in files if path.suffix != ".pbtxt"), key=lambda path: len(path.parts))
    for number, path in enumerate(shallow_first):
        with contextlib.suppress(OSError):
            size = path.stat().st_size
            digest.update(ascii((str(path.relative_to(folder)), size)).encode())
            if size and number < MAX_SAMPLED_FILES:
                digest.update(_samples_of(path, size))
    return digest.hexdigest()[:32]


def _samples_of(path: Path, size: int) -> bytes:
    starts = range(0, size, max(SAMPLE_BYTES, size // SAMPLES))
    with path.open("rb", buffering=0) as file:
        return b"".join(os.pread(file.fileno(), SAMPLE_BYTES, start) for start in starts)
