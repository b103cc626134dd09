"""Requests for any model, and whether two answers to one are the same."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from inferbus.protocol.arrays import Array, from_array
from inferbus.protocol.tensors import Tensor
from inferbus.samples.requests import Config, made_up_samples, read_samples
from inferbus_loadtest.perf.target import Outputs
from inferbus_loadtest.perf.traffic import MAX_SAMPLES


def sample_requests(config: Config, size: int, paths: Sequence[Path] = ()) -> list[list[Tensor]]:
    """From the files. With none they are made up, and a dimension that the config leaves open has this size."""
    sized = [tensor | {"dims": [size if each < 0 else each for each in tensor["dims"]]} for tensor in config["input"]]
    samples = read_samples(paths, config, MAX_SAMPLES) if paths else made_up_samples(config | {"input": sized}, {})
    return [[from_array(name, array) for name, array in sample.inputs.items()] for sample in samples]


def agree(got: Outputs, expected: Outputs, tolerance: float) -> bool:
    return got.keys() == expected.keys() and all(_alike(got[name], expected[name], tolerance) for name in got)


def _alike(got: Array, expected: Array, tolerance: float) -> bool:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    if got.dtype.kind in "biuO":
        return np.array_equal(got, expected)
    return np.allclose(got.astype(float), expected.astype(float), tolerance, tolerance, equal_nan=True)
