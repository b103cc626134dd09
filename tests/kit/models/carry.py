"""Implicit state: Y and the next state are the last state plus X. If decoupled, it answers after `execute` returns."""

import json
import threading
from pathlib import Path

from puppet import wait_at

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.decoupled = pb_utils.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))

    def execute(self, requests):
        for request in requests:
            if self.decoupled:
                threading.Thread(target=answer, args=(request,), daemon=True).start()
            else:
                answer(request)


def answer(request):
    orders, total = json.loads(request.parameters()), sum(tensor.as_numpy() for tensor in request.inputs())
    if "gate" in orders:
        wait_at(Path(orders["gate"]), request)
    outputs = [pb_utils.Tensor("Y", total), pb_utils.Tensor("NEXT", total)]
    response = pb_utils.InferenceResponse(outputs, "told to refuse" if orders.get("do") == "refuse" else None)
    request.get_response_sender().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
