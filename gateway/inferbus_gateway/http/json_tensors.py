"""JSON, and tensor data as JSON lists."""

import itertools
import json
import operator
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from inferbus.protocol.tensors import Buffer, Shape, Tensor, join_strings, split_strings
from inferbus.system.errors import invalid, quoted
from inferbus_gateway.core.numbers import pack_numbers, unpack_numbers

MAX_JSON_BYTES = 256 * 2**20  # parsed, JSON takes ten times its size

_STEP_BYTES = 2**20  # a list of numbers takes up to 32 times its tensor's size
_N = ord("n")  # a byte is found far sooner than a word
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

encode_json = msgspec.json.Encoder().encode


def parse_leniently(text: Buffer) -> Any:
    """Triton's clients write NaN and Infinity, and editors a byte order mark, which strict JSON lacks."""
    try:
        value = json.loads(decoded := str(text, "utf-8-sig"))
        if _SURROGATE.search(decoded):
            json.dumps(value, ensure_ascii=False).encode()  # no half of a pair may get further
    except (ValueError, RecursionError) as error:
        raise invalid(f"the body is not valid JSON: {error}") from None
    return value


def parse_object(text: Buffer) -> dict[str, Any]:
    if len(text) > MAX_JSON_BYTES:
        raise invalid(f"the body has {len(text)} bytes of JSON; the limit is {MAX_JSON_BYTES}")
    if not isinstance(value := parse_leniently(text), dict):
        raise invalid(f"the body is {quoted(value)}; expected a JSON object")
    return value


def flattened(name: str, data: list[Any], nesting: int) -> tuple[list[Any], list[int]]:
    """Give the values, and the shape of their lists."""
    shape = [len(data)]
    while data and type(data[0]) is list and all(type(row) is list for row in data):
        if len(shape) == nesting:
            raise invalid(f"input {quoted(name)} has lists nested over {nesting} deep, the limit of --max-nesting")
        if len(set(map(len, data))) > 1:
            raise invalid(f"input {quoted(name)} has lists of unequal length; nest them evenly, or send one list")
        shape.append(len(data[0]))
        data = list(itertools.chain.from_iterable(data))
    return data, shape


def _check_grouping(name: str, nested: Sequence[int], shape: Sequence[int]) -> None:
    """Lists may join or divide a shape's dimensions, but two rows of three are not three rows of two."""
    written, declared = ({1, *itertools.accumulate(sizes, operator.mul)} for sizes in (nested, shape))
    if not (written <= declared or declared <= written or 0 in written):
        raise invalid(f"input {quoted(name)} has lists of shape {list(nested)}; expected {list(shape)}, or one list")


def read_data(name: str, datatype: str, shape: Shape, count: int, data: object, nesting: int) -> bytes:
    if type(data) is not list:
        raise invalid(f"input {quoted(name)} has data {quoted(data)}; expected a list, or a binary_data_size parameter")
    if data and type(data[0]) is list:
        data, nested = flattened(name, data, nesting)
        if len(data) == count:
            _check_grouping(name, nested, shape)
    if len(data) != count:
        raise invalid(f"input {quoted(name)} has {len(data)} values; its shape {list(shape)} expects {count}")
    if datatype != "BYTES":
        return pack_numbers(name, datatype, data)
    for value in data:
        if type(value) is not str:
            raise invalid(f"input {quoted(name)} holds {quoted(value)}; BYTES expects strings")
    return join_strings(value.encode() for value in data)


def written_data(tensor: Tensor) -> object:
    """Give what `encode_json` writes as the tensor's flat list."""
    if tensor.datatype == "BYTES":
        try:
            return [value.decode() for value in split_strings(tensor)]
        except UnicodeDecodeError:
            raise invalid(
                f"output {quoted(tensor.name)} is not UTF-8, so JSON cannot carry it; ask for it with binary_data"
            ) from None
    if len(tensor.data) > _STEP_BYTES:
        view = memoryview(tensor.view())
        steps = (
            Tensor("", tensor.datatype, (), view[at : at + _STEP_BYTES]) for at in range(0, len(view), _STEP_BYTES)
        )
        return msgspec.Raw(b"[%s]" % b",".join(encode_json(written_data(step))[1:-1] for step in steps))
    text = encode_json(values := unpack_numbers(tensor))
    if _N in text:  # of null, strict JSON's word for NaN and the infinities
        text = json.dumps(values, separators=(",", ":")).encode()
    return msgspec.Raw(text)
