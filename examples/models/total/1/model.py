import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        totals = [request.inputs()[0].as_numpy().sum(axis=1, keepdims=True) for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("total", total)]) for total in totals]
