"""For runtimes that take text where the protocol has bytes."""

import numpy as np

from inferbus.protocol.arrays import Array
from inferbus.system.errors import invalid, quoted


def decode_strings(name: str, array: Array) -> Array:
    try:
        return np.array([value.decode() for value in array.ravel()], object).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise invalid(f"input {quoted(name)} holds {quoted(error.object[:100])}; this model expects UTF-8") from None
