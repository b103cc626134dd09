"""What `inferbus optimize` tells its user, and leaves beside the new version."""

from collections.abc import Iterator
from typing import Self

import msgspec

from inferbus.protocol.protos import Message, model_config_pb2
from inferbus_cli.tables import table_of
from inferbus_workers.tools.optimize.job import Bounds, Job, OutputError, Result, Timing

FORMAT = 1
FEW_SAMPLES = 32


class Report(msgspec.Struct):
    format: int
    model: str
    from_version: int
    precision: str
    plan_shapes: dict[str, Bounds] | None
    calibration_samples: int
    checked_samples: int
    original_bytes: int
    converted_bytes: int
    original_device: str
    converted_device: str
    timings: list[Timing]
    errors: list[OutputError]
    overflow: str
    tolerance: float
    accepted: bool
    notes: list[str]
    written: str | None = None

    @classmethod
    def of(cls, job: Job, result: Result) -> Self:
        return cls(
            FORMAT,
            job.original.name,
            job.original.version,
            job.precision,
            job.profile,
            len(job.calibration),
            len(job.checks),
            result.original_bytes,
            result.converted_bytes,
            result.original_device,
            job.converted.instance_kind,
            result.timings,
            result.errors,
            result.overflow,
            job.tolerance,
            result.is_within(job.tolerance),
            result.notes,
        )


def notes_for(job: Job, config: Message, made_up: bool) -> Iterator[str]:
    on_cpu = job.converted.gpu is None
    if made_up:
        yield "the error was measured on random inputs; give --samples to measure it on real ones"
    if 0 < len(job.calibration) < FEW_SAMPLES:
        yield f"{len(job.calibration)} samples are few to calibrate on; values beyond their range will be clipped"
    if on_cpu and job.precision == "fp16":
        yield "a CPU computes most of an FP16 model in FP32, so it shows neither a GPU's speed nor all of its error"
    if on_cpu and any(group.kind == model_config_pb2.ModelInstanceGroup.KIND_GPU for group in config.instance_group):
        yield "the config asks for a GPU, and this was measured on the CPU; pass --gpus 0"
    if config.version_policy.WhichOneof("policy_choice") == "specific":
        yield "version_policy names its versions, so add the new one there to have it served"
    if job.profile is not None:
        yield "a plan loads only with this TensorRT version, on this kind of GPU"


def as_json(report: Report) -> str:
    return msgspec.json.format(msgspec.json.encode(report), indent=2).decode()


def as_text(report: Report) -> str:
    old, new = report.original_bytes, report.converted_bytes
    made = report.precision.upper() + " plan" * (report.plan_shapes is not None)
    before, after = f"version {report.from_version} ({report.original_device})", f"{made} ({report.converted_device})"
    figures = [{report.model: "size", before: _mb(old), after: _mb(new), "change": f"{new / old:.2f} of the size"}]
    figures += [
        {
            report.model: f"{each.rows} row{'s' * (each.rows > 1)}",
            before: f"{each.original_ms:.2f} ms",
            after: f"{each.converted_ms:.2f} ms",
            "change": f"{each.original_ms / each.converted_ms:.2f} times as fast",
        }
        for each in report.timings
    ]
    errors = [
        {"output": each.output, "error": f"{each.error:.3%}", "worst sample": f"{each.worst_sample:.3%}"}
        | ({} if each.same_top_class is None else {"same top class": f"{each.same_top_class:.1%}"})
        for each in report.errors
    ]
    notes = [f"note: {note}" for note in report.notes]
    return "\n".join([*table_of(figures), "", *table_of(errors), "", *notes, _verdict(report)])


def _verdict(report: Report) -> str:
    judged = f"the tolerance of {100 * report.tolerance:g}% on {report.checked_samples} samples"
    if report.overflow:
        return (
            f"Refused: tensor {report.overflow!r} overflows FP16, which a GPU may not hide as a CPU does; see --gpus."
        )
    if not report.accepted:
        return f"Refused: the error is past {judged}. Nothing was written; --tolerance allows more."
    return f"Within {judged}. " + (f"Wrote {report.written}" if report.written else "Nothing was written.")


def _mb(size: int) -> str:
    return f"{size / 1e6:.2f} MB"
