"""DLPack through NumPy, which does all of it but BF16. That travels as 16-bit integers, relabelled in the capsule."""

import ctypes
from typing import Any

import numpy as np

from inferbus.protocol.arrays import DTYPES, Array
from triton_python_backend_utils._errors import TritonModelException

CPU = (1, 0)

_CUDA = 2  # DLDeviceType
_UINT, _BFLOAT = 1, 4  # DLDataTypeCode


class _TensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Capsule:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_options: object) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU


def gpu_of(source: Any) -> int | None:
    device = source.__dlpack_device__() if hasattr(source, "__dlpack_device__") else _head(source).device
    return int(device[1]) if device[0] == _CUDA else None


def export_array(array: Array) -> Any:
    if array.dtype.kind in "OSU":
        raise TritonModelException("DLPack cannot carry strings; use as_numpy")
    if not array.flags.writeable:  # this version of DLPack cannot say read-only
        array = array.copy()
    if array.dtype != DTYPES["BF16"]:
        return array.__dlpack__()
    capsule = array.view(np.uint16).__dlpack__()
    _head(capsule).type_code = _BFLOAT
    return capsule


def import_array(source: Any) -> Array:
    capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
    head = _head(capsule)
    is_bfloat = head.type_code == _BFLOAT
    if is_bfloat:
        head.type_code = _UINT
    try:
        array: Array = np.from_dlpack(_Capsule(capsule))
    except (BufferError, RuntimeError) as error:
        raise TritonModelException(
            f"cannot read this DLPack tensor; it must be in CPU or CUDA memory: {error}"
        ) from None
    return array.view(DTYPES["BF16"]) if is_bfloat else array


def _head(capsule: Any) -> _TensorHead:
    try:
        return _TensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
    except ValueError:
        raise TritonModelException("expected a DLPack capsule that has not been used") from None
