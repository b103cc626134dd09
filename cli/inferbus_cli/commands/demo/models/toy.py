"""Counts a text's three-letter runs. It knows spelling, not meaning, and needs no download."""

import zlib
from typing import Any

import numpy as np

import triton_python_backend_utils as pb_utils

WIDTH = 384


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[pb_utils.InferenceResponse]:
        batches = [[embed(text) for text in request.inputs()[0].as_numpy().ravel()] for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("embedding", np.stack(rows))]) for rows in batches]


def embed(text: bytes) -> Any:
    padded = b"  " + text.lower() + b" "
    counts = np.bincount([zlib.crc32(padded[at : at + 3]) % WIDTH for at in range(len(padded) - 2)], minlength=WIDTH)
    return (counts / np.linalg.norm(counts)).astype(np.float32)
