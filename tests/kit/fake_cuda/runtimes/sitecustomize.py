"""Gives our modules, as they are imported, a PyTorch, an ONNX Runtime and a driver whose GPU is really the CPU."""

import importlib
import importlib.machinery
import sys

_RUNNERS = {
    "inferbus_gateway.core.cuda_regions": "fake_driver",
    "inferbus_workers.backends.onnx.cuda_runner": "fake_onnx_cuda",
    "inferbus_workers.backends.pytorch.cuda_runner": "fake_torch_cuda",
}


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in _RUNNERS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (
            execute(module),
            importlib.import_module(_RUNNERS[name])._install(module),
        )
        return spec


sys.meta_path.insert(0, _Finder)
