"""A model that stands in for one on a GPU, and a call to it that checks the answer. Triton can serve it too."""

import itertools
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from inferbus.protocol.protos import Message
from inferbus_loadtest.chaos.calls import PATIENCE_S, Line, request_for
from inferbus_loadtest.repositories import with_parameters, write_model, x_to_y

SLOWDOWN_VARIABLE = "SIMULATED_SLOWDOWN"  # makes every such model of one server slower, by a factor

_numbers = itertools.count()


def write_simulated(
    repository: Path,
    name: str,
    batch_ms: float = 50,
    row_ms: float = 2,
    max_batch_size: int = 8,
    parameters: Mapping[str, str] | None = None,
    device: Path | None = None,
    config: Mapping[str, object] | None = None,
) -> Path:
    """Models that are given one `device`, a file to lock, run one batch at a time between them."""
    given = {"batch_ms": batch_ms, "row_ms": row_ms, "device": device or "", **(parameters or {})}
    fields = {
        "backend": "python",
        "max_batch_size": max_batch_size,
        **x_to_y("TYPE_INT64", 1),
        "dynamic_batching": {},
        "instance_group": [{"kind": "KIND_CPU", "count": 1}],
        **with_parameters(given),
        **(config or {}),
    }
    return write_model(repository / name, fields, resources.files(__package__) / "sleeper.py")


async def call_doubler(line: Line, model: str, rows: int = 1, metadata: Sequence[tuple[str, str]] = ()) -> Message:
    """Gives the gRPC response, or raises."""
    x = np.full((rows, 1), next(_numbers), "<i8")
    response = await line.stub.ModelInfer(request_for(model, x), metadata=metadata, timeout=PATIENCE_S)
    if response.raw_output_contents[0] != (2 * x).tobytes():
        raise ValueError("the answer has the wrong values")
    return response
