"""Between tensors and NumPy arrays."""

import contextlib
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from inferbus.protocol.datatypes import DATATYPES
from inferbus.protocol.tensors import Tensor, join_strings, split_strings
from inferbus.system.errors import invalid, quoted

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "BF16" else datatype.numpy_name)
    for name, datatype in DATATYPES.items()
}
ONNX_BFLOAT16 = 16  # ONNX Runtime takes this one type by its number, since NumPy lacks it
_DATATYPE_OF = {dtype: name for name, dtype in DTYPES.items()}
_TEXT_KINDS = "SUT"
_LAST_EXACT_FLOAT = 2**53 - 1  # a larger one may be a whole number that has lost digits
_COPY_BELOW_BYTES = 4096  # a copy this small is cheaper than a view


def to_array(tensor: Tensor) -> Array:
    """Give a writable, aligned array. It shares the tensor's memory where that memory is so already."""
    if tensor.datatype == "BYTES":
        strings = split_strings(tensor)
        array = np.empty(len(strings), object)
        array[:] = strings
        return array.reshape(tensor.shape)
    data = tensor.data if type(tensor.data) is bytes else tensor.view()
    if type(data) is memoryview and not data.readonly:
        array = np.ndarray(tensor.shape, DTYPES[tensor.datatype], data)
        return array if array.flags.aligned else array.copy()
    return np.ndarray(tensor.shape, DTYPES[tensor.datatype], bytearray(data))


def datatype_of(name: str, array: Array) -> str:
    if datatype := _DATATYPE_OF.get(array.dtype):
        return datatype
    if array.dtype.kind in _TEXT_KINDS:
        return "BYTES"
    if datatype := _DATATYPE_OF.get(array.dtype.newbyteorder("=")):
        return datatype
    raise invalid(f"tensor {quoted(name)} has NumPy type {array.dtype}; expected one of {', '.join(DATATYPES)}")


def from_array(name: str, array: Array) -> Tensor:
    """Give a tensor that may share the array's memory."""
    datatype = _DATATYPE_OF.get(array.dtype)
    if datatype is None:
        datatype = datatype_of(name, array)
        array = array.astype(DTYPES[datatype])
    if datatype == "BYTES":
        return Tensor(name, datatype, array.shape, join_strings(map(encode_string, array.ravel().tolist())))
    if array.nbytes < _COPY_BELOW_BYTES:
        return Tensor(name, datatype, array.shape, array.tobytes())
    return Tensor(name, datatype, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def encode_string(value: object) -> bytes:
    return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else str(value).encode()


def exact_numbers(value: Any, datatype: str) -> Array:
    """Convert nested lists or an array, changing no number except by a float's rounding.

    Raises `ValueError`, whose text is what was expected.
    """
    dtype = DTYPES[datatype]
    try:
        given = np.asarray(value)
    except ValueError:
        raise ValueError("lists of equal length") from None
    if given.dtype == dtype:
        return given
    if given.dtype.kind not in "biuf" and given.dtype != DTYPES["BF16"]:
        raise ValueError(f"numbers that fit {datatype}")
    if dtype.kind in "iu" and given.dtype.kind == "f" and (np.abs(given, dtype=float) > _LAST_EXACT_FLOAT).any():
        # NumPy also makes floats of a list that has one float, or numbers on both sides of 2**63.
        given = np.asarray(value, object)
        if any(isinstance(each, float | np.floating) and abs(float(each)) > _LAST_EXACT_FLOAT for each in given.flat):
            raise ValueError(f"{_range_of(dtype)}, with all their digits and no decimal point")
    with contextlib.suppress(OverflowError, ValueError), np.errstate(all="ignore"):
        array = given.astype(dtype)
        if dtype.kind in "biu":
            if np.array_equal(array, given):
                return array
        elif not (overflows := np.isinf(array)).any() or np.isinf(given[overflows]).all():
            return array
    raise ValueError(_range_of(dtype))


def _range_of(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "b":
        return "true or false"
    if dtype.kind in "iu":
        return f"whole numbers from {np.iinfo(dtype).min} to {np.iinfo(dtype).max}"
    return f"numbers up to {float(ml_dtypes.finfo(dtype).max):g}"  # type: ignore[no-untyped-call]
