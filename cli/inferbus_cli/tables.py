"""Rows of text, in columns."""

from collections.abc import Mapping, Sequence


def as_table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def table_of(records: Sequence[Mapping[str, object]]) -> list[str]:
    """The records' keys are the headings."""
    headings = list(dict.fromkeys(key for record in records for key in record))
    return as_table([headings, *([printable(str(record.get(key, ""))) for key in headings] for record in records)])


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
