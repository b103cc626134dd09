"""As much of `torch.cuda` as inferbus uses, for tensors that stay on the CPU."""

import contextlib as _contextlib
import threading as _threading
import types as _types

import fake_device as _device
import torch as _torch
from torch.utils import _python_dispatch, _pytree

_state = _threading.local()


class _Stream:
    def __init__(self, device=None, priority=0):
        self.priority = priority

    def synchronize(self):
        _device.require_sound()


class _Event:
    def __init__(self, enable_timing=False, blocking=False):
        pass

    def record(self, stream=None):
        assert stream is _state.stream

    def synchronize(self):
        _device.require_sound()


class _Recorder(_python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "nonzero" in str(operator):
            raise _device.CUDARuntimeError(900)
        self.calls.append((operator, args, kwargs or {}, result := operator(*args, **kwargs or {})))
        return result


class _CUDAGraph:
    """A replay runs the recorded operators on the recorded tensors."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert _state.stream is not None, "CUDA graphs must be captured on a non-default stream"
        self._recorder = _Recorder().__enter__()

    def capture_end(self):
        self._recorder.__exit__(None, None, None)

    def replay(self):
        _device.note("launch graph")
        for operator, args, kwargs, result in self._recorder.calls:
            for old, new in zip(*map(_pytree.tree_leaves, (result, operator(*args, **kwargs))), strict=True):
                if isinstance(old, _torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@_contextlib.contextmanager
def _on_stream(stream):
    _state.stream = stream
    try:
        yield
    finally:
        _state.stream = None


cuda = _types.SimpleNamespace(
    is_available=lambda: True,
    get_device_capability=lambda device=None: tuple(map(int, _device.COMPUTE_CAPABILITY)),
    set_device=lambda device: None,
    current_stream=lambda device=None: _Stream(),
    graph_pool_handle=lambda: (0, 1),
    stream=_on_stream,
    Stream=_Stream,
    Event=_Event,
    CUDAGraph=_CUDAGraph,
)


def _install(runner):
    runner.torch = _types.SimpleNamespace(
        cuda=cuda,
        Tensor=_torch.Tensor,
        uint8=_torch.uint8,
        device=lambda kind, index: _torch.device("cpu"),
        empty=lambda shape, dtype, pin_memory: _torch.empty(shape, dtype=dtype),
    )
    _torch.Tensor.is_cuda = True
