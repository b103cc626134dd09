"""What a compiled .pt2 assumes of its inputs. Its native code reads any other type, shape or layout as if it were that.

PyTorch's own checks are off unless a variable is set, and then refuse a batch of 1. So they are read from the source
that the archive carries, and applied here.
"""

import math
import re
import zipfile
from typing import Any, NamedTuple

import torch

from inferbus.system.errors import invalid, quoted

_CHECK = re.compile(r"void check_input_\d+\((.*?)(?=AOTI_NOINLINE)", re.DOTALL)
_DTYPE = re.compile(r"(\w+)_expected_dtype = aoti_torch_dtype_(\w+)\(")
_FIXED = re.compile(r"if \((\d+) != \w+_size\[(\d+)\]\)")
_BOUND = re.compile(r"if \(\w+_size\[(\d+)\] ([<>]) (\d+)\)")
_STRIDE = re.compile(r"if \((\d+) != \w+_stride\[(\d+)\]\)")
_SHAPE = re.compile(r"assert_size_stride\((\w+), \{([^{}]*)\}")
_SYMBOL = re.compile(r"s\d+")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Assumed(NamedTuple):
    dtype: torch.dtype
    sizes: list[tuple[int, float]]  # the least and the most
    symbols: dict[int, str]  # by axis; axes with the same one must be equal, in all inputs
    strides: dict[int, int]  # those that depend on no variable size


def read_assumptions(file: str) -> list[Assumed]:
    """One for each input, or none if the archive has no source."""
    with zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if name.endswith(".cpp")]
        sources = (archive.read(name).decode(errors="replace") for name in names)
        source = next((text for text in sources if "void check_input_0(" in text), "")
    shapes = {name: [size.strip() for size in sizes.split(",")] for name, sizes in _SHAPE.findall(source)}
    return [_assumed(check, shapes) for check in _CHECK.findall(source) if _DTYPE.search(check)]


def fitted(names: list[str], values: list[Any], assumptions: list[Assumed]) -> list[Any]:
    """Give the tensors in the layout that is assumed, or refuse them."""
    seen: dict[str, tuple[str, int]] = {}
    for name, value, assumed in zip(names, values, assumptions, strict=True):
        shape = list(value.shape)
        if value.dtype != assumed.dtype:  # such as a sequence's control input
            raise TypeError(f"input {quoted(name)} is {value.dtype}; the model was compiled for {assumed.dtype}")
        if len(shape) != len(assumed.sizes) or not all(
            least <= size <= most for size, (least, most) in zip(shape, assumed.sizes, strict=True)
        ):
            sizes = ", ".join(f"{least} to {most}" if least < most else str(least) for least, most in assumed.sizes)
            raise invalid(f"input {quoted(name)} has shape {shape}; the model was compiled for [{sizes}]")
        for axis, symbol in assumed.symbols.items():
            other, size = seen.setdefault(symbol, (name, shape[axis]))
            if shape[axis] != size:
                raise invalid(f"input {quoted(name)} has shape {shape}; expected {size}, as in {quoted(other)}")
    return list(map(_laid_out, values, assumptions))


def _assumed(check: str, shapes: dict[str, list[str]]) -> Assumed:
    variable, dtype = _DTYPE.findall(check)[0]
    strides = {int(axis): int(stride) for stride, axis in _STRIDE.findall(check)}
    sizes: dict[int, tuple[int, float]] = {int(axis): (int(size),) * 2 for size, axis in _FIXED.findall(check)}
    for axis, sign, bound in _BOUND.findall(check):
        least, most = sizes.get(int(axis), (0, math.inf))
        # Export takes every variable size to be 2 or more, though its code also runs with 1.
        sizes[int(axis)] = (least, int(bound)) if sign == ">" else (1 if bound == "2" else int(bound), most)
    shape = [size for size in shapes.get(variable, ()) if size]
    rank = max(len(shape), 1 + max((*sizes, *strides), default=-1))
    symbols = {axis: size for axis, size in enumerate(shape) if _SYMBOL.fullmatch(size)}
    return Assumed(getattr(torch, dtype), [sizes.get(axis, (0, math.inf)) for axis in range(rank)], symbols, strides)


def _laid_out(value: Any, assumed: Assumed) -> Any:
    def fits(tensor: Any) -> bool:
        return all(tensor.shape[axis] < 2 or tensor.stride(axis) == size for axis, size in assumed.strides.items())

    if fits(value):
        return value
    if len(assumed.strides) == value.ndim:
        order = sorted(assumed.strides, key=assumed.strides.__getitem__, reverse=True)
        moved = value.permute(order).contiguous().permute([order.index(axis) for axis in range(value.ndim)])
    else:
        moved = value.contiguous(memory_format=_CHANNELS_LAST.get(value.ndim, torch.contiguous_format))
    if not fits(moved):
        raise ValueError(f"the model was compiled for the strides {assumed.strides}; use contiguous examples")
    return moved
