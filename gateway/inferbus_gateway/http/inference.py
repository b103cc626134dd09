"""The HTTP routes that run a model."""

from functools import partial
from typing import Annotated

from inferbus.protocol.messages import Reply, Request
from inferbus.protocol.tensors import Buffer
from inferbus_gateway.core.compression import best_encoding, deflate, deflate_in_steps
from inferbus_gateway.core.context import QUICK_BYTES, QUICK_OUTPUT_BYTES, Context, client_of, forward_headers
from inferbus_gateway.core.descriptions import Json, is_decoupled, parse_version
from inferbus_gateway.core.io_options import IoOptions
from inferbus_gateway.core.large_bodies import Body
from inferbus_gateway.core.ordered_replies import OrderedReplies
from inferbus_gateway.core.service import Service
from inferbus_gateway.http.codec import (
    BINARY_HEADERS,
    InferResponse,
    decode_offloaded,
    decode_request,
    is_quick,
    outline_response,
    write_response,
)
from inferbus_gateway.http.exchange import JSON_LENGTH, JSON_TYPE, Exchange, Sends
from inferbus_gateway.http.generate import EventWriter, JsonWriter, ReplyWriter, decode_prompt
from inferbus_gateway.http.json_tensors import encode_json

_DEFLATE_ON_THREAD_BYTES = 64 * 1024


class InferenceRoutes:
    def __init__(self, service: Service, context: Context) -> None:
        self._service = service
        self._context = context
        self._config_for = service.descriptions.config_for

    def infer(self, exchange: Exchange, model: str, version: str) -> Annotated[None, Sends(InferResponse)]:
        if exchange.identity.was_over_limit:
            self._service.tenancy.screen(exchange.identity, model)
        context, headers = self._context, exchange.head.headers
        request = Request(model, [], parse_version(version) if version else None, timeout_s=context.limits.timeout_s)
        body: Body | None = exchange.body
        json_length = headers.get(JSON_LENGTH)
        if b"content-encoding" in headers and exchange.encoding is not None:
            body = exchange.small_body()
        elif len(exchange.body) > QUICK_BYTES:
            body = body if is_quick(exchange.body, json_length, partial(self._config_for, request)) else None
        if body is None:
            exchange.go_on(self._read_slowly(exchange, request, exchange.body))
            return
        io_options = decode_request(request, body, json_length, self._config_for, context.limits.nesting)
        if io_options.sources and io_options.reads_much():
            request.inputs = []
            exchange.go_on(self._read_slowly(exchange, request, exchange.body))
        else:
            self._submit(exchange, request, io_options)

    def generate(self, exchange: Exchange, model: str, version: str) -> Annotated[None, Sends(Json)]:
        self._generate(JsonWriter, exchange, model, version)

    def generate_stream(
        self, exchange: Exchange, model: str, version: str
    ) -> Annotated[None, Sends(Json, as_events=True)]:
        self._generate(EventWriter, exchange, model, version)

    def _generate(self, writer_class: type[ReplyWriter], exchange: Exchange, model: str, version: str) -> None:
        if exchange.identity.was_over_limit:
            self._service.tenancy.screen(exchange.identity, model)
        request = Request(model, [], parse_version(version), timeout_s=self._context.limits.timeout_s)
        config = self._config_for(request)
        request.streamed = is_decoupled(config)
        if (body := exchange.small_body()) is None:
            exchange.go_on(self._read_prompt_slowly(writer_class, exchange, request, config, exchange.body))
        else:
            self._submit_prompt(
                writer_class, exchange, *decode_prompt(request, body, config, self._context.limits.nesting)
            )

    async def _read_slowly(self, exchange: Exchange, request: Request, body: Body) -> None:
        json_length, nesting = exchange.head.headers.get(JSON_LENGTH), self._context.limits.nesting
        config = self._config_for(request) if json_length and not json_length.strip(b"0") else None
        with exchange.large_body_reader() as reader:
            body = await reader.unpack(body, exchange.encoding)
            if is_quick(body, json_length, lambda: config):
                io_options = decode_request(request, body, json_length, lambda _: config, nesting)
            else:
                request, io_options = await reader.decode(
                    len(body), decode_offloaded, request, body, json_length, config, nesting
                )
            await self._service.read_regions(reader, request, io_options, exchange)
        self._submit(exchange, request, io_options)

    async def _read_prompt_slowly(
        self, writer_class: type[ReplyWriter], exchange: Exchange, request: Request, config: Json, body: Body
    ) -> None:
        with exchange.large_body_reader() as reader:
            body = await reader.unpack(body, exchange.encoding)
            decoded = await reader.decode(len(body), decode_prompt, request, body, config, self._context.limits.nesting)
        self._submit_prompt(writer_class, exchange, *decoded)

    def _submit(self, exchange: Exchange, request: Request, io_options: IoOptions) -> None:
        if self._context.http_forwards:
            forward_headers(self._context.http_forwards, exchange.head.headers, request, exchange)
        answer = partial(self._answer, exchange, request.model, request.id, io_options)
        exchange.on_abandon = self._service.infer(request, io_options, exchange, answer).cancel

    def _submit_prompt(
        self, writer_class: type[ReplyWriter], exchange: Exchange, request: Request, io_options: IoOptions
    ) -> None:
        if self._context.http_forwards:
            forward_headers(self._context.http_forwards, exchange.head.headers, request, exchange)
        writer = writer_class(exchange, request, self._context.offload)
        replies = OrderedReplies(writer, partial(self._service.infer, request, io_options, exchange))
        exchange.on_abandon, exchange.on_pressure = replies.cancel, replies.hold

    def _answer(self, exchange: Exchange, model: str, request_id: str, io_options: IoOptions, reply: Reply) -> None:
        if reply.error is not None:
            exchange.fail(reply.error)
            return
        try:
            outline, binary, json_bytes = outline_response(model, request_id, io_options, reply)
            if json_bytes > QUICK_OUTPUT_BYTES:
                exchange.go_on(self._answer_slowly(exchange, outline, binary, json_bytes))
            elif binary or b"accept-encoding" in exchange.head.headers:
                _respond(exchange, encode_json(outline), binary)
            else:
                exchange.respond(200, JSON_TYPE, (encode_json(outline),))
        except Exception as error:
            exchange.fail(error)

    async def _answer_slowly(self, exchange: Exchange, outline: InferResponse, binary: list[Buffer], size: int) -> None:
        _respond(exchange, await self._context.offload.run(client_of(exchange), size, write_response, outline), binary)


def _respond(exchange: Exchange, text: bytes, binary: list[Buffer]) -> None:
    body: list[Buffer] = [text, *binary]
    headers = BINARY_HEADERS % len(text) if binary else JSON_TYPE
    if (accepted := exchange.head.headers.get(b"accept-encoding")) and (encoding := best_encoding(accepted)):
        headers += b"Content-Encoding: %s\r\nVary: Accept-Encoding\r\n" % encoding.encode()
        if sum(map(len, body)) >= _DEFLATE_ON_THREAD_BYTES:
            exchange.go_on(_respond_deflated(exchange, headers, body, encoding))
            return
        body = deflate(body, encoding)
    exchange.respond(200, headers, body)


async def _respond_deflated(exchange: Exchange, headers: bytes, body: list[Buffer], encoding: str) -> None:
    exchange.respond(200, headers, await deflate_in_steps(body, encoding))
