"""The flags that say how to read rows, and the choice of a reader."""

import argparse
import codecs
import contextlib
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from inferbus.description import Description
from inferbus.system.errors import SetupError, quoted
from inferbus_cli.batch.array_files import FolderTable, NpyTable, ParquetTable, files_under, is_parquet
from inferbus_cli.batch.columns import Columns, expected_columns, read_choices
from inferbus_cli.batch.csv_files import CsvTable
from inferbus_cli.batch.tables import Hints, Table
from inferbus_cli.batch.text_files import JsonLinesTable, LinesTable

_READERS: dict[str, Callable[[Path, Hints], Table]] = {
    "jsonl": JsonLinesTable,
    "csv": CsvTable,
    "parquet": ParquetTable,
    "lines": LinesTable,
    "npy": NpyTable,
    "files": FolderTable,
}
_ENDINGS = {"ndjson": "jsonl", "json": "jsonl", "tsv": "csv", "pq": "parquet", "txt": "lines"}
_WORKBOOKS = ("xlsx", "xlsm", "xls", "ods", "numbers")


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help="JSON Lines, CSV, Parquet, plain lines, .npy, a folder of files, or - for a pipe")
    add = parser.add_argument_group("reading").add_argument
    add("--column", action="append", metavar="INPUT=COLUMN", help="an input's column, or several as a,b,c or a..c")
    add("--keep-inputs", action="store_true", help="carry the inputs' columns through too")
    add("--input-format", choices=_READERS, type=str.lower, help="(default: by the name's ending)")
    add("--encoding", type=_encoding, help="of text with no byte-order mark (default: utf-8)")
    add("--delimiter", type=_delimiter, metavar="CHARACTER", help="of CSV (default: the header's , ; | or tab)")
    add("--decimal", choices=(".", ","), metavar=".|,", help="the decimal mark (default: the one that the file uses)")
    add("--no-header", action="store_true", help="CSV has no header, and its columns are named 1, 2 and so on")


def check_input(flags: argparse.Namespace) -> None:
    """What can be told before the model is known."""
    path = Path(flags.input)
    if flags.input != "-" and not path.exists():
        raise SetupError(f"there is no file or folder {path}")
    _format_of(path, flags.input_format, ())


@contextlib.contextmanager
def read_columns(flags: argparse.Namespace, model: Description, own_files: Sequence[Path] = ()) -> Iterator[Columns]:
    choices = read_choices(flags.column or (), model)
    hints = Hints(expected_columns(model, choices), flags.encoding, flags.delimiter, not flags.no_header, own_files)
    with contextlib.ExitStack() as stack:
        try:
            path = Path(flags.input)
            reader = _READERS[_format_of(path, flags.input_format, own_files)]
            if flags.input == "-" or not (path.is_file() or path.is_dir()):  # a pipe can be read only once
                copy = stack.enter_context(tempfile.TemporaryFile())
                with contextlib.nullcontext(sys.stdin.buffer) if flags.input == "-" else path.open("rb") as pipe:
                    shutil.copyfileobj(pipe, copy)
                copy.flush()
                path = Path(f"/proc/self/fd/{copy.fileno()}")  # so that not even a kill leaves the copy behind
            columns = Columns(reader(path, hints), model, choices, flags.decimal, flags.keep_inputs)
        except (OSError, EOFError, zlib.error) as error:
            raise SetupError(f"cannot read {flags.input}: {getattr(error, 'strerror', None) or error}") from None
        except SetupError as error:
            raise SetupError(str(error).replace(str(path), flags.input)) from None
        yield columns


def _format_of(path: Path, chosen: str | None, own_files: Sequence[Path]) -> str:
    if path.is_dir():
        if chosen not in (None, "files", "parquet"):
            raise SetupError(f"{path} is a folder, which --input-format {chosen} cannot read; join its files")
        first = next((name for name in files_under(path, own_files) if not name.startswith("_")), "")
        return chosen or ("parquet" if is_parquet(first) else "files")
    ending = Path(path.name.lower().removesuffix(".gz")).suffix[1:]
    if ending in _WORKBOOKS and not chosen:
        raise SetupError(f"{path} is a workbook; save it as CSV")
    if (found := chosen or _ENDINGS.get(ending, ending)) not in _READERS:
        raise SetupError(f"cannot tell the format of {path} from its name; pass --input-format {'|'.join(_READERS)}")
    return found


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{quoted(name)} is no known encoding; try cp1252 or utf-16") from None


def _delimiter(text: str) -> str:
    delimiter = "\t" if text.lower() in ("tab", r"\t") else text
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise argparse.ArgumentTypeError(f"got {quoted(text)}; expected one character, or the word tab")
    return delimiter
