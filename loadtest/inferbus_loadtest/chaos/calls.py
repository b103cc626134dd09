"""Numbered requests over stock gRPC, each held against the answer that it must get."""

import asyncio
import enum
from typing import Any, Self

import grpc
import numpy as np
from tritonclient.grpc import service_pb2_grpc

from inferbus.protocol.arrays import Array
from inferbus.protocol.protos import Message, service_pb2
from inferbus_loadtest import LOOPBACK
from inferbus_loadtest.chaos.models import LATE_S

PATIENCE_S = 60  # far short of the server's own deadline, so that this cannot pass for an answer
LARGE_VALUES = 2**18  # 2 MB, past NATS's message limit
POOLED_VALUES = 2**15  # 256 kB, which travels in pooled memory
STREAM_RESPONSES = 8

_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 250,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
}


class Outcome(enum.StrEnum):
    RIGHT = "right"
    ERROR = "clear errors"
    WRONG = "wrong"
    DUPLICATED = "duplicated"
    UNANSWERED = "unanswered"


Verdict = tuple[Outcome, str]


class Line:
    """One connection to a gateway."""

    def __init__(self, port: int) -> None:
        self._channel = grpc.aio.insecure_channel(f"{LOOPBACK}:{port}", list(_CHANNEL_OPTIONS.items()))
        self.stub: Any = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def plain(self, number: int) -> Verdict:
        return await self.ask(request_for("double", x := np.array([[number]])), [2 * x], streamed=number % 2 == 0)

    async def ensemble(self, number: int) -> Verdict:
        return await self.ask(request_for("chain", x := np.array([[number]])), [4 * x], streamed=number % 2 == 0)

    async def large(self, number: int) -> Verdict:
        return await self.ask(request_for("chain", x := np.arange(LARGE_VALUES)[None] + number), [4 * x])

    async def streamed(self, number: int) -> Verdict:
        x = np.arange(STREAM_RESPONSES) + number * STREAM_RESPONSES
        return await self.ask(request_for("count", x), list(x.reshape(-1, 1)), streamed=True)

    async def kept(self, number: int) -> Verdict:
        return await self.ask(request_for("keep", x := np.arange(POOLED_VALUES) + number), [x], streamed=True)

    async def forked(self, number: int) -> Verdict:
        """A branch outlives a failed one, and then a deadline. What follows each shows whether its input changed."""
        x = np.arange(POOLED_VALUES) + number
        for sent, deadline_s, words in ((-x, None, "refused on purpose"), (x, LATE_S / 2, "DEADLINE_EXCEEDED")):
            outcome, detail = await self._fork(sent, deadline_s)
            if outcome is Outcome.RIGHT and deadline_s is None:
                return Outcome.WRONG, "a request was answered though one of its branches failed"
            if outcome is not Outcome.RIGHT and words not in detail:
                return outcome, detail
            x = x + 1
            if (verdict := await self._fork(x))[0] is not Outcome.RIGHT:
                return verdict
        return Outcome.RIGHT, ""

    async def in_sequence(self, sequence_id: int, number: int, total: int, start: bool, end: bool) -> Verdict:
        request = request_for("total", np.array([[number]]))
        request.parameters["sequence_id"].int64_param = sequence_id
        request.parameters["sequence_start"].bool_param, request.parameters["sequence_end"].bool_param = start, end
        return await self.ask(request, [np.array([[total]])])

    async def ask(
        self,
        request: Message,
        expected: list[Array],
        streamed: bool = False,
        patience_s: float = PATIENCE_S,
        deadline_s: float | None = None,
    ) -> Verdict:
        """Only on a stream could a second answer be seen, so ordinary requests travel both ways."""
        answers: list[bytes] = []
        errors: list[str] = []
        call = (
            self.stub.ModelStreamInfer(iter([request]))
            if streamed
            else self.stub.ModelInfer(request, timeout=deadline_s)
        )
        try:
            async with asyncio.timeout(patience_s):
                if not streamed:
                    answers += (await call).raw_output_contents
                else:
                    async for message in call:
                        answers += message.infer_response.raw_output_contents
                        errors += filter(None, [message.error_message])
        except grpc.aio.AioRpcError as error:
            errors = errors or [f"{error.code().name}: {error.details()}"]
        except TimeoutError:
            call.cancel()
            return Outcome.UNANSWERED, f"nothing more came within {patience_s:g} s"
        return judge(answers, errors, [array.tobytes() for array in expected])

    async def _fork(self, x: Array, deadline_s: float | None = None) -> Verdict:
        request = request_for("fork", x)
        request.inputs.add(name="SMALL", datatype="INT64", shape=[1])
        request.raw_input_contents.append(x[:1].astype("<i8").tobytes())
        return await self.ask(request, [x, -x[:1]], deadline_s=deadline_s)


def judge(answers: list[bytes], errors: list[str], expected: list[bytes]) -> Verdict:
    if len(set(answers)) < len(answers) or len(errors) > 1:
        return Outcome.DUPLICATED, f"{len(answers)} answers and {len(errors)} errors"
    if answers != expected[: len(answers)]:
        return Outcome.WRONG, "an answer has the wrong values"
    if errors:
        return Outcome.ERROR, errors[0]
    if len(answers) < len(expected):
        return Outcome.UNANSWERED, f"the call ended after {len(answers)} of {len(expected)} answers"
    return Outcome.RIGHT, ""


def request_for(model: str, x: Array) -> Message:
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[x.astype("<i8").tobytes()])
    request.inputs.add(name="X", datatype="INT64", shape=x.shape)
    return request
