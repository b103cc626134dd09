"""Calls the model that `target` names, in the way that `how` says, and joins the answers. It writes its own config."""

import asyncio
import json

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "X", "data_type": "TYPE_FP32", "dims": [-1]})
        config.add_output({"name": "Y", "data_type": "TYPE_FP32", "dims": [-1]})
        config.set_max_batch_size(8)
        return config

    async def execute(self, requests):
        return [await answer(request, json.loads(request.parameters())) for request in requests]


async def answer(request, orders):
    x = pb_utils.Tensor.from_dlpack("X", pb_utils.get_input_tensor_by_name(request, "X"))
    call = pb_utils.InferenceRequest(model_name=orders.pop("target"), inputs=[x], parameters=orders)
    match orders.get("how"):
        case "gather":
            responses = await asyncio.gather(*(call.async_exec() for _ in range(4)))
        case "stream":
            responses = list(call.exec(decoupled=True))
        case "async stream":
            responses = list(await call.async_exec(decoupled=True))
        case "first of stream":
            responses = [next(call.exec(decoupled=True))]
        case _:
            responses = [call.exec()]
    if errors := [response.error() for response in responses if response.has_error()]:
        return pb_utils.InferenceResponse(error=errors[0])
    y = np.hstack([np.from_dlpack(tensor) for response in responses for tensor in response.output_tensors()])
    return pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)], parameters=json.loads(responses[0].parameters()))
