"""Does next to nothing, so that the server is what is measured. Y is X, or every so many of its values."""

from __future__ import annotations  # Triton adds its classes to pb_utils only after this import

import json

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._stride = int(json.loads(args["model_config"])["parameters"]["stride"]["string_value"])

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        arrays = [request.inputs()[0].as_numpy() for request in requests]
        if self._stride > 1:
            arrays = [x[:, :: self._stride].copy() for x in arrays]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)]) for y in arrays]
