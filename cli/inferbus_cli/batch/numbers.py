"""Numbers as people and spreadsheets write them. No I/O."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from inferbus.description import Port
from inferbus.system.errors import invalid, quoted

ENOUGH_EVIDENCE = 1000

_PLAIN = re.compile(r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)  # 1.234 may be one or a thousand
_WITH_MARK = {
    mark: re.compile(
        rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:[{other} '\u2019\xa0\u202f]\d{{3}})+"
        rf"|[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}})"  # lakhs and crores
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_GROUPING = re.compile(r"[., '\u2019\xa0\u202f]")
_ACCOUNTANTS_NEGATIVE = re.compile(r"\((\d.*)\)|(\d.*)-")
_TO_ASCII = {0x2212: ord("-")} | {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}  # a minus, and full widths
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


class Ambiguous(ValueError):
    pass


def find_decimal_mark(cells: Iterable[str], delimiter: str) -> tuple[str | None, str]:
    """The mark that the cells agree on, if any, and a cell that cannot be read without it."""
    marks, evidence, doubtful = set(), 0, {}
    for cell in cells:
        if "." not in cell and "," not in cell:
            continue
        if _EITHER_WAY.fullmatch(text := _tidied(cell)):
            doubtful[text[-4]] = text
        elif fitting := [mark for mark, pattern in _WITH_MARK.items() if pattern.fullmatch(text)]:
            marks.add(fitting[0])
            if (evidence := evidence + 1) == ENOUGH_EVIDENCE:
                break
    if len(marks) == 1:
        return marks.pop(), ""
    if not marks and doubtful.keys() == {"."} and delimiter != ";":
        return ".", ""
    return None, next(iter(doubtful.values()), "")


def parse_number(cell: str, mark: str | None) -> int | float:
    """Raises `ValueError`."""
    text = _tidied(cell)
    if mark is None and _EITHER_WAY.fullmatch(text):
        raise Ambiguous
    if _PLAIN.fullmatch(text) and not (mark == "," and "." in text):
        return _plain(text)
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    for each in mark or ".,":
        if _WITH_MARK[each].fullmatch(text):
            whole, found, fraction = text.partition(each)
            return _plain(_GROUPING.sub("", whole) + ("." if found else "") + fraction)
    raise ValueError


def parse_cell(port: Port, cell: str, mark: str | None, alone: bool) -> Any:
    """`alone` says that the cell is the whole input, and so may hold a list."""
    try:
        if cell.lstrip().startswith("[") and alone:
            return _bracketed(cell.strip())
        if alone and not holds_one(port, cell, mark):
            parts = re.split(r"\s*,\s*|\s+" if mark != "," else r"\s+", cell.strip())
            return [parse_number(part, mark or ".") for part in parts]
        return parse_number(cell, mark)
    except Ambiguous:
        raise invalid(f"input {quoted(port.name)} is {ambiguity(cell)}") from None
    except (ValueError, RecursionError):
        example = "1,5" if mark == "," else "1.5"
        expected = f"a number, such as {example}" if is_scalar(port) or not alone else "numbers, such as [1, 2.5]"
        raise invalid(f"input {quoted(port.name)} is {quoted(cell)}; expected {expected}") from None


def holds_one(port: Port, cell: str, mark: str | None) -> bool:
    return is_scalar(port) or (mark == "," and math.prod(map(abs, port.dims)) == 1 and " " not in cell.strip())


def is_scalar(port: Port) -> bool:
    return all(size == 1 for size in port.dims)


def ambiguity(cell: str) -> str:
    return f"{quoted(cell)}, whose mark may be for decimals or for thousands; pass --decimal . or --decimal ,"


def _tidied(cell: str) -> str:
    text = (cell if cell.isascii() else cell.translate(_TO_ASCII)).strip()
    if text.endswith((")", "-")) and (negative := _ACCOUNTANTS_NEGATIVE.fullmatch(text)):
        return f"-{negative[1] or negative[2]}"
    return text


def _plain(text: str) -> int | float:
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _bracketed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # as NumPy prints a vector
        if not text.endswith("]"):
            raise
        return [parse_number(part, ".") for part in re.split(r"\s*,\s+|\s+", text[1:-1].strip())]
