"""Gives Y = X * factor + version - 1, unless a request's parameters tell it to do something else."""

import json
import os
import time
from pathlib import Path

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.factor = float(parameters.get("factor", {}).get("string_value", 1))
        self.offset = int(args["model_version"]) - 1
        self.kept = None
        self.runs = 0

    def execute(self, requests):
        return [self.answer(request, json.loads(request.parameters()), len(requests)) for request in requests]

    def answer(self, request, orders, batch_size):
        x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
        if "gate" in orders:
            wait_at(Path(orders["gate"]), request)
        y = x * self.factor + self.offset
        self.runs += 1
        match orders.get("do"):
            case "raise":
                raise ValueError("told to raise")
            case "exit":
                os._exit(3)
            case "refuse":
                error = pb_utils.TritonError("told to refuse", pb_utils.TritonError.INVALID_ARG)
                return pb_utils.InferenceResponse(error=error)
            case "mistype":
                y = y.astype(np.int8)
            case "swell":
                y = np.zeros((1, 2**23), np.float32)  # 32 MiB
            case "count batch":
                y = np.full_like(x, batch_size)
            case "count runs":
                y = np.full_like(x, self.runs)
            case "name process":
                y = np.full_like(x, os.getpid())
            case "sum":
                y = np.full_like(x, x.sum())
            case "return parameters":
                return pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)], parameters=orders)
            case "scribble":
                x[...] = -1
            case "keep":
                self.kept = x
            case "recall":
                y = self.kept
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)])


def wait_at(gate, request):
    gate.with_suffix(".entered").touch()
    while not gate.exists():
        if request.is_cancelled():
            gate.with_suffix(".cancelled").touch()
            return
        time.sleep(0.005)
