"""A TensorRT plan, once read: its tensors and its optimization profiles."""

import mmap
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorrt as trt

from inferbus.system.errors import LoadError, invalid, quoted
from inferbus_workers.backends.base import VERSION_COMPATIBLE_VARIABLE
from inferbus_workers.backends.ignored import log

T = TypeVar("T")

_DATATYPES = {
    trt.DataType.FLOAT: "FP32",
    trt.DataType.HALF: "FP16",
    trt.DataType.BF16: "BF16",
    trt.DataType.INT8: "INT8",
    trt.DataType.INT32: "INT32",
    trt.DataType.INT64: "INT64",
    trt.DataType.UINT8: "UINT8",
    trt.DataType.BOOL: "BOOL",
}


class TensorRtError(RuntimeError):
    """A call failed, for the reason that TensorRT logged."""


class _Logger(trt.ILogger):  # type: ignore[misc]
    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.thread = threading.local()

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            getattr(self.thread, "errors", []).append(message)
        if int(severity) <= int(trt.ILogger.Severity.WARNING):
            log.warning("TensorRT: %s", message)


_logger = _Logger()  # TensorRT keeps one logger for a whole process


def checked(call: Callable[..., T], *arguments: object) -> T:
    """TensorRT fails by returning None or False, or by raising, and tells only its logger why."""
    errors = _logger.thread.errors = []
    try:
        if (result := call(*arguments)) is not None and result is not False:
            return result
    except RuntimeError as error:
        errors.append(str(error))
    finally:
        del _logger.thread.errors
    raise TensorRtError("; ".join(errors) or f"TensorRT's {call.__name__} failed")


class Port(NamedTuple):
    name: str
    datatype: str
    shape: list[int]
    is_shape_tensor: bool
    on_host: bool


class Bounds(NamedTuple):
    """Of an input's shape, or of a shape tensor's values."""

    least: list[int]
    best: list[int]
    most: list[int]

    def allow(self, sizes: Sequence[int]) -> bool:
        return len(sizes) == len(self.least) and all(
            least <= size <= most for least, size, most in zip(self.least, sizes, self.most, strict=True)
        )

    def distance(self, sizes: Sequence[int]) -> int:
        return sum(abs(size - best) for size, best in zip(sizes, self.best, strict=True))


class Plan:
    def __init__(self, file: str) -> None:
        self.file = file
        self.engine = engine = _deserialize(file)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.inputs, self.outputs = (
            {name: self._port(name) for name in names if engine.get_tensor_mode(name) == mode}
            for mode in (trt.TensorIOMode.INPUT, trt.TensorIOMode.OUTPUT)
        )
        self.profiles = [
            {name: self._bounds(port, profile) for name, port in self.inputs.items()}
            for profile in range(engine.num_optimization_profiles)
        ]

    def best_profile(self, among: Iterable[int], sizes: Mapping[str, Sequence[int]]) -> int:
        """As in Triton: of those that allow these shapes, the one whose optimum is nearest."""
        profiles = {index: self.profiles[index] for index in among}
        distances = {
            index: sum(bounds.distance(sizes[name]) for name, bounds in profile.items())
            for index, profile in profiles.items()
            if all(bounds.allow(sizes[name]) for name, bounds in profile.items())
        }
        if distances:
            return min(distances, key=distances.__getitem__)
        allowed = "; ".join(
            f"profile {index} takes " + ", ".join(f"{quoted(n)} from {b.least} to {b.most}" for n, b in profile.items())
            for index, profile in profiles.items()
        )
        raise invalid(f"no optimization profile allows {quoted({n: list(s) for n, s in sizes.items()})}: {allowed}")

    def _port(self, name: str) -> Port:
        engine, what = self.engine, f"{self.file}: tensor {quoted(name)}"
        if (datatype := engine.get_tensor_dtype(name)) not in _DATATYPES:
            raise LoadError(f"{what} is {datatype.name}, which no request can carry; cast it inside the network")
        if (layout := engine.get_tensor_format(name)) != trt.TensorFormat.LINEAR:
            raise LoadError(f"{what} has the format {layout.name}; build the plan with LINEAR inputs and outputs")
        on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        shape = list(engine.get_tensor_shape(name))
        return Port(name, _DATATYPES[datatype], shape, engine.is_shape_inference_io(name), on_host)

    def _bounds(self, port: Port, profile: int) -> Bounds:
        if port.is_shape_tensor:
            # The bindings take the profile first, although they call that argument `name`.
            return Bounds(*self.engine.get_tensor_profile_values(profile, port.name))
        if -1 not in port.shape:
            return Bounds(port.shape, port.shape, port.shape)
        return Bounds(*map(list, self.engine.get_tensor_profile_shape(port.name, profile)))


def _deserialize(file: str) -> Any:
    try:
        checked(trt.init_libnvinfer_plugins, _logger, "")
        runtime = trt.Runtime(_logger)
        runtime.engine_host_code_allowed = os.environ.get(VERSION_COMPATIBLE_VARIABLE) == "True"
        with open(file, "rb") as source, mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) as plan:
            return checked(runtime.deserialize_cuda_engine, plan)  # the engine keeps its runtime alive
    except (TensorRtError, OSError, ValueError, TypeError) as error:  # the last if no runtime can be made
        raise LoadError(
            f"{file}: TensorRT {trt.__version__} cannot load this plan: {error}. A plan needs the TensorRT release and "
            "the kind of GPU that built it; a version-compatible one, --backend-config=tensorrt,version-compatible=true"
        ) from None
