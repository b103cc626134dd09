"""What the process that converts a model is asked, and what it answers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from inferbus.samples.requests import Sample
from inferbus_workers.backends.base import ModelSpec

Precision = Literal["fp32", "fp16", "int8"]


class Bounds(NamedTuple):
    """The shapes that a plan takes for one input."""

    least: list[int]
    best: list[int]
    most: list[int]


@dataclass(frozen=True)
class Job:
    original: ModelSpec
    converted: ModelSpec  # its file is to be written
    precision: Precision
    tolerance: float
    calibration: list[Sample]
    checks: list[Sample]
    profile: dict[str, Bounds] | None  # for a TensorRT plan
    scratch: Path


@dataclass(frozen=True)
class OutputError:
    output: str
    error: float  # over all samples; infinite where the new version gives NaN or infinity and the original does not
    worst_sample: float
    same_top_class: float | None  # the share of rows, for an output that may be scores


@dataclass(frozen=True)
class Timing:
    rows: int
    original_ms: float
    converted_ms: float


@dataclass
class Result:
    original_bytes: int
    converted_bytes: int = 0
    original_device: str = "CPU"
    errors: list[OutputError] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    overflow: str = ""  # the name of a tensor that FP16 cannot hold
    notes: list[str] = field(default_factory=list)

    def is_within(self, tolerance: float) -> bool:
        return not self.overflow and all(each.error <= tolerance for each in self.errors)
