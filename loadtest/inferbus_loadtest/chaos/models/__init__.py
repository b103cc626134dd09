"""The models that a chaos run serves. Every answer follows from its request, so a wrong one shows."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from inferbus.config.as_json import config_from_json

SLOW_S = 0.02

_TENSORS = {
    side: [{"name": name, "data_type": "TYPE_INT64", "dims": [-1]}] for side, name in (("input", "X"), ("output", "Y"))
}
_BATCHED = {"backend": "python", "max_batch_size": 16, **_TENSORS}
_UNBATCHED = {"backend": "python", **_TENSORS}


def _step(source: str, target: str) -> dict[str, Any]:
    return {"model_name": "double", "model_version": -1, "input_map": {"X": source}, "output_map": {"Y": target}}


_CONFIGS: dict[str, dict[str, Any]] = {
    "double": _BATCHED | {"dynamic_batching": {}},
    "chain": {"platform": "ensemble", "max_batch_size": 16, **_TENSORS}
    | {"ensemble_scheduling": {"step": [_step("X", "between"), _step("between", "Y")]}},
    "count": _UNBATCHED | {"model_transaction_policy": {"decoupled": True}},
    "total": _BATCHED | {"sequence_batching": {"oldest": {}, "max_sequence_idle_microseconds": 15_000_000}},
    "slow": _UNBATCHED | {"parameters": {"sleep_s": {"string_value": str(SLOW_S)}}},
}
_SOURCES = {"double": "double.py", "slow": "double.py", "count": "count.py", "total": "total.py"}


def write_repository(folder: Path) -> None:
    for name, config in _CONFIGS.items():
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "config.pbtxt").write_text(text_format.MessageToString(config_from_json(config)))
        if name in _SOURCES:
            (folder / name / "1" / "model.py").write_bytes(
                resources.files(__name__).joinpath(_SOURCES[name]).read_bytes()
            )


def changed_config(name: str, revision: int) -> str:
    """An override that differs from the last, so that the model really is loaded again."""
    return json.dumps(_CONFIGS[name] | {"parameters": {"revision": {"string_value": str(revision)}}})
