"""A model may list its files' digests, as `sha256sum` prints them. It then loads only when all of them match."""

import re
from collections.abc import Collection
from pathlib import Path

import pydantic

from inferbus.config.text import read_text
from inferbus.system.errors import LoadError, quoted
from inferbus_workers.backends.files import find_file
from inferbus_workers.environments.cache import digest_of
from inferbus_workers.sources.manifest import File, is_ignored

CHECKSUM_FILE = "inferbus.sha256"

_LINE = re.compile(r"([0-9a-fA-F]{64})\s+\*?(?:\./)?(.+)")


async def verify(folder: Path, where: str, versions: Collection[int] | None) -> None:
    if not (listing := find_file(folder, CHECKSUM_FILE)):
        return
    for number, line in enumerate(map(str.strip, read_text(listing).splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        blamed = f"{where}/{listing.name}:{number}"
        if not (match := _LINE.fullmatch(line)) or not (file := _named(match[2])):
            raise LoadError(f"{blamed}: expected a SHA-256 digest and a path within the model, not {quoted(line)}")
        if not file.needed_for(versions) or is_ignored(file.path) or file.path == listing.name:
            continue
        if not (folder / file.path).is_file():
            raise LoadError(f"{blamed}: {quoted(file.path)} is missing; finish copying the model, or correct the list")
        if await digest_of(folder / file.path) != match[1].lower():
            raise LoadError(f"{blamed}: {quoted(file.path)} differs; finish copying the model, or correct the list")


def _named(path: str) -> File | None:
    try:
        return File(path=path, size=0)
    except pydantic.ValidationError:
        return None
