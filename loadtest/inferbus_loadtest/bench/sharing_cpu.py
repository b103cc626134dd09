"""A light model beside a saturated heavy one on this machine's cores, such as DistilBERT beside ResNet-50."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from google.protobuf import text_format
from pydantic import BaseModel, DirectoryPath, Field

from inferbus.config.as_json import config_to_json
from inferbus.config.text import parse_config, read_text
from inferbus.protocol.protos import Message, model_config_pb2
from inferbus.system.host import usable_cores
from inferbus_loadtest.bench import Report
from inferbus_loadtest.bench.kit.answers import agree, sample_requests
from inferbus_loadtest.bench.kit.beside import Load, compare
from inferbus_loadtest.bench.kit.load import Call
from inferbus_loadtest.bench.kit.testbed import Endpoint, Testbed
from inferbus_loadtest.chaos.calls import PATIENCE_S
from inferbus_loadtest.perf.over_grpc import GrpcTarget
from inferbus_loadtest.perf.target import Access, Model, Outputs

TOLERANCE = 0.01


class Settings(BaseModel):
    light: DirectoryPath = Field(description="the folder of the light model, whose config lists its inputs")
    heavy: DirectoryPath = Field(description="the folder of the heavy model")
    length: int = Field(32, ge=1, description="the size of any dimension that a config leaves open")
    rate: float = Field(10, gt=0, description="the light model's requests a second")
    seconds: float = Field(15, gt=0, description="how long each measurement lasts")
    other: str = Field("", description="the command of another server, which gets the same folders")


async def run(bed: Testbed, settings: Settings) -> Report:
    light, heavy = _link(settings.light, bed.repository / "light"), _link(settings.heavy, bed.repository / "heavy")
    light.optimization.priority = model_config_pb2.ModelOptimizationPolicy.PRIORITY_MAX
    for config in (light, heavy):
        config.parameters["intra_op_thread_count"].string_value = str(usable_cores())  # the same for every server
        (bed.repository / config.name / "config.pbtxt").write_text(text_format.MessageToString(config))

    @contextlib.asynccontextmanager
    async def calls_to(server: Endpoint) -> AsyncIterator[tuple[Call, Call]]:
        target = GrpcTarget(server.grpc_url, Access())
        try:
            yield await _call_of(target, light, settings.length), await _call_of(target, heavy, settings.length)
        finally:
            await target.close()

    load = Load(settings.rate, 2 * max(1, heavy.max_batch_size), settings.seconds)
    rows = await compare(bed, load, settings.other, calls_to)
    return {f"{settings.light.name} at PRIORITY_MAX, beside {settings.heavy.name}": rows}


def _link(folder: Path, target: Path) -> Message:
    """Everything but the config, which is given back under the new name."""
    target.mkdir()
    for entry in folder.resolve().iterdir():
        if entry.name != "config.pbtxt":
            (target / entry.name).symlink_to(entry)
    config = parse_config(read_text(path := folder / "config.pbtxt"), str(path))
    config.name = target.name
    return config


async def _call_of(target: GrpcTarget, config: Message, length: int) -> Call:
    """Always the same request, so each answer must be like the first."""
    message = target.encode(Model(config.name), sample_requests(config_to_json(config), length)[0])

    async def ask() -> Outputs:
        async with asyncio.timeout(PATIENCE_S):
            return await target.outputs(message)

    async def call() -> None:
        if not agree(await ask(), first, TOLERANCE):
            raise ValueError("the answer differs from the first")

    first = await ask()
    return call
