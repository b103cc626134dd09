"""Calls `echo` for each request as a Triton model would, passing its trace on, and answers with the trace's context."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return list(map(answer, requests))


def answer(request):
    call = pb_utils.InferenceRequest(model_name="echo", inputs=request.inputs(), trace=request.trace())
    seen = {"context": request.trace().get_context() or "", "parameters": request.parameters()}
    return pb_utils.InferenceResponse(call.exec().output_tensors(), parameters=seen)
