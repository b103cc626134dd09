"""The methods of inference.GRPCInferenceService, and gRPC's health check."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from google.protobuf import json_format

from inferbus.protocol.messages import Reply, Request
from inferbus.protocol.protos import Message, service_pb2
from inferbus.system.errors import InferError
from inferbus.system.tasks import spawn
from inferbus_gateway.access import identity as may
from inferbus_gateway.access.identity import ANYONE, Peer, Permission
from inferbus_gateway.core.context import Context, body_too_large, forward_headers
from inferbus_gateway.core.io_options import IoOptions
from inferbus_gateway.core.large_bodies import Body, LargeBodyReader, spawn_for
from inferbus_gateway.core.registrations import CUDA, SYSTEM
from inferbus_gateway.core.service import Service
from inferbus_gateway.grpc.codec import fill_response, parse_message, read_quickly, read_slowly
from inferbus_gateway.grpc.control import Control, read_load
from inferbus_gateway.grpc.frames import Headers
from inferbus_gateway.grpc.protocol import BaseCall, GrpcCall, Method
from inferbus_gateway.grpc.session import Receiver, Stream
from inferbus_gateway.grpc.streams import InferStream

_Fields = Mapping[str, object] | None
_Describe = Callable[[Message, Peer], _Fields | Awaitable[_Fields]]

_SERVICE = "/inference.GRPCInferenceService/"
_STREAM_PATH = f"{_SERVICE}ModelStreamInfer".encode()
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"  # a whole grpc.health.v1.HealthCheckResponse


class GrpcMethods:
    def __init__(self, service: Service, context: Context) -> None:
        self._service = service
        self._context = context
        self._admit = context.grpc_guard.admit
        self.methods: dict[bytes, tuple[Permission, Method | None]] = {
            f"{_SERVICE}ModelInfer".encode(): (may.INFER, self._infer),
            _STREAM_PATH: (may.INFER, None),
            f"{_SERVICE}RepositoryModelLoad".encode(): (may.LOAD, self._load),
            b"/grpc.health.v1.Health/Check": (may.PROBE, self._check),
        }
        for name, (permission, describe) in _descriptions(service).items():
            self.methods[f"{_SERVICE}{name}".encode()] = permission, partial(self._describe, name, permission, describe)

    def accept(self, stream: Stream, headers: Headers) -> Receiver:
        path = headers.get(b":path", b"")
        permission, method = self.methods.get(path, (may.PROBE, None))
        call = GrpcCall(self._context, method, stream, headers)
        try:
            self._admit(call, headers, permission)
        except InferError as error:  # before its body can fill any memory
            self._service.auditor.note_refusal(call, permission, "", error)
            call.fail(error)
            return call
        return (
            InferStream(self._context, self._service, stream, headers, call.identity) if path == _STREAM_PATH else call
        )

    def _infer(self, call: GrpcCall, compressed: bool, body: Body) -> None:
        self._admit(call, call.headers, may.INFER)  # again, since a body may follow its headers at any time
        if decoded := read_quickly(call, compressed, body, self._screen):
            self._submit(call, *decoded)
        else:
            call.go_on(self._infer_slowly(call, compressed, body))

    async def _infer_slowly(self, call: GrpcCall, compressed: bool, body: Body) -> None:
        self._submit(call, *await read_slowly(self._context, self._service, call, compressed, body, self._screen))

    def _screen(self, call: BaseCall, message: Message) -> None:
        if call.identity is not ANYONE:
            self._service.tenancy.screen_message(call.identity, message.model_name)

    def _submit(self, call: GrpcCall, request: Request, io_options: IoOptions) -> None:
        if self._context.grpc_forwards:
            forward_headers(self._context.grpc_forwards, call.headers, request, call)
        answer = partial(_answer_inference, call, request.model, request.id)
        call.on_abandon = self._service.infer(request, io_options, call, answer).cancel

    def _load(self, call: GrpcCall, compressed: bool, body: Body) -> None:
        async def load() -> None:
            if (small := call.small_message(compressed, body)) is not None:
                model, overrides = read_load(small)
            else:
                with LargeBodyReader(self._context, call) as reader:
                    whole = await reader.unpack(body, call.encoding if compressed else None)
                    model, overrides = await reader.parse(len(whole), read_load, whole)
            self._check_access(call, may.LOAD, model)
            await self._service.actions.load(model, *overrides, call)
            call.respond(b"")

        spawn_for(load(), call.fail)

    def _describe(
        self, name: str, permission: Permission, describe: _Describe, call: GrpcCall, compressed: bool, body: Body
    ) -> None:
        if (data := call.small_message(compressed, body)) is None:
            raise body_too_large()
        asked = parse_message(getattr(service_pb2, f"{name}Request"), data)
        self._check_access(
            call, permission, asked.name if name.startswith("Model") else getattr(asked, "model_name", "")
        )
        spawn(_answer_description(name, describe, call, asked))

    def _check_access(self, call: GrpcCall, permission: Permission, model: str) -> None:
        try:
            self._admit(call, call.headers, permission)
            if model:
                call.identity.require_model(model)
        except InferError as error:
            self._service.auditor.note_refusal(call, permission, model, error)
            raise

    def _check(self, call: GrpcCall, _compressed: bool, _body: Body) -> None:
        call.respond(_SERVING if self._service.is_ready() else _NOT_SERVING)


def _answer_inference(call: GrpcCall, model: str, request_id: str, reply: Reply) -> None:
    if reply.error is not None:
        call.fail(reply.error)
        return
    try:
        if following := fill_response(message := service_pb2.ModelInferResponse(), model, request_id, reply):
            call.respond_in_parts([message.SerializeToString(), *following])
        else:
            call.respond(message.SerializeToString())
    except Exception as error:
        call.fail(error)


async def _answer_description(name: str, describe: _Describe, call: GrpcCall, asked: Message) -> None:
    try:
        fields = describe(asked, call)
        response = getattr(service_pb2, f"{name}Response")()
        json_format.ParseDict(dict((await fields if inspect.isawaitable(fields) else fields) or {}), response)
        call.respond(response.SerializeToString())
    except Exception as error:
        call.fail(error)


def _descriptions(service: Service) -> dict[str, tuple[Permission, _Describe]]:
    control = Control(service)
    return {
        "ServerLive": (may.PROBE, lambda *_: {"live": True}),
        "ServerReady": (may.PROBE, lambda *_: {"ready": service.is_ready()}),
        "ServerMetadata": (may.METADATA, lambda *_: service.descriptions.server_metadata()),
        "ModelReady": (may.MODEL_READY, lambda asked, _: {"ready": service.is_model_ready(asked.name, asked.version)}),
        "ModelMetadata": (
            may.METADATA,
            lambda asked, _: service.descriptions.model_metadata(asked.name, asked.version),
        ),
        "ModelConfig": (
            may.CONFIG,
            lambda asked, _: {"config": service.descriptions.model_config(asked.name, asked.version)},
        ),
        "ModelStatistics": (may.STATISTICS, control.statistics),
        "RepositoryIndex": (may.INDEX, control.index),
        "RepositoryModelUnload": (may.UNLOAD, control.unload),
        "LogSettings": (may.LOGGING, control.log_settings),
        "TraceSetting": (may.TRACE, control.trace_settings),
        "SystemSharedMemoryStatus": (may.LIST_REGIONS, partial(control.region_status, SYSTEM)),
        "SystemSharedMemoryRegister": (may.REGISTER, control.register_region),
        "SystemSharedMemoryUnregister": (may.UNREGISTER, partial(control.unregister_region, SYSTEM)),
        "CudaSharedMemoryStatus": (may.LIST_REGIONS, partial(control.region_status, CUDA)),
        "CudaSharedMemoryRegister": (may.REGISTER, control.register_cuda_region),
        "CudaSharedMemoryUnregister": (may.UNREGISTER, partial(control.unregister_region, CUDA)),
    }
