"""CSV, as spreadsheets and people save it."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from inferbus.system.errors import SetupError, quoted
from inferbus_cli.batch.tables import Hints, Record, Table, folded, unused_name
from inferbus_cli.batch.text_files import MAX_COLUMNS, TextFile

MAX_CELL_CHARS = 16 * 2**20
HEADER_WITHIN_ROWS = 50
DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # a file of one column may have any of the others in its cells


class _Cells(NamedTuple):
    line: int
    cells: list[str]
    problem: str = ""


class CsvTable(Table):
    all_text = True

    def __init__(self, path: Path, hints: Hints) -> None:
        csv.field_size_limit(MAX_CELL_CHARS)
        self.path = path
        self._file = TextFile(path, hints.encoding)
        self._file.check_encoding()
        self.for_spreadsheets = not self._file.is_plain_utf8
        self._padded = False
        declared = re.fullmatch(r'"?sep=(.)"?[,;\s]*', next(self._file.lines(), (0, ""))[1], re.IGNORECASE)
        self._after_line = 1 if declared else 0
        stated = hints.delimiter or (declared[1] if declared else "")
        self._delimiter, first = self._find_header(stated or DELIMITERS, hints)
        if len(first.cells) > MAX_COLUMNS:
            raise SetupError(f"{path} has {len(first.cells)} columns; the limit is {MAX_COLUMNS}")
        self.delimiter = self._delimiter if stated or len(first.cells) > 1 else ""
        self._delimiter = self.delimiter or _NO_DELIMITER
        self._padded = (
            len(first.cells) > 1 and all(cell[:1] in (" ", "") for cell in first.cells[1:]) and any(first.cells[1:])
        )
        self._header = (
            next(row.cells for row in self._rows(self._delimiter) if row.line >= first.line) if first.cells else []
        )
        if hints.has_header:
            self._after_line = first.line
            self._names = _column_names(self._header, hints, path)
        else:
            self._names = [str(number) for number in range(1, len(self._header) + 1)]
        self._has_header = hints.has_header
        self._survey()

    def records(self, skip: int = 0) -> Iterator[Record]:
        names, width = self._names, len(self._names)
        for line, cells, problem in itertools.islice(self._data(), skip, None):
            if len(cells) > width and any(cell.strip() for cell in cells[width:]):
                problem = (
                    f"it has {len(cells)} cells for {width} columns; quote any cell that holds a {self._delimiter!r}"
                )
            yield Record(line, dict(zip(names, cells, strict=False)), problem)

    def _survey(self) -> None:
        """A column with neither a name nor a value is only a spreadsheet's margin."""
        empty = {place for place, cell in enumerate(self._header) if not cell.strip()}
        self.count = 0
        for row in self._data():
            self.count += 1
            if empty:
                empty = {place for place in empty if place >= len(row.cells) or not row.cells[place].strip()}
        self.columns = [name for place, name in enumerate(self._names) if place not in empty]
        self.unnamed = () if self._has_header else self.columns

    def _data(self) -> Iterator[_Cells]:
        # Files that were joined repeat their header. In a single column, it may as well be a value.
        repeated = self._header if self._has_header and len(self._header) > 1 else None
        return (row for row in self._rows(self._delimiter) if row.cells != repeated)

    def _find_header(self, delimiters: str, hints: Hints) -> tuple[str, _Cells]:
        """The first row that names the expected columns; or failing that the likeliest, to show in a message."""
        expected = {folded(name) for name in hints.expected}
        found, fallbacks = [], []
        for delimiter in delimiters:
            rows = [row for row in itertools.islice(self._rows(delimiter), HEADER_WITHIN_ROWS) if not row.problem]
            named = (row for row in rows if hints.has_header and expected and expected <= set(map(folded, row.cells)))
            if header := next(named, None):
                found.append((delimiter, header))
            if rows:
                widths = [len(row.cells) for row in rows]
                usual = max(set(widths), key=lambda width: (widths.count(width), width))
                first = rows[widths.index(usual) if hints.has_header else 0]
                # Where both divide every row evenly, the commas are those of decimals.
                fallbacks.append(((usual > 1, widths.count(usual), delimiter != ","), delimiter, first))
        if found:
            return min(found, key=lambda each: (each[1].line, -len(each[1].cells)))
        return max(fallbacks)[1:] if fallbacks else (delimiters[0], _Cells(0, []))

    def _rows(self, delimiter: str) -> Iterator[_Cells]:
        """After a stray quote, reading goes on at the next line, so that the rows which it swallowed are not lost."""
        lines = itertools.dropwhile(lambda line: line[0] <= self._after_line, self._file.lines())
        again: deque[tuple[int, str]] = deque()
        taken: list[tuple[int, str]] = []

        def next_line() -> str | None:
            if (line := again.popleft() if again else next(lines, None)) is None:
                return None
            taken.append(line)
            return line[1]

        while True:
            reader = csv.reader(iter(next_line, None), delimiter=delimiter, skipinitialspace=self._padded, strict=True)
            try:
                for cells in reader:
                    if (text := "".join(cells)).strip() not in ("", "\x1a"):
                        problem = self._file.undecoded(text)
                        yield _Cells(taken[0][0], [] if problem else cells, problem)
                    taken.clear()
                return
            except csv.Error as error:
                number, line = taken[0]
                again.extendleft(reversed(taken[1:]))
                taken.clear()
                if problem := self._file.undecoded(line):
                    yield _Cells(number, [], problem)
                elif delimiter in ("\t", _NO_DELIMITER):  # many such files quote nothing
                    yield _Cells(number, line.rstrip("\n").split(delimiter))
                else:
                    yield _Cells(number, [], f"a quote in it is stray or never closed ({error})")


def _column_names(header: list[str], hints: Hints, path: Path) -> list[str]:
    names: list[str] = []
    for number, cell in enumerate(header, 1):
        name = cell.strip() or f"column_{number}"
        if name in names and folded(name) in map(folded, hints.expected):
            raise SetupError(f"{path} has two columns named {quoted(name)}; rename one")
        names.append(unused_name(name, names) if name in names else name)
    return names
