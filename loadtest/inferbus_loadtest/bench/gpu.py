"""Each backend's throughput at full batch under `inferbus serve`, as a share of a plain loop over the same runtime.

By default the model is the feed-forward part of BERT-base, in FP32, on 32 texts of 128 tokens.
"""

import asyncio
import subprocess
import sys

import msgspec
import numpy as np
from pydantic import BaseModel, Field
from tritonclient.grpc import aio

from inferbus.system.errors import SetupError
from inferbus_loadtest.bench import Report, say
from inferbus_loadtest.bench.kit import bare_runtime
from inferbus_loadtest.bench.kit.bare_runtime import ROWS, RUNTIMES, Network
from inferbus_loadtest.bench.kit.load import closed_loop
from inferbus_loadtest.bench.kit.testbed import Testbed
from inferbus_loadtest.repositories import write_model

USES_BROKERS = False
TARGET = 0.95
TOLERANCE = 0.05  # of the largest value; TF32 keeps ten bits
CALLERS = 4


class Settings(BaseModel):
    backend: str = Field("", pattern=f"^(|{'|'.join(RUNTIMES)})$", description=f"only one of {', '.join(RUNTIMES)}")
    on_gpu: bool = Field(True, description="false runs on the CPU")
    tokens: int = Field(128, ge=2, description="of each text")
    width: int = Field(768, ge=1, description="of each layer")
    layers: int = Field(12, ge=1, description="each of two matrices")
    seconds: float = Field(10, gt=0, description="how long each measurement lasts")


async def run(bed: Testbed, settings: Settings) -> Report:
    network, rows = Network(**settings.model_dump(exclude={"backend"})), []
    as_json = msgspec.json.encode(network).decode()
    for backend in [settings.backend] if settings.backend else RUNTIMES:
        folder = write_model(bed.repository / backend, _config(network)) / "1"
        command = [sys.executable, "-P", "-m", bare_runtime.__name__, backend, str(folder), as_json]
        bare = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        if bare.returncode:
            say(f"{backend} is left out: {bare.stderr.strip().rpartition(chr(10))[2]}")
        else:
            rows.append(await _compare(bed, backend, network, float(bare.stdout.split()[-1])))
    if not rows:
        raise SetupError("no backend could run; `inferbus doctor` shows what is installed")
    return {f"Batches of {ROWS} a second, where the target is {TARGET:.0%} of the bare runtime's": rows}


def _config(network: Network) -> dict[str, object]:
    return {
        "max_batch_size": ROWS,
        "dynamic_batching": {},
        "input": [{"name": "X", "data_type": "TYPE_INT64", "dims": [network.tokens]}],
        "output": [{"name": "Y", "data_type": "TYPE_FP32", "dims": [network.width]}],
        "instance_group": [{"kind": "KIND_GPU", "gpus": [0]} if network.on_gpu else {"kind": "KIND_CPU", "count": 1}],
    }


async def _compare(bed: Testbed, backend: str, network: Network, bare: float) -> dict[str, object]:
    flags = f"--model-repository={bed.repository}", "--model-control-mode=explicit", f"--load-model={backend}"
    server, x = await bed.serve(*flags, *["--gpus=all"] * network.on_gpu), network.batch()
    inputs = [aio.InferInput("X", x.shape, "INT64").set_data_from_numpy(x)]
    async with aio.InferenceServerClient(server.grpc_url) as client:
        found, expected = (await client.infer(backend, inputs)).as_numpy("Y")[:1], network.in_numpy(x[:1])
        timings = await closed_loop(
            lambda: client.infer(backend, inputs), CALLERS, network.seconds, network.seconds / 5
        )
    await bed.stop(server.member)
    share = timings.throughput / bare
    return {
        "backend": backend,
        "bare": round(bare, 1),
        "served": round(timings.throughput, 1),
        "share": round(share, 3),
        "meets the target": share >= TARGET,
        "right": bool(np.abs(found - expected).max() <= TOLERANCE * np.abs(expected).max()),
        "failed": timings.errors.total(),
    }
