"""Many small ONNX models, loaded on demand within a memory budget that holds a few. Needs the onnx package."""

import asyncio
import contextlib
import json
import random
import signal
import time
from pathlib import Path

import numpy as np
import psutil
from pydantic import BaseModel, Field

from inferbus.protocol.protos import service_pb2
from inferbus.system import tasks
from inferbus.system.sizes import shown_size
from inferbus_loadtest.bench import Report, say
from inferbus_loadtest.bench.kit.load import Timings, closed_loop
from inferbus_loadtest.bench.kit.testbed import Testbed
from inferbus_loadtest.chaos.calls import PATIENCE_S, Line
from inferbus_loadtest.members import Member
from inferbus_loadtest.repositories import write_model, x_to_y

WIDTH = 256
IDLE_S = 10


class Settings(BaseModel):
    models: int = Field(200, ge=2, description="how many models there are")
    room: int = Field(10, ge=1, description="how many of them the budget holds")
    callers: int = Field(8, ge=1, description="how many call at once, after each model has been called alone")
    seconds: float = Field(30, gt=0, description="for how long they call")


async def run(bed: Testbed, settings: Settings) -> Report:
    for number in range(settings.models):
        _write_model(bed.repository / f"m{number}", factor=number)
    flags = [f"--model-repository={bed.repository}", "--load-on-demand", f"--idle-unload-secs={IDLE_S}"]
    worker = await bed.worker(*flags)
    gateway = await bed.gateway()
    line = Line(gateway.grpc_port)
    await _call(line, 0)
    await asyncio.sleep(1)
    one_bytes = json.loads(await gateway.get("/v2/fleet"))["workers"][0]["memory_bytes"]
    worker.signal(signal.SIGTERM)
    await worker.ended()
    budget = int(one_bytes * (settings.room + 0.5))
    worker = await bed.worker(*flags, f"--model-memory={budget}")
    await asyncio.sleep(1)
    samples = [before := _footprint(worker)]
    watcher = tasks.spawn(_keep_sampling(worker, samples))
    say(f"calling each of {settings.models} models once")
    cold = await _each_once(line, settings.models)
    say("calling them at random")
    choices, weights = random.Random(0), [1 / rank for rank in range(1, settings.models + 1)]
    mixed = await closed_loop(
        lambda: _call(line, choices.choices(range(settings.models), weights)[0]), settings.callers, settings.seconds, 0
    )
    await tasks.cancel(watcher)
    await line.close()
    await tasks.poll_until(lambda: len(worker.family()) == 1, 3 * IDLE_S)
    return {
        "Requests": [
            {"calls": what, "answered": len(each.latencies), **each.figures(), "slowest, ms": each.percentile_ms(100)}
            for what, each in (("each model cold", cold), ("at random, by Zipf's law", mixed))
        ],
        f"The worker, with a budget of {shown_size(budget)}": [
            {"when": when, "models loaded": count, "their memory": shown_size(theirs), "its own": shown_size(own)}
            for when, (count, theirs, own) in (
                ("before", before),
                ("at most", tuple(map(max, zip(*samples, strict=True)))),
                ("once idle", _footprint(worker)),
            )
        ],
    }


def _write_model(folder: Path, factor: int) -> None:
    from onnx import TensorProto, helper, numpy_helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", WIDTH]) for name in "XY")
    weights = numpy_helper.from_array(factor * np.eye(WIDTH, dtype=np.float32), "W")
    graph = helper.make_graph([helper.make_node("MatMul", ["X", "W"], ["Y"])], "scale", [x], [y], [weights])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    write_model(folder, {"max_batch_size": 8, **x_to_y("TYPE_FP32", WIDTH)})
    (folder / "1" / "model.onnx").write_bytes(model.SerializeToString())


async def _call(line: Line, number: int) -> None:
    x = np.arange(WIDTH, dtype="<f4")
    request = service_pb2.ModelInferRequest(model_name=f"m{number}", raw_input_contents=[x.tobytes()])
    request.inputs.add(name="X", datatype="FP32", shape=[1, WIDTH])
    if (await line.stub.ModelInfer(request, timeout=2 * PATIENCE_S)).raw_output_contents[0] != (number * x).tobytes():
        raise ValueError("the answer has the wrong values")


async def _each_once(line: Line, models: int) -> Timings:
    timings, first_at = Timings(0), time.monotonic()
    for number in range(models):
        began_at = time.monotonic()
        try:
            await _call(line, number)
            timings.latencies.append(time.monotonic() - began_at)
        except Exception as error:
            timings.errors[str(error)] += 1
    timings.seconds = time.monotonic() - first_at
    return timings


def _footprint(worker: Member) -> tuple[int, int, int]:
    """How many processes its models have, their private memory, and its own."""
    sizes = []
    for process in worker.family():
        with contextlib.suppress(psutil.Error):
            sizes.append((memory := process.memory_info()).rss - memory.shared)
    return len(sizes) - 1, sum(sizes[1:]), sizes[0]


async def _keep_sampling(worker: Member, samples: list[tuple[int, int, int]]) -> None:
    while True:
        samples.append(await asyncio.to_thread(_footprint, worker))
        await asyncio.sleep(0.5)
