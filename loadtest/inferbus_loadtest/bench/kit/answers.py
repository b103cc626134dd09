"""Whether two servers gave the same answer."""

import numpy as np

from inferbus.arrays import Array
from inferbus_loadtest.perf.target import Outputs


def agree(got: Outputs, expected: Outputs, tolerance: float) -> bool:
    return got.keys() == expected.keys() and all(_alike(got[name], expected[name], tolerance) for name in got)


def _alike(got: Array, expected: Array, tolerance: float) -> bool:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    if got.dtype.kind in "biuO":
        return np.array_equal(got, expected)
    return np.allclose(got.astype(float), expected.astype(float), tolerance, tolerance, equal_nan=True)
