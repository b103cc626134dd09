"""What a backend is. It sees arrays, never queues or transports."""

import enum
import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import Struct

from inferbus.config.parameters import parameter_text, read_parameter, read_switch, whole_number
from inferbus.protocol.arrays import Array
from inferbus.protocol.messages import Parameters
from inferbus.system.errors import InferError
from inferbus_workers.backends.tracebacks import log_exception

DEFAULT_MAX_BATCH_VARIABLE = "INFERBUS_DEFAULT_MAX_BATCH_SIZE"  # the server sets it from --backend-config
PLUGINS_VARIABLE = "INFERBUS_TENSORRT_PLUGINS"  # and these two
VERSION_COMPATIBLE_VARIABLE = "INFERBUS_TENSORRT_VERSION_COMPATIBLE"
BACKEND_VARIABLES = (DEFAULT_MAX_BATCH_VARIABLE, PLUGINS_VARIABLE, VERSION_COMPATIBLE_VARIABLE)

Arrays = dict[str, Array]
Config = dict[str, Any]  # in Triton's JSON form


@dataclass(frozen=True)
class ModelSpec:
    name: str
    version: int
    folder: str  # the model's, which holds its versions
    file: str
    config: Config  # as written, so perhaps incomplete
    instance_name: str
    instance_kind: str
    lanes: int  # how many threads call `execute`
    cores: int  # what the worker may use
    threads: int  # one instance's share of those
    completes_config: bool = False
    gpu: int | None = None  # the CUDA ordinal, as the instance's process counts them; None is the CPU
    spare_lanes: int = 0  # of the lanes; they let a batch be copied to the GPU while every instance computes

    @property
    def instances(self) -> int:
        return self.lanes - self.spare_lanes

    def parameter(self, key: str) -> str | None:
        return parameter_text(self.config, key)

    def whole_parameter(self, key: str, default: int) -> int:
        return read_parameter(self.config, key, default, whole_number(), "a whole number")

    def switch_parameter(self, key: str, default: bool) -> bool:
        return read_switch(self.config, key, default)


class DeviceError(Exception):
    """The GPU's own failure, which a backend raises from loading or from `execute`."""


class OutOfDeviceMemory(DeviceError):
    """The process is still sound, and a smaller batch may fit."""


class DeviceLost(DeviceError):
    """A sticky CUDA error: every later call in this process would fail too."""


class BatchError(InferError):
    """An exception that ended a whole batch, so that its text may quote any of the requests."""


class LiteralError(InferError):
    """Its text stands as it is in the model's code."""


class WithParameters(Arrays):
    """The arrays of a response that also has parameters."""

    def __init__(self, arrays: Arrays, parameters: Parameters) -> None:
        super().__init__(arrays)
        self.parameters = parameters


class Later(enum.Enum):
    """In place of a result."""

    STREAMING = enum.auto()  # the responses go by the item's stream
    RESCHEDULED = enum.auto()  # the item is to run again, in an iterative sequence


class Stream(Protocol):
    @property
    def closed(self) -> bool: ...

    def send(self, answer: Arrays | InferError | None, final: bool) -> None:
        """May be called from any thread."""


class Item(Struct):
    """One request of a batch."""

    inputs: Arrays
    outputs: tuple[str, ...]
    rows: int
    id: str
    parameters: Parameters | None
    is_cancelled: Callable[[], bool]
    stream: Stream | None = None  # if the model is decoupled
    number: int = -1  # by which its worker knows it


class Backend(Protocol):
    """Constructed from a `ModelSpec`, which is when it reads the model's file."""

    def complete_config(self, config: Config) -> Config:
        """Add what the model's file can tell."""

    def start(self, config: Config) -> None:
        """Get ready to execute under the final config."""

    def execute(self, batch: Sequence[Item]) -> Sequence[Arrays | InferError | Later]:
        """Give one result per item, in order. If this raises, the items are run again one by one."""

    def stop(self) -> None: ...


def model_dims(tensor: Config) -> list[int]:
    """As the model sees them, without the batch dimension."""
    dims: list[int] = tensor["reshape"]["shape"] if "reshape" in tensor else tensor.get("dims", [])
    return dims


def added_inputs(config: Config) -> list[str]:
    """The inputs that the server gives a model beside those of its requests."""
    sequences = config.get("sequence_batching", {})
    return [
        *(control["name"] for control in sequences.get("control_input", ())),
        *(state["input_name"] for state in sequences.get("state", ())),
        *(name for entry in config["batch_input"] for name in entry["target_name"]),
    ]


def added_outputs(config: Config) -> list[str]:
    """The outputs that the server asks of a model for itself."""
    return [state["output_name"] for state in config.get("sequence_batching", {}).get("state", ())]


def describe_exception(error: BaseException, spec: ModelSpec) -> str:
    """Log an exception, and give one line that names the model's own file and line."""
    log_exception(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [f"{frame.filename}:{frame.lineno}" for frame in frames if frame.filename.startswith(f"{spec.folder}/")]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{_original(error.filename)}:{error.lineno}: {type(error).__name__}: {error.msg}"
    return f"{_original(own[-1] if own else spec.file)}: {type(error).__name__}: {error}"


def _original(path: str) -> str:
    """A folder's model runs from a copy, which lies below the original's whole path."""
    return re.sub(r"^.*?/copies/[0-9a-f]{20}/", "/", path)
