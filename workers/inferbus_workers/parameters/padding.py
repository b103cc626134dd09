"""The `inferbus.pad` parameters, which let requests of unlike lengths share a batch."""

from dataclasses import dataclass
from typing import Any

from inferbus.config.parameters import ParameterError, number, read_parameter
from inferbus.protocol.arrays import exact_numbers
from inferbus.protocol.datatypes import from_config_type
from inferbus.system.errors import quoted

PAD, TRIM, MAX_WASTE = "inferbus.pad", "inferbus.pad.trim", "inferbus.pad.max_waste"
DEFAULT_MAX_WASTE = 0.1


@dataclass(frozen=True)
class Padding:
    fills: dict[str, float]  # by input
    input_axes: dict[str, int]  # counting the batch dimension
    output_axes: dict[str, int]
    max_waste: float  # padding, as a share of a batch's real elements


def read_padding(config: dict[str, Any]) -> Padding | None:
    written = sorted(key for key in config["parameters"] if key.startswith(PAD))
    if not written:
        return None
    if stray := [key for key in written if PAD not in written or key not in (PAD, TRIM, MAX_WASTE)]:
        raise ParameterError(stray[0], f"cannot be used; expected {PAD}, and perhaps {TRIM} and {MAX_WASTE}")
    if "dynamic_batching" not in config or config["max_batch_size"] < 2:
        raise ParameterError(PAD, "needs dynamic_batching, and a max_batch_size of 2 or more")
    fills = read_parameter(config, PAD, None, _fills, "inputs, each perhaps with a number, such as ids=1,mask") or {}
    inputs, outputs = _variable_axes(config["input"]), _variable_axes(config["output"])
    for tensor in config["input"]:
        if tensor["data_type"] == "TYPE_STRING" or tensor["optional"] or tensor["allow_ragged_batch"]:
            inputs.pop(tensor["name"], None)
    trimmed = read_parameter(config, TRIM, list(outputs), _entries, "names with commas between")
    for key, names, known in ((PAD, list(fills) or [""], inputs), (TRIM, trimmed, outputs)):
        if stray := [name for name in names if name not in known]:
            raise ParameterError(
                key, f"names {quoted(stray[0])}; expected tensors with a dimension of -1: {list(known)}"
            )
    for tensor in (tensor for tensor in config["input"] if tensor["name"] in fills):
        try:
            exact_numbers(fills[tensor["name"]], from_config_type(tensor["data_type"]))
        except ValueError as expected:
            problem = f"fills {quoted(tensor['name'])} with {fills[tensor['name']]:g}; expected {expected}"
            raise ParameterError(PAD, problem) from None
    max_waste = read_parameter(config, MAX_WASTE, DEFAULT_MAX_WASTE, number(), "0 or more, such as 0.1")
    return Padding(fills, {name: inputs[name] for name in fills}, {name: outputs[name] for name in trimmed}, max_waste)


def _variable_axes(tensors: list[dict[str, Any]]) -> dict[str, int]:
    """The first dimension of any size in each tensor, as the model sees it."""
    shapes = {each["name"]: each["reshape"]["shape"] if "reshape" in each else each.get("dims", []) for each in tensors}
    return {name: 1 + dims.index(-1) for name, dims in shapes.items() if -1 in dims}


def _entries(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(",") if entry.strip()]


def _fills(text: str) -> dict[str, float]:
    pairs = [entry.partition("=") for entry in _entries(text)]
    return {
        name.strip(): int(fill) if fill.strip().lstrip("-").isdecimal() else float(fill or 0) for name, _, fill in pairs
    }
