"""Runs a PyTorch program on a GPU. PyTorch pools pinned and device memory itself, so this needs no CuPy."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from inferbus.protocol.arrays import Array
from inferbus.system.errors import install_command
from inferbus_workers.backends.base import Config, ModelSpec
from inferbus_workers.backends.cuda.copy_streams import FreeList, gather
from inferbus_workers.backends.cuda.graphs import Graphs
from inferbus_workers.backends.cuda.settings import GpuSettings, file_for, no_such_gpu, read_settings
from inferbus_workers.backends.ignored import log
from inferbus_workers.backends.joining import concatenate

Values = dict[str, Any]  # tensors, and lists of strings
Run = Callable[[Values], Values]

_RUNS_BEFORE_CAPTURE = 3  # TorchScript profiles its first runs, and then compiles
_capturing = threading.Lock()  # PyTorch allows a process one capture at a time
# PyTorch has only 32 streams of a priority, and then gives out the same again. A capture would record another user's
# work into its graph, so the users of one stream take turns, as their kernels must anyway.
_stream_locks: dict[object, threading.Lock] = {}


class _Stream:
    def __init__(self, device: torch.device, settings: GpuSettings) -> None:
        self._stream = torch.cuda.Stream(device, priority=settings.stream_priority)  # type: ignore[no-untyped-call,unused-ignore]
        self._done = torch.cuda.Event(blocking=not settings.spins)  # type: ignore[no-untyped-call,unused-ignore]
        self._lock = _stream_locks.setdefault(self._stream, threading.Lock())
        log.debug("a CUDA stream has the priority %d", self._stream.priority)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Tensors pass from stream to stream, which PyTorch's allocator allows only once their work is done."""
        with self._lock, torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._done.record(self._stream)
                self._done.synchronize()


class _Graph(NamedTuple):
    graph: Any
    inputs: Values
    outputs: Values


class _Instance:
    def __init__(self, run: Run, stream: _Stream, graphs: Graphs[_Graph] | None) -> None:
        self._run, self._stream, self._graphs = run, stream, graphs
        # Its graphs never run together, and their outputs are copied at once, so they can share their memory.
        self._pool = torch.cuda.graph_pool_handle() if graphs else None

    def run(self, inputs: Values) -> Values:
        with self._stream.finishing():
            if self._graphs is None or not _all_tensors(inputs):
                return self._run(inputs)
            shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
            if (graph := self._graphs.known(shapes)) is None:
                untouched = _cloned(inputs)  # a model may write to its inputs
                outputs = self._run(inputs)
                self._graphs.capture(shapes, partial(self._capture, untouched))
                return outputs
            for name, tensor in graph.inputs.items():
                tensor.copy_(inputs[name])
            graph.graph.replay()
            return _cloned(graph.outputs)

    def _capture(self, inputs: Values) -> _Graph:
        for _ in range(_RUNS_BEFORE_CAPTURE):
            if not all(
                isinstance(value, torch.Tensor) and value.is_cuda for value in self._run(_cloned(inputs)).values()
            ):
                raise TypeError("not every output is a tensor on the GPU")
        graph = torch.cuda.CUDAGraph()
        with _capturing:  # not torch.cuda.graph, which waits for the whole device and empties every cache
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = self._run(inputs)
            finally:
                graph.capture_end()
        return _Graph(graph, inputs, outputs)


class TorchRunner:
    def __init__(self, spec: ModelSpec) -> None:
        assert spec.gpu is not None
        if not torch.cuda.is_available():
            built = f"PyTorch {torch.__version__}"
            lack = f"it is built without CUDA; run: {install_command('gpu')}"
            raise no_such_gpu(spec, built, "it finds no driver or device" if torch.version.cuda else lack)
        self.device = torch.device("cuda", spec.gpu)
        self.settings = read_settings(spec.config)
        self.file = file_for(spec, "{}.{}".format(*torch.cuda.get_device_capability(self.device)))
        self._spec = spec
        torch.cuda.set_device(self.device)

    def start(self, config: Config, run: Run, with_graphs: bool) -> None:
        spec, new_stream = self._spec, partial(_Stream, self.device, self.settings)
        torch.cuda.current_stream(self.device).synchronize()  # the weights came by it, and ours do not wait for it
        self._copy_streams = FreeList(new_stream() for _ in range(spec.lanes))
        self._instances = FreeList(
            _Instance(run, new_stream(), Graphs(spec, config) if with_graphs else None) for _ in range(spec.instances)
        )

    def enter(self) -> None:
        """The current device belongs to a thread, so it is set for each batch."""
        torch.cuda.set_device(self.device)

    def join(self, arrays: list[Array]) -> Array:
        return gather(_pinned, arrays) if self.settings.pins_inputs else concatenate(arrays)

    def run(self, inputs: Values, wanted: list[str]) -> Values:
        with self._copy_streams.take() as copy_stream:
            with copy_stream.finishing():
                placed = {name: self._upload(value) for name, value in inputs.items()}
            with self._instances.take() as instance:
                outputs = instance.run(placed)
            with copy_stream.finishing():
                return {name: self._download(outputs.get(name)) for name in wanted}

    def _upload(self, value: Any) -> Any:
        return value.to(self.device, non_blocking=True) if isinstance(value, torch.Tensor) else value

    def _download(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        on_host = torch.empty(value.shape, dtype=value.dtype, pin_memory=self.settings.pins_outputs)
        return on_host.copy_(value, non_blocking=True)


def _pinned(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    size = math.prod(shape) * dtype.itemsize
    return torch.empty(max(size, 1), dtype=torch.uint8, pin_memory=True).numpy()[:size].view(dtype).reshape(shape)


def _all_tensors(values: Values) -> bool:
    return all(isinstance(value, torch.Tensor) for value in values.values())


def _cloned(tensors: Values) -> Values:
    return {name: tensor.clone() for name, tensor in tensors.items()}
