"""Y is X, plus the number of values that have ever changed in the inputs that it holds. So that must stay 0."""

import json
import time
from collections import deque

import numpy as np

import triton_python_backend_utils as pb_utils
from inferbus.protocol.arrays import Array

KEPT = 4


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        self._sleep_s = float(parameters.get("sleep_s", {}).get("string_value", 0))
        # One that sleeps keeps nothing, so that only its lateness is tried.
        self._kept = deque[tuple[Array, Array]](maxlen=0 if self._sleep_s else KEPT)
        self._changed = 0

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        for request in requests:
            x = request.inputs()[0].as_numpy()
            held = [(x, x.copy()), *self._kept]
            time.sleep(self._sleep_s)
            self._changed += sum(int(np.count_nonzero(now != before)) for now, before in held)
            self._kept.append(held[0])
            response = pb_utils.InferenceResponse([pb_utils.Tensor("Y", x + self._changed)])
            request.get_response_sender().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
