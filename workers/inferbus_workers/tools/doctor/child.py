"""Runs the sample model through one backend. This runs in a process of its own."""

from pathlib import Path

import numpy as np

from inferbus.system.errors import SetupError
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.tools.doctor import formats, sample_model
from inferbus_workers.tools.optimize.job import Bounds
from inferbus_workers.tools.trial import Trial

_WRITERS = {
    "python": formats.write_python,
    "pytorch": formats.write_torchscript,
    "tensorflow": formats.write_saved_model,
}


def relative_error(spec: ModelSpec) -> float:
    """Against NumPy on the CPU."""
    backend, file = spec.config["backend"], Path(spec.file)
    written = _WRITERS.get(backend, formats.write_onnx)(file.parent)
    if backend == "tensorrt":
        from inferbus_workers.tools.optimize.plans import build_plan

        shapes = Bounds(*([rows, *sample_model.DIMS] for rows in (1, 2, spec.config["max_batch_size"])))
        build_plan(written, file, {sample_model.INPUT: shapes}, spec.gpu or 0)
    expected = sample_model.answer(sample_model.IMAGES)
    found = Trial(spec).run({sample_model.INPUT: sample_model.IMAGES.copy()})[sample_model.OUTPUT]
    if found.shape != expected.shape:
        raise SetupError(f"its answer has shape {list(found.shape)}, not {list(expected.shape)}")
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
