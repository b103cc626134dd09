"""Runs a model's `model_warmup` samples on an instance, before it takes requests."""

import asyncio
import time
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from inferbus.config.tensors import datatype_of
from inferbus.protocol.messages import Request
from inferbus.protocol.protos import Message
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code, LoadError, quoted
from inferbus_workers.executor.instance_handle import InstanceHandle, RanOutOfMemory
from inferbus_workers.instance.frames import Failure, Respond, Results, request_numbers
from inferbus_workers.repository import samples
from inferbus_workers.repository.signature import Signature


class Sample(NamedTuple):
    name: str
    inputs: list[Tensor]
    requests: int
    times: int


def read_samples(config: Message, folder: Path) -> list[Sample]:
    signature, batch = Signature(config), (1,) if config.max_batch_size else ()
    return [
        Sample(
            sample.name,
            [signature.for_model(_input(name, entry, batch, folder)) for name, entry in sorted(sample.inputs.items())],
            max(1, sample.batch_size) if batch else 1,
            max(1, sample.count),
        )
        for sample in config.model_warmup
    ]


async def warm_up(instance: InstanceHandle, config: Message, sample: Sample) -> None:
    outputs = tuple(output.name for output in config.output)
    for _ in range(sample.times):
        batch = [
            Request(config.name, sample.inputs, None, outputs, number=next(request_numbers))
            for _ in range(sample.requests)
        ]
        if failure := await _run(instance, batch, config.model_transaction_policy.decoupled):
            problem = f"the model_warmup sample {quoted(sample.name)} failed: {failure.message}"
            raise (
                RanOutOfMemory(problem, instance.gpu) if failure.code is Code.RESOURCE_EXHAUSTED else LoadError(problem)
            )


async def _run(instance: InstanceHandle, batch: list[Request], decoupled: bool) -> Failure | None:
    events: asyncio.Queue[Results | Respond] = asyncio.Queue()
    for request in batch if decoupled else ():
        instance.open_stream(request.number, events.put_nowait)
    instance.device.start(len(batch), False, time.monotonic())
    instance.execute(batch, lambda results, _crashed: events.put_nowait(results))
    executed = False
    while not executed or instance.is_streaming or not events.empty():
        event = await events.get()
        if isinstance(event, Results):
            executed = True
            for index in event.rescheduled:
                instance.forget(batch[index].number)
        for result in chain([event.failure], *event.results) if isinstance(event, Results) else [event.result]:
            if isinstance(result, Failure):
                return result
    return None


def _input(name: str, entry: Message, batch: tuple[int, ...], folder: Path) -> Tensor:
    described = name, datatype_of(entry), (*batch, *entry.dims)
    if entry.input_data_file:
        return samples.from_file(*described, folder / "warmup", entry.input_data_file)
    return samples.random(*described) if entry.random_data else samples.zeros(*described)
