"""Text as lines, and the two formats that have a record on each: plain lines and JSON Lines."""

import gzip
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from inferbus.system.errors import SetupError, quoted
from inferbus.system.text import marked_encoding
from inferbus_cli.batch.tables import Hints, Record, Table

MAX_LINE_CHARS = 64 * 2**20
MAX_COLUMNS = 16384

_UNDECODED = re.compile("[\udc80-\udcff]")


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        with self._open() as file:
            head = file.read(256)
        self._stated = marked_encoding(head) or encoding
        self.encoding = self._stated or "utf-8"
        self.is_plain_utf8 = self.encoding == "utf-8"  # --encoding has been given its canonical name
        if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise SetupError(f"{path} is a workbook or an archive; save it as CSV")
        if re.match(rb"[^\n]*\n?\0", head) and not self._stated:  # a later cell may hold one
            raise SetupError(
                f"{path} has NULs in line 1; if it is UTF-16, pass --encoding utf-16-le or utf-16-be, and if not, utf-8"
            )

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each with its number and its ending, which is always a line feed."""
        with io.TextIOWrapper(self._open(), self.encoding, "surrogateescape") as file:
            number = 0
            try:
                while line := file.readline(MAX_LINE_CHARS):
                    number += 1
                    if len(line) == MAX_LINE_CHARS:
                        raise SetupError(
                            f"line {number} of {self.path} is over the limit of {MAX_LINE_CHARS} characters"
                        )
                    yield number, line.removeprefix("\ufeff")  # files that were joined each bring their mark
            except UnicodeError as error:
                raise SetupError(f"{self.path} is not {self.encoding} after line {number}: {error}") from None

    def undecoded(self, text: str) -> str:
        return f"it is not valid {self.encoding}" if not text.isascii() and _UNDECODED.search(text) else ""

    def check_encoding(self) -> None:
        """A spreadsheet's legacy encoding spoils every accented row, so it is better to stop than to go on."""
        for number, line in () if self._stated else self.lines():
            if self.undecoded(line):
                raise SetupError(
                    f"line {number} of {self.path} is not UTF-8; name the file's encoding, as in --encoding cp1252, "
                    "or pass --encoding utf-8 to count such lines as bad rows"
                )

    def _open(self) -> IO[bytes]:
        return gzip.open(self.path) if self.path.suffix.lower() == ".gz" else self.path.open("rb")  # type: ignore[return-value]


class LinesTable(Table):
    all_text = True
    unnamed = ("text",)

    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self.columns = path, ["line", "text"]
        self._file = TextFile(path, hints.encoding)
        self._file.check_encoding()
        self.for_spreadsheets = not self._file.is_plain_utf8
        self.count = sum(1 for _ in _filled(self._file))

    def records(self, skip: int = 0) -> Iterator[Record]:
        for number, line in itertools.islice(_filled(self._file), skip, None):
            problem = self._file.undecoded(line)
            yield Record(number, {"line": number} if problem else {"line": number, "text": line.rstrip("\n")}, problem)


class JsonLinesTable(Table):
    """A line that holds no object is the value of a column of that name."""

    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self.count = path, 0
        self._file = TextFile(path, hints.encoding)
        columns: dict[str, Any] = {}
        unread: list[Record] = []
        for record in self.records():
            self.count += 1
            columns.update(record.values)
            if len(columns) > MAX_COLUMNS:
                raise SetupError(f"by line {record.place}, {path} has over {MAX_COLUMNS} different keys; nest some")
            if record.problem and not unread:
                unread.append(record)
        self.columns, self.unnamed = list(columns), ["value"] if "value" in columns else ()
        if unread and (not columns or _is_one_document(self._file)):
            raise SetupError(
                f"{path} is not JSON Lines: in line {unread[0].place}, {unread[0].problem}. Expected a whole JSON "
                "value on each line, as `jq -c '.[]'` makes of a list"
            )

    def records(self, skip: int = 0) -> Iterator[Record]:
        for number, line in itertools.islice(_filled(self._file), skip, None):
            try:
                value = _parse_json(line)
            except (ValueError, RecursionError) as error:
                problem = self._file.undecoded(line) or f"{quoted(line.strip()[:60])} is not JSON ({_cause(error)})"
                yield Record(number, {}, problem)
            else:
                yield Record(number, value if isinstance(value, dict) else {"value": value})


def _filled(file: TextFile) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in file.lines() if line.strip() not in ("", "\x1a"))


def _parse_json(line: str) -> Any:
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:
        value = json.loads(line)  # which also takes the NaN and Infinity that it writes
        msgspec.json.encode(value)  # but not half of a surrogate pair
        return value


def _cause(error: Exception) -> str:
    return f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)[:100]


def _is_one_document(file: TextFile) -> bool:
    first = next(_filled(file))[1].strip()
    return first in ("[", "{", "[{") or (first.startswith("[{") and first.endswith(","))
