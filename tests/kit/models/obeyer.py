"""Adds one to each value, and obeys a request id such as "NAME refuse". B says whether it came in a group."""

import json
import os
import time
from pathlib import Path

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.name, self.folder = args["model_name"], Path(args["model_repository"])
        self.most_rows = json.loads(args["model_config"])["max_batch_size"]

    def execute(self, requests):
        if sum(len(pb_utils.get_input_tensor_by_name(each, "X").as_numpy()) for each in requests) > self.most_rows:
            (self.folder / "overfull").touch()
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
        seen = np.array([[isinstance(x.base, np.ndarray)]])  # a group's inputs are views of one array
        y, parts = x + 1, request.request_id().split()
        match parts[1:] if parts[:1] == [self.name] else None:
            case ["refuse"]:
                return pb_utils.InferenceResponse(error=pb_utils.TritonError("told to refuse"))
            case ["raise"]:
                raise ValueError("told to raise")
            case ["crash"]:
                os._exit(1)
            case ["grow"]:
                y = np.concatenate([y, y], axis=1)
            case ["crop"]:
                y, seen = np.repeat(y, 64, axis=0), np.repeat(seen, 64, axis=0)
            case ["swell"]:
                y = np.resize(y, (1, 40_000))
            case ["wait"]:
                (self.folder / "waiting").touch()
                while not request.is_cancelled():
                    time.sleep(0.005)
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", y), pb_utils.Tensor("B", seen)])
