"""Writes the models that a chaos run or a benchmark serves."""

import itertools
from collections.abc import Mapping
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from inferbus.config.as_json import config_from_json


def write_model(folder: Path, config: dict[str, Any], source: Traversable | None = None) -> Path:
    """`source` becomes its model.py."""
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(text_format.MessageToString(config_from_json(config)))
    if source is not None:
        (folder / "1" / "model.py").write_bytes(source.read_bytes())
    return folder


def x_to_y(data_type: str, size: int = -1) -> dict[str, Any]:
    """The part of a config that gives a model the input X and the output Y."""
    sides = {"input": "X", "output": "Y"}
    return {side: [{"name": name, "data_type": data_type, "dims": [size]}] for side, name in sides.items()}


def in_a_row(*models: str) -> dict[str, Any]:
    """The part of a config that makes an ensemble, in which each model's Y is the next one's X."""
    tensors = ["X", *(f"between_{number}" for number in range(1, len(models))), "Y"]
    steps = [
        {"model_name": model, "model_version": -1, "input_map": {"X": source}, "output_map": {"Y": target}}
        for model, (source, target) in zip(models, itertools.pairwise(tensors), strict=True)
    ]
    return {"platform": "ensemble", "ensemble_scheduling": {"step": steps}}


def with_parameters(values: Mapping[str, object]) -> dict[str, Any]:
    return {"parameters": {key: {"string_value": str(value)} for key, value in values.items()}}
