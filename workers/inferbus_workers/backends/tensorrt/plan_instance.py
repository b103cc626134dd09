"""One instance of a TensorRT plan: a stream, a context for each profile and each CUDA graph, and memory to work in."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import tensorrt as trt

from inferbus.protocol.arrays import DTYPES
from inferbus.system.errors import invalid
from inferbus_workers.backends.base import Arrays
from inferbus_workers.backends.cuda.device import Buffers, Device, OnDevice
from inferbus_workers.backends.cuda.graphs import Graphs
from inferbus_workers.backends.failures import device_error
from inferbus_workers.backends.ignored import log
from inferbus_workers.backends.tensorrt.plan import Plan, Port, TensorRtError, checked


class Tensors(NamedTuple):
    on_device: dict[str, OnDevice]
    on_host: Arrays  # shape tensors


class _Allocator(trt.IOutputAllocator):  # type: ignore[misc]
    """For an output whose size depends on the data. TensorRT swallows what these methods raise."""

    def __init__(self) -> None:
        trt.IOutputAllocator.__init__(self)
        self.begin(Buffers())

    def begin(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self.address = 0
        self.shape: tuple[int, ...] = ()
        self.error: Exception | None = None

    def reallocate_output_async(self, name: str, _memory: int, size: int, _alignment: int, _stream: int) -> int:
        try:
            self.address = self._buffers.reserve(name, size)
        except Exception as error:
            self.address, self.error = 0, error
        return self.address

    def notify_shape(self, _name: str, shape: Any) -> None:
        self.shape = tuple(shape)


class _Context:
    def __init__(self, plan: Plan, device: Device, profile: int, stream: int, scratch: int) -> None:
        self._plan, self._device, self._stream = plan, device, stream
        self._allocators: dict[str, _Allocator] = {}
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._context = checked(plan.engine.create_execution_context, strategy)
        if profile:
            checked(self._context.set_optimization_profile_async, profile, stream)
        self._context.set_device_memory(scratch, plan.engine.device_memory_size_v2)

    def bind(self, inputs: Tensors, buffers: Buffers) -> Tensors:
        """Gives the outputs whose shapes are known beforehand."""
        context, outputs = self._context, Tensors({}, {})
        # Inferring shapes writes the shape tensors, so those must first stop pointing at the last batch's memory.
        for port in self._plan.outputs.values():
            if port.is_shape_tensor:
                self._set_output(port, tuple(port.shape), buffers, outputs)
        self._set_inputs(inputs)
        for name, port in self._plan.outputs.items():
            if port.is_shape_tensor:
                continue
            if -1 in (shape := tuple(context.get_tensor_shape(name))) or name in self._allocators:
                if name not in self._allocators:
                    self._allocators[name] = _Allocator()
                    checked(context.set_output_allocator, name, self._allocators[name])
                self._allocators[name].begin(buffers)
            else:
                self._set_output(port, shape, buffers, outputs)
        return outputs

    def enqueue(self) -> None:
        try:
            checked(self._context.execute_async_v3, self._stream)
        except TensorRtError as error:
            raise error from next((each.error for each in self._allocators.values() if each.error), None)

    def data_dependent_outputs(self) -> dict[str, OnDevice]:
        ports = self._plan.outputs
        return {n: OnDevice(a.address, a.shape, DTYPES[ports[n].datatype]) for n, a in self._allocators.items()}

    def _set_output(self, port: Port, shape: tuple[int, ...], buffers: Buffers, outputs: Tensors) -> None:
        name, dtype = port.name, DTYPES[port.datatype]
        if port.on_host:
            outputs.on_host[name] = self._device.pinned(shape, dtype)
            checked(self._context.set_tensor_address, name, outputs.on_host[name].ctypes.data)
        else:
            outputs.on_device[name] = buffers.place(name, shape, dtype)
            checked(self._context.set_tensor_address, name, outputs.on_device[name].address)

    def _set_inputs(self, inputs: Tensors) -> None:
        context = self._context
        try:
            for name, tensor in inputs.on_device.items():
                checked(context.set_input_shape, name, tensor.shape)
                checked(context.set_tensor_address, name, tensor.address)
            for name, array in inputs.on_host.items():
                checked(context.set_tensor_address, name, array.ctypes.data)
            checked(context.infer_shapes)
        except TensorRtError as error:
            if device_error(error):
                raise
            raise invalid(f"the plan refused the shapes of these inputs: {error}") from None


class Graph(NamedTuple):
    launch: Callable[[], None]
    inputs: dict[str, OnDevice]
    outputs: dict[str, OnDevice]
    held: object  # the context and the memory that it replays


class PlanInstance:
    def __init__(self, plan: Plan, device: Device, profiles: Iterable[int], graphs: Graphs[Graph] | None) -> None:
        self._stream = device.new_stream()
        self._graphs = graphs
        self._memory = Buffers()
        # Only one of the contexts runs at a time, so they can all work in the same memory.
        scratch = self._memory.reserve("scratch", plan.engine.device_memory_size_v2)
        self._new_context = partial(_Context, plan, device, stream=self._stream.handle, scratch=scratch)
        with self._stream.finishing():
            self._contexts = {profile: self._new_context(profile) for profile in profiles}

    def run(self, profile: int, inputs: Tensors, buffers: Buffers) -> Tensors:
        """Leave the outputs in `buffers`, so that the instance is free while they are fetched."""
        context, stream = self._contexts[profile], self._stream
        shapes = {name: tensor.shape for name, tensor in inputs.on_device.items()}
        if self._graphs and (graph := self._graphs.known(shapes)):
            outputs = Tensors(buffers.like(graph.outputs), {})
            with stream.finishing():
                stream.copy_within(graph.inputs, inputs.on_device)
                graph.launch()
                stream.copy_within(outputs.on_device, graph.outputs)
            return outputs
        log.debug("TensorRT runs %s in profile %d", shapes, profile)
        with stream.finishing():
            outputs = context.bind(inputs, buffers)
            context.enqueue()
        outputs.on_device.update(context.data_dependent_outputs())
        if self._graphs:
            self._graphs.capture(shapes, partial(self._capture, profile, inputs))
        return outputs

    def _capture(self, profile: int, inputs: Tensors) -> Graph:
        """A graph breaks when its context is given other shapes, so it gets a context of its own."""
        buffers = Buffers()
        fixed = buffers.like(inputs.on_device)
        with self._stream.finishing():
            context = self._new_context(profile)
            outputs = context.bind(Tensors(fixed, inputs.on_host), buffers)
            _require_capturable(inputs, outputs, context.data_dependent_outputs())
            self._stream.copy_within(fixed, inputs.on_device)
            context.enqueue()  # the first run with new shapes does work that cannot be captured
        return Graph(self._stream.capture(context.enqueue), fixed, outputs.on_device, (context, buffers))


def _require_capturable(inputs: Tensors, outputs: Tensors, data_dependent: Mapping[str, OnDevice]) -> None:
    if names := [*inputs.on_host, *outputs.on_host, *data_dependent]:
        raise TensorRtError(f"{names} are shape tensors, or have shapes that depend on the data")
