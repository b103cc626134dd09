"""The methods of inference.GRPCInferenceService."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial

from google.protobuf import json_format
from google.protobuf.message import DecodeError

from inferbus.errors import invalid
from inferbus.messages import Reply
from inferbus.protos import Message, service_pb2
from inferbus.tasks import spawn
from inferbus.tensors import Buffer
from inferbus_gateway.grpc.codec import decode_request, encode_response
from inferbus_gateway.grpc.protocol import GrpcCall, Method
from inferbus_gateway.service import Json, Service

_Describe = Callable[[Message], Json | Awaitable[Json]]


class GrpcMethods:
    def __init__(self, service: Service) -> None:
        self._service = service
        descriptions: dict[str, _Describe] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": service.is_ready()},
            "ServerMetadata": lambda _: service.server_metadata(),
            "ModelReady": lambda asked: {"ready": service.is_model_ready(asked.name, asked.version)},
            "ModelMetadata": lambda asked: service.model_metadata(asked.name, asked.version),
            "ModelConfig": lambda asked: {"config": service.model_config(asked.name, asked.version)},
            "ModelStatistics": lambda asked: service.model_statistics(asked.name, asked.version),
            "RepositoryIndex": lambda asked: {"models": service.repository_index(asked.ready)},
        }
        methods: dict[str, Method] = {"ModelInfer": self._infer}
        methods |= {name: partial(_start_describing, name, describe) for name, describe in descriptions.items()}
        self.by_path = {f"/inference.GRPCInferenceService/{name}".encode(): method for name, method in methods.items()}

    def _infer(self, call: GrpcCall, data: Buffer) -> None:
        request, classes = decode_request(_parse(service_pb2.ModelInferRequest, data), call.timeout_s)
        answer = partial(_answer_inference, call, request.model, request.id)
        call.on_abandon = self._service.infer(request, classes, answer).cancel


def _parse(kind: Message, data: Buffer) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise invalid(f"the call's {len(data)} bytes are not a {kind.DESCRIPTOR.name}") from None


def _answer_inference(call: GrpcCall, model: str, request_id: str, reply: Reply) -> None:
    if reply.error is not None:
        call.fail(reply.error)
        return
    try:
        call.respond(encode_response(model, request_id, reply))
    except Exception as error:
        call.fail(error)


def _start_describing(name: str, describe: _Describe, call: GrpcCall, data: Buffer) -> None:
    asked = _parse(getattr(service_pb2, f"{name}Request"), data)

    async def answer() -> None:
        try:
            fields = describe(asked)
            response = getattr(service_pb2, f"{name}Response")()
            json_format.ParseDict(await fields if inspect.isawaitable(fields) else fields, response)
            call.respond(response.SerializeToString())
        except Exception as error:
            call.fail(error)

    spawn(answer())
