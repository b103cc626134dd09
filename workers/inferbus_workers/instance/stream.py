"""The responses to one request of a decoupled model. A model that outruns its reader waits here."""

import asyncio
import contextlib
import threading
from collections.abc import Callable

from msgspec.structs import replace

from inferbus.protocol import flow
from inferbus.protocol.messages import Request
from inferbus.protocol.segments import Segment
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code, InferError, quoted
from inferbus_workers.backends.base import Arrays, Later, WithParameters
from inferbus_workers.instance.frames import Failure, Respond, Scope, Stalled
from inferbus_workers.instance.worker_channel import WorkerChannel

MAX_AHEAD = 32 * 2**20  # for a thread that other requests need too
LAST_CHANCE_S = 1

Encode = Callable[[Request, Arrays | InferError, list[Segment]], list[Tensor] | Failure]


class _Sender(threading.local):
    first: int | None = None  # the first request that this thread sent for
    shared = False


_sender = _Sender()


class ResponseStream:
    def __init__(self, model: str, channel: WorkerChannel, encode: Encode, request: Request, paced: bool) -> None:
        self.closed = False
        self._model = model
        self._channel = channel
        self._encode = encode
        self._number = request.number
        self._request = replace(request, inputs=[])  # without its memory
        self._batch_thread = threading.get_ident()
        self._sent = 0
        self._comes_again = False
        self._paced = paced
        channel.open_stream(request.number)

    def send(self, answer: Arrays | InferError | None, final: bool) -> None:
        if answer is not None and not self.closed and self._is_ahead(flow.WINDOW) and not self._wait_for_reader():
            problem = f"model {quoted(self._model)} is over {MAX_AHEAD} bytes ahead of this stream's reader"
            answer, final = InferError(Code.RESOURCE_EXHAUSTED, f"{problem}, and others wait for it; read faster"), True
            self._channel.cancel(self._number)
        if self.closed:
            return
        lent: list[Segment] = []
        result = None if answer is None else self._encode(self._request, answer, lent)
        self._sent += flow.cost_of(result if isinstance(result, list) else ())
        self._note_sender()
        self.closed = final
        parameters = answer.parameters if type(answer) is WithParameters else None
        self._channel.send(Respond(self._number, result, final, parameters), lent)

    def after_execute(self, answer: Arrays | InferError | Later) -> None:
        if answer is Later.RESCHEDULED:
            self._comes_again = True
            self._channel.close_stream(self._number)
        elif not isinstance(answer, Later):  # a backend that has only one response to give
            self.send(answer, final=True)

    def __del__(self) -> None:
        """Nothing can answer any more, so the caller must not be left waiting."""
        if self._comes_again:
            return
        self._channel.close_stream(self._number)
        if not self.closed:
            problem = f"model {quoted(self._model)} dropped the request without sending a response"
            failure = Failure(Code.INTERNAL, problem, Scope.SERVER)
            with contextlib.suppress(OSError):
                self._channel.send(Respond(self._number, None if self._sent else failure, True))

    def _is_ahead(self, limit: int) -> bool:
        return self._paced and self._sent - self._channel.credits.get(self._number, self._sent) > limit

    def _wait_for_reader(self) -> bool:
        """Say whether the stream can go on. It may not keep another request waiting for more than a moment."""
        channel, number = self._channel, self._number
        if channel.is_cancelled(number):  # which also reads any credit that has come
            return True
        if self._is_ahead(flow.WINDOW) and not self._holds_others():
            channel.send(Stalled(True))
            channel.wait_until(
                lambda: not self._is_ahead(flow.WINDOW) or number in channel.cancelled or self._holds_others()
            )
            channel.send(Stalled(False))
        credit = channel.credits.get(number)
        return channel.wait_until(
            lambda: (
                not self._is_ahead(MAX_AHEAD) or channel.credits.get(number) != credit or number in channel.cancelled
            ),
            LAST_CHANCE_S,
        )

    def _note_sender(self) -> None:
        if _sender.first is None:
            _sender.first = self._number
        _sender.shared |= _sender.first != self._number

    def _holds_others(self) -> bool:
        if threading.get_ident() == self._batch_thread:
            return self._channel.crowded
        with contextlib.suppress(RuntimeError):
            return bool(asyncio.get_running_loop())
        return _sender.shared
