"""Makes a model's samples from an ensemble's, such as images or text, by running the steps that come before it."""

import copy
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from inferbus.config.as_json import config_to_json
from inferbus.config.rules import is_ensemble
from inferbus.config.text import config_text
from inferbus.protocol.arrays import datatype_of
from inferbus.protocol.protos import Message, model_config_pb2
from inferbus.samples.requests import Sample, fit_request, read_samples
from inferbus.system.errors import SetupError, quoted
from inferbus_cli.launch.own_server import own_server
from inferbus_workers.backends.base import Arrays, Config
from inferbus_workers.repository.folders import CONFIG_FILE, find_models, read_model

_FRONT = "inferbus-samples"  # the ensemble of those steps
_CHANNEL = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
]


def samples_through(name: str, model_folder: Path, config: Config, paths: Sequence[Path], most: int) -> list[Sample]:
    models = find_models([model_folder.parent])
    if name not in models or not is_ensemble(ensemble := read_model(name, models[name])[-1].config):
        raise SetupError(f"--through is {quoted(name)}, which is no ensemble in {model_folder.parent}")
    step = next((step for step in ensemble.ensemble_scheduling.step if step.model_name == config["name"]), None)
    if step is None:
        raise SetupError(f"ensemble {quoted(name)} has no step for model {quoted(config['name'])}")
    outer, upstream = read_samples(paths, config_to_json(ensemble), most), _upstream_of(ensemble, step, config)
    found: list[Arrays] = [{}] * len(outer)
    if upstream.output:
        with _serving(upstream, models) as client:
            found = [_ask(client, upstream, sample) for sample in outer]
    samples = []
    for sample, made in zip(outer, found, strict=True):
        tensors = sample.inputs | made
        samples += fit_request(
            sample.origin, {own: tensors[each] for own, each in step.input_map.items()}, config, most
        )
    return samples


def _upstream_of(ensemble: Message, step: Message, config: Config) -> Message:
    """The ensemble, cut off where `step` would begin."""
    makers = {tensor: each for each in ensemble.ensemble_scheduling.step for tensor in each.output_map.values()}
    upstream = model_config_pb2.ModelConfig(platform="ensemble", max_batch_size=ensemble.max_batch_size)
    needed, waiting = set(), list(step.input_map.values())
    while waiting:
        if (tensor := waiting.pop()) not in needed:
            needed.add(tensor)
            waiting += makers[tensor].input_map.values() if tensor in makers else ()
    for each in map(copy.deepcopy, ensemble.ensemble_scheduling.step):
        for unused in [own for own, tensor in each.output_map.items() if tensor not in needed]:
            del each.output_map[unused]
        if each.output_map:
            upstream.ensemble_scheduling.step.append(each)
    upstream.input.extend(tensor for tensor in ensemble.input if tensor.name in needed)
    rows = [-1] if config["max_batch_size"] and not ensemble.max_batch_size else []
    taken = {step.input_map[each["name"]]: each for each in config["input"] if each["name"] in step.input_map}
    for tensor, declared in taken.items():
        if tensor in makers:
            dims = (
                declared["dims"][1:] if ensemble.max_batch_size and not config["max_batch_size"] else declared["dims"]
            )
            upstream.output.add(name=tensor, data_type=declared["data_type"], dims=rows + dims)
    return upstream


@contextmanager
def _serving(upstream: Message, models: dict[str, Path]) -> Iterator[Any]:
    with tempfile.TemporaryDirectory(prefix="inferbus-samples-") as extra:
        (folder := Path(extra, _FRONT)).mkdir()
        (folder / CONFIG_FILE).write_text(config_text(upstream), "utf-8")
        flags = [f"--model-repository={path}" for path in (extra, next(iter(models.values())).parent)]
        flags += ["--model-control-mode=explicit", f"--load-model={_FRONT}", "--gpu-models-on-cpu", "--log-info=false"]
        with (
            own_server("gRPC", flags) as address,
            triton.InferenceServerClient(address, channel_args=_CHANNEL) as client,
        ):
            yield client


def _ask(client: Any, upstream: Message, sample: Sample) -> Arrays:
    inputs = []
    for name in (tensor.name for tensor in upstream.input if tensor.name in sample.inputs):
        array = sample.inputs[name]
        inputs.append(triton.InferInput(name, array.shape, datatype_of(name, array)).set_data_from_numpy(array))
    try:
        result = client.infer(_FRONT, inputs)
    except InferenceServerException as error:
        raise SetupError(f"the ensemble fails on {sample.origin}: {error.message()}") from None
    return {tensor.name: np.array(result.as_numpy(tensor.name)) for tensor in upstream.output}
