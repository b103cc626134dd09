"""What a config asks of a GPU, whichever runtime serves it."""

from pathlib import Path
from typing import NamedTuple

from inferbus.system.errors import LoadError, quoted
from inferbus_workers.backends.base import Config, ModelSpec
from inferbus_workers.backends.files import find_file

_MOST_URGENT = -5  # lower is more urgent, and CUDA clamps it to the device's range


class GpuSettings(NamedTuple):
    stream_priority: int
    spins: bool  # while it waits for the device, instead of sleeping
    pins_inputs: bool
    pins_outputs: bool
    graphs: bool


def read_settings(config: Config) -> GpuSettings:
    optimization = config["optimization"]
    cuda = optimization.get("cuda", {})
    return GpuSettings(
        stream_priority=_MOST_URGENT if optimization.get("priority") == "PRIORITY_MAX" else 0,
        spins=cuda.get("busy_wait_events", False),
        pins_inputs=optimization.get("input_pinned_memory", {}).get("enable", True),
        pins_outputs=optimization.get("output_pinned_memory", {}).get("enable", True),
        graphs=cuda.get("graphs", False),
    )


def file_for(spec: ModelSpec, capability: str) -> str:
    """The model's file for a GPU whose compute capability is such as "8.6"."""
    named = spec.config["cc_model_filenames"]
    if not named:
        return spec.file
    folder, name = Path(spec.folder, str(spec.version)), named.get(capability, spec.config["default_model_filename"])
    if path := find_file(folder, name):
        return str(path)
    raise LoadError(
        f"{folder / name} is missing, and is the file for this GPU, whose compute capability is {capability}; "
        f"cc_model_filenames has {quoted(list(named))}"
    )


def no_such_gpu(spec: ModelSpec, library: str, reason: object) -> LoadError:
    return LoadError(
        f"model {quoted(spec.name)} is to run on GPU {spec.gpu}, which {library} cannot use: {reason}. "
        "Run inferbus doctor, or ask for KIND_CPU in instance_group"
    )
