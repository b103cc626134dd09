"""Decoupled. Sends Y = X, X + 1 and so on, `count` times, from a thread. A gate or a mishap comes after the first."""

import json
import os
import threading
from pathlib import Path

from puppet import wait_at

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            threading.Thread(target=stream, args=(request, json.loads(request.parameters())), daemon=True).start()


def stream(request, orders):
    x, sender = pb_utils.get_input_tensor_by_name(request, "X").as_numpy(), request.get_response_sender()
    for index in range(orders.get("count", 2)):
        parameters = {"index": index} if orders.get("numbered") else None
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", x + index)], parameters=parameters))
        if index:
            continue
        if "gate" in orders:
            wait_at(Path(orders["gate"]), request)
        if orders.get("then") == "fail":
            sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("told to fail")))
        elif orders.get("then") == "exit":
            os._exit(3)
    if orders.get("then") != "forget":
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
