"""Sends each value of X as a response of its own."""

import asyncio

import triton_python_backend_utils as pb_utils

GAP_S = 0.005


class TritonPythonModel:
    async def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        (request,) = requests
        sender = request.get_response_sender()
        for value in request.inputs()[0].as_numpy().reshape(-1, 1):
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", value)]))
            await asyncio.sleep(GAP_S)
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
