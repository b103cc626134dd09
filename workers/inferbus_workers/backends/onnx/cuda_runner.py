"""Runs an ONNX Runtime session on a GPU, with its inputs and outputs bound to the device's memory."""

import importlib
import itertools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnxruntime as ort

from inferbus.protocol.arrays import DTYPES, ONNX_BFLOAT16
from inferbus.system.errors import LoadError, install_command, invalid, quoted
from inferbus_workers.backends.base import Arrays, Config, DeviceLost, ModelSpec
from inferbus_workers.backends.cuda.copy_streams import FreeList
from inferbus_workers.backends.cuda.device import Buffers, CopyStream, Device, OnDevice
from inferbus_workers.backends.cuda.graphs import Graphs, warn_of_no_graphs
from inferbus_workers.backends.failures import device_error, device_errors
from inferbus_workers.backends.ignored import log
from inferbus_workers.backends.onnx.providers import CUDA, TENSORRT, Options, read_providers

_GRAPH_OPTION = "enable_cuda_graph"
_NO_GRAPH = -1
_DEVICE_MEMORY = "Cuda"

T = TypeVar("T")
Open = Callable[[str, list[Any]], Any]  # a file and providers, to a session


class _Graph(NamedTuple):
    run: Callable[[], None]
    inputs: dict[str, OnDevice]
    outputs: dict[str, OnDevice]
    buffers: Buffers


class OnnxRunner:
    """The instances share one session, which gives each concurrent run a stream of its own."""

    def __init__(self, spec: ModelSpec, open_session: Open) -> None:
        self._spec = spec
        self._providers = read_providers(spec)
        _require_providers(spec, self._providers)
        self.device = Device(spec)
        self._open_session = open_session
        self._instances = FreeList(range(spec.instances))
        self._uses_graphs = self._providers[CUDA].pop(_GRAPH_OPTION, "0") == "1" or self.device.settings.graphs
        self._graph_thread = ThreadPoolExecutor(1)  # which starts when it is first used
        self._graph_ids = itertools.count(1)
        self.session = self._open_with_graphs() if self._uses_graphs else self._open({})

    def start(self, config: Config, datatypes: Mapping[str, str]) -> None:
        """`datatypes` are those of the model's outputs."""
        self._dtypes = {name: DTYPES[datatype] for name, datatype in datatypes.items()}
        self._graphs: Graphs[_Graph] = Graphs(self._spec, config)
        self._copies = self.device.new_stream()

    def perform(self, batch: Callable[[], T]) -> T:
        """Do all of a batch's work, with the joining of its inputs, on a thread that may use the GPU.

        A session with graphs may be run by only one thread, ever. And while it captures, CUDA lets no other thread
        allocate, not even pinned memory.
        """

        def entered() -> T:
            self.device.enter()
            return batch()

        return self._graph_thread.submit(entered).result() if self._uses_graphs else entered()

    def stop(self) -> None:
        self._graph_thread.shutdown()

    def run(self, inputs: Arrays, wanted: list[str]) -> Arrays:
        with self.device.copy_streams.take() as copy_stream:
            placed = copy_stream.upload(inputs)
            if self._uses_graphs:
                return self._run_with_graphs(copy_stream, placed, wanted)
            with self._instances.take():
                _binding, outputs = self._run_once(placed, wanted)  # the binding owns the outputs' memory
            return copy_stream.download(outputs)

    def _run_once(self, inputs: Mapping[str, OnDevice], wanted: list[str]) -> tuple[Any, dict[str, OnDevice]]:
        binding = self._bound(inputs)
        for name in wanted:
            binding.bind_output(name, "cuda", self.device.ordinal)
        try:
            self.session.run_with_iobinding(binding, _run_options(_NO_GRAPH if self._uses_graphs else None))
        except RuntimeError as error:  # with a binding, the runtime no longer says by its type whose fault it was
            if device_error(error) or "Got invalid dimensions" not in str(error):
                raise
            raise invalid(f"the model refused the inputs {list(inputs)}: {error}") from None
        values = zip(wanted, binding.get_outputs(), strict=True)
        return binding, {name: self._placed(name, value) for name, value in values}

    def _placed(self, name: str, value: Any) -> OnDevice:
        shape = tuple(value.shape())
        return OnDevice(value.data_ptr() if all(shape) else 0, shape, self._dtypes[name])

    def _run_with_graphs(self, copy_stream: CopyStream, inputs: dict[str, OnDevice], wanted: list[str]) -> Arrays:
        shapes = {name: tensor.shape for name, tensor in inputs.items()}
        if (graph := self._graphs.known(shapes)) is None:
            _binding, outputs = self._run_once(inputs, list(self._dtypes))  # which tells the shapes of the outputs
            arrays = copy_stream.download({name: outputs[name] for name in wanted})
            self._graphs.capture(shapes, partial(self._capture, inputs, outputs))
            return arrays
        with self._copies.finishing():
            self._copies.copy_within(graph.inputs, inputs)
        graph.run()
        return copy_stream.download({name: graph.outputs[name] for name in wanted})

    def _capture(self, inputs: dict[str, OnDevice], outputs: dict[str, OnDevice]) -> _Graph:
        buffers = Buffers()
        fixed_inputs = buffers.like(inputs)
        fixed_outputs = {name: buffers.place(f"output {name}", t.shape, t.dtype) for name, t in outputs.items()}
        with self._copies.finishing():
            self._copies.copy_within(fixed_inputs, inputs)
        binding = self._bound(fixed_inputs)
        for name, tensor in fixed_outputs.items():
            binding.bind_output(name, *self._described(tensor))
        run = partial(self.session.run_with_iobinding, binding, _run_options(next(self._graph_ids)))
        try:
            run()  # the first run under an id captures
        except Exception as error:
            if not isinstance(device_error(error), DeviceLost):  # the session's stream may still be capturing
                self.session, self._uses_graphs = self._open({}), False
            raise
        return _Graph(run, fixed_inputs, fixed_outputs, buffers)

    def _bound(self, inputs: Mapping[str, OnDevice]) -> Any:
        binding = self.session.io_binding()
        for name, tensor in inputs.items():
            binding.bind_input(name, *self._described(tensor))
        return binding

    def _described(self, tensor: OnDevice) -> tuple[str, int, Any, list[int], int]:
        element_type = ONNX_BFLOAT16 if tensor.dtype == DTYPES["BF16"] else np.dtype(tensor.dtype).type
        return "cuda", self.device.ordinal, element_type, list(tensor.shape), tensor.address

    def _open_with_graphs(self) -> Any:
        try:
            if TENSORRT in self._providers:
                raise LoadError("the TensorRT provider would replay one graph for batches of every shape")
            if self._spec.parameter("inferbus.process_group"):
                raise LoadError("while ONNX Runtime captures one, the other models of its process could not allocate")
            session = self._open({_GRAPH_OPTION: "1"})  # refused if any node would run on the CPU
            if any(node.type == "tensor(string)" for node in (*session.get_inputs(), *session.get_outputs())):
                raise LoadError("strings stay on the CPU")
            places = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
            if on_host := [node.name for node, memory in places if memory.name != _DEVICE_MEMORY]:
                raise LoadError(f"{on_host} are read on the CPU, so a graph would replay their first values")
            return session
        except LoadError as error:
            plain, self._uses_graphs = self._open({}), False
            warn_of_no_graphs(self._spec, error)
            return plain

    def _open(self, more: Options) -> Any:
        providers = self._providers | {CUDA: self._providers[CUDA] | more}
        with device_errors():
            session = self._open_session(self.device.file, list(providers.items()))
        # When a provider fails to start, the runtime only logs that, and goes on without it.
        if missing := [name for name in providers if name not in session.get_providers()]:
            raise LoadError(
                f"ONNX Runtime could not start {missing[0]}, and model {quoted(self._spec.name)} must not run without "
                "it; the server's log has the runtime's reason, and inferbus doctor lists what is installed"
            )
        log.debug("model %r runs with %s", self._spec.name, session.get_provider_options()[CUDA])
        return session


def _run_options(graph_id: int | None) -> Any:
    options = ort.RunOptions()
    options.log_severity_level = 4  # fatal; it would print an error that it also raises, with the value at fault
    if graph_id is not None:
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


def _require_providers(spec: ModelSpec, providers: Mapping[str, Options]) -> None:
    if missing := [name for name in providers if name not in ort.get_available_providers()]:
        raise LoadError(
            f"model {quoted(spec.name)} is to run on a GPU, but this ONNX Runtime has no {missing[0]}; uninstall "
            f"onnxruntime and run: {install_command('onnx-gpu')}, or ask for KIND_CPU in instance_group"
        )
    ort.preload_dlls()  # CUDA and cuDNN, from their wheels
    if TENSORRT in providers:
        try:
            version = importlib.import_module("tensorrt").__version__  # which loads the libraries that it needs
        except ImportError:
            return  # they may be the system's
        if not version.startswith("10."):
            raise LoadError(f"ONNX Runtime needs TensorRT 10, not {version}; run: {install_command('gpu')}")
