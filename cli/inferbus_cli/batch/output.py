"""The output file: written under another name, resumable from any moment, and never over a file that is not its own.

Rows are appended to NAME.partial. A note, .NAME.inferbus, says whose they are and how many are safely on disk; whatever
lies beyond that is cut off. The note stays after the rename, so that the same command again finds its work done.
"""

import argparse
import contextlib
import dataclasses
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from inferbus.description import Description, pins_of
from inferbus.protocol.messages import Pins
from inferbus.system.errors import SetupError, quoted
from inferbus_cli.batch.layout import Layout, Line
from inferbus_cli.batch.parquet_writer import ParquetWriter
from inferbus_cli.batch.writers import CsvWriter, JsonLinesWriter, Writer

FORMAT = 1
SAVE_EVERY_S = 1.0
MAX_PENDING_ROWS = 1024
MAX_PENDING_BYTES = 8 * 2**20

_FORMATS = ("jsonl", "csv", "tsv", "parquet")
_ENDINGS = {"ndjson": "jsonl", "pq": "parquet"}

Stamp = tuple[int, int]  # a file's size, and when it was changed


class _Note(Struct, frozen=True):
    format: int
    identity: dict[str, str]
    rows: int = 0
    failed: int = 0
    size: int = 0
    replaces: Stamp | None = None  # the file that --overwrite gave up
    finished: Stamp | None = None
    models: dict[str, str] = {}  # the fingerprints of their samples, which is all that release 0.1.0 noted
    pins: Pins = {}


def add_writing_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("writing").add_argument
    add("-o", "--output", required=True, metavar="FILE", help="a .jsonl, .csv, .tsv or .parquet file")
    add("--output-format", choices=_FORMATS, type=str.lower, help="(default: by the name's ending)")
    add("--overwrite", action="store_true", help="replace an output that another run, or anything else, has made")
    add("--allow-model-change", action="store_true", help="keep the rows that an earlier form of the model answered")


class Destination:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.path = path = Path(flags.output)
        if flags.output == "-" or (path.exists() and not path.is_file()):
            raise SetupError(f"the output {flags.output} must be an ordinary file, so that a run can be resumed")
        if not path.parent.is_dir():
            raise SetupError(f"there is no folder {path.parent} for the output; make it first")
        ending = path.suffix.lower()[1:]
        self.format: str = flags.output_format or _ENDINGS.get(ending, ending)
        if self.format not in _FORMATS:
            raise SetupError(f"cannot tell a format from the name {path}; pass --output-format {'|'.join(_FORMATS)}")
        self.overwrite: bool = flags.overwrite
        self.allows_model_change: bool = flags.allow_model_change
        self.partial = path.with_name(f"{path.name}.partial")
        self.note = path.with_name(f".{path.name}.inferbus")

    def read_note(self) -> _Note | None:
        try:
            note = msgspec.json.decode(self.note.read_bytes(), type=_Note)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        return note if note.format == FORMAT else None

    def earlier_models(self) -> set[str]:
        """Those that have scored the rows which are there, or were called for them."""
        with _writing(self):
            return set(note.pins) if (note := self.read_note()) else set()

    def new_writer(self, layout: Layout) -> Writer:
        if self.format in ("csv", "tsv"):
            return CsvWriter(layout, "\t" if self.format == "tsv" else "")
        return ParquetWriter(layout) if self.format == "parquet" else JsonLinesWriter(layout)


@contextlib.contextmanager
def written(
    destination: Destination,
    layout: Layout,
    identity: dict[str, str],
    models: dict[str, Description] | None = None,
    called: dict[str, Description] | None = None,
) -> Iterator["Output"]:
    """`identity` and `models` decide the output's rows. Only a block that ends well puts the file in place.

    `called` are the rest of the destination's `earlier_models`, as they are now.
    """
    with contextlib.ExitStack() as stack:
        with _writing(destination):
            file = stack.enter_context(_locked(destination))
            identity = identity | {"output format": destination.format}
            output = Output(destination, file, layout, identity, models or {}, called or {})
        try:
            yield output
        except BaseException:
            with contextlib.suppress(SetupError):
                output.save()
            raise
        output.finish()


class Output:
    def __init__(
        self,
        destination: Destination,
        file: IO[bytes],
        layout: Layout,
        identity: dict[str, str],
        models: dict[str, Description],
        called: dict[str, Description],
    ) -> None:
        self._to, self._file, self._models = destination, file, called | models
        self._pending: list[Line] = []
        self._pending_bytes, self._saved_at = 0, time.monotonic()
        older = dataclasses.replace(layout, version=None)
        own, as_older = (identity | {"set of columns": repr(each.names)} for each in (layout, older))
        samples = {key: _sampled_fingerprint(model) for key, model in models.items()}
        self._note = self._resumed(_Note(FORMAT, own, models=samples, pins=pins_of(models)), as_older)
        self._writer = writer = destination.new_writer(layout if self._note.identity == own else older)
        self.was_finished = self._note.finished is not None
        if not (self.was_finished or self._note.size):
            self._write_note()  # first, so that no rows ever lie there without an owner
            self._note = replace(self._note, size=self._write(writer.header()))

    @property
    def rows(self) -> int:
        return self._note.rows + len(self._pending)

    @property
    def failed(self) -> int:
        return self._note.failed + sum(1 for line in self._pending if line.error)

    @property
    def pins(self) -> Pins:
        return self._note.pins

    def pin(self, pins: Pins) -> None:
        """Before any row that these have scored is added."""
        self._note = replace(self._note, pins=pins)

    def add(self, line: Line) -> None:
        self._pending.append(line)
        self._pending_bytes += sum(array.nbytes for array in line.outputs.values())
        if time.monotonic() - self._saved_at >= SAVE_EVERY_S:
            self.save()
        elif len(self._pending) >= MAX_PENDING_ROWS or self._pending_bytes >= MAX_PENDING_BYTES:
            with _writing(self._to):
                self._append()

    def save(self) -> None:
        if not self.was_finished:
            with _writing(self._to):
                self._append()
                os.fsync(self._file.fileno())
                self._write_note()
            self._saved_at = time.monotonic()

    def finish(self) -> None:
        if self.was_finished:
            return
        self.save()
        to = self._to
        with _writing(to):
            whole = to.note.with_suffix(".whole") if self._writer.converts else to.partial
            if self._writer.converts:
                with to.partial.open("rb") as appended:
                    self._writer.convert(appended, whole)
                with whole.open("rb") as converted:
                    os.fsync(converted.fileno())
            if _stamp(to.path) not in (None, self._note.replaces):
                raise SetupError(f"something else wrote {to.path} meanwhile; move it, then run this again to finish")
            self._note = replace(self._note, finished=_stamp(whole))
            self._write_note()
            os.replace(whole, to.path)
            if self._writer.converts:
                to.partial.unlink()

    def _resumed(self, fresh: _Note, older_identity: dict[str, str]) -> _Note:
        to, note, identity = self._to, self._to.read_note(), fresh.identity
        present, size = _stamp(to.path), os.fstat(self._file.fileno()).st_size
        if note and note.identity in (identity, older_identity):
            if present and note.finished == present and not to.overwrite:
                self._may_keep(note)
                if to.format == "parquet":  # a kill may have come between the rename and the tidying
                    self._file.truncate(0)
                return note
            if size >= note.size and (present in (None, note.replaces) or (to.overwrite and note.finished != present)):
                kept = note if self._may_keep(note) else fresh
                self._file.truncate(kept.size)
                pins = pins_of(self._models) if kept.rows else fresh.pins
                return replace(kept, replaces=present, finished=None, models=fresh.models, pins=pins)
        changed = [what for what in identity if note and note.identity.get(what) != identity[what]]
        if not to.overwrite and (present or (size and (changed or not note))):
            path = to.path if present else to.partial
            own = note and changed and (note.finished == present or not present)
            whose = f"is from a run with another {changed[0]}" if own else "exists, and is not this run's work"
            raise SetupError(f"{path} {whose}; choose another name with -o, or pass --overwrite to replace it")
        return replace(fresh, replaces=present)

    def _may_keep(self, note: _Note) -> bool:
        """Rows of two models must not meet in one file unasked. Raises if no flag says what to do."""
        changed = [key for key in note.models | note.pins if self._differs(note, key)]
        if not (changed and note.rows) or self._to.allows_model_change:
            return True
        if self._to.overwrite:
            return False
        raise SetupError(
            f"model {quoted(changed[0])} has changed since it answered {note.rows:,} rows of {self._to.path}; "
            "pass --overwrite to start afresh, or --allow-model-change to keep them"
        )

    def _differs(self, note: _Note, key: str) -> bool:
        if (model := self._models.get(key)) is None:
            return True
        if (pin := note.pins.get(key)) and pin.fingerprint and model.sample:
            return pin != model.pin
        # A sample can miss a retrained layer, so the files must also be older than the rows.
        is_newer = model.sample is not None and model.sample.rest_modified_at > self._to.note.stat().st_mtime
        return is_newer or note.models.get(key) != _sampled_fingerprint(model)

    def _append(self) -> None:
        if self._pending:
            size = self._write(self._writer.encode(self._pending))
            # In one step, since Ctrl-C may come at any line and `save` is called after it.
            self._note, self._pending = replace(self._note, rows=self.rows, failed=self.failed, size=size), []
            self._pending_bytes = 0

    def _write(self, data: bytes) -> int:
        self._file.seek(self._note.size)
        self._file.truncate()
        self._file.write(data)
        self._file.flush()
        return self._note.size + len(data)

    def _write_note(self) -> None:
        draft = self._to.note.with_suffix(".draft")
        with draft.open("wb") as file:
            file.write(msgspec.json.encode(self._note))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, self._to.note)


@contextlib.contextmanager
def _locked(to: Destination) -> Iterator[IO[bytes]]:
    with open(os.open(to.partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), to.partial.stat()):  # its holder has just renamed it
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            raise SetupError(f"another run is writing {to.path}; wait for it, or stop it") from None
        try:
            yield file
        finally:
            with contextlib.suppress(FileNotFoundError):
                if not to.partial.stat().st_size:
                    to.partial.unlink()


@contextlib.contextmanager
def _writing(to: Destination) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write {to.path}: {error.strerror or error}") from None


def _sampled_fingerprint(model: Description) -> str:
    return model.sample.fingerprint if model.sample else model.fingerprint


def _stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns
