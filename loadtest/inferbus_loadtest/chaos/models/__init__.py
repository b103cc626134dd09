"""The models that a chaos run serves. Every answer follows from its request, so a wrong one shows."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from inferbus_loadtest.repositories import in_a_row, with_parameters, write_model, x_to_y

SLOW_S = 0.02

_UNBATCHED = {"backend": "python", **x_to_y("TYPE_INT64")}
_BATCHED = _UNBATCHED | {"max_batch_size": 16}
_CONFIGS: dict[str, dict[str, Any]] = {
    "double": _BATCHED | {"dynamic_batching": {}},
    "chain": {"max_batch_size": 16, **x_to_y("TYPE_INT64"), **in_a_row("double", "double")},
    "count": _UNBATCHED | {"model_transaction_policy": {"decoupled": True}},
    "total": _BATCHED | {"sequence_batching": {"oldest": {}, "max_sequence_idle_microseconds": 15_000_000}},
    "slow": _UNBATCHED | with_parameters({"sleep_s": SLOW_S}),
}
_SOURCES = {"double": "double.py", "slow": "double.py", "count": "count.py", "total": "total.py"}


def write_repository(folder: Path) -> None:
    for name, config in _CONFIGS.items():
        write_model(folder / name, config, resources.files(__name__) / _SOURCES[name] if name in _SOURCES else None)


def changed_config(name: str, revision: int) -> str:
    """An override that differs from the last, so that the model really is loaded again."""
    return json.dumps(_CONFIGS[name] | with_parameters({"revision": revision}))
