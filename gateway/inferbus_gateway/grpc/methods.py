"""The methods of inference.GRPCInferenceService, and gRPC's health check."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial

from google.protobuf import json_format

from inferbus.messages import Reply
from inferbus.protos import Message, service_pb2
from inferbus.tasks import spawn
from inferbus.tensors import Buffer
from inferbus_gateway.context import Context, forward_headers
from inferbus_gateway.grpc.codec import decode_request, fill_response, parse_message
from inferbus_gateway.grpc.control import Control, refuse_cuda_region
from inferbus_gateway.grpc.frames import Headers
from inferbus_gateway.grpc.protocol import GrpcCall, Method
from inferbus_gateway.grpc.streams import InferStream
from inferbus_gateway.grpc.transport import Receiver, Stream
from inferbus_gateway.service import Json, Service
from inferbus_gateway.trust import Peer

_Describe = Callable[[Message, Peer], Json | Awaitable[Json | None] | None]

_SERVICE = "/inference.GRPCInferenceService/"
_STREAM_PATH = f"{_SERVICE}ModelStreamInfer".encode()
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"  # a whole grpc.health.v1.HealthCheckResponse


class GrpcMethods:
    def __init__(self, service: Service, context: Context) -> None:
        self._service = service
        self._context = context
        control = Control(service)
        descriptions: dict[str, _Describe] = {
            "ServerLive": lambda *_: {"live": True},
            "ServerReady": lambda *_: {"ready": service.is_ready()},
            "ServerMetadata": lambda *_: service.server_metadata(),
            "ModelReady": lambda asked, _: {"ready": service.is_model_ready(asked.name, asked.version)},
            "ModelMetadata": lambda asked, _: service.model_metadata(asked.name, asked.version),
            "ModelConfig": lambda asked, _: {"config": service.model_config(asked.name, asked.version)},
            "ModelStatistics": lambda asked, _: service.model_statistics(asked.name, asked.version),
            "RepositoryIndex": lambda asked, _: {"models": service.repository_index(asked.ready)},
            "RepositoryModelLoad": control.load,
            "RepositoryModelUnload": control.unload,
            "LogSettings": control.log_settings,
            "TraceSetting": control.trace_settings,
            "SystemSharedMemoryStatus": control.region_status,
            "SystemSharedMemoryRegister": control.register_region,
            "SystemSharedMemoryUnregister": control.unregister_region,
            "CudaSharedMemoryStatus": refuse_cuda_region,
            "CudaSharedMemoryRegister": refuse_cuda_region,
            "CudaSharedMemoryUnregister": lambda *_: None,
        }
        methods: dict[str, Method] = {f"{_SERVICE}ModelInfer": self._infer, "/grpc.health.v1.Health/Check": self._check}
        methods |= {_SERVICE + name: partial(_start_describing, name, each) for name, each in descriptions.items()}
        self._by_path = {path.encode(): method for path, method in methods.items()}

    def accept(self, stream: Stream, headers: Headers) -> Receiver:
        path = headers.get(b":path", b"")
        if path == _STREAM_PATH:
            return InferStream(self._context, self._service, stream, headers)
        return GrpcCall(self._context, self._by_path.get(path), stream, headers)

    def _infer(self, call: GrpcCall, data: Buffer) -> None:
        request, wishes = decode_request(parse_message(service_pb2.ModelInferRequest, data), call.timeout_s)
        if self._context.grpc_forwards:
            forward_headers(self._context.grpc_forwards, call.headers, request)
        answer = partial(_answer_inference, call, request.model, request.id)
        call.on_abandon = self._service.infer(request, wishes, call, answer).cancel

    def _check(self, call: GrpcCall, _: Buffer) -> None:
        call.respond(_SERVING if self._service.is_ready() else _NOT_SERVING)


def _answer_inference(call: GrpcCall, model: str, request_id: str, reply: Reply) -> None:
    if reply.error is not None:
        call.fail(reply.error)
        return
    try:
        fill_response(message := service_pb2.ModelInferResponse(), model, request_id, reply)
        call.respond(message.SerializeToString())
    except Exception as error:
        call.fail(error)


def _start_describing(name: str, describe: _Describe, call: GrpcCall, data: Buffer) -> None:
    asked = parse_message(getattr(service_pb2, f"{name}Request"), data)

    async def answer() -> None:
        try:
            fields = describe(asked, call)
            response = getattr(service_pb2, f"{name}Response")()
            json_format.ParseDict((await fields if inspect.isawaitable(fields) else fields) or {}, response)
            call.respond(response.SerializeToString())
        except Exception as error:
            call.fail(error)

    spawn(answer())
