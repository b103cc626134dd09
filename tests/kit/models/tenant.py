"""The puppet on a pretended GPU, where it takes `mib` and has room for batches of `room` rows."""

import json
import os
from pathlib import Path

import numpy as np
import puppet

import triton_python_backend_utils as pb_utils


class TritonPythonModel(puppet.TritonPythonModel):
    def initialize(self, args):
        super().initialize(args)
        given = {key: value["string_value"] for key, value in json.loads(args["model_config"])["parameters"].items()}
        self.room = int(given.get("room", 1000))
        self.gpu = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else -1
        if self.gpu >= 0:
            allocate(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[self.gpu], int(given.get("mib", 0)) * 2**20)

    def execute(self, requests):
        if sum(len(request.inputs()[0].as_numpy()) for request in requests) > self.room:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return super().execute(requests)

    def answer(self, request, orders, batch_size):
        response = super().answer(request, orders, batch_size)
        if orders.get("do") == "stray":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if orders.get("do") == "name gpu":
            y = np.full_like(request.inputs()[0].as_numpy(), self.gpu)
            return pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)])
        return response


def allocate(uuid, size):
    import pynvml

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    (handle,) = (each for each in handles if pynvml.nvmlDeviceGetUUID(each) == uuid)
    if size > pynvml.nvmlDeviceGetMemoryInfo(handle).free:
        raise RuntimeError(f"CUDA out of memory. Tried to allocate {size} bytes")
    Path(os.environ["FAKE_NVML"], f"{uuid}.{os.getpid()}.{size}").touch()
