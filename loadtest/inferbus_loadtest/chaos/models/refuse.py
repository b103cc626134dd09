"""Y is minus X. If X begins below zero it fails, once a branch beside it has had time to start."""

import time

import triton_python_backend_utils as pb_utils

HEAD_START_S = 0.01


class TritonPythonModel:
    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        (request,) = requests
        if (x := request.inputs()[0].as_numpy())[0] >= 0:
            return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", -x)])]
        time.sleep(HEAD_START_S)
        error = pb_utils.TritonError("refused on purpose", pb_utils.TritonError.INVALID_ARG)
        return [pb_utils.InferenceResponse(error=error)]
