"""Rows and answers as they are stored: each is a msgpack value of its own. No I/O."""

import base64
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.msgpack import Ext

from inferbus.jobs.records import MAX_ROW_BYTES
from inferbus.mapping.rows import RowResult
from inferbus.protocol import wire
from inferbus.protocol.arrays import from_array, to_array
from inferbus.protocol.tensors import Tensor, check_size
from inferbus.system.errors import Code, InferError, invalid, quoted

ARRAY, MISTAKE = 1, 2  # msgpack's extension types

_QUICK_LIST_BYTES = 128 * 1024
_QUICK_COPY_BYTES = 16 * 2**20


class Answer(Struct, array_like=True):
    error: wire.Failure | None
    outputs: list[Tensor]
    version: int | None = None


def pack_row(values: object) -> bytes:
    """A row that cannot be packed, or an error in place of one, becomes a row that fails with the reason."""
    try:
        if isinstance(values, InferError):
            raise values
        packed = _pack(values)
        if len(packed) > MAX_ROW_BYTES:
            raise invalid(f"the row has {len(packed)} bytes; the limit is {MAX_ROW_BYTES}")
    except InferError as error:
        return _pack(Ext(MISTAKE, error.message.encode()))
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        return pack_row(invalid(f"the row cannot be stored: {error}"))
    return packed


def unpack_row(packed: bytes) -> object:
    """Raises `InferError`."""
    try:
        return _unpack(packed)
    except (TypeError, ValueError, RecursionError, wire.MalformedError, msgspec.DecodeError) as error:
        raise invalid(f"the row is not a msgpack value that can be read: {error}") from None


def is_quick_to_read(packed: bytes) -> bool:
    """Lists are read a value at a time, but arrays and bytes are only copied."""
    if not _QUICK_LIST_BYTES < len(packed) <= _QUICK_COPY_BYTES:
        return len(packed) <= _QUICK_LIST_BYTES
    try:
        _unpack_without_lists(packed)
    except (ValueError, msgspec.DecodeError):
        return False
    return True


def pack_answer(result: RowResult) -> bytes:
    if result.error is not None:
        return wire.pack(Answer(wire.Failure(result.error.code, result.error.message), []))
    return wire.pack(Answer(None, [from_array(name, array) for name, array in result.outputs.items()], result.version))


def unpack_answer(index: int, packed: bytes) -> RowResult:
    answer = _unpack_answer(packed)
    if answer.error is not None:
        return RowResult(index, {}, InferError(Code(answer.error.code), answer.error.message))
    return RowResult(index, {tensor.name: to_array(tensor) for tensor in answer.outputs}, None, answer.version)


class JsonResult(TypedDict):
    """It has `outputs` and `model_version`, or `error` and `code`."""

    row: int
    outputs: NotRequired[dict[str, Any]]
    model_version: NotRequired[int | None]
    error: NotRequired[str]
    code: NotRequired[str]


def result_as_json(result: RowResult) -> JsonResult:
    if result.error is not None:
        return {"row": result.index, "error": result.error.message, "code": result.error.code.name}
    outputs = {
        name: bytes_as_json(array.tolist()) if array.dtype == object else array.tolist()
        for name, array in result.outputs.items()
    }
    return {"row": result.index, "outputs": outputs, "model_version": result.version}


def row_from_json(row: object) -> object:
    """The row, or an input of it, may be {"base64": TEXT}, which stands for bytes."""
    if type(row) is not dict:
        return row
    try:
        values = _as_bytes(row)
        return {name: _as_bytes(value) for name, value in row.items()} if values is row else values
    except (ValueError, TypeError):
        return invalid(f"the row has a base64 value that cannot be decoded: {quoted(row)}")


def bytes_as_json(value: Any) -> Any:
    """For bytes, or nested lists of them. What is not UTF-8 becomes {"base64": TEXT}."""
    if isinstance(value, list):
        return list(map(bytes_as_json, value))
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def _as_bytes(value: Any) -> object:
    is_encoded = type(value) is dict and value.keys() == {"base64"}
    return base64.b64decode(value["base64"], validate=True) if is_encoded else value


def _as_plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    if not hasattr(value, "__array__"):
        raise TypeError(f"{quoted(value)} is no number, text, bytes, list or array")
    if (array := np.asarray(value)).dtype.kind in "OSUT":
        return array.tolist()
    tensor = from_array("array", array)
    return Ext(ARRAY, wire.pack((tensor.datatype, tensor.shape, tensor.data)))


def _from_extension(code: int, data: memoryview) -> object:
    if code == MISTAKE:
        raise invalid(str(data, errors="replace"))
    if code != ARRAY:
        raise ValueError(f"extension type {code} is unknown")
    datatype, shape, content = wire.unpack(bytes(data), tuple[str, tuple[int, ...], bytes])
    check_size("array", datatype, shape, len(content))
    return to_array(Tensor("array", datatype, shape, content))


_pack = msgspec.msgpack.Encoder(enc_hook=_as_plain).encode
_unpack = msgspec.msgpack.Decoder(ext_hook=_from_extension).decode
_Whole = memoryview | Ext | int | float | bool | None
_unpack_without_lists = msgspec.msgpack.Decoder(_Whole | dict[str, _Whole]).decode
_unpack_answer = msgspec.msgpack.Decoder(Answer).decode
