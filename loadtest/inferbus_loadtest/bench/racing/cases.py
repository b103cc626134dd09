"""What is sent in a race, and the models that the built-in cases call."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np

from inferbus.protocol.arrays import from_array
from inferbus.protocol.tensors import Tensor
from inferbus_loadtest.perf.target import Model, Outputs
from inferbus_loadtest.repositories import in_a_row, with_parameters, write_model, x_to_y

STRIDE = 1024  # of the model that answers a large tensor with a small one

_TENSORS = {"max_batch_size": 64, **x_to_y("TYPE_FP32")}
_LINKS = ("link_1", "link_2", "link_3")


@dataclass(frozen=True)
class Case:
    model: Model
    clients: int
    requests: Sequence[Sequence[Tensor]]  # sent in turn
    answers: Sequence[Outputs]  # to the first of them
    grpc: bool = False
    as_json: bool = False


def write_echo(folder: Path, stride: int = 1, on_demand: bool = False) -> None:
    config = {"backend": "python", **_TENSORS, "dynamic_batching": {}, "instance_group": [{"kind": "KIND_CPU"}]}
    parameters = {"stride": stride} | ({"inferbus.load": "on_demand"} if on_demand else {})
    write_model(folder, config | with_parameters(parameters), resources.files(__package__) / "echo.py")


def write_repository(folder: Path) -> None:
    for name in ("echo", *_LINKS):
        write_echo(folder / name)
    write_echo(folder / "thin", STRIDE)
    write_model(folder / "chain", _TENSORS | in_a_row(*_LINKS))


def _small(model: str, clients: int, grpc: bool = False) -> Case:
    x = np.arange(16, dtype=np.float32)[None] / 4
    return Case(Model(model), clients, [[from_array("X", x)]], [{"Y": x}], grpc, as_json=True)


def _picture(side: int, clients: int) -> Case:
    x = np.random.default_rng(0).random((1, 3 * side * side), np.float32)
    return Case(Model("thin"), clients, [[from_array("X", x)]], [{"Y": x[:, ::STRIDE]}])


CASES = {
    "http": _small("echo", 64),
    "grpc": _small("echo", 64, grpc=True),
    "single": _small("echo", 1),
    "chain": _small("chain", 64),
    "image": _picture(224, 8),
    "frame": _picture(640, 4),
}
