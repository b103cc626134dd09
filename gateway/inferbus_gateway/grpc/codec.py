"""Between gRPC's inference messages and ours. A large request is decoded without stalling other calls."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from inferbus.protocol.messages import MAX_TENSORS, Parameters, Reply, Request, checked_parameters
from inferbus.protocol.protos import Message, service_pb2
from inferbus.protocol.segments import Shared, view_of
from inferbus.protocol.tensors import Buffer, Shape, Tensor, check_declaration, join_strings
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus_gateway.core.context import QUICK_BYTES, STEP_BYTES, Context
from inferbus_gateway.core.descriptions import parse_version
from inferbus_gateway.core.io_options import IoOptions
from inferbus_gateway.core.large_bodies import Body, Decoded, LargeBodyReader, worth_keeping
from inferbus_gateway.core.numbers import pack_numbers
from inferbus_gateway.core.regions import REGION, read_part
from inferbus_gateway.core.service import Service
from inferbus_gateway.grpc import fields
from inferbus_gateway.grpc.fields import RAW_OUTPUT, field_head
from inferbus_gateway.grpc.protocol import BaseCall

MAX_RESPONSE_BYTES = 2**31 - 2**20  # protobuf ends at 2 GiB

_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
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

OnNamed = Callable[[BaseCall, Message], None]  # given the model's name and the id, before the rest is checked


def parse_message(kind: Message, data: Buffer) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise invalid(f"the call's {len(data)} bytes are not a {kind.DESCRIPTOR.name}") from None


def decode_request(message: Message, timeout_s: float, cut_out: Sequence[Body] | None = None) -> Decoded:
    """`cut_out` stands for the message's raw_input_contents."""
    entries, raw = message.inputs, cut_out or message.raw_input_contents
    _check_count("inputs", len(entries))
    request = Request(message.model_name, [], parse_version(message.model_version), (), message.id, None, timeout_s)
    io_options, raw_used = IoOptions(), 0
    data: Body
    for entry in entries:
        name, datatype, shape = entry.name, entry.datatype, tuple(entry.shape[:])
        check_declaration(name, datatype, shape)
        if REGION in entry.parameters:
            io_options.sources[len(request.inputs)], data = read_part(name, plain_parameters(entry.parameters)), b""
        elif not raw:
            data = _typed_contents(name, datatype, shape, entry.contents)
        elif raw_used == len(raw) or entry.contents.ListFields():
            raise _unmatched_contents(name, len(entries), len(raw))
        else:
            data, raw_used = raw[raw_used], raw_used + 1
        request.inputs.append(Tensor(name, datatype, shape, data))
    if raw_used != len(raw):
        raise _unmatched_contents(entries[-1].name if entries else "", len(entries), len(raw))
    if parameters := message.parameters:
        request.parameters = checked_parameters(plain_parameters(parameters))
    if outputs := message.outputs:
        _check_count("outputs", len(outputs))
        request.outputs = tuple(output.name for output in outputs)
        for output in outputs:
            if output.parameters:
                io_options.note_output(output.name, plain_parameters(output.parameters))
    return request, io_options


def fill_response(message: Message, model: str, request_id: str, reply: Reply) -> list[Buffer]:
    """Give the fields that must follow the message's own bytes: large outputs, which it would copy three times."""
    message.model_name, message.model_version, message.id = model, str(reply.version), request_id
    if reply.parameters:
        _fill_parameters(message.parameters, reply.parameters)
    size = 0
    following: list[Buffer] = []
    for tensor in reply.outputs:
        size += len(tensor.data)
        message.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        if size <= STEP_BYTES:
            message.raw_output_contents.append(bytes(tensor.view()))
        elif size <= MAX_RESPONSE_BYTES:
            following += field_head(RAW_OUTPUT, len(tensor.data)), tensor.view()
        else:
            raise InferError(Code.RESOURCE_EXHAUSTED, "the outputs exceed the 2 GiB that gRPC can carry; use HTTP")
    return following


def _fill_parameters(target: Message, parameters: Parameters) -> None:
    for key, value in parameters.items():
        unsigned = isinstance(value, int) and value >= 2**63
        setattr(target[key], "uint64_param" if unsigned else _PARAMETER_FIELDS[type(value)], value)


def _unmatched_contents(name: str, inputs: int, raw: int) -> InferError:
    return invalid(
        f"the request has {inputs} inputs, among them {quoted(name)}, and {raw} raw_input_contents; "
        "expected either raw contents for every input, or typed contents for every input"
    )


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


def plain_parameters(parameters: Message) -> dict[str, Any]:
    plain = {}
    for key, parameter in parameters.items():
        if (choice := parameter.WhichOneof("parameter_choice")) is None:
            raise invalid(f"parameter {quoted(key)} has no value; expected a string, a number or a boolean")
        plain[key] = getattr(parameter, choice)
    return plain


def read_quickly(call: BaseCall, compressed: bool, body: Body, on_named: OnNamed) -> Decoded | None:
    message = call.small_message(compressed, body) if compressed else body
    decoded = None if message is None else _decode_if_quick(call, message, on_named)
    return None if decoded is None or (decoded[1].sources and decoded[1].reads_much()) else decoded


async def read_slowly(
    context: Context, service: Service, call: BaseCall, compressed: bool, body: Body, on_named: OnNamed
) -> Decoded:
    with LargeBodyReader(context, call) as reader:
        body = await reader.unpack(body, call.encoding if compressed else None)
        if (decoded := _decode_if_quick(call, body, on_named)) is None:
            if (names := _names_in(body)).model_name:
                on_named(call, names)
            decoded = await reader.decode(len(body), _decode, body, call.timeout_s)
            on_named(call, service_pb2.ModelInferRequest(model_name=decoded[0].model, id=decoded[0].id))
        await service.read_regions(reader, *decoded, call)
    return decoded


def _decode_if_quick(call: BaseCall, body: Body, on_named: OnNamed) -> Decoded | None:
    raw = None
    if isinstance(body, Shared):
        if (split := _split(body)) is None:
            return None
        body, raw = split
    message = parse_message(service_pb2.ModelInferRequest, body)
    on_named(call, message)
    return decode_request(message, call.timeout_s, raw)


def _split(body: Shared) -> tuple[bytes, list[Body]] | None:
    """Give the message without its raw tensors, if that is small, and those where they lie."""
    view = body.view()
    found = list(fields.fields_of(view))
    others = [view[each.start : each.end] for each in found if each.number != fields.RAW_INPUT]
    if not found or found[-1].end != len(body) or (size := sum(map(len, others))) > QUICK_BYTES:
        return None
    spans = [(each.value_start, each.end) for each in found if each.number == fields.RAW_INPUT]
    if worth_keeping(len(body), size):
        return b"".join(others), [body.part(start, end - start) if end > start else b"" for start, end in spans]
    return b"".join(others), [bytes(view[start:end]) for start, end in spans]


def _names_in(body: Body) -> Message:
    view = view_of(body)
    last = {each.number: view[each.start : each.end] for each in fields.fields_of(view)}
    names = [last.get(number, b"") for number in (fields.MODEL_NAME, fields.ID)]
    return parse_message(service_pb2.ModelInferRequest, b"".join(name for name in names if len(name) <= QUICK_BYTES))


def _decode(body: bytes, timeout_s: float) -> Decoded:
    return decode_request(parse_message(service_pb2.ModelInferRequest, body), timeout_s)
