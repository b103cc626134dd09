"""Inference requests and responses over HTTP: JSON, optionally followed by binary tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import orjson

from inferbus.datatypes import DATATYPES, from_config_type
from inferbus.errors import invalid, quoted
from inferbus.memory.segments import Shared
from inferbus.messages import Reply, Request, checked_parameters
from inferbus.tensors import Buffer, Tensor, checked_shape, join_strings
from inferbus_gateway.checks import check_tensor_count, refuse_shared_memory
from inferbus_gateway.classification import checked_class_count
from inferbus_gateway.http.connection import JSON_TYPE
from inferbus_gateway.http.json_tensors import parse_json, read_data, written_data

MAX_JSON_BYTES = 256 * 2**20  # parsed, JSON takes ten times its size

Body = Buffer | Shared

_BINARY_HEADERS = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
_NOTHING: dict[str, Any] = {}


@dataclass(slots=True)
class Wishes:
    """How the caller wants its outputs."""

    binary_by_default: bool = False
    binary: dict[str, bool] = field(default_factory=dict)
    classes: dict[str, int] = field(default_factory=dict)


def decode_request(request: Request, body: Body, json_length: bytes | None, config: Callable[[], Any]) -> Wishes:
    """Fill in a request from its body. `config` gives the model's, and is needed only for a raw body."""
    offset = len(body) if json_length is None else _checked_json_length(json_length, len(body))
    if json_length is not None and offset == 0:
        request.inputs.append(_raw_input(body, config()))
        return Wishes(binary_by_default=True)
    if offset > MAX_JSON_BYTES:
        raise invalid(f"the request has {offset} bytes of JSON; the limit is {MAX_JSON_BYTES}, so use binary tensors")
    fields = _expect(parse_json(view_of(body)[:offset]), dict, "the body")
    entries = _expect(fields.get("inputs"), list, "'inputs'")
    check_tensor_count("inputs", len(entries))
    for entry in entries:
        tensor, offset = _read_input(entry, body, offset)
        request.inputs.append(tensor)
    if offset != len(body):
        raise invalid(f"the body has {len(body) - offset} bytes after its last input; check each binary_data_size")
    wishes = Wishes()
    if (request_id := fields.get("id")) is not None:
        request.id = _expect(request_id, str, "'id'")
    if parameters := fields.get("parameters"):
        binary = _expect(parameters, dict, "'parameters'").pop("binary_data_output", False)
        wishes.binary_by_default = _expect(binary, bool, "binary_data_output")
        request.parameters = checked_parameters(parameters)
    if outputs := fields.get("outputs"):
        check_tensor_count("outputs", len(_expect(outputs, list, "'outputs'")))
        request.outputs = tuple(_read_output(entry, wishes) for entry in outputs)
    return wishes


def encode_response(model: str, request_id: str, wishes: Wishes, reply: Reply) -> tuple[bytes, list[Buffer]]:
    """Give the headers and the parts of the body."""
    outputs, binary = [], []
    for tensor in reply.outputs:
        entry: dict[str, object] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        if wishes.binary.get(tensor.name, wishes.binary_by_default):
            entry["parameters"] = {"binary_data_size": len(tensor.data)}
            binary.append(tensor.view())
        else:
            entry["data"] = written_data(tensor)
        outputs.append(entry)
    fields = {"model_name": model, "model_version": str(reply.version), "outputs": outputs}
    text = orjson.dumps({"id": request_id, **fields} if request_id else fields)
    return (_BINARY_HEADERS % len(text), [text, *binary]) if binary else (JSON_TYPE, [text])


def view_of(body: Body) -> Buffer:
    return body.view() if isinstance(body, Shared) else body


def _part(body: Body, start: int, length: int) -> Body:
    return body.part(start, length) if isinstance(body, Shared) else body[start : start + length]


def _checked_json_length(header: bytes, body_length: int) -> int:
    if header.isdigit() and len(header) < 20 and int(header) <= body_length:
        return int(header)
    raise invalid(
        f"Inference-Header-Content-Length is {quoted(header.decode('latin-1'))}; "
        f"expected the length of the JSON, within a body of {body_length} bytes"
    )


def _read_input(entry: Any, body: Body, offset: int) -> tuple[Tensor, int]:
    name = _expect(_expect(entry, dict, "an input").get("name"), str, "an input's name")
    datatype = entry.get("datatype")
    shape = checked_shape(name, datatype, entry.get("shape"))
    size = _parameters_of(name, entry).get("binary_data_size")
    if size is None:
        return Tensor(name, datatype, shape, read_data(name, datatype, shape, entry.get("data"))), offset
    if type(size) is not int or not 0 <= size <= len(body) - offset:
        raise invalid(
            f"input {quoted(name)} has binary_data_size {quoted(size)}; expected at most the {len(body) - offset} "
            "bytes that remain after Inference-Header-Content-Length and any earlier inputs"
        )
    return Tensor(name, datatype, shape, _part(body, offset, size)), offset + size


def _read_output(entry: Any, wishes: Wishes) -> str:
    name: str = _expect(_expect(entry, dict, "an output").get("name"), str, "an output's name")
    parameters = _parameters_of(name, entry)
    if "binary_data" in parameters:
        wishes.binary[name] = _expect(parameters["binary_data"], bool, f"binary_data of output {quoted(name)}")
    if "classification" in parameters:
        wishes.classes[name] = checked_class_count(name, parameters["classification"])
    return name


def _parameters_of(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    if not (parameters := entry.get("parameters")):
        return _NOTHING
    refuse_shared_memory(name, _expect(parameters, dict, f"'parameters' of tensor {quoted(name)}"))
    return dict(parameters)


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


def _expect(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        raise invalid(f"{what} is {'missing' if value is None else quoted(value)}; expected {_KINDS[kind]}")
    return value
