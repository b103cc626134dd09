"""A small network, and its answers. Its convolution and its product make a GPU use cuDNN and cuBLAS."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from inferbus.protocol.arrays import Array

INPUT, OUTPUT = "x", "y"
DIMS, CLASSES = [3, 8, 8], 10

_random = np.random.default_rng(0)
FILTERS = _random.standard_normal((4, 3, 3, 3), np.float32)
MATRIX = _random.standard_normal((4 * 6 * 6, CLASSES), np.float32)
IMAGES = _random.standard_normal((2, *DIMS), np.float32)


def answer(images: Array) -> Array:
    features = np.einsum("nchwij,ocij->nohw", sliding_window_view(images, (3, 3), (2, 3)), FILTERS)
    scores: Array = np.maximum(features, 0).reshape(len(images), -1) @ MATRIX
    return scores
