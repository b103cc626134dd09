"""Averages a text's token vectors into one, of length 1."""

from typing import Any

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[pb_utils.InferenceResponse]:
        return [self.pool({tensor.name(): tensor.as_numpy() for tensor in request.inputs()}) for request in requests]

    def pool(self, inputs: dict[str, Any]) -> pb_utils.InferenceResponse:
        sums = (inputs["states"] * inputs["mask"][..., None]).sum(axis=1)
        embedding = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return pb_utils.InferenceResponse([pb_utils.Tensor("embedding", embedding.astype(np.float32))])
