"""The real ONNX Runtime, which takes the GPU's providers and addresses, and runs on the CPU."""

import json
import os
import threading
import types

import fake_device
import onnx
import onnxruntime as ort

_GPU_PROVIDERS = ["TensorrtExecutionProvider", "CUDAExecutionProvider"]
_READ_ON_THE_CPU = ("Expand", "Reshape", "TopK")  # their second inputs


class _Binding(ort.IOBinding):
    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        assert (device_type, device_id) == ("cuda", fake_device.current()) and fake_device.room_at(buffer_ptr)
        super().bind_input(name, "cpu", 0, element_type, shape, buffer_ptr)

    def bind_output(self, name, device_type="cpu", device_id=0, element_type=None, shape=None, buffer_ptr=None):
        assert (device_type, device_id) == ("cuda", fake_device.current())
        super().bind_output(name, "cpu", 0, element_type, shape, buffer_ptr)

    def get_outputs(self):
        for value in (outputs := super().get_outputs()):
            if size := value.tensor_size_in_bytes():
                fake_device.adopt(self, value.data_ptr(), size)
        return outputs


class _Session(ort.InferenceSession):
    def __init__(self, file, options, providers, enable_fallback):
        assert enable_fallback is False
        self._asked = dict(providers)
        self._graphs = {} if self._asked["CUDAExecutionProvider"].get("enable_cuda_graph") == "1" else None
        self._thread = None
        self._nodes = onnx.load(file).graph.node
        fake_device.note(f"providers {json.dumps(providers)}")
        super().__init__(file, options, ["CPUExecutionProvider"], enable_fallback=False)

    def get_providers(self):
        """One that cannot start is left out without an error."""
        return [name for name in self._asked if name not in os.environ.get("FAKE_ORT_BROKEN", "")] + [
            "CPUExecutionProvider"
        ]

    def get_provider_options(self):
        return self._asked

    def get_input_memory_infos(self):
        on_cpu = {node.input[1] for node in self._nodes if node.op_type in _READ_ON_THE_CPU}
        places = zip(self.get_inputs(), super().get_input_memory_infos(), strict=True)
        return [real if node.name in on_cpu else types.SimpleNamespace(name="Cuda") for node, real in places]

    def io_binding(self):
        return _Binding(self)

    def run_with_iobinding(self, iobinding, run_options=None):
        if self._graphs is not None:
            self._thread = self._thread or threading.current_thread()
            assert self._thread is threading.current_thread(), "a session with graphs belongs to one thread"
            if (graph := run_options.get_run_config_entry("gpu_graph_id") if run_options else "0") in self._graphs:
                fake_device.note("launch graph")
                iobinding = self._graphs[graph]  # a replay uses the addresses that were captured
            elif graph != "-1":
                if any(node.op_type == "NonZero" for node in self._nodes):  # which waits for the device
                    raise fake_device.CUDARuntimeError(900)
                fake_device.capturer = self._thread
                self._graphs[graph] = iobinding
        super().run_with_iobinding(iobinding)


def _install(_runner):
    ort.InferenceSession = _Session
    ort.get_available_providers = lambda: [*_GPU_PROVIDERS, "CPUExecutionProvider"]
    ort.preload_dlls = lambda: None
