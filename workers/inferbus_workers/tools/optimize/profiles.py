"""The shapes that a TensorRT plan is built for."""

import re
from collections.abc import Sequence

import numpy as np

from inferbus.samples.requests import Sample
from inferbus.system.errors import SetupError, quoted
from inferbus_workers.backends.base import Config, model_dims
from inferbus_workers.tools.optimize.job import Bounds

_SHAPE = r"\d{1,9}(?:x\d{1,9})*"
_ENTRY = re.compile(rf"(.+)=({_SHAPE}):({_SHAPE}):({_SHAPE})", re.IGNORECASE)


def read_shapes(entries: Sequence[str]) -> dict[str, Bounds]:
    given = {}
    for entry in entries:
        if not (match := _ENTRY.fullmatch(entry.strip())):
            raise SetupError(f"--shape is {quoted(entry)}; expected NAME=LEAST:BEST:MOST, as in ids=1x1:8x64:8x512")
        given[match[1]] = Bounds(*([*map(int, shape.lower().split("x"))] for shape in match.groups()[1:]))
    return given


def profile_for(config: Config, given: dict[str, Bounds], samples: Sequence[Sample]) -> dict[str, Bounds]:
    """A variable dimension is never taken from the samples, since the plan would refuse any longer request."""
    names, rows = [tensor["name"] for tensor in config["input"]], config["max_batch_size"]
    if unknown := [name for name in given if name not in names]:
        raise SetupError(f"--shape names {quoted(unknown[0])}, but the model's inputs are {names}")
    profile, missing = {}, []
    for tensor in config["input"]:
        name, dims = tensor["name"], model_dims(tensor)
        least, most = [1] * bool(rows) + dims, [rows] * bool(rows) + dims
        if name in given:
            profile[name] = _checked(name, given[name], most, rows)
        elif -1 not in dims:
            profile[name] = Bounds(least, most, most)
        else:
            missing.append(_suggestion(name, least, rows, samples))
    if missing:
        raise SetupError(f"a plan needs the range of each variable dimension. The samples need: {' '.join(missing)}")
    return profile


def _checked(name: str, bounds: Bounds, declared: list[int], rows: int) -> Bounds:
    what = f"--shape of {quoted(name)}"
    if any(len(shape) != len(declared) for shape in bounds):
        raise SetupError(f"{what} needs {len(declared)} dimensions, as in {declared}")
    for axis, (least, best, most, size) in enumerate(zip(*bounds, declared, strict=True)):
        if not least <= best <= most:
            raise SetupError(f"{what} has {least}:{best}:{most} in dimension {axis}; they must not decrease")
        if rows and axis == 0:
            if least > 1 or most < rows:
                raise SetupError(f"{what} must take batches of 1 to {rows}, the model's max_batch_size")
        elif size >= 0 and not least == most == size:
            raise SetupError(f"{what} must be {size} in dimension {axis}, as in the config")
    return bounds


def _suggestion(name: str, declared: list[int], rows: int, samples: Sequence[Sample]) -> str:
    seen = np.array(
        [sample.inputs[name].shape for sample in samples if name in sample.inputs] or [tuple(map(abs, declared))]
    )
    least, best, most = np.where(np.array(declared) < 0, 1, declared), np.median(seen, 0).astype(int), seen.max(0)
    if rows:
        best[0] = most[0] = rows
    return f"--shape {name}=" + ":".join("x".join(map(str, shape)) for shape in (least, best, most))
