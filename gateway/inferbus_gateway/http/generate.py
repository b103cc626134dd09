"""Triton's generate endpoints: flat JSON in, and flat JSON or server-sent events out."""

import math
from abc import ABC, abstractmethod
from http import HTTPStatus
from typing import Any

from msgspec import Raw

from inferbus.protocol.datatypes import from_config_type
from inferbus.protocol.messages import Reply, Request, checked_parameters
from inferbus.protocol.tensors import Buffer, Tensor
from inferbus.system.errors import invalid, quoted
from inferbus.transfer.offload import Offload
from inferbus_gateway.access.identity import as_infer_error
from inferbus_gateway.core.context import QUICK_OUTPUT_BYTES, client_of
from inferbus_gateway.core.io_options import IoOptions
from inferbus_gateway.core.large_bodies import Decoded
from inferbus_gateway.http.exchange import JSON_TYPE, Exchange
from inferbus_gateway.http.json_tensors import encode_json, flattened, parse_object, read_data, written_data

_EVENT_HEADERS = (
    b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"
)


def decode_prompt(request: Request, body: Buffer, config: dict[str, Any], nesting: int) -> Decoded:
    """Keys that name inputs become tensors, and the others parameters."""
    fields, inputs = parse_object(body), {entry["name"]: entry for entry in config["input"]}
    if "parameters" not in inputs and isinstance(fields.get("parameters"), dict):
        fields |= fields.pop("parameters")
    if "id" not in inputs and isinstance(fields.get("id"), str):
        request.id = fields.pop("id")
    parameters = {}
    for key, value in fields.items():
        if value is None:
            continue
        if key in inputs:
            dims = [-1, *inputs[key]["dims"]] if config["max_batch_size"] else inputs[key]["dims"]
            request.inputs.append(_tensor(key, from_config_type(inputs[key]["data_type"]), dims, value, nesting))
        elif isinstance(value, list | dict):
            raise invalid(
                f"{quoted(key)} is no input, and too complex for a parameter; the inputs are {quoted(list(inputs))}"
            )
        else:
            parameters[key] = value
    request.parameters = checked_parameters(parameters) or None
    return request, IoOptions()


class ReplyWriter(ABC):
    """Turns a call's replies into JSON, and sends that in its own way."""

    def __init__(self, exchange: Exchange, request: Request, offload: Offload) -> None:
        self._exchange = exchange
        self._model, self._id = request.model, request.id
        self._offload = offload

    def is_quick(self, reply: Reply) -> bool:
        return _size(reply) <= QUICK_OUTPUT_BYTES

    def quickly(self, reply: Reply) -> None:
        try:
            if reply.error is not None:
                raise reply.error
            self._send(b"" if reply.bare else _encode(self._model, self._id, reply), reply.final)
        except Exception as error:
            self._fail(error, reply.final)

    async def slowly(self, reply: Reply) -> None:
        try:
            client, answer = client_of(self._exchange), Reply(reply.outputs, reply.version, parameters=reply.parameters)
            self._send(
                await self._offload.run(client, _size(reply), _encode, self._model, self._id, answer), reply.final
            )
        except Exception as error:
            self._fail(error, reply.final)

    @abstractmethod
    def _send(self, text: bytes, final: bool) -> None: ...

    def _fail(self, error: Exception, final: bool) -> None:
        self._exchange.abandon()
        self._exchange.fail(error)


class JsonWriter(ReplyWriter):
    """A decoupled model may answer too, if it gives exactly one response."""

    _body = b""

    def _send(self, text: bytes, final: bool) -> None:
        if text and self._body:
            raise invalid(f"model {quoted(self._model)} gave several responses; call generate_stream instead")
        self._body = text or self._body
        if final and not self._body:
            raise invalid(f"model {quoted(self._model)} gave no response; generate_stream allows that")
        if final:
            self._exchange.respond(HTTPStatus.OK, JSON_TYPE, [self._body])


class EventWriter(ReplyWriter):
    """An error before the first event is a status; after it, an event."""

    _begun = False

    def _send(self, text: bytes, final: bool) -> None:
        if not self._begun and (text or final):
            self._begun = True
            self._exchange.begin_stream(_EVENT_HEADERS)
        if text:
            self._exchange.push(b"data: ", text, b"\n\n")
        if final:
            self._exchange.end_stream()

    def _fail(self, error: Exception, final: bool) -> None:
        if self._begun:
            self._send(encode_json({"error": as_infer_error(error).message}), final)
        else:
            super()._fail(error, final)


def _size(reply: Reply) -> int:
    return sum([len(tensor.data) for tensor in reply.outputs])


def _tensor(name: str, datatype: str, dims: list[int], value: object, nesting: int) -> Tensor:
    values, nested = flattened(name, value if isinstance(value, list) else [value], nesting)
    shape = [1] * (len(dims) - len(nested)) + nested
    if len(nested) == 1 or len(shape) > len(dims) or any(d not in (-1, n) for d, n in zip(dims, shape, strict=True)):
        shape = _filled(dims, len(values))
        if math.prod(shape) != len(values):
            raise invalid(f"input {quoted(name)} has {len(values)} values, which do not fill its shape {dims}")
        if len(rows := [size for size in nested if size != 1]) > 1 and rows != [size for size in shape if size != 1]:
            raise invalid(f"input {quoted(name)} has lists of shape {nested}; expected {dims}, or one list")
    return Tensor(name, datatype, tuple(shape), read_data(name, datatype, tuple(shape), len(values), values, nesting))


def _filled(dims: list[int], count: int) -> list[int]:
    """The innermost variable dimension takes the values that the fixed ones leave, and any other is 1."""
    shape, fixed = [abs(size) for size in dims], abs(math.prod(dims))
    if -1 in dims and fixed:
        shape[len(dims) - 1 - dims[::-1].index(-1)] = count // fixed
    return shape


def _encode(model: str, request_id: str, reply: Reply) -> bytes:
    fields: dict[str, object] = dict(reply.parameters or {})
    if request_id:
        fields["id"] = request_id
    fields |= {"model_name": model, "model_version": str(reply.version)}
    for tensor in reply.outputs:
        data = written_data(tensor)
        fields[tensor.name] = Raw(encode_json(data)[1:-1]) if math.prod(tensor.shape) == 1 else data
    return encode_json(fields)
