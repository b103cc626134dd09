"""Arrays in a GPU's memory. PyTorch holds them for a model that has imported it, and CuPy for any other."""

import importlib
import sys
from typing import Any

import numpy as np

from inferbus.protocol.arrays import DTYPES, Array
from inferbus.system.errors import install_command
from triton_python_backend_utils._errors import TritonModelException


def import_array(source: Any, device: int) -> Any:
    """Waits for the work that fills the array, since it may be read later from any stream or thread."""
    if torch := _torch():
        with torch.cuda.device(device):  # PyTorch exports only from the current one
            tensor = torch.from_dlpack(source)
            torch.cuda.current_stream().synchronize()
        return tensor
    cupy = _cupy()
    array = cupy.from_dlpack(source)
    cupy.cuda.get_current_stream(device).synchronize()
    return array


def exists(device: int) -> bool:
    if torch := _torch():
        return bool(0 <= device < torch.cuda.device_count())
    try:
        return bool(0 <= device < _cupy().cuda.runtime.getDeviceCount())
    except (TritonModelException, RuntimeError):
        return False


def upload(array: Array, device: int) -> Any:
    if torch := _torch():
        if array.dtype == DTYPES["BF16"]:
            return torch.from_numpy(array.view("i2")).view(torch.bfloat16).to(f"cuda:{device}")
        return torch.from_numpy(array).to(f"cuda:{device}")
    cupy = _cupy()
    with cupy.cuda.Device(device):
        uploaded = cupy.asarray(array)
        cupy.cuda.get_current_stream().synchronize()
    return uploaded


def download(held: Any) -> Array:
    if not ((torch := _torch()) and isinstance(held, torch.Tensor)):
        with held.device:
            return np.asarray(held.get())
    if held.dtype == torch.bfloat16:
        return np.asarray(held.view(torch.int16).numpy(force=True)).view(DTYPES["BF16"])
    return np.asarray(held.numpy(force=True))


def device_of(held: Any) -> Any:
    """A context in which the array's GPU is the current one."""
    return torch.cuda.device(held.device) if (torch := _torch()) and isinstance(held, torch.Tensor) else held.device


def dtype_name(held: Any) -> str:
    """As NumPy spells it."""
    return str(held.dtype).removeprefix("torch.")


def _torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_available() else None


def _cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError:
        raise TritonModelException(
            f"a tensor on a GPU needs a model that imports PyTorch with CUDA, or CuPy; run: {install_command('cuda')}"
        ) from None
