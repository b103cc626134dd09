"""A model's view of a tensor."""

from typing import Any

import numpy as np

from inferbus import tensors
from inferbus.arrays import Array, datatype_of, from_array
from inferbus.datatypes import to_config_type
from inferbus.errors import InferError
from triton_python_backend_utils import _dlpack
from triton_python_backend_utils._config import TYPE_NUMBERS
from triton_python_backend_utils._errors import TritonModelException


class Tensor:
    __slots__ = ("_array", "_name")

    def __init__(self, name: str, array: Array) -> None:
        if not isinstance(array, np.ndarray):
            if not isinstance(array, np.generic):
                raise TritonModelException(
                    f"tensor {name!r} was given a {type(array).__name__}; expected a NumPy array"
                )
            array = np.asarray(array)
        self._name = name
        self._array = array

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        try:
            return TYPE_NUMBERS[to_config_type(datatype_of(self._name, self._array))]
        except InferError as error:
            raise TritonModelException(error.message) from None

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return _dlpack.export_array(self._array)

    @classmethod
    def from_dlpack(cls, name: str, source: Any) -> "Tensor":
        """`source` is a DLPack capsule, or anything that can give one."""
        return cls(name, _dlpack.import_array(source))

    def __dlpack__(self, **_options: object) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CPU


def serialize_byte_tensor(array: Array) -> bytes | None:
    """Give the protocol's bytes for an array of strings, and None for any other."""
    return bytes(from_array("", array).view()) if array.dtype.kind in "OSU" else None


def deserialize_bytes_tensor(encoded: bytes) -> Array:
    count = end = 0
    while end < len(encoded):
        count, end = count + 1, end + 4 + int.from_bytes(encoded[end : end + 4], "little")
    return np.array(tensors.split_strings(tensors.Tensor("", "BYTES", (count,), encoded)), object)
