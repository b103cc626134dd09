"""An iterative sequence. Each pass sends one Y, from X down to 1, with the size of its batch as a parameter."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.left = {}

    def execute(self, requests):
        for request in requests:
            key = request.correlation_id()
            if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self.left[key] = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
            y = self.left.pop(key)
            last = y.item() == 1
            response = pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)], parameters={"batch": len(requests)})
            request.get_response_sender().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if last else 0)
            if not last:
                self.left[key] = y - 1
                request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
