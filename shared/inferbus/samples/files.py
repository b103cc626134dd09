"""Reads the files in which users keep inputs. What it gives is yet to be fitted to a model's shapes."""

import base64
import json
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from inferbus.protocol.arrays import DTYPES, Array, exact_numbers
from inferbus.protocol.tensors import Tensor, split_strings
from inferbus.system.errors import InferError, SetupError, quoted
from inferbus.system.text import decode_text

MAX_FILE_BYTES = 2**30  # of JSON or text; NumPy's files may be larger
FORMATS = ".npy, .npz, .json or .jsonl"

_JSON = (".json", ".jsonl", ".ndjson")
_ARRAYS = (".npy", ".npz")
_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "_success")

T = TypeVar("T")


class Record(NamedTuple):
    """Arrays for one request, or for many."""

    origin: str
    arrays: dict[str, Array]


def spread(items: Sequence[T], most: int) -> list[T]:
    """Taken evenly from the whole, since data sets are often sorted by class or by length."""
    count = min(len(items), most)
    return [items[index * len(items) // count] for index in range(count)]


def is_litter(name: str) -> bool:
    """Hidden files, and those that desktops and Spark leave behind."""
    return name.startswith(".") or name.lower() in _LITTER


def read_records(paths: Sequence[Path], datatypes: Mapping[str, str], most: int) -> Iterator[Record]:
    """`datatypes` has the model's inputs."""
    takes_files = list(datatypes.values()) == ["BYTES"]
    groups: dict[Path, list[Path]] = {}
    for file in (file for path in paths for file in _files_in(path, takes_files)):
        is_one_of_several = file.suffix.lower() == ".npy" and len(datatypes) > 1
        groups.setdefault(file.parent if is_one_of_several else file, []).append(file)
    for origin, files in spread(list(groups.items()), most):
        try:
            if origin != files[0]:
                yield Record(str(origin), {file.stem: np.load(file, mmap_mode="r") for file in files})
            else:
                yield from _read(origin, datatypes, takes_files, most)
        except (OSError, ValueError, EOFError, RecursionError, zipfile.BadZipFile, InferError) as error:
            reason = "it is no NumPy file of numbers or text" if "pickle" in str(error) else error
            raise SetupError(
                f"cannot read the samples in {origin}: {getattr(error, 'strerror', None) or reason}"
            ) from None


def _files_in(path: Path, takes_files: bool) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file()
        and not any(map(is_litter, file.relative_to(path).parts))
        and (takes_files or file.suffix.lower() in (*_ARRAYS, *_JSON))
    ]


def _read(path: Path, datatypes: Mapping[str, str], takes_files: bool, most: int) -> Iterator[Record]:
    suffix, only = path.suffix.lower(), next(iter(datatypes))
    if suffix in _ARRAYS:
        loaded = np.load(path, mmap_mode="r")
        yield Record(str(path), {only: loaded} if isinstance(loaded, np.ndarray) else dict(loaded))
        return
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it has more than {MAX_FILE_BYTES} bytes")
    raw = path.read_bytes()
    if suffix in _JSON:
        entries = [entry for value in _json_values(decode_text(raw)) for entry in _entries(value, datatypes)]
        for number, entry in spread(list(enumerate(entries, 1)), most):
            yield Record(origin := f"{path}, entry {number}", _arrays(entry, datatypes, origin))
    elif takes_files and suffix == ".txt":
        lines = decode_text(raw).replace("\r\n", "\n").replace("\r", "\n").split("\n")
        for number, line in spread([each for each in enumerate(lines, 1) if each[1].strip()], most):
            yield Record(f"{path}, line {number}", {only: np.array([line], object)})
    elif takes_files:
        yield Record(str(path), {only: np.array([raw], object)})
    else:
        raise ValueError(
            f"expected {FORMATS}. Images and text are for the ensemble that takes them (optimize's --through)"
        )


def _json_values(text: str) -> Iterator[object]:
    """One value, or several in a row, as in JSON Lines."""
    decoder, end = json.JSONDecoder(), 0
    while end < len(text):
        if text[end].isspace():
            end += 1
        else:
            value, end = decoder.raw_decode(text, end)
            yield value


def _entries(value: Any, datatypes: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    if _holds_objects(value):
        yield from (entry for item in value for entry in _entries(item, datatypes))
    elif not isinstance(value, dict):
        yield {next(iter(datatypes)): value}
    elif _holds_objects(value.get("data")):  # perf_analyzer's --input-data
        yield from _entries(value["data"], datatypes)
    elif _holds_objects(value.get("inputs")):  # the body of an HTTP request
        yield {str(tensor.get("name")): tensor for tensor in value["inputs"] if isinstance(tensor, dict)}
    else:
        yield value


def _holds_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and (isinstance(value[0], dict) or _holds_objects(value[0]))


def _arrays(entry: dict[str, Any], datatypes: Mapping[str, str], origin: str) -> dict[str, Array]:
    by_plain_name = {name.lower(): datatype for name, datatype in datatypes.items()}
    arrays = {}
    for name, value in entry.items():
        datatype = datatypes.get(name) or by_plain_name.get(name.lower())
        try:
            arrays[name] = _array(name, value, datatype) if datatype else np.empty(0)
        except (ValueError, TypeError, InferError) as error:
            raise SetupError(f"{origin}: input {quoted(name)} cannot be read: {error}") from None
    return arrays


def _array(name: str, value: Any, datatype: str) -> Array:
    fields = value if isinstance(value, dict) else {"content": value}
    content, shape = fields.get("content", fields.get("data", fields)), fields.get("shape")
    if not isinstance(content, dict):
        array = np.array(content, object) if datatype == "BYTES" else _numbers(content, datatype)
    elif "b64" not in content:
        raise ValueError("expected a list, or an object with content, data or b64")
    elif datatype == "BYTES":
        raw = base64.b64decode(content["b64"])
        array = np.array(split_strings(Tensor(name, datatype, (math.prod(shape or [1]),), raw)), object)
    else:
        array = np.frombuffer(base64.b64decode(content["b64"]), DTYPES[datatype])
    return array if shape is None else array.reshape(shape)


def _numbers(content: Any, datatype: str) -> Array:
    try:
        return exact_numbers(content, datatype)
    except ValueError as expected:
        raise ValueError(f"it holds values that are not {datatype}; expected {expected}") from None
