"""Calls a simulated model over HTTP for less CPU than a gateway spends, so that the caller is not what is measured."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Sequence

import numpy as np

from inferbus.protocol.arrays import from_array
from inferbus.system.errors import Code, InferError
from inferbus_loadtest import LOOPBACK
from inferbus_loadtest.perf.loops import Call
from inferbus_loadtest.perf.over_http import HttpTarget
from inferbus_loadtest.perf.target import Access, Model

OVER_LIMIT = "HTTP 429"


@contextlib.asynccontextmanager
async def calling(ports: Sequence[int], model: str, key: str = "") -> AsyncIterator[Call]:
    """Each port in turn."""
    targets, inputs = (
        [HttpTarget(f"{LOOPBACK}:{port}", Access(key)) for port in ports],
        [from_array("X", np.array([[21]]))],
    )
    turns = itertools.cycle([(target, target.encode(Model(model), inputs, as_json=True)) for target in targets])

    async def call() -> None:
        target, message = next(turns)
        try:
            body = await target.answer(message)
        except InferError as error:
            raise ValueError(OVER_LIMIT if error.code is Code.RESOURCE_EXHAUSTED else error.message) from None
        if b'"data":[42]' not in body:
            raise ValueError("the answer has the wrong values")

    try:
        yield call
    finally:
        for target in targets:
            await target.close()
