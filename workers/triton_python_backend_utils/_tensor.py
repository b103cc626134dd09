"""A model's view of a tensor."""

from typing import Any

import numpy as np

from inferbus.protocol import tensors
from inferbus.protocol.arrays import DTYPES, Array, datatype_of, encode_string, from_array
from inferbus.protocol.datatypes import to_config_type
from inferbus.system.errors import InferError
from triton_python_backend_utils import _dlpack, _gpu
from triton_python_backend_utils._config import TYPE_NUMBERS
from triton_python_backend_utils._errors import TritonModelException

_IMMUTABLE = (bytes, str, int, float, np.generic, type(None))


class Tensor:
    """As in Triton, strings and scattered elements are copied at once. Contiguous numbers are read when sent."""

    __slots__ = ("_array", "_name")

    def __init__(self, name: str, array: Array) -> None:
        if not isinstance(array, np.ndarray):
            if not isinstance(array, np.generic):
                raise TritonModelException(
                    f"tensor {name!r} was given a {type(array).__name__}; expected a NumPy array"
                )
            array = np.asarray(array)
        if array.dtype.kind in "OSUT":
            array = _frozen_strings(array)
        elif not array.flags.c_contiguous:
            array = array.copy()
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
        if (gpu := _dlpack.gpu_of(source)) is not None:
            return GpuTensor(name, _gpu.import_array(source, gpu))
        return cls(name, _dlpack.import_array(source))

    def __dlpack__(self, **_options: object) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CPU


class GpuTensor(Tensor):
    """It stays on its GPU until it is sent, in a response or to another model."""

    __slots__ = ("_held",)

    def __init__(self, name: str, held: Any) -> None:
        self._name = name
        self._held = held

    @property
    def _array(self) -> Array:  # type: ignore[override]
        return _gpu.download(self._held)

    def as_numpy(self) -> Array:
        raise TritonModelException(f"tensor {self._name!r} is stored in GPU memory; use to_dlpack")

    def shape(self) -> list[int]:
        return list(self._held.shape)

    def triton_dtype(self) -> int:
        for datatype, dtype in DTYPES.items():
            if dtype.name == _gpu.dtype_name(self._held):
                return TYPE_NUMBERS[to_config_type(datatype)]
        raise TritonModelException(f"tensor {self._name!r} is {self._held.dtype}; expected one of {', '.join(DTYPES)}")

    def is_cpu(self) -> bool:
        return False

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, **_options: object) -> Any:
        with _gpu.device_of(self._held):
            return self._held.__dlpack__(stream=-1)  # its contents are complete, so no stream need wait

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, device = self._held.__dlpack_device__()
        return int(kind), device


def wrapped(name: str, array: Array) -> Tensor:
    """Around an array that the server made for this tensor alone, and so need not copy."""
    tensor = object.__new__(Tensor)
    tensor._name, tensor._array = name, array
    return tensor


def received(name: str, array: Array, gpu: int | None) -> Tensor:
    """Another model's output, on the GPU that its caller prefers if it can be there."""
    if gpu is None or array.dtype == object or not _gpu.exists(gpu):
        return wrapped(name, array)
    return GpuTensor(name, _gpu.upload(array, gpu))


def snapshot(tensor: Tensor) -> Tensor:
    """A tensor that no later write to the model's array can change."""
    return wrapped(tensor._name, tensor._array.copy())


def _frozen_strings(array: Array) -> Array:
    frozen = array.copy()
    if array.dtype == object:
        elements = frozen.reshape(-1)
        if not all(issubclass(kind, _IMMUTABLE) for kind in set(map(type, elements.tolist()))):
            elements[:] = list(map(encode_string, elements))  # a bytearray or a list could itself be refilled
    return frozen


def serialize_byte_tensor(array: Array) -> bytes | None:
    """Give the protocol's bytes for an array of strings, and None for any other."""
    return bytes(from_array("", array).view()) if array.dtype.kind in "OSU" else None


def deserialize_bytes_tensor(encoded: bytes) -> Array:
    count = end = 0
    while end < len(encoded):
        count, end = count + 1, end + 4 + int.from_bytes(encoded[end : end + 4], "little")
    return np.array(tensors.split_strings(tensors.Tensor("", "BYTES", (count,), encoded)), object)
