import json

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.factor = float(json.loads(args["model_config"])["parameters"]["factor"]["string_value"])

    def execute(self, requests):
        batches = [pb_utils.get_input_tensor_by_name(request, "values").as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("scaled", values * self.factor)]) for values in batches]
