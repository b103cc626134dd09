"""What every input format is read as: named columns, and records in order."""

import abc
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


class Record(NamedTuple):
    place: int | str  # its line, its row or its file
    values: dict[str, Any]
    problem: str = ""  # why it could not be read


@dataclass(frozen=True)
class Hints:
    """What the user and the model say about a file."""

    expected: Sequence[str] = ()  # the columns by which a header is known
    encoding: str | None = None
    delimiter: str | None = None
    has_header: bool = True
    own_files: Sequence[Path] = ()  # what this run writes, which a folder of inputs must not include


class Table(abc.ABC):
    """Making one reads the whole file, so that whatever would stop a run stops it before it starts."""

    unit = "line"
    all_text = False  # its numbers are as a person typed them
    delimiter = ""
    for_spreadsheets = False  # it came with a byte-order mark, or in a legacy encoding

    path: Path
    columns: list[str]
    count: int
    unnamed: Sequence[str] = ()  # the columns that a model's only input takes, whatever it is called

    @abc.abstractmethod
    def records(self, skip: int = 0) -> Iterator[Record]: ...

    def describe_place(self, place: int | str) -> str:
        return f"{self.unit} {place}"

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def arrow_types(self) -> dict[str, Any]:
        """The columns' types, where the format has them."""
        return {}


def folded(name: str) -> str:
    """`Input IDs` names the same column as `input_ids`."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())


def unused_name(name: str, taken: Iterable[str]) -> str:
    names, candidate, number = {each.casefold() for each in taken}, name, 1
    while candidate.casefold() in names:
        candidate = f"{name}_{(number := number + 1)}"
    return candidate
