"""Decoupled. Sends `count` copies of X as fast as it may, and keeps in a file how many it has sent."""

import json
import threading
from pathlib import Path

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            orders = json.loads(request.parameters())
            if orders.get("inline"):
                pour(request, orders)
            else:
                threading.Thread(target=pour, args=(request, orders), daemon=True).start()


def pour(request, orders):
    x, sender = pb_utils.get_input_tensor_by_name(request, "X").as_numpy(), request.get_response_sender()
    with Path(orders.get("tally", "/dev/null")).open("wb", buffering=0) as tally:
        for index in range(orders["count"]):
            if request.is_cancelled():
                tally.write(b"!")
                break
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", x + index)]))
            tally.write(b".")
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
