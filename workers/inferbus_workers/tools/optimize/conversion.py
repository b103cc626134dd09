"""Converts a model and measures the result. This runs in a process of its own."""

import dataclasses
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from inferbus.samples.files import spread
from inferbus.samples.requests import Sample
from inferbus.system.errors import InferError, LoadError, SetupError
from inferbus_workers.backends.base import Arrays
from inferbus_workers.tools.optimize import graphs, int8
from inferbus_workers.tools.optimize.job import Job, Result, Timing
from inferbus_workers.tools.optimize.measures import output_errors, time_both
from inferbus_workers.tools.trial import Trial

MOST_TIMED_ROWS = 64
MOST_WATCHED_SAMPLES = 32


def convert(job: Job) -> Result:
    """Leaves the first candidate that is within the tolerance, or else the last."""
    logging.getLogger().addHandler(logging.NullHandler())  # the converters advise steps that are taken here
    ort.set_default_logger_severity(3)
    spec, source, target = job.original, _onnx_file(Path(job.original.file)), Path(job.converted.file)
    if job.profile is not None and "CUDAExecutionProvider" not in ort.get_available_providers():
        spec = dataclasses.replace(spec, gpu=None, instance_kind="CPU")
    result = Result(graphs.size_of(source), original_device="CPU" if spec.gpu is None else "GPU")
    _say(f"running the original on {len(job.checks)} samples")
    expected = _answers(original := Trial(spec), job.checks, "the original")
    converted: Trial | None = None
    for model, note in _candidates(job, source, [tensor["name"] for tensor in original.config["input"]]):
        if converted is not None:
            converted.stop()
        result.converted_bytes, result.notes = _write(job, model, target), [note] * bool(note)
        try:
            converted = Trial(job.converted)
        except LoadError as error:
            raise SetupError(f"the converted model does not load: {error}") from None
        result.errors = output_errors(expected, _answers(converted, job.checks, "the converted model"))
        _say(f"{note or 'converted'}; the error is {max(each.error for each in result.errors):.2%}")
        if result.is_within(job.tolerance):
            break
    assert converted is not None
    if job.precision == "fp16" and job.converted.gpu is None:
        result.overflow = graphs.first_overflow(target, spread(job.checks, MOST_WATCHED_SAMPLES))
    result.timings = list(_timings(original, converted, job.checks))
    return result


def _onnx_file(path: Path) -> Path:
    return path / "model.onnx" if path.is_dir() else path


def _candidates(job: Job, source: Path, inputs: list[str]) -> Iterator[tuple[onnx.ModelProto, str]]:
    model = graphs.read_original(source, inputs)
    if job.precision == "fp32":
        yield model, ""
        return
    graphs.require_float32(model, source)
    if job.precision == "fp16":
        yield graphs.to_fp16(model, job.scratch), ""
        return
    _say(f"calibrating on {len(job.calibration)} samples")
    accelerators = job.converted.config["optimization"].get("execution_accelerators", {})
    names = [accelerator["name"].lower() for accelerator in accelerators.get("gpu_execution_accelerator", ())]
    yield from int8.candidates(model, job.calibration, job.profile is not None or "tensorrt" in names, job.scratch)


def _write(job: Job, model: onnx.ModelProto, target: Path) -> int:
    if job.profile is None:
        return graphs.size_of(graphs.write(model, target))
    from inferbus_workers.tools.optimize.plans import build_plan

    _say("building the plan, which may take minutes")
    build_plan(graphs.write(model, job.scratch / "for-plan.onnx"), target, job.profile, job.converted.gpu or 0)
    return target.stat().st_size


def _answers(model: Trial, samples: Sequence[Sample], called: str) -> list[Arrays]:
    answers = []
    for sample in samples:
        try:
            answers.append({name: array.copy() for name, array in model.run(sample.inputs).items()})
        except Exception as error:  # the runtime's errors share no other base
            raise SetupError(f"{called} fails on {sample.origin}: {error}") from None
    return answers


def _timings(original: Trial, converted: Trial, samples: Sequence[Sample]) -> Iterator[Timing]:
    by_size = sorted((sample.inputs for sample in samples), key=lambda inputs: sum(a.size for a in inputs.values()))
    typical, largest = by_size[len(by_size) // 2], min(original.config["max_batch_size"], MOST_TIMED_ROWS)
    for rows in sorted({1, largest or 1}):
        inputs = {name: np.concatenate([array] * rows) for name, array in typical.items()} if rows > 1 else typical
        try:
            yield time_both(original.run, converted.run, inputs, rows)
        except InferError as error:
            raise SetupError(f"a batch of {rows} rows fails: {error}") from None


def _say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
