"""Waits at a gate, and then gives what the model named echo does."""

import json
from pathlib import Path

from puppet import wait_at

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        if gate := json.loads(request.parameters()).get("gate"):
            wait_at(Path(gate), request)
        return [pb_utils.InferenceRequest(model_name="echo", inputs=request.inputs()).exec()]
