"""Straight to a cluster's queues, as a producer calls."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from inferbus.bus.base import Bus
from inferbus.caller import Caller
from inferbus.description import describe
from inferbus.protocol.datatypes import to_config_type
from inferbus.protocol.messages import Request
from inferbus.protocol.tensors import Tensor
from inferbus.samples.requests import Config
from inferbus_loadtest.perf.loops import Call
from inferbus_loadtest.perf.target import Model


class NatsTarget:
    protocol = "nats"

    def __init__(self, bus: Bus, timeout_s: float) -> None:
        self._caller, self._timeout_s = Caller(bus), timeout_s
        self._computed: defaultdict[Model, Counter[str]] = defaultdict(Counter)

    async def config(self, model: Model) -> Config:
        told = await describe(self._caller, model.name, _version(model), self._timeout_s)
        inputs = [
            {"name": p.name, "data_type": to_config_type(p.datatype), "dims": list(p.dims), "optional": p.optional}
            for p in told.inputs
        ]
        config = {"max_batch_size": told.max_batch_size, "input": inputs}
        config["model_transaction_policy"] = {"decoupled": told.decoupled}
        return config | ({"sequence_batching": {}} if told.sequences else {})

    async def statistics(self, model: Model) -> list[dict[str, Any]]:
        """A producer cannot read the registry, but each reply says how long its batch ran."""
        return [{"inference_stats": {"compute_infer": dict(self._computed[model])}}]

    def prepare(self, model: Model, inputs: Sequence[Tensor]) -> Call:
        return partial(self._send, model, inputs)

    async def close(self) -> None:
        """The bus is its owner's to close."""

    async def _send(self, model: Model, inputs: Sequence[Tensor]) -> None:
        request = Request(model.name, list(inputs), _version(model), timeout_s=self._timeout_s)
        reply = await self._caller.wait_for(request)
        if reply.error:
            raise reply.error
        computed = self._computed[model]
        computed["count"] += 1
        computed["ns"] += reply.compute.input_ns + reply.compute.infer_ns + reply.compute.output_ns


def _version(model: Model) -> int | None:
    return int(model.version) if model.version else None
