"""ONNX Runtime in a plain loop, on what a race's requests bring to the ONNX model that they reach."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from inferbus.protocol.arrays import Array, from_array, to_array
from inferbus.protocol.tensors import Tensor
from inferbus.samples.requests import Config, Sample, reshaped
from inferbus.system.errors import SetupError
from inferbus.system.host import usable_cores
from inferbus_loadtest.bench import say
from inferbus_loadtest.bench.racing.cases import Case
from inferbus_loadtest.bench.racing.generators import Replies
from inferbus_loadtest.bench.racing.laps import Lap, Runner
from inferbus_loadtest.perf.over_http import HttpTarget
from inferbus_loadtest.perf.target import Model
from inferbus_loadtest.perf.traffic import configs_within, steps_of

Feed = dict[str, Array]


async def bare_runners(target: HttpTarget, repository: Path, case: Case) -> dict[str, Runner]:
    """One session with every core, and a session for each core. None unless the model has exactly one ONNX step."""
    configs = await configs_within(target, case.model)
    steps = steps_of(configs[case.model]) or [case.model]
    found = [model for model in steps if configs[model].get("backend") == "onnxruntime"]
    if len(found) != 1:
        say(f"model {case.model} has {len(found)} ONNX steps, not one, so the bare runtime is left out")
        return {}
    model, config, feeds = found[0], configs[found[0]], []
    for request in case.requests:
        arrays = await _inputs_of(model, target, configs[case.model], request)
        feeds.append({name: _decoded(each) for name, each in reshaped(Sample("", arrays), config).inputs.items()})
    version = model.version or str(max(map(int, (await target.metadata(model))["versions"])))
    file = repository / model.name / version / (config["default_model_filename"] or "model.onnx")
    outputs, cores = [tensor["name"] for tensor in config["output"]], usable_cores()
    return {
        f"bare, {count} x {threads} threads": partial(
            _lap, [_open(file, threads) for _ in range(count)], outputs, feeds
        )
        for count, threads in ((1, cores), (cores, 1))
    }


async def _inputs_of(model: Model, target: HttpTarget, ensemble: Config, request: Sequence[Tensor]) -> Feed:
    """Has the server run the ensemble's steps one by one, until it is this model's turn."""
    arrays = {tensor.name: to_array(tensor) for tensor in request}
    waiting = list(zip(steps_of(ensemble), ensemble.get("ensemble_scheduling", {}).get("step", ()), strict=True))
    if not waiting:
        return arrays
    while ready := next((each for each in waiting if arrays.keys() >= set(each[1]["input_map"].values())), None):
        waiting.remove(ready)
        step, wiring = ready
        inputs = {name: arrays[source] for name, source in wiring["input_map"].items()}
        if step == model:
            return inputs
        outputs = await target.outputs(target.encode(step, [from_array(*each) for each in inputs.items()]))
        arrays |= {wiring["output_map"][name]: array for name, array in outputs.items() if name in wiring["output_map"]}
    raise SetupError(f"a request does not reach model {model}; give --bare=false")


def _decoded(array: Array) -> Array:
    return np.vectorize(bytes.decode, [object])(array) if array.dtype == object else array


def _open(file: Path, threads: int) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return ort.InferenceSession(file / "model.onnx" if file.is_dir() else file, options, ["CPUExecutionProvider"])


async def _lap(sessions: Sequence[Any], outputs: list[str], feeds: Sequence[Feed], seconds: int) -> Lap:
    """As with a server, a run that is under way when the time is up does not count."""
    turns, latencies_ms = itertools.cycle(feeds), list[float]()
    ends_at, cpu_before_s = time.monotonic() + seconds, time.process_time()

    def keep_running(session: Any) -> None:
        while (began_at := time.monotonic()) < ends_at:
            session.run(outputs, next(turns))  # which releases the GIL
            if (now := time.monotonic()) < ends_at:
                latencies_ms.append(1000 * (now - began_at))

    with ThreadPoolExecutor(len(sessions)) as threads:
        await asyncio.gather(*(asyncio.wrap_future(threads.submit(keep_running, each)) for each in sessions))
    return Lap(Replies.of(latencies_ms, seconds), time.process_time() - cpu_before_s)
