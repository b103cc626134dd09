"""Sleeps as a GPU would: a fixed time for a batch, and more for each row. Y is twice X."""

from __future__ import annotations  # Triton adds its classes to pb_utils only after this import

import contextlib
import fcntl
import json
import os
import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        given = {key: value["string_value"] for key, value in json.loads(args["model_config"])["parameters"].items()}
        slowdown = float(os.environ.get("SIMULATED_SLOWDOWN", 1))
        self._batch_s, self._row_s = (slowdown * float(given[key]) / 1000 for key in ("batch_ms", "row_ms"))
        self._device = given["device"]

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        with contextlib.ExitStack() as stack:
            if self._device:
                fcntl.flock(stack.enter_context(open(self._device, "a")), fcntl.LOCK_EX)
            time.sleep(self._batch_s + self._row_s * sum(map(len, inputs)))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x * 2)]) for x in inputs]
