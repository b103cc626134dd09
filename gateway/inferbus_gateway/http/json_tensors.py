"""Tensor data as JSON lists."""

import contextlib
import itertools
import json
import math
from typing import Any

import numpy as np
import orjson

from inferbus.arrays import DTYPES
from inferbus.errors import invalid, quoted
from inferbus.tensors import MAX_RANK, Buffer, Shape, Tensor, join_strings, split_strings
from inferbus_gateway.numbers import pack_numbers

_WIDENED = ("FP16", "BF16")


def parse_json(text: Buffer) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        problem = str(error)
    # Triton's clients write NaN and Infinity, and editors a byte order mark, which strict JSON lacks.
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(bytes(text).decode("utf-8-sig"))
        json.dumps(value, ensure_ascii=False).encode()  # no half of a surrogate pair may get further
        return value
    raise invalid(f"the body is not valid JSON: {problem}")


def read_data(name: str, datatype: str, shape: Shape, data: object) -> bytes:
    if not isinstance(data, list):
        raise invalid(f"input {quoted(name)} has data {quoted(data)}; expected a list, or a binary_data_size parameter")
    for _ in range(MAX_RANK):
        if not (data and type(data[0]) is list and all(type(row) is list for row in data)):
            break
        data = list(itertools.chain.from_iterable(data))
    if len(data) != math.prod(shape):
        raise invalid(
            f"input {quoted(name)} has {len(data)} values; its shape {list(shape)} expects {math.prod(shape)}"
        )
    if datatype != "BYTES":
        return pack_numbers(name, datatype, data)
    for value in data:
        if type(value) is not str:
            raise invalid(f"input {quoted(name)} holds {quoted(value)}; BYTES expects strings")
    return join_strings(value.encode() for value in data)


def written_data(tensor: Tensor) -> object:
    """Give what orjson can write as the tensor's flat list."""
    if tensor.datatype == "BYTES":
        try:
            return [value.decode() for value in split_strings(tensor)]
        except UnicodeDecodeError:
            raise invalid(
                f"output {quoted(tensor.name)} is not UTF-8, so JSON cannot carry it; ask for it with binary_data"
            ) from None
    array = np.frombuffer(tensor.view(), DTYPES[tensor.datatype])
    if tensor.datatype in _WIDENED:
        array = array.astype(np.float32)
    text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"null" in text:  # orjson's word for NaN and the infinities
        text = json.dumps(array.tolist(), separators=(",", ":")).encode()
    return orjson.Fragment(text)
