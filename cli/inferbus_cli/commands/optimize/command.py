"""The flags of `inferbus optimize`, and its steps in order."""

import argparse
import dataclasses
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

from inferbus.config.as_json import config_to_json
from inferbus.protocol.protos import Message
from inferbus.samples import requests
from inferbus.samples.requests import Sample
from inferbus.system.errors import LoadError, SetupError, install_command
from inferbus_cli.commands.optimize.report import Report, as_json, as_text, notes_for
from inferbus_workers.backends.base import Config, ModelSpec, added_inputs
from inferbus_workers.backends.catalog import model_file
from inferbus_workers.devices.inventory import VISIBLE, choose_gpus
from inferbus_workers.devices.nvml import NoGpus
from inferbus_workers.environments.variables import variables_for
from inferbus_workers.tools.check.probe import probe
from inferbus_workers.tools.optimize import profiles
from inferbus_workers.tools.optimize.job import Job, Precision, Result
from inferbus_workers.tools.optimize.versions import PLAN_FILE, RECORD_FILE, Original
from inferbus_workers.tools.subprocess_call import call_apart
from inferbus_workers.tools.trial import lone_spec

REFUSED = 3  # the exit status; 1 says that it could not try
TOLERANCES = {"fp32": 0.01, "fp16": 0.01, "int8": 0.05}
HELD_OUT_EVERY = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="the folder of an ONNX model in a repository, or of one of its versions")
    add("--precision", type=str.lower, choices=list(TOLERANCES), help="int8 needs --samples; fp32 is for --tensorrt")
    add("--tensorrt", action="store_true", help="build a TensorRT plan for this machine's GPU")
    add("--samples", type=Path, nargs="+", action="extend", metavar="PATH", help="files, or folders, of real inputs")
    add("--through", metavar="ENSEMBLE", help="the samples are for this ensemble, whose steps feed the model")
    add("--max-samples", type=int, default=256, metavar="N", help="how many of them to use (default: 256)")
    add("--tolerance", type=_share, metavar="SHARE", help="the largest relative error (default: 1%%, and 5%% for int8)")
    add("--shape", action="append", default=[], metavar="NAME=LEAST:BEST:MOST", help="an input's range in a plan")
    add("--gpus", metavar="N", help="the GPU to measure on (default: the CPU, and GPU 0 for --tensorrt)")
    add("--dry-run", action="store_true", help="report, and write nothing")
    add("--json", action="store_true", help="print the report as JSON")


def run(flags: argparse.Namespace) -> None:
    _check_flags(flags)
    try:
        with tempfile.TemporaryDirectory(prefix="inferbus-optimize-") as scratch:
            report = _optimize(flags, Path(scratch))
    except (LoadError, OSError) as error:
        raise SetupError(str(error)) from None
    print(as_json(report) if flags.json else as_text(report))
    if not report.accepted:
        sys.exit(REFUSED)


def _share(text: str) -> float:
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a share from 0 to 1, as 0.02 or 2%")
    return share


def _check_flags(flags: argparse.Namespace) -> None:
    for is_wrong, problem in (
        (flags.precision in (None, "fp32") and not flags.tensorrt, "give --precision fp16 or int8, or --tensorrt"),
        (flags.precision == "int8" and not flags.samples, "INT8 is calibrated on real inputs; give --samples"),
        (flags.through and not flags.samples, "--through needs --samples"),
        (flags.shape and not flags.tensorrt, "--shape is for --tensorrt"),
        (flags.max_samples < 1, "--max-samples must be 1 or more"),
    ):
        if is_wrong:
            raise SetupError(problem)
    needed = {"onnxruntime": "onnx", "onnx": "optimize"}
    for module, extra in (needed | ({"tensorrt": "tensorrt", "cupy": "tensorrt"} if flags.tensorrt else {})).items():
        if importlib.util.find_spec(module) is None:
            raise SetupError(f"this needs the package {module}; run: {install_command(extra)}")


def _optimize(flags: argparse.Namespace, scratch: Path) -> Report:
    original = Original(flags.model)
    precision: Precision = flags.precision or "fp32"
    tolerance = TOLERANCES[precision] if flags.tolerance is None else flags.tolerance
    shapes, visible = profiles.read_shapes(flags.shape), _chosen_gpu(flags)
    if not flags.dry_run:
        original.require_writable()
    file = model_file(original.config, original.folder / str(original.version))
    spec = lone_spec(config_to_json(original.config), original.folder, original.version, file)
    samples = _samples(flags, config := _completed(spec), original.folder, {n: b.best for n, b in shapes.items()})
    calibration, checks = _divided(samples) if precision == "int8" else ([], samples)
    (draft := scratch / "version").mkdir()
    new_config = original.prepare_plan_config(draft) if flags.tensorrt else original.prepare_same_config(draft)
    job = Job(
        _on(spec, bool(visible)),
        _on(_converted(spec, new_config, draft / (PLAN_FILE if flags.tensorrt else file.name)), bool(visible)),
        precision,
        tolerance,
        calibration,
        checks,
        profiles.profile_for(config, shapes, samples) if flags.tensorrt else None,
        scratch,
    )
    variables = variables_for(spec) | visible
    result: Result = call_apart("inferbus_workers.tools.optimize.conversion:convert", job, variables)
    result.notes += notes_for(job, original.config, made_up=not flags.samples)
    report = Report.of(job, result)
    if report.accepted and not flags.dry_run:
        (draft / RECORD_FILE).write_text(as_json(report) + "\n")
        report.written = str(original.folder / str(original.publish(draft)))
    return report


def _chosen_gpu(flags: argparse.Namespace) -> dict[str, str]:
    """The variable that makes it the only one."""
    if flags.gpus is None and not flags.tensorrt:
        return {}
    try:
        return {VISIBLE: choose_gpus(flags.gpus or "0", os.environ)[0].uuid}
    except NoGpus as error:
        raise SetupError(f"there is no GPU: {error}") from None


def _completed(spec: ModelSpec) -> Config:
    verdict = probe(spec)
    problems = [problem for problem in (verdict.failure, verdict.missing_package, *verdict.mismatches) if problem]
    if problems or verdict.completed is None:
        raise SetupError(f"{spec.file} does not load as it is: {problems[0].message}; see `inferbus check`")
    config = verdict.completed
    if special := added_inputs(config) + [tensor["name"] for tensor in config["input"] if tensor["allow_ragged_batch"]]:
        raise SetupError(f"the server makes or joins the inputs {special}, so no sample can stand for a request")
    if config["cc_model_filenames"]:
        raise SetupError("cc_model_filenames asks for a file for each kind of GPU, and a new version would have one")
    return config


def _samples(flags: argparse.Namespace, config: Config, folder: Path, shapes: dict[str, list[int]]) -> list[Sample]:
    if flags.through:
        from inferbus_cli.commands.optimize.through import samples_through

        samples = samples_through(flags.through, folder, config, flags.samples, flags.max_samples)
    elif flags.samples:
        samples = requests.read_samples(flags.samples, config, flags.max_samples)
    else:
        samples = requests.made_up_samples(config, shapes)
    return [requests.reshaped(sample, config) for sample in samples]


def _divided(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """A model does better on the samples that calibrated it, so others must judge it."""
    if len(samples) < HELD_OUT_EVERY:
        raise SetupError(f"INT8 needs at least {HELD_OUT_EVERY} samples, and better 100; these make {len(samples)}")
    calibration = list(samples)
    del calibration[1::HELD_OUT_EVERY]
    return calibration, samples[1::HELD_OUT_EVERY]


def _converted(spec: ModelSpec, config: Message, file: Path) -> ModelSpec:
    return dataclasses.replace(spec, config=config_to_json(config), file=str(file))


def _on(spec: ModelSpec, gpu: bool) -> ModelSpec:
    return dataclasses.replace(spec, gpu=0, instance_kind="GPU") if gpu else spec
