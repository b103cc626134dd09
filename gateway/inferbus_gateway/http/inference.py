"""The HTTP routes that run a model."""

import asyncio
from functools import partial

from inferbus.memory.segments import view_of
from inferbus.messages import Reply, Request
from inferbus_gateway.compression import best_encoding, deflate
from inferbus_gateway.context import Context, forward_headers
from inferbus_gateway.descriptions import is_decoupled, parse_version
from inferbus_gateway.http.codec import decode_request, encode_response
from inferbus_gateway.http.exchange import JSON_LENGTH, Exchange
from inferbus_gateway.http.generate import Events, OneAnswer, decode_prompt
from inferbus_gateway.service import Service
from inferbus_gateway.wishes import Wishes

_DEFLATE_ON_THREAD_BYTES = 64 * 1024


class Inference:
    def __init__(self, service: Service, context: Context) -> None:
        self._service = service
        self._context = context

    def infer(self, exchange: Exchange, model: str, version: str) -> None:
        if exchange.identity.was_over_limit:
            self._service.tenancy.screen(exchange.identity, model)
        service, context, headers = self._service, self._context, exchange.head.headers
        request = Request(model, [], parse_version(version) if version else None, timeout_s=context.limits.timeout_s)
        body = exchange.inflated_body() if b"content-encoding" in headers else exchange.body
        wishes = decode_request(request, body, headers.get(JSON_LENGTH), service.config_for, context.limits.nesting)
        if context.http_forwards:
            forward_headers(context.http_forwards, headers, request, exchange)
        answer = partial(_answer, exchange, model, request.id, wishes)
        exchange.on_abandon = service.infer(request, wishes, exchange, answer).cancel

    def generate(self, form: type[OneAnswer | Events], exchange: Exchange, model: str, version: str) -> None:
        if exchange.identity.was_over_limit:
            self._service.tenancy.screen(exchange.identity, model)
        request = Request(model, [], parse_version(version), timeout_s=self._context.limits.timeout_s)
        config = self._service.config_for(request)
        request.streamed = is_decoupled(config)
        decode_prompt(request, view_of(exchange.inflated_body()), config, self._context.limits.nesting)
        if self._context.http_forwards:
            forward_headers(self._context.http_forwards, exchange.head.headers, request, exchange)
        call = self._service.infer(request, Wishes(), exchange, form(exchange, request).receive)
        exchange.on_abandon, exchange.on_pressure = call.cancel, call.hold


def _answer(exchange: Exchange, model: str, request_id: str, wishes: Wishes, reply: Reply) -> None:
    if reply.error is not None:
        exchange.fail(reply.error)
        return
    try:
        headers, body = encode_response(model, request_id, wishes, reply)
    except Exception as error:
        exchange.fail(error)
        return
    if (accepted := exchange.head.headers.get(b"accept-encoding")) and (encoding := best_encoding(accepted)):
        headers += b"Content-Encoding: %s\r\nVary: Accept-Encoding\r\n" % encoding.encode()
        if sum(map(len, body)) >= _DEFLATE_ON_THREAD_BYTES:
            exchange.respond_later(headers, asyncio.to_thread(deflate, body, encoding))
            return
        body = deflate(body, encoding)
    exchange.respond(200, headers, body)
