"""Prints how many batches a second a model's own runtime gives, in a plain loop from host memory to host memory.

Its arguments: the model's file, a .npy file of one batch, and for how many seconds.
"""

import sys
import time
from pathlib import Path

import numpy as np


def with_torch(file, x):
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"  # the latter when the GPU is pretended
    module, x = torch.jit.load(file, device).eval(), torch.from_numpy(x)
    return torch.inference_mode()(lambda: module(x.to(device)).cpu())


def with_onnxruntime(file, x):
    import onnxruntime as ort

    if has_cuda := "CUDAExecutionProvider" in ort.get_available_providers():
        ort.preload_dlls()
    session = ort.InferenceSession(file, providers=[provider := f"{'CUDA' if has_cuda else 'CPU'}ExecutionProvider"])
    assert session.get_providers()[0] == provider
    return lambda: session.run(None, {"X": x})


def with_tensorrt(file, x):
    import tensorrt as trt
    from cupy import cuda

    runtime = trt.Runtime(logger := trt.Logger(trt.Logger.ERROR))
    context = runtime.deserialize_cuda_engine(Path(file).read_bytes()).create_execution_context()
    context.set_input_shape("X", x.shape)
    y, stream = np.empty(tuple(context.get_tensor_shape("Y")), np.float32), cuda.Stream()
    on_gpu = {"X": cuda.Memory(x.nbytes), "Y": cuda.Memory(y.nbytes)}
    for name, memory in on_gpu.items():
        context.set_tensor_address(name, memory.ptr)

    def run(_alive=logger):
        cuda.runtime.memcpyAsync(on_gpu["X"].ptr, x.ctypes.data, x.nbytes, cuda.runtime.memcpyHostToDevice, stream.ptr)
        assert context.execute_async_v3(stream.ptr)
        cuda.runtime.memcpyAsync(y.ctypes.data, on_gpu["Y"].ptr, y.nbytes, cuda.runtime.memcpyDeviceToHost, stream.ptr)
        stream.synchronize()

    return run


def batches_a_second(run, seconds):
    count, began = 0, time.monotonic()
    while (elapsed := time.monotonic() - began) < seconds:
        run()
        count += 1
    return count / elapsed


if __name__ == "__main__":
    file, batch, seconds = sys.argv[1], np.load(sys.argv[2]), float(sys.argv[3])
    run = {".pt": with_torch, ".onnx": with_onnxruntime, ".plan": with_tensorrt}[Path(file).suffix](file, batch)
    for _ in range(5):
        run()
    batches_a_second(run, seconds / 5)
    print(batches_a_second(run, seconds))
