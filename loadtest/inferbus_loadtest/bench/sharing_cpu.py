"""A light model beside a saturated heavy one on this machine's cores, such as DistilBERT beside ResNet-50."""

import math
import shlex
from pathlib import Path

import numpy as np
from google.protobuf import text_format
from pydantic import BaseModel, DirectoryPath, Field

from inferbus.arrays import DTYPES, Array
from inferbus.config.text import parse_config, read_text
from inferbus.datatypes import from_config_type
from inferbus.host import usable_cores
from inferbus.protos import Message, model_config_pb2, service_pb2
from inferbus_loadtest.bench import Report, say
from inferbus_loadtest.bench.kit.beside import Load, row_of
from inferbus_loadtest.bench.kit.load import Call, Timings
from inferbus_loadtest.bench.kit.testbed import Testbed
from inferbus_loadtest.chaos.calls import PATIENCE_S, Line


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
    serve, load = (
        [*bed.programs.inferbus, "serve"],
        Load(settings.rate, 2 * max(1, heavy.max_batch_size), settings.seconds),
    )
    servers = {"inferbus, sharing off": [*serve, "--device-sharing=false"], "inferbus": serve}
    if settings.other:
        servers["the other"] = shlex.split(settings.other)
    rows: list[dict[str, object]] = []
    alone: tuple[Timings, Timings] | None = None
    for name, command in servers.items():
        say(f"measuring {name}")
        server = await bed.server(command, f"--model-repository={bed.repository}")
        line = Line(server.grpc_port)
        calls = _call_of(line, light, settings.length), _call_of(line, heavy, settings.length)
        if alone is None or command is not serve:
            alone = await load.alone(*calls)
            rows.append(row_of(name, "each alone", alone, alone))
        rows.append(row_of(name, "together", await load.together(*calls), alone))
        await line.close()
        await bed.stop(server.member)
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


def _call_of(line: Line, config: Message, length: int) -> Call:
    """Every element is 1, which suits token ids, masks and pixels alike. Each answer must be like the first."""
    request = service_pb2.ModelInferRequest(model_name=config.name)
    first: list[Array] = []
    for tensor in config.input:
        datatype = from_config_type(model_config_pb2.DataType.Name(tensor.data_type))
        shape = [*([1] if config.max_batch_size else []), *(length if size < 0 else size for size in tensor.dims)]
        request.inputs.add(name=tensor.name, datatype=datatype, shape=shape)
        ones = (
            b"\x01\x00\x00\x001" * math.prod(shape)
            if datatype == "BYTES"
            else np.ones(shape, DTYPES[datatype]).tobytes()
        )
        request.raw_input_contents.append(ones)

    async def call() -> None:
        response = await line.stub.ModelInfer(request, timeout=PATIENCE_S)
        if (datatype := response.outputs[0].datatype) != "BYTES":
            values = np.frombuffer(response.raw_output_contents[0], DTYPES[datatype]).astype(float)
            first[:] = first or [values]
            if not np.allclose(values, first[0], rtol=0.01, atol=0.01):
                raise ValueError("the answer differs from the first")

    return call
