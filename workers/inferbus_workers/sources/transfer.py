"""Moves models into and out of the fleet's store."""

import asyncio
from collections.abc import AsyncIterator, Callable, MutableMapping
from pathlib import Path

from inferbus.bus.base import PIECE_BYTES, ContentStore
from inferbus.system import tasks
from inferbus.system.errors import LoadError
from inferbus_workers.sources.cache import FILES_AT_ONCE
from inferbus_workers.sources.manifest import File, Manifest, describe

STORE_TURN = "store"  # held from the first piece until the registry names the manifest, and while collecting


async def upload(
    content: ContentStore,
    folder: Path,
    listing: Manifest,
    wanted: Callable[[File], bool] = lambda file: True,
    advance: Callable[[int], object] = lambda count: None,
    sent_before: MutableMapping[File, File] | None = None,
) -> str:
    """Store the wanted files of `describe(folder)`, and give the digest of a manifest of them all."""
    sent = {} if sent_before is None else sent_before

    async def send(file: File) -> None:
        if file in sent and all([await content.has(piece) for piece in sent[file].pieces]):
            return
        pieces = []
        with (folder / file.path).open("rb") as source:
            while piece := await asyncio.to_thread(source.read, PIECE_BYTES):
                pieces.append(await content.put(piece))
                advance(len(piece))
        sent[file] = file.model_copy(update={"pieces": tuple(pieces), "tag": ""})

    try:
        await tasks.each(filter(wanted, listing.files), send, FILES_AT_ONCE)
    except OSError as error:
        raise LoadError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    if await asyncio.to_thread(describe, folder) != listing:
        raise LoadError(f"{folder} changed while it was being sent; try again once it is whole")
    files = tuple(sent[file] if wanted(file) else file for file in listing.files)
    return await content.put(Manifest(files=files, folders=listing.folders).model_dump_json().encode())


async def pieces_of(content: ContentStore, file: File) -> AsyncIterator[bytes]:
    for digest in file.pieces:
        yield await content.get(digest)
