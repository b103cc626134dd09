"""The models that a chaos run serves. Every answer follows from its request, so a wrong one shows."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from inferbus_loadtest.repositories import in_a_row, with_parameters, write_model, x_to_y

SLOW_S = 0.02
LATE_S = 0.05

_UNBATCHED = {"backend": "python", **x_to_y("TYPE_INT64")}
_BATCHED = _UNBATCHED | {"max_batch_size": 16}
_BRANCHES = {"late": ("X", "Y"), "refuse": ("SMALL", "Z")}  # each step's model, its input and its output
_FORK = {
    "platform": "ensemble",
    "input": [{"name": name, "data_type": "TYPE_INT64", "dims": [-1]} for name, _ in _BRANCHES.values()],
    "output": [{"name": name, "data_type": "TYPE_INT64", "dims": [-1]} for _, name in _BRANCHES.values()],
    "ensemble_scheduling": {
        "step": [
            {"model_name": model, "model_version": -1, "input_map": {"X": source}, "output_map": {"Y": target}}
            for model, (source, target) in _BRANCHES.items()
        ]
    },
}
_CONFIGS: dict[str, dict[str, Any]] = {
    "double": _BATCHED | {"dynamic_batching": {}},
    "chain": {"max_batch_size": 16, **x_to_y("TYPE_INT64"), **in_a_row("double", "double")},
    "count": _UNBATCHED | {"model_transaction_policy": {"decoupled": True}},
    "total": _BATCHED | {"sequence_batching": {"oldest": {}, "max_sequence_idle_microseconds": 15_000_000}},
    "slow": _UNBATCHED | with_parameters({"sleep_s": SLOW_S}),
    "keep": _UNBATCHED | {"model_transaction_policy": {"decoupled": True}},
    "late": _UNBATCHED | with_parameters({"sleep_s": LATE_S}),
    "refuse": _UNBATCHED,
    "fork": _FORK,
}
_SOURCES = {name: f"{name}.py" for name in ("double", "count", "total", "keep", "refuse")}
_SOURCES |= {"slow": "double.py", "late": "keep.py"}


def write_repository(folder: Path) -> None:
    for name, config in _CONFIGS.items():
        write_model(folder / name, config, resources.files(__name__) / _SOURCES[name] if name in _SOURCES else None)


def changed_config(name: str, revision: int) -> str:
    """An override that differs from the last, so that the model really is loaded again."""
    return json.dumps(_CONFIGS[name] | with_parameters({"revision": revision}))
