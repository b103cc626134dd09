"""The inputs that are not text: Parquet, .npy, and a folder of files."""

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inferbus.samples.files import is_litter
from inferbus.system.errors import SetupError, quoted
from inferbus.system.text import decode_text
from inferbus_cli.batch.arrow import import_arrow, plain_type
from inferbus_cli.batch.tables import Hints, Record, Table

BLOCK_BYTES = 2**20
MAX_BLOCK_ROWS = 1024
MAX_FILE_BYTES = 2**30


class ParquetTable(Table):
    """One file, or a folder of the parts of one table."""

    unit = "row"

    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self.count = path, 0
        self._arrow, self._parquet = import_arrow()
        self._parts = [path]
        if path.is_dir():
            self._parts = [path / name for name in files_under(path, hints.own_files) if is_parquet(name)]
        self._types: dict[str, Any] = {}
        for part in self._parts:
            with self._open(part) as file:
                types = {field.name: field.type for field in file.schema_arrow}
                self.count += file.metadata.num_rows
            if self._types and types != self._types:
                raise SetupError(f"{part} has other columns or types than {self._parts[0]}; run them apart")
            self._types = types
        self.columns = list(self._types)

    def records(self, skip: int = 0) -> Iterator[Record]:
        number = 0
        for batch in self._batches():
            rest = batch.slice(min(len(batch), max(0, skip - number)))
            number += len(batch) - len(rest)
            columns = [rest[name].cast(plain_type(kind)).to_pylist() for name, kind in self._types.items()]
            for values in zip(*columns, strict=True):
                yield Record(number := number + 1, dict(zip(self.columns, values, strict=True)))

    def arrow_types(self) -> dict[str, Any]:
        return self._types

    def digest(self) -> str:
        return _digest_of_listing(self.path, self._parts) if self.path.is_dir() else super().digest()

    def _batches(self) -> Iterator[Any]:
        for part in self._parts:
            with self._open(part) as file:
                for group in range(file.num_row_groups):  # one at a time, or the reader keeps those that it has read
                    about = file.metadata.row_group(group)
                    rows = min(MAX_BLOCK_ROWS, 1 + BLOCK_BYTES * about.num_rows // max(1, about.total_byte_size))
                    try:
                        yield from file.iter_batches(rows, [group], use_threads=False)
                    except self._arrow.ArrowException as error:
                        raise SetupError(f"{part} is damaged: {error}") from None

    def _open(self, part: Path) -> Any:
        try:
            return self._parquet.ParquetFile(part, buffer_size=BLOCK_BYTES, pre_buffer=False)
        except self._arrow.ArrowException as error:
            raise SetupError(f"cannot read {part} as Parquet: {error}") from None


class NpyTable(Table):
    """A row for each place along the first dimension."""

    unit = "row"

    def __init__(self, path: Path, hints: Hints) -> None:
        self.path = path
        array = self._open()
        if not array.ndim:
            raise SetupError(f"{path} holds a single value; expected an array whose first dimension is its rows")
        self.count, self._fields = len(array), list(array.dtype.names or ())
        self.columns, self.unnamed = self._fields or ["row", "value"], () if self._fields else ["value"]
        self._block_rows = 1 + BLOCK_BYTES * len(array) // max(1, array.nbytes)

    def records(self, skip: int = 0) -> Iterator[Record]:
        for start in range(skip, self.count, self._block_rows):
            # Mapped anew for each block, so that the pages read do not stay in this process.
            for number, row in enumerate(np.array(self._open()[start : start + self._block_rows]), start):
                fields = self._fields
                yield Record(number, {name: row[name] for name in fields} if fields else {"row": number, "value": row})

    def _open(self) -> Any:
        try:
            return np.lib.format.open_memmap(self.path, "r")
        except ValueError as error:
            advice = "expected what numpy.save makes of an array of numbers or strings, not of objects"
            raise SetupError(f"cannot read {self.path} ({error}); {advice}") from None


class FolderTable(Table):
    unit = "file"
    unnamed = ("content",)

    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self.columns, self._own_files = path, ["file", "content"], hints.own_files
        self._encoding = hints.encoding
        self.count = sum(1 for _ in files_under(path, hints.own_files))

    def records(self, skip: int = 0) -> Iterator[Record]:
        for name in itertools.islice(files_under(self.path, self._own_files), skip, None):
            shown = os.fsencode(name).decode(errors="backslashreplace")
            try:
                yield Record(shown, {"file": shown, "content": self._read(self.path / name)})
            except (OSError, ValueError) as error:
                yield Record(shown, {"file": shown}, f"it cannot be read: {getattr(error, 'strerror', None) or error}")

    def describe_place(self, place: int | str) -> str:
        return f"file {quoted(place)}"

    def digest(self) -> str:
        return _digest_of_listing(self.path, (self.path / name for name in files_under(self.path, self._own_files)))

    def _read(self, path: Path) -> Any:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES} bytes")
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return np.lib.format.read_array(file)
        content = path.read_bytes()
        if path.suffix.lower() in (".txt", ".md"):
            return decode_text(content, self._encoding or "utf-8").replace("\r\n", "\n")
        return content


def is_parquet(name: str) -> bool:
    return name.lower().endswith((".parquet", ".pq"))


def files_under(folder: Path, own_files: Sequence[Path]) -> Iterator[str]:
    """Relative names in a fixed order."""

    def refuse(error: OSError) -> None:
        raise error

    def wanted(names: list[str]) -> list[str]:
        return sorted(name for name in names if not is_litter(name))

    root, own = os.path.realpath(folder), {os.path.realpath(path) for path in own_files}
    for parent, folders, names in os.walk(root, onerror=refuse):
        folders[:] = wanted(folders)
        for path in (os.path.join(parent, name) for name in wanted(names)):
            if path not in own and (os.path.isfile(path) or not os.path.exists(path)):  # a pipe would never end
                yield path[len(root) :].lstrip("/")


def _digest_of_listing(folder: Path, paths: Iterator[Path] | list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        status = path.stat() if path.exists() else path.lstat()
        digest.update(b"%s\0%d %d\0" % (os.fsencode(path.relative_to(folder)), status.st_size, status.st_mtime_ns))
    return digest.hexdigest()
