"""A worker with no repository, on a network of its own, joins a fleet. Its answers are compared. Needs root."""

import asyncio
import base64
import json
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import grpc
import numpy as np
from pydantic import BaseModel, Field
from tritonclient.utils import serialize_byte_tensor

from inferbus.arrays import DTYPES
from inferbus.errors import SetupError, quoted
from inferbus.protos import Message, service_pb2
from inferbus_loadtest.bench import Report, say
from inferbus_loadtest.bench.kit.other_host import OtherHost, other_host
from inferbus_loadtest.bench.kit.testbed import Testbed, read_url
from inferbus_loadtest.chaos.calls import PATIENCE_S, Line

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
        near, far = Line(local.grpc_port), Line(gateway.grpc_port)
        try:
            index = await near.stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(ready=True))
            names = sorted({model.name for model in index.models})
            rows = [await _compare(name, local.http_port, near, far, settings) for name in names]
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


async def _compare(model: str, http_port: int, near: Line, far: Line, settings: Settings) -> dict[str, object]:
    say(f"comparing {model}")
    config = json.loads(await asyncio.to_thread(read_url, http_port, f"/v2/models/{model}/config"))
    tensors = (await near.stub.ModelMetadata(service_pb2.ModelMetadataRequest(name=model))).inputs
    samples, generator = _read_samples(settings.input_data, model), np.random.default_rng(0)
    counts = dict.fromkeys(("same", "different", "refused by both"), 0)
    for number in range(settings.requests):
        request = service_pb2.ModelInferRequest(model_name=model)
        for tensor in tensors:
            rows = [1] if config.get("max_batch_size") else []
            dims = [settings.size if each < 0 else each for each in tensor.shape[len(rows) :]]
            given = samples[number % len(samples)].get(tensor.name) if samples else None
            dims = given.get("shape", dims) if isinstance(given, dict) else dims
            request.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=[*rows, *dims])
            request.raw_input_contents.append(_contents(given, tensor.datatype, dims, generator))
        expected, got = await asyncio.gather(_ask(near, request), _ask(far, request))
        if isinstance(expected, grpc.StatusCode) or isinstance(got, grpc.StatusCode):
            counts["refused by both" if expected is got else "different"] += 1
        else:
            counts["same" if _agree(expected, got) else "different"] += 1
    return {"model": model, "requests": settings.requests, **counts}


def _read_samples(folder: str, model: str) -> list[dict[str, Any]]:
    if not folder or not (path := Path(folder, f"{model}.json")).is_file():
        return []
    try:
        return [dict(each) for each in json.loads(path.read_bytes())["data"]]
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f'{path} is not like {{"data": [{{"INPUT": [...]}}]}}: {quoted(error)}') from None


def _contents(given: Any, datatype: str, dims: list[int], generator: np.random.Generator) -> bytes:
    given = given.get("content", given) if isinstance(given, dict) else given
    if isinstance(given, dict):
        return base64.b64decode(given["b64"])
    if datatype == "BYTES":
        texts = generator.integers(0, 1000, dims).astype(str) if given is None else given
        return bytes(serialize_byte_tensor(np.array(texts, object)).item())
    if given is None:  # whole numbers are small, because they are often indexes into a table
        given = generator.integers(0, 2, dims) if DTYPES[datatype].kind in "biu" else generator.random(dims)
    return np.array(given, DTYPES[datatype]).tobytes()


async def _ask(line: Line, request: Message) -> Message | grpc.StatusCode:
    try:
        return await line.stub.ModelInfer(request, timeout=PATIENCE_S)
    except grpc.aio.AioRpcError as error:
        return error.code()


def _agree(expected: Message, got: Message) -> bool:
    if expected.outputs != got.outputs:
        return False
    for tensor, one, other in zip(got.outputs, expected.raw_output_contents, got.raw_output_contents, strict=True):
        if tensor.datatype.startswith(("FP", "BF")):
            values, others = (np.frombuffer(each, DTYPES[tensor.datatype]).astype(float) for each in (one, other))
            if not np.allclose(values, others, TOLERANCE, TOLERANCE, equal_nan=True):
                return False
        elif one != other:
            return False
    return True
