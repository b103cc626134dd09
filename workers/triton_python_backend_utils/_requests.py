"""Requests: those that a model gets, and those that it makes of other models."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from inferbus.protocol.arrays import Array
from inferbus.protocol.messages import Parameters, Request, checked_parameters
from inferbus.protocol.traces import Trace
from inferbus.system.errors import InferError
from triton_python_backend_utils import _host
from triton_python_backend_utils._errors import TritonModelException
from triton_python_backend_utils._responses import Forward, InferenceResponse, InferenceResponseSender, ResponseIterator
from triton_python_backend_utils._tensor import Tensor

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1

_new = object.__new__
_waiters = ThreadPoolExecutor(256, "bls")  # each sleeps until an answer comes; further calls are sent all the same


class PreferredMemory(NamedTuple):
    """Where the outputs of another model are wanted."""

    preferred_memory_type: int
    preferred_device_id: int = 0


class InferenceTrace:
    """Given to a call, it also says which request the call is for."""

    def __init__(self, traceparent: str = "", origin: tuple[int, Parameters | None] | None = None) -> None:
        self._traceparent = traceparent
        self._origin = origin

    def get_context(self, mode: str = "opentelemetry") -> str | None:
        """The headers that continue a request's trace, as JSON; None if it is not traced."""
        return json.dumps({"traceparent": self._traceparent}) if self._traceparent else None


class InferenceRequest:
    # Class attributes, so that the many requests which need none of them cost less.
    _is_cancelled: Callable[[], bool] = staticmethod(lambda: False)
    _forward: Forward | None = None
    _sender: InferenceResponseSender | None = None
    _gpu: int | None = None
    _traceparent = ""
    _origin: tuple[int, Parameters | None] | None = None
    _release_flags = TRITONSERVER_REQUEST_RELEASE_ALL
    _correlation_id: int | str = 0
    _version, _flags, _timeout = -1, 0, 0
    _parameters: dict[str, Any] | None = None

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
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        self._id = request_id
        self._correlation_id = correlation_id
        self._inputs = inputs
        self._outputs = requested_output_names
        self._model = model_name
        self._version = model_version
        self._flags = flags
        self._timeout = timeout
        self._parameters = parameters
        if trace is not None:
            self._traceparent, self._origin = trace._traceparent, trace._origin
        if preferred_memory and preferred_memory.preferred_memory_type == TRITONSERVER_MEMORY_GPU:
            self._gpu = preferred_memory.preferred_device_id

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def set_release_flags(self, flags: int) -> None:
        self._release_flags = flags

    def timeout(self) -> int:
        return self._timeout

    def trace(self) -> InferenceTrace:
        return InferenceTrace(self._traceparent, self._origin)

    def parameters(self) -> str:
        return json.dumps(self._parameters) if self._parameters else "{}"

    def requested_output_names(self) -> list[str]:
        return list(self._outputs)

    def get_response_sender(self) -> InferenceResponseSender:
        self._sender = self._sender or InferenceResponseSender(self._is_cancelled, self._forward, self._origin)
        return self._sender

    def is_cancelled(self) -> bool:
        return self._is_cancelled()

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        responses = self._send(decoupled)
        return responses if decoupled else next(responses)

    def async_exec(self, decoupled: bool = False) -> Coroutine[Any, Any, InferenceResponse | ResponseIterator]:
        responses = self._send(decoupled)

        async def wait() -> InferenceResponse | ResponseIterator:
            return responses if decoupled else await asyncio.wrap_future(_waiters.submit(responses.__next__))

        return wait()

    def _send(self, decoupled: bool) -> ResponseIterator:
        server, parameters = _host.the_server("calling another model"), dict(self._parameters or {})
        if self._correlation_id:
            parameters |= {
                "sequence_id": self._correlation_id
                if isinstance(self._correlation_id, str)
                else int(self._correlation_id),
                "sequence_start": bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START),
                "sequence_end": bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END),
            }
        if self._timeout:
            parameters["timeout"] = int(self._timeout)
        version = None if int(self._version) < 0 else int(self._version)
        request = Request(str(self._model), [], version, tuple(map(str, self._outputs)), str(self._id))
        if self._traceparent:
            request.trace = Trace.read(str(self._traceparent))
        try:
            request.parameters, request.streamed = checked_parameters(parameters), bool(decoupled)
            inputs = {str(tensor._name): tensor._array for tensor in self._inputs}
            named = dict([self._origin] if self._origin else [])
            return ResponseIterator(server.infer(request, inputs, named), self._gpu)
        except InferError as error:
            raise TritonModelException(error.message) from None


def incoming(request_id: str, arrays: dict[str, Array], outputs: Sequence[str], model: str) -> InferenceRequest:
    """A request for `execute`, around arrays that the server made for it alone. The constructors would cost more."""
    tensors = []
    for name in arrays:
        tensors.append(tensor := _new(Tensor))
        tensor._name, tensor._array = name, arrays[name]
    request = _new(InferenceRequest)
    request._id, request._inputs, request._outputs, request._model = request_id, tensors, outputs, model
    return request


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request._inputs:
        if tensor._name == name:
            return tensor
    return None
