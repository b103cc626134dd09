"""Tensors that a configuration describes: zeros, random numbers, or the contents of a file."""

import math
from pathlib import Path

import numpy as np

from inferbus.protocol.arrays import DTYPES
from inferbus.protocol.datatypes import DATATYPES
from inferbus.protocol.tensors import Shape, Tensor, split_strings
from inferbus.system.errors import InferError, LoadError
from inferbus_workers.backends.files import find_file

MAX_BYTES = 2**32


def zeros(name: str, datatype: str, shape: Shape) -> Tensor:
    """For strings, these are empty ones."""
    size = math.prod(shape) * (DATATYPES[datatype].item_bytes or 4)
    if size > MAX_BYTES:
        raise LoadError(f"tensor {name!r} would have {size} bytes; the limit is {MAX_BYTES}")
    return Tensor(name, datatype, shape, bytes(size))


def random(name: str, datatype: str, shape: Shape) -> Tensor:
    tensor = zeros(name, datatype, shape)
    if datatype != "BYTES":
        generator, dtype = np.random.default_rng(0), DTYPES[datatype]
        # Small whole numbers, because they are often indexes into a table.
        values = generator.integers(0, 2, shape) if dtype.kind in "biu" else generator.random(shape, np.float32)
        tensor.data = values.astype(dtype).tobytes()
    return tensor


def from_file(name: str, datatype: str, shape: Shape, folder: Path, filename: str) -> Tensor:
    path, tensor = find_file(folder, filename) or folder / filename, zeros(name, datatype, shape)
    needed = len(tensor.data)
    try:
        with path.open("rb") as file:
            tensor.data = file.read(min(path.stat().st_size, MAX_BYTES) if datatype == "BYTES" else needed)
        if datatype == "BYTES":
            split_strings(tensor)
    except (OSError, InferError) as error:
        raise LoadError(f"{path}: {getattr(error, 'strerror', error)}") from None
    if len(tensor.data) < needed:
        raise LoadError(f"{path} has {len(tensor.data)} bytes; {datatype} of shape {list(shape)} needs {needed}")
    return tensor
