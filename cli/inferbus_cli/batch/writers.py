"""JSON Lines and CSV. A writer turns rows into bytes to append, so that a file can be cut back and continued."""

import codecs
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import numpy as np

from inferbus_cli.batch.layout import Layout, Line, jsonable, output_value, to_json

_NUMBER = re.compile(r"-?(?:\d[\d.,]*|[.,]\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


class Writer:
    converts = False  # what was appended is not yet the file itself

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def header(self) -> bytes:
        return b""

    def encode(self, lines: Sequence[Line]) -> bytes:
        raise NotImplementedError

    def convert(self, appended: IO[bytes], target: Path) -> None:
        raise NotImplementedError


class JsonLinesWriter(Writer):
    def encode(self, lines: Sequence[Line]) -> bytes:
        layout, encoded = self._layout, []
        for line in lines:
            row = {name: jsonable(value) for name, value in line.carried.items()}
            for name, port in layout.outputs.items():
                row[name] = jsonable(output_value(port, line.outputs.get(port.name)))
            if line.error:
                row[layout.error] = line.error
            if layout.version:
                row[layout.version] = line.version
            encoded.append(to_json(row) + b"\n")
        return b"".join(encoded)


class CsvWriter(Writer):
    """It follows the style of the input, so that the spreadsheet which saved that can open this."""

    def __init__(self, layout: Layout, delimiter: str = "") -> None:
        super().__init__(layout)
        source = layout.source
        self._marked = bool(source and source.for_spreadsheets)
        self._delimiter = delimiter or (";" if source and source.delimiter == ";" else ",")
        self._decimal = "." if self._delimiter == "," else layout.decimal or ("," if self._delimiter == ";" else ".")

    def header(self) -> bytes:
        return codecs.BOM_UTF8 * self._marked + self._joined(self._layout.names)

    def encode(self, lines: Sequence[Line]) -> bytes:
        layout, encoded = self._layout, []
        for line in lines:
            outputs = [output_value(port, line.outputs.get(port.name)) for port in layout.outputs.values()]
            outcome = [line.error, line.version] if layout.version else [line.error]
            encoded.append(self._joined([*map(line.carried.get, layout.carried), *outputs, *outcome]))
        return b"".join(encoded)

    def _joined(self, values: Sequence[Any]) -> bytes:
        return (self._delimiter.join(map(self._cell, values)) + "\n").encode()

    def _cell(self, value: Any) -> str:
        if value is None:
            return ""
        if isinstance(value, bool | np.bool_):
            return "true" if value else "false"
        if isinstance(value, int | float | Decimal | np.number):
            text = str(value).replace(".", self._decimal)
            return "'-inf" if text == "-inf" else text
        if not isinstance(value := jsonable(value), str):
            text = to_json(value).decode()
            value = text[1:-1] if text.startswith('"') else text  # a date or a time
        return _text_cell(value)


def _text_cell(text: str) -> str:
    """The csv module would quote only its own delimiter, and a spreadsheet may split at any of them."""
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;|\t\r\n]|^\s|\s$', text) else text
