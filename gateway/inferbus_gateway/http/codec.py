"""Inference requests and responses over HTTP: JSON, optionally followed by binary tensors."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from inferbus.protocol.datatypes import DATATYPES, from_config_type
from inferbus.protocol.messages import MAX_TENSORS, Parameters, Reply, Request, checked_parameters
from inferbus.protocol.segments import Shared, view_of
from inferbus.protocol.tensors import Buffer, Tensor, check_declaration, join_strings
from inferbus.system.errors import invalid, quoted
from inferbus_gateway.core.context import QUICK_BYTES, QUICK_OUTPUT_BYTES
from inferbus_gateway.core.io_options import PLAIN, IoOptions
from inferbus_gateway.core.large_bodies import Body, Decoded, worth_keeping
from inferbus_gateway.core.numbers import UNPACKABLE, packer_of
from inferbus_gateway.core.regions import REGION, read_part
from inferbus_gateway.http.json_tensors import MAX_JSON_BYTES, encode_json, parse_leniently, read_data, written_data

_BINARY_SIZE = "binary_data_size"
BINARY_HEADERS = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"


class RequestInput(Struct):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = None
    parameters: dict[str, Any] | None = None


class RequestOutput(Struct):
    name: str
    parameters: dict[str, Any] | None = None


class InferRequest(Struct):
    inputs: Annotated[list[RequestInput], Meta(max_length=MAX_TENSORS)]
    outputs: Annotated[list[RequestOutput], Meta(max_length=MAX_TENSORS)] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


class ResponseOutput(Struct, omit_defaults=True):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = None
    parameters: dict[str, int] | None = None


class InferResponse(Struct, omit_defaults=True):
    model_name: str
    model_version: str
    outputs: list[ResponseOutput]
    id: str = ""
    parameters: Parameters | None = None


_decode = msgspec.json.Decoder(InferRequest).decode


def is_quick(body: Body, json_length: bytes | None, config_of: Callable[[], Any]) -> bool:
    """Whether there is little to parse, and the tensors can stay where they are."""
    if len(body) <= QUICK_BYTES:
        return True
    if json_length is None or not isinstance(body, Shared):
        return False
    if length := _checked_json_length(json_length, len(body)):
        return length <= QUICK_BYTES
    return all(entry["data_type"] != "TYPE_STRING" for entry in config_of()["input"])


def decode_offloaded(request: Request, body: Body, json_length: bytes | None, config: Any, nesting: int) -> Decoded:
    """For another process, which has no configs and cannot fill in the caller's request."""
    return request, decode_request(request, body, json_length, lambda _: config, nesting)


def decode_request(
    request: Request, body: Body, json_length: bytes | None, config_of: Callable[[Request], Any], nesting: int
) -> IoOptions:
    """Fill in a request from its body. The model's config is needed only for a body with no JSON."""
    offset = size = len(body)
    if json_length is not None and not (offset := _checked_json_length(json_length, size)):
        request.inputs.append(_raw_input(body, config_of(request)))
        return IoOptions(binary_by_default=True)
    if offset > MAX_JSON_BYTES:
        raise invalid(f"the request has {offset} bytes of JSON; the limit is {MAX_JSON_BYTES}, so use binary tensors")
    text = body if type(body) is bytes and offset == size else view_of(body)[:offset]
    if type(body) is Shared and not worth_keeping(size, offset):
        body = body.view()
    try:
        fields = _decode(text)
    except (ValueError, RecursionError, msgspec.DecodeError):
        fields = _decode_leniently(text)
    io_options = PLAIN if json_length is None and not (fields.parameters or fields.outputs) else IoOptions()
    for entry in fields.inputs:
        name, datatype, shape = entry.name, entry.datatype, entry.shape
        if entry.parameters is None and type(entry.data) is list:
            try:
                request.inputs.append(Tensor(name, datatype, shape, packer_of(datatype, shape)(*entry.data)))
                continue
            except UNPACKABLE:
                pass
        count = check_declaration(name, datatype, shape)
        if entry.parameters and REGION in entry.parameters:
            io_options = IoOptions() if io_options is PLAIN else io_options
            io_options.sources[len(request.inputs)] = read_part(name, entry.parameters)
            request.inputs.append(Tensor(name, datatype, shape, b""))
        elif entry.parameters and (length := _binary_size(entry.name, entry.parameters, size - offset)) is not None:
            request.inputs.append(Tensor(name, datatype, shape, _part(body, offset, length)))
            offset += length
        else:
            request.inputs.append(
                Tensor(name, datatype, shape, read_data(name, datatype, shape, count, entry.data, nesting))
            )
    if offset != size:
        raise invalid(f"the body has {size - offset} bytes after its last input; check each binary_data_size")
    request.id = fields.id or ""
    if fields.parameters:
        io_options.binary_by_default = _switch("binary_data_output", fields.parameters.pop("binary_data_output", False))
        request.parameters = checked_parameters(fields.parameters)
    if fields.outputs:
        request.outputs = tuple([_read_output(entry, io_options) for entry in fields.outputs])
    return io_options


def outline_response(
    model: str, request_id: str, io_options: IoOptions, reply: Reply
) -> tuple[InferResponse, list[Buffer], int]:
    """Give the response, the binary outputs, and the bytes of the other outputs.

    Past `QUICK_OUTPUT_BYTES` of those, tensors stand in place of their lists, for `write_response`.
    """
    results, binary, json_bytes = [], [], 0
    for tensor in reply.outputs:
        if io_options is not PLAIN and tensor.name in io_options.targets:
            results.append(ResponseOutput(tensor.name, tensor.datatype, tensor.shape))
        elif io_options is not PLAIN and io_options.binary.get(tensor.name, io_options.binary_by_default):
            results.append(
                ResponseOutput(tensor.name, tensor.datatype, tensor.shape, None, {_BINARY_SIZE: len(tensor.data)})
            )
            binary.append(tensor.view())
        else:
            json_bytes += len(tensor.data)
            data = written_data(tensor) if json_bytes <= QUICK_OUTPUT_BYTES else tensor
            results.append(ResponseOutput(tensor.name, tensor.datatype, tensor.shape, data))
    return InferResponse(model, str(reply.version), results, request_id, reply.parameters), binary, json_bytes


def write_response(outline: InferResponse) -> bytes:
    for output in outline.outputs:
        if isinstance(output.data, Tensor):
            output.data = written_data(output.data)
    return encode_json(outline)


def _decode_leniently(text: Buffer) -> InferRequest:
    document = parse_leniently(text)
    try:
        return msgspec.convert(document, InferRequest)
    except msgspec.ValidationError as error:
        raise invalid(f"the body is not an inference request: {error}{_name_at(str(error), document)}") from None


def _name_at(problem: str, document: Any) -> str:
    """The library points at a tensor by its place, and users know it by its name."""
    if place := re.search(r"\$\.(input|output)s\[(\d+)\]", problem):
        entry = document[f"{place[1]}s"][int(place[2])]
        if isinstance(entry, dict) and "name" in entry:
            return f", in {place[1]} {quoted(entry['name'])}"
    return ""


def _part(body: Body, start: int, length: int) -> Body:
    """A view of an inflated or chunked body would keep all of it, where no limit counts it."""
    return body.part(start, length) if isinstance(body, Shared) else bytes(body[start : start + length])


def _checked_json_length(header: bytes, body_length: int) -> int:
    if header.isdigit() and len(header) < 20 and int(header) <= body_length:
        return int(header)
    raise invalid(
        f"Inference-Header-Content-Length is {quoted(header.decode('latin-1'))}; "
        f"expected the length of the JSON, within a body of {body_length} bytes"
    )


def _binary_size(name: str, parameters: dict[str, Any], remaining: int) -> int | None:
    size = parameters.get(_BINARY_SIZE)
    if size is None or (type(size) is int and 0 <= size <= remaining):
        return size
    raise invalid(
        f"input {quoted(name)} has binary_data_size {quoted(size)}; expected at most the {remaining} "
        "bytes that remain after Inference-Header-Content-Length and any earlier inputs"
    )


def _read_output(entry: RequestOutput, io_options: IoOptions) -> str:
    if parameters := entry.parameters:
        io_options.note_output(entry.name, parameters)
        if "binary_data" in parameters:
            io_options.binary[entry.name] = _switch("binary_data", parameters["binary_data"])
    return entry.name


def _switch(key: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise invalid(f"parameter {key} is {quoted(value)}; expected true or false")
    return value


def _raw_input(body: Body, config: Any) -> Tensor:
    """The whole body is the model's only input, as a batch of one."""
    inputs = config["input"]
    if len(inputs) != 1 or inputs[0]["dims"].count(-1) > 1:
        raise invalid("a raw body needs a model with one input, and at most one variable dimension in it")
    name, datatype, dims = inputs[0]["name"], from_config_type(inputs[0]["data_type"]), inputs[0]["dims"]
    if datatype == "BYTES":
        body, count = join_strings([bytes(view_of(body))]), 1
    else:
        count = len(body) // DATATYPES[datatype].item_bytes
    shape = [count // -math.prod(dims) if size == -1 else size for size in dims]
    return Tensor(name, datatype, (1, *shape) if config["max_batch_size"] else tuple(shape), body)
