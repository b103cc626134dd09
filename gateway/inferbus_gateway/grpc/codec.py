"""Inference requests and responses as protobuf messages."""

import math

from inferbus.errors import Code, InferError, invalid, quoted
from inferbus.messages import MAX_TENSORS, Parameters, Reply, Request, checked_parameters
from inferbus.protos import Message, service_pb2
from inferbus.tensors import Shape, Tensor, check_declaration, join_strings
from inferbus_gateway.checks import refuse_shared_memory
from inferbus_gateway.classification import checked_class_count
from inferbus_gateway.numbers import pack_numbers
from inferbus_gateway.service import parse_version

MAX_RESPONSE_BYTES = 2**31 - 2**20  # protobuf ends at 2 GiB

_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


def decode_request(message: Message, timeout_s: float) -> tuple[Request, dict[str, int]]:
    """Give the request, and how many classes it wants of each output that is to be classified."""
    entries, raw = message.inputs, message.raw_input_contents
    _check_count("inputs", len(entries))
    request = Request(message.model_name, [], parse_version(message.model_version), (), message.id, None, timeout_s)
    for index, entry in enumerate(entries):
        name, datatype, shape = entry.name, entry.datatype, tuple(entry.shape[:])
        check_declaration(name, datatype, shape)
        refuse_shared_memory(name, entry.parameters)
        if raw and (len(raw) != len(entries) or entry.contents.ListFields()):
            raise invalid(
                f"the request has {len(entries)} inputs, among them {quoted(name)}, and {len(raw)} raw_input_contents; "
                "expected either raw contents for every input, or typed contents for every input"
            )
        data = raw[index] if raw else _typed_contents(name, datatype, shape, entry.contents)
        request.inputs.append(Tensor(name, datatype, shape, data))
    if parameters := message.parameters:
        request.parameters = checked_parameters(_plain(parameters))
    classes = {}
    if outputs := message.outputs:
        _check_count("outputs", len(outputs))
        request.outputs = tuple(output.name for output in outputs)
        for output in outputs:
            refuse_shared_memory(output.name, output.parameters)
            if "classification" in output.parameters:
                classes[output.name] = checked_class_count(output.name, _plain(output.parameters)["classification"])
    return request, classes


def encode_response(model: str, request_id: str, reply: Reply) -> bytes:
    message = service_pb2.ModelInferResponse(model_name=model, model_version=str(reply.version), id=request_id)
    size = 0
    for tensor in reply.outputs:
        size += len(tensor.data)
        if size > MAX_RESPONSE_BYTES:
            raise InferError(Code.RESOURCE_EXHAUSTED, "the outputs exceed the 2 GiB that gRPC can carry; use HTTP")
        message.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        message.raw_output_contents.append(bytes(tensor.view()))
    encoded: bytes = message.SerializeToString()
    return encoded


def _check_count(side: str, count: int) -> None:
    if count > MAX_TENSORS:
        raise invalid(f"the request has {count} {side}; the limit is {MAX_TENSORS}")


def _typed_contents(name: str, datatype: str, shape: Shape, contents: Message) -> bytes:
    field = _CONTENTS_FIELDS.get(datatype)
    values = getattr(contents, field)[:] if field else []
    if len(values) != math.prod(shape):
        where = f"in {field} or raw_input_contents" if field else "in raw_input_contents"
        raise invalid(
            f"input {quoted(name)} has {len(values)} values; {datatype} of shape {list(shape)} expects "
            f"{math.prod(shape)}, {where}"
        )
    return join_strings(values) if datatype == "BYTES" else pack_numbers(name, datatype, values)


def _plain(parameters: Message) -> Parameters:
    plain = {}
    for key, parameter in parameters.items():
        if (choice := parameter.WhichOneof("parameter_choice")) is None:
            raise invalid(f"parameter {quoted(key)} has no value; expected a string, a number or a boolean")
        plain[key] = getattr(parameter, choice)
    return plain
