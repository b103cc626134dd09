"""A worker with no repository, on a network of its own, joins a fleet. Its answers are compared. Needs root."""

import asyncio
import itertools
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from inferbus.protocol.protos import service_pb2
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code, InferError, SetupError
from inferbus_loadtest.bench import Report, say
from inferbus_loadtest.bench.kit.answers import agree, sample_requests
from inferbus_loadtest.bench.kit.other_host import OtherHost, other_host
from inferbus_loadtest.bench.kit.testbed import Testbed
from inferbus_loadtest.chaos.calls import PATIENCE_S, Line
from inferbus_loadtest.perf.over_grpc import GrpcTarget
from inferbus_loadtest.perf.target import Access, Model, Outputs

TOLERANCE = 1e-4  # batches and threads may add in another order


class Settings(BaseModel, protected_namespaces=()):
    model_repository: Path = Field(description="the models to serve")
    via: Literal["share", "push"] = Field("share", description="share, from a worker that loads nothing, or push")
    input_data: str = Field("", description="a folder with MODEL.json, as perf_analyzer takes; random numbers if not")
    requests: int = Field(20, ge=1, description="how many requests each model gets")
    size: int = Field(16, ge=1, description="the length of a variable dimension of random numbers")


async def run(bed: Testbed, settings: Settings) -> Report:
    repository = settings.model_repository.absolute()
    local = await bed.serve(f"--model-repository={repository}")
    with other_host() as host, tempfile.TemporaryDirectory(prefix="inferbus-far-") as cache:
        bed.put_brokers_on(host.near_address)
        joined_s = await _join(bed, host, settings, Path(cache))
        fetched = sum({each.stat().st_ino: each.stat().st_blocks * 512 for each in Path(cache).rglob("*")}.values())
        gateway = await bed.gateway()
        async with Line(local.grpc_port) as line:
            index = await line.stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(ready=True))
        near, far = GrpcTarget(local.grpc_url, Access()), GrpcTarget(gateway.grpc_url, Access())
        try:
            models = sorted({Model(each.name) for each in index.models})
            rows = [await _compare(model, near, far, settings) for model in models]
        finally:
            await asyncio.gather(near.close(), far.close())
    if wrong := [row for row in rows if row["different"]]:
        raise SetupError(f"the worker's answers differ from the local server's: {wrong}")
    return {
        "Joining": [{"via": settings.via, "ready after s": round(joined_s, 1), "cache MB": round(fetched / 1e6, 1)}],
        "Answers, beside a local server's": rows,
    }


async def _join(bed: Testbed, host: OtherHost, settings: Settings, cache: Path) -> float:
    repository, flags = settings.model_repository.absolute(), [f"--model-cache-dir={cache}"]
    if settings.via == "push":
        await bed.command("models", "push", str(repository))
    else:  # so that only the far worker can answer
        await bed.worker(f"--model-repository={repository}", "--model-control-mode=explicit")
        flags += ["--model-control-mode=explicit", "--load-model=*"]
    say("starting the worker")
    command = [*host.hiding(repository, bed.folder), *bed.programs.inferbus, "worker", *flags]
    worker, began = bed.member("far", command, "the worker is ready"), time.monotonic()
    worker.variables |= await bed.brokers()
    worker.start()
    await worker.ready()
    return time.monotonic() - began


async def _compare(model: Model, near: GrpcTarget, far: GrpcTarget, settings: Settings) -> dict[str, object]:
    say(f"comparing {model.name}")
    file = Path(settings.input_data, f"{model.name}.json")
    requests = sample_requests(
        await near.config(model), settings.size, [file] if settings.input_data and file.is_file() else []
    )
    counts = dict.fromkeys(("same", "different", "refused by both"), 0)
    for inputs in itertools.islice(itertools.cycle(requests), settings.requests):
        expected, got = await asyncio.gather(_ask(near, model, inputs), _ask(far, model, inputs))
        if isinstance(expected, Code) or isinstance(got, Code):
            counts["refused by both" if expected is got else "different"] += 1
        else:
            counts["same" if agree(got, expected, TOLERANCE) else "different"] += 1
    return {"model": model.name, "requests": settings.requests, **counts}


async def _ask(target: GrpcTarget, model: Model, inputs: Sequence[Tensor]) -> Outputs | Code:
    try:
        return await asyncio.wait_for(target.outputs(target.encode(model, inputs)), PATIENCE_S)
    except InferError as error:
        return error.code
    except TimeoutError:
        return Code.DEADLINE_EXCEEDED
