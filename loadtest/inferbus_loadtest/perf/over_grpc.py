"""KServe v2 over gRPC. Under load, requests are encoded once, and responses are not decoded."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from inferbus.config.as_json import config_to_json
from inferbus.protocol.arrays import DTYPES, to_array
from inferbus.protocol.protos import Message, service_pb2
from inferbus.protocol.tensors import Tensor
from inferbus.samples.requests import Config
from inferbus.system.errors import Code, InferError
from inferbus_loadtest.perf.loops import Call
from inferbus_loadtest.perf.target import Access, Model, Outputs, config_from_metadata

_SERVICE = "/inference.GRPCInferenceService/"
_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
_CODES = {code.value: code for code in Code}


class GrpcTarget:
    protocol = "grpc"

    def __init__(self, url: str, access: Access) -> None:
        scheme, _, address = url.rstrip("/").rpartition("://")
        secure = access.tls or scheme in ("https", "grpcs")
        self.infer_url = f"{'https' if secure else 'http'}://{address}{_SERVICE}ModelInfer"
        if secure:
            files = (access.ca_file, access.cert_file and (access.key_file or access.cert_file), access.cert_file)
            secrets = grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))
            self._channel = grpc.aio.secure_channel(address, secrets, _OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(address, _OPTIONS)
        self._metadata = (("authorization", f"Bearer {access.key}"),) if access.key else None
        self._infer = self._channel.unary_unary(f"{_SERVICE}ModelInfer")

    async def config(self, model: Model) -> Config:
        metadata = await self._ask("ModelMetadata", model)
        try:
            return config_to_json((await self._ask("ModelConfig", model)).config)
        except InferError:
            return config_from_metadata(config_to_json(metadata))

    async def statistics(self, model: Model) -> list[dict[str, Any]]:
        return list(map(config_to_json, (await self._ask("ModelStatistics", model)).model_stats))

    def prepare(self, model: Model, inputs: Sequence[Tensor]) -> Call:
        return partial(self._send, self._infer, self.encode(model, inputs))

    def encode(self, model: Model, inputs: Sequence[Tensor]) -> bytes:
        request = service_pb2.ModelInferRequest(model_name=model.name, model_version=model.version)
        for tensor in inputs:
            request.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
            request.raw_input_contents.append(bytes(tensor.view()))
        return bytes(request.SerializeToString())

    async def outputs(self, message: bytes) -> Outputs:
        """Sends what `encode` gave."""
        response = service_pb2.ModelInferResponse.FromString(await self._send(self._infer, message))
        outputs = {}
        for tensor, raw in itertools.zip_longest(response.outputs, response.raw_output_contents):
            name, datatype, shape = tensor.name, tensor.datatype, tuple(tensor.shape)
            if raw is None:
                values = [value for _, field in tensor.contents.ListFields() for value in field]
                outputs[name] = np.array(values, DTYPES[datatype]).reshape(shape)
            else:
                outputs[name] = to_array(Tensor(name, datatype, shape, raw))
        return outputs

    async def close(self) -> None:
        await self._channel.close()

    async def _ask(self, method: str, model: Model) -> Message:
        request = getattr(service_pb2, f"{method}Request")(name=model.name, version=model.version)
        try:
            answer = await self._send(self._channel.unary_unary(_SERVICE + method), request.SerializeToString())
        except InferError as error:
            if error.code is Code.UNAVAILABLE:
                error.message += "; check that --url has the server's gRPC port, and the flags for TLS"
            raise
        return getattr(service_pb2, f"{method}Response").FromString(answer)

    async def _send(self, method: Any, message: bytes) -> Any:
        try:
            return await method(message, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            code = _CODES.get(error.code().value[0], Code.UNKNOWN)
            raise InferError(code, error.details() or error.code().name) from None
