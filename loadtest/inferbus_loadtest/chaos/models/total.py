"""Y is the sum of a sequence's X so far. A request that is lost, repeated or out of order makes it wrong."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        self._totals: dict[object, int] = {}

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        return list(map(self._add, requests))

    def _add(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        sequence, before = request.correlation_id(), self._totals.pop(request.correlation_id(), 0)
        total = request.inputs()[0].as_numpy() + (
            0 if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START else before
        )
        if not request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            self._totals[sequence] = int(total.item())
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", total)])
