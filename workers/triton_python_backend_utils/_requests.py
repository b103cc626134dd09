"""Requests and responses."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from triton_python_backend_utils._errors import TritonError, TritonModelException
from triton_python_backend_utils._tensor import Tensor

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


class InferenceResponse:
    __slots__ = ("_error", "_tensors")

    def __init__(self, output_tensors: Iterable[Tensor] | None = None, error: TritonError | None = None) -> None:
        self._tensors = list(output_tensors or ())
        for tensor in self._tensors:
            if not isinstance(tensor, Tensor):
                raise TritonModelException(f"output_tensors holds a {type(tensor).__name__}; expected Tensor objects")
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error


class ResponseSender:
    """Lets a model answer a request from within `execute`, instead of returning the response."""

    __slots__ = ("_response", "is_cancelled")

    def __init__(self, is_cancelled: Callable[[], bool]) -> None:
        self.is_cancelled = is_cancelled
        self._response: InferenceResponse | None = None

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if response is None:
            return
        if self._response is not None:
            raise TritonModelException("a model that is not decoupled may send only one response to a request")
        self._response = response


class InferenceRequest:
    __slots__ = (
        "_correlation_id",
        "_flags",
        "_id",
        "_inputs",
        "_is_cancelled",
        "_outputs",
        "_parameters",
        "_sender",
        "_timeout",
    )

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] = (),
        requested_output_names: Sequence[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        self._id = request_id
        self._correlation_id = correlation_id
        self._inputs = inputs
        self._outputs = requested_output_names
        self._flags = flags
        self._timeout = timeout
        self._parameters = parameters
        self._is_cancelled: Callable[[], bool] | None = None  # set by the backend
        self._sender: ResponseSender | None = None

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return json.dumps(self._parameters) if self._parameters else "{}"

    def requested_output_names(self) -> list[str]:
        return list(self._outputs)

    def get_response_sender(self) -> ResponseSender:
        if self._is_cancelled is None:
            raise TritonModelException("only a request that the server made has a response sender")
        self._sender = self._sender or ResponseSender(self._is_cancelled)
        return self._sender

    def is_cancelled(self) -> bool:
        return self._is_cancelled is not None and self._is_cancelled()

    def exec(self, decoupled: bool = False) -> None:
        raise TritonModelException("this release cannot call one model from another (BLS); use an ensemble")

    async_exec = exec


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _named(inference_request._inputs, name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _named(inference_response._tensors, name)


def _named(tensors: Iterable[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor._name == name:
            return tensor
    return None
