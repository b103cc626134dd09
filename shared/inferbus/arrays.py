"""Between tensors and NumPy arrays."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from inferbus.datatypes import DATATYPES
from inferbus.errors import invalid, quoted
from inferbus.tensors import Tensor, join_strings, split_strings

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "BF16" else datatype.numpy_name)
    for name, datatype in DATATYPES.items()
}
ONNX_BFLOAT16 = 16  # ONNX Runtime takes this one type by its number, since NumPy lacks it
_DATATYPE_OF = {dtype: name for name, dtype in DTYPES.items()}
_TEXT_KINDS = "SUT"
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
        return Tensor(name, datatype, array.shape, join_strings(map(_encoded, array.ravel().tolist())))
    if array.nbytes < _COPY_BELOW_BYTES:
        return Tensor(name, datatype, array.shape, array.tobytes())
    return Tensor(name, datatype, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _encoded(value: object) -> bytes:
    return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else str(value).encode()
