"""Y is twice X."""

import json
import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        self._sleep_s = float(parameters.get("sleep_s", {}).get("string_value", 0))

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        time.sleep(self._sleep_s)
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("Y", each.inputs()[0].as_numpy() * 2)]) for each in requests
        ]
