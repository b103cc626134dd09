"""Gives each input back, as the output of the same name with _out after it."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        batches = [[pb_utils.Tensor(f"{t.name()}_out", t.as_numpy()) for t in request.inputs()] for request in requests]
        return list(map(pb_utils.InferenceResponse, batches))
