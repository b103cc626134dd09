"""Doubles X on the GPU with the library that its parameter names, itself or through another model."""

import importlib
import json

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        given = {key: value["string_value"] for key, value in json.loads(args["model_config"])["parameters"].items()}
        self.library, self.inner = importlib.import_module(given["library"]), given.get("inner")
        self.device = int(args["model_instance_device_id"])
        assert args["model_instance_kind"] == "GPU"

    def execute(self, requests):
        return list(map(self.answer, requests))

    def answer(self, request):
        x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
        on_gpu = self.library.asarray(x, **({"device": "cuda"} if self.library.__name__ == "torch" else {}))
        y = pb_utils.Tensor.from_dlpack("Y", (on_gpu * 2)[:, ::2])
        if self.inner:
            preferred = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_GPU, self.device)
            inputs = [pb_utils.Tensor.from_dlpack("X", y.to_dlpack())]
            call = pb_utils.InferenceRequest("", 0, inputs, ["Y"], self.inner, preferred_memory=preferred)
            (y,) = call.exec().output_tensors()
            y = pb_utils.Tensor.from_dlpack("Y", self.library.from_dlpack(y) * 10)
        assert not y.is_cpu() and y.__dlpack_device__() == (2, self.device) and y.shape()[0] == len(x)
        assert y.triton_dtype() == pb_utils.Tensor("", np.float32(0)).triton_dtype()
        try:
            y.as_numpy()
        except pb_utils.TritonModelException:
            return pb_utils.InferenceResponse([y])
        raise AssertionError("as_numpy must refuse a tensor on a GPU")
