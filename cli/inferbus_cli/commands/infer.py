"""`inferbus infer`: calls a model over HTTP, taking types and shapes from the model's own config."""

import argparse
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from inferbus.protocol.arrays import Array, from_array
from inferbus.protocol.datatypes import from_config_type
from inferbus.system.errors import SetupError, quoted
from inferbus_cli.http_client import ModelEndpoint, add_server_flags, server_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("inputs", nargs="*", metavar="NAME=VALUE", help="text, numbers, a JSON list, or @FILE")
    add_server_flags(parser)
    parser.add_argument(
        "--model-version", default="", metavar="N", help="the version (default: the one that answers unless asked)"
    )
    parser.add_argument("--output", action="append", metavar="NAME", help="an output to give; may be repeated")
    parser.add_argument("--classes", type=int, metavar="N", help="give only each output's N highest scores, labelled")


def run(flags: argparse.Namespace) -> None:
    endpoint = ModelEndpoint(server_from(flags), flags.model, flags.model_version)
    config = endpoint.config()
    inputs = [_read_input(argument, config) for argument in flags.inputs]
    outputs = flags.output or [output["name"] for output in config["output"]]
    parameters = {"classification": flags.classes} if flags.classes else {}
    request = {
        "inputs": [entry for entry, _ in inputs],
        "outputs": [{"name": name, "parameters": parameters} for name in outputs],
    }
    answer = endpoint.infer(request, b"".join(binary for _, binary in inputs))
    nested = {o["name"]: np.array(o["data"], object).reshape(o["shape"]).tolist() for o in answer["outputs"]}
    print(json.dumps(nested, ensure_ascii=False))


def _read_input(argument: str, config: Any) -> tuple[dict[str, Any], bytes]:
    """Give an input's JSON entry, and any binary data that goes with it."""
    name, equals, text = argument.partition("=")
    declared = {tensor["name"]: tensor for tensor in config["input"]}
    if not equals or name not in declared:
        raise SetupError(f"got {quoted(argument)}; expected NAME=VALUE, where NAME is one of {list(declared)}")
    datatype = from_config_type(declared[name]["data_type"])
    values = _read_file(Path(text[1:]), datatype) if text.startswith("@") else _parse(name, text, datatype)
    if values.dtype == object and any(isinstance(value, list) for value in values.flat):
        raise SetupError(f"input {quoted(name)} has lists of unequal length; expected evenly nested lists, or one list")
    shape = _fitted(values.shape, declared[name]["dims"], batches=config["max_batch_size"] > 0)
    entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": shape}
    if datatype != "BYTES":  # as JSON, so that the server checks each number against the type
        return entry | {"data": values.ravel().tolist()}, b""
    binary = bytes(from_array(name, values).view())
    return entry | {"parameters": {"binary_data_size": len(binary)}}, binary


def _parse(name: str, text: str, datatype: str) -> Array:
    try:
        value = json.loads(text if datatype == "BYTES" or text.lstrip().startswith("[") else f"[{text}]")
    except ValueError:
        value = None
    if datatype == "BYTES" and not (isinstance(value, list) and _all_text(value)):
        value = [os.fsencode(text)]
    if value is None:
        raise SetupError(f"input {quoted(name)} is {quoted(text)}; {datatype} expects numbers, as 1,2 or [[1],[2]]")
    return np.array(value, object)


def _all_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and bool(value) and all(map(_all_text, value)))


def _read_file(path: Path, datatype: str) -> Array:
    try:
        if path.suffix.lower() == ".npy":
            array: Array = np.load(path)
            return array
        if datatype == "BYTES":
            return np.array([path.read_bytes()], object)
        return np.array(json.loads(path.read_bytes()), object)
    except (OSError, ValueError, EOFError) as error:
        raise SetupError(f"cannot read {path} as .npy or JSON: {error}") from None


def _fitted(shape: tuple[int, ...], dims: list[int], batches: bool) -> list[int]:
    """Supply the dimensions that a value leaves out. The server refuses a shape that still does not fit."""
    rank = len(dims) + batches
    if len(shape) >= rank:
        return list(shape)
    size, row_size = math.prod(shape), math.prod(dims)
    if len(shape) == 1 and -1 not in dims and size % row_size == 0 and (batches or size == row_size):
        return [size // row_size, *dims] if batches else dims
    return [1] * (rank - len(shape)) + list(shape)
