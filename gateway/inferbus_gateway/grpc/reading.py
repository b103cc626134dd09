"""Decodes an inference request's message: at once if that is quick, and otherwise without stalling other calls."""

from collections.abc import Callable

from inferbus.protocol.protos import Message, service_pb2
from inferbus.protocol.segments import Shared, view_of
from inferbus_gateway.core.context import QUICK_BYTES, Context
from inferbus_gateway.core.large_bodies import Body, Decoded, LargeBodyReader, worth_keeping
from inferbus_gateway.core.service import Service
from inferbus_gateway.grpc import fields
from inferbus_gateway.grpc.codec import decode_request, parse_message
from inferbus_gateway.grpc.protocol import BaseCall

OnNamed = Callable[[BaseCall, Message], None]  # given the model's name and the id, before the rest is checked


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
