"""Responses: those that a model gives, and those that it gets from other models."""

import json
from collections.abc import Callable, Iterable
from typing import Self

from inferbus.protocol.messages import Parameters, checked_parameters
from inferbus.system.errors import InferError
from triton_python_backend_utils._errors import TritonError, TritonModelException
from triton_python_backend_utils._host import Call
from triton_python_backend_utils._tensor import Tensor, received, snapshot

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


class InferenceResponse:
    __slots__ = ("_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = None,
        error: TritonError | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        self._tensors = list(output_tensors or ())
        for tensor in self._tensors:
            if not isinstance(tensor, Tensor):
                raise TritonModelException(f"output_tensors holds a {type(tensor).__name__}; expected Tensor objects")
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._parameters = None if parameters is None else _sendable(parameters)

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters or {})


Forward = Callable[[InferenceResponse | None, bool], None]


class InferenceResponseSender:
    """Without somewhere to forward them, it keeps what is sent in `responses`, where a unit test can look."""

    __slots__ = ("_closed", "_forward", "_origin", "is_cancelled", "responses")

    def __init__(self, is_cancelled: Callable[[], bool], forward: Forward | None, origin: object = None) -> None:
        self._origin = origin
        self.is_cancelled = is_cancelled
        self.responses: list[InferenceResponse] = []
        self._forward = forward
        self._closed = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        final = flags == TRITONSERVER_RESPONSE_COMPLETE_FINAL
        if self._closed:
            raise TritonModelException("this request has had its final response; nothing more can be sent")
        if not (isinstance(response, InferenceResponse) or (response is None and final)):
            raise TritonModelException("send takes an InferenceResponse, the final flag, or both")
        self._closed = final
        if self._forward is not None:
            self._forward(response, final)
        elif response is not None:
            # It leaves only after `execute`, by when the model may have refilled its arrays.
            response._tensors = list(map(snapshot, response._tensors))
            self.responses.append(response)


class ResponseIterator:
    """The last response of a decoupled model may have no tensors."""

    def __init__(self, call: Call, gpu: int | None = None) -> None:
        self._gpu = gpu
        self._call: Call | None = call

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> InferenceResponse:
        if self._call is None:
            raise StopIteration
        outputs, error, final, parameters = self._call.next()
        if final:
            self._call = None
        tensors = [received(name, array, self._gpu) for name, array in outputs.items()]
        return InferenceResponse(tensors, TritonError(error.message, error.code) if error else None, parameters)

    def cancel(self) -> None:
        call, self._call = self._call, None
        if call is not None:
            call.cancel()


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response._tensors if tensor._name == name), None)


def _sendable(parameters: Parameters) -> Parameters:
    """A copy in plain types: msgpack takes neither NumPy's strings nor half of a surrogate pair."""
    try:
        plain: Parameters = json.loads(json.dumps(checked_parameters(parameters), ensure_ascii=False).encode())
    except (InferError, UnicodeEncodeError) as error:
        raise TritonModelException(f"cannot send the response's parameters: {error}") from None
    return plain
