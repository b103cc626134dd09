import base64
import json

import fake_device
import numpy as np

from tensorrt._types import (
    DataType,
    Dims,
    ExecutionContextAllocationStrategy,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    fail,
)

_DTYPES = {"FLOAT": "f4", "HALF": "f2", "INT8": "i1", "INT32": "i4", "INT64": "i8", "BOOL": "?", "UINT8": "u1"}


def init_libnvinfer_plugins(logger, namespace):
    return True


class Runtime:
    def __init__(self, logger):
        self._logger = logger
        self.engine_host_code_allowed = False

    def deserialize_cuda_engine(self, serialized_engine):
        try:
            plan = json.loads(bytes(memoryview(serialized_engine)))
        except ValueError:
            return fail(self._logger, "Error Code 1: Serialization (Magic tag does not match)", None)
        if plan["host_code"] and not self.engine_host_code_allowed:
            return fail(self._logger, "Error Code 1: Cannot deserialize engine with lean runtime", None)
        return ICudaEngine(plan, self._logger)


class ICudaEngine:
    device_memory_size_v2 = 512

    def __init__(self, plan, logger):
        import onnxruntime
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession  # the real one, always

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = InferenceSession(base64.b64decode(plan["model"]), options)
        self._tensors, self._profiles, self._logger = plan["tensors"], plan["profiles"], logger

    num_io_tensors = property(lambda self: len(self._tensors))
    num_optimization_profiles = property(lambda self: len(self._profiles))

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode[self._tensors[name]["mode"]]

    def get_tensor_dtype(self, name):
        return DataType[self._tensors[name]["dtype"]]

    def get_tensor_shape(self, name):
        return Dims(self._tensors[name]["shape"])

    def get_tensor_format(self, name):
        return TensorFormat[self._tensors[name]["format"]]

    def is_shape_inference_io(self, name):
        return self._tensors[name]["is_shape"]

    def get_tensor_location(self, name):
        return TensorLocation.HOST if self.is_shape_inference_io(name) else TensorLocation.DEVICE

    def get_tensor_profile_shape(self, name, profile_index):
        return list(map(Dims, self._profiles[profile_index]["shapes"].get(name, [self._tensors[name]["shape"]] * 3)))

    def get_tensor_profile_values(self, name, profile_index):
        """As in the real bindings, the profile comes first and the name second, whatever they are called."""
        return self._profiles[name]["values"][profile_index]

    def create_execution_context(self, strategy=ExecutionContextAllocationStrategy.STATIC):
        fake_device.note("context")
        return IExecutionContext(self, strategy)


class IOutputAllocator:
    def __init__(self):
        self._initialised = True


class IExecutionContext:
    def __init__(self, engine, strategy):
        self._engine, self._logger, self._profile = engine, engine._logger, 0
        self._shapes, self._addresses, self._allocators, self._loans = {}, {}, {}, {}
        self._inputs = [name for name, tensor in engine._tensors.items() if tensor["mode"] == "INPUT"]
        self._outputs = [name for name in engine._tensors if name not in self._inputs]
        self._own = fake_device.Block(engine.device_memory_size_v2) if strategy.name != "USER_MANAGED" else None
        self._scratch = self._own and self._own.address

    def set_device_memory(self, memory, size):
        self._scratch = memory if size >= self._engine.device_memory_size_v2 else None

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if not 0 <= profile_index < self._engine.num_optimization_profiles:
            raise RuntimeError("Error in set optimization profile async.")
        self._profile, self._shapes = profile_index, {}
        return True

    def set_input_shape(self, name, shape):
        if not _within(shape, self._engine.get_tensor_profile_shape(name, self._profile)):
            return fail(self._logger, f"Error Code 3: API Usage Error ({name} does not satisfy the profile)")
        self._shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name, memory):
        if name not in self._engine._tensors or memory % fake_device.ALIGNMENT:
            return fail(self._logger, f"Error Code 3: API Usage Error (bad name or alignment for {name})")
        self._addresses[name], self._loans[name] = memory, fake_device.loans.get(memory)
        return True

    def set_output_allocator(self, name, output_allocator):
        assert output_allocator._initialised
        self._allocators[name] = output_allocator
        return True

    def infer_shapes(self):
        engine = self._engine
        lacking = [name for name in self._inputs if -1 in self._shape(name)]
        lacking += [name for name in self._inputs if engine.is_shape_inference_io(name) and name not in self._addresses]
        if lacking:
            return lacking
        if (results := self._rehearse()) is None:
            raise RuntimeError("infer_shapes() failed. Please refer to the logs for details.")
        for name, result in results.items():
            if engine.is_shape_inference_io(name) and name in self._addresses:  # wherever that now points
                self._view(name, self._addresses[name], result.shape)[...] = result
        return []

    def get_tensor_shape(self, name):
        if name in self._inputs or self._engine._tensors[name]["data_dependent"]:
            return Dims(self._shape(name))
        return Dims(self._rehearse()[name].shape)

    def execute_async_v3(self, stream_handle):
        queue = fake_device.streams[stream_handle]
        unset = [name for name in self._engine._tensors if not self._addresses.get(name)]
        if set(unset) - set(self._allocators) or not self._scratch or self._rehearse() is None:
            return fail(self._logger, f"Error Code 3: API Usage Error (no memory, or no address for {unset})")
        fake_device.note(f"enqueue {[self._shape(name) for name in self._inputs]} in profile {self._profile}")
        addresses, shapes = dict(self._addresses), {name: self._shape(name) for name in self._inputs}
        try:
            queue.add(lambda: self._compute(addresses, shapes, stream_handle))
            if self._allocators:  # the host has to learn the sizes
                queue.finish()
        except (fake_device.CUDARuntimeError, MemoryError) as error:
            return fail(self._logger, f"Error Code 1: Cuda Runtime ({error})")
        return True

    def _compute(self, addresses, shapes, stream_handle):
        fake_device.pass_gate()
        if any(self._shape(name) != shape for name, shape in shapes.items()):
            fake_device.lose()  # the context has changed under work that it enqueued, or under its graph
        fake_device.view(self._scratch, (self._engine.device_memory_size_v2,), "u1")
        try:
            results = self._run({name: self._view(name, addresses[name], shapes[name]) for name in self._inputs})
        except Exception:  # as a kernel would on an index out of range
            fake_device.lose()
        for name, result in results.items():
            address = addresses.get(name, 0)
            if allocator := self._allocators.get(name):
                size, alignment = max(1, result.nbytes), fake_device.ALIGNMENT
                if not (address := allocator.reallocate_output_async(name, address, size, alignment, stream_handle)):
                    raise MemoryError("the output allocator gave a null pointer")
                allocator.notify_shape(name, Dims(result.shape))
            self._view(name, address, result.shape)[...] = result

    def _rehearse(self):
        """Learn the outputs' shapes by running on zeros."""
        feed = {name: np.zeros(self._shape(name), self._dtype(name)) for name in self._inputs}
        for name in filter(self._engine.is_shape_inference_io, self._inputs):
            feed[name] = self._view(name, self._addresses[name], self._shape(name))
            if not _within(feed[name], self._engine.get_tensor_profile_values(self._profile, name)):
                return fail(self._logger, f"Error Code 3: API Usage Error ({name} is outside the profile)", None)
        try:
            return self._run(feed)
        except Exception as error:
            return fail(self._logger, f"Error Code 7: Internal Error (shapes do not agree: {error})", None)

    def _run(self, feed):
        return dict(zip(self._outputs, self._engine._session.run(self._outputs, feed), strict=True))

    def _shape(self, name):
        return self._shapes.get(name, tuple(self._engine._tensors[name]["shape"]))

    def _dtype(self, name):
        return _DTYPES[self._engine._tensors[name]["dtype"]]

    def _view(self, name, address, shape):
        on_host = self._engine.get_tensor_location(name) is TensorLocation.HOST
        if on_host and (fake_device.room_at(address) or self._loans[name] is not fake_device.loans.get(address)):
            fake_device.lose()
        return fake_device.view(address, shape, self._dtype(name), on_host)


def _within(sizes, bounds):
    least, _, most = bounds
    return len(sizes) == len(least) and all(a <= b <= c for a, b, c in zip(least, sizes, most, strict=True))
