"""Python models, written as for Triton: a `model.py` with a class named TritonPythonModel."""

import asyncio
import importlib.util
import inspect
import json
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils
from inferbus.errors import Code, InferError, LoadError, quoted
from inferbus_workers.backends.base import Arrays, Config, Item, ModelSpec
from triton_python_backend_utils import _host

# Triton keeps these for itself, and so does not show them to models.
_PROTOCOL_PARAMETERS = {"priority", "timeout", "sequence_id", "sequence_start", "sequence_end"}


class PythonBackend:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._runner = asyncio.Runner()
        _host.model_dir = str(Path(spec.folder, str(spec.version)))
        self._model_class = _import_model(spec)

    def complete_config(self, config: Config) -> Config:
        if not hasattr(self._model_class, "auto_complete_config"):
            return config
        completed = self._model_class.auto_complete_config(pb_utils.ModelConfig(json.dumps(config)))
        if not isinstance(completed, pb_utils.ModelConfig):
            raise LoadError(f"{self._spec.file}: auto_complete_config must return the config that it is given")
        return completed.as_dict()

    def start(self, config: Config) -> None:
        spec = self._spec
        self._model = self._model_class()
        if not hasattr(self._model, "execute"):
            raise LoadError(f"{spec.file}: TritonPythonModel has no execute method")
        if hasattr(self._model, "initialize"):
            self._model.initialize(
                {
                    "model_config": json.dumps(config),
                    "model_instance_kind": spec.instance_kind,
                    "model_instance_name": spec.instance_name,
                    "model_instance_device_id": "0",
                    "model_repository": spec.folder,
                    "model_version": str(spec.version),
                    "model_name": spec.name,
                }
            )

    def execute(self, batch: Sequence[Item]) -> list[Arrays | InferError]:
        requests = list(map(self._request, batch))
        responses = self._model.execute(list(requests))
        if inspect.iscoroutine(responses):
            responses = self._runner.get_loop().run_until_complete(responses)
        if responses is None:
            responses = [None] * len(requests)
        if not isinstance(responses, list | tuple) or len(responses) != len(requests):
            raise self._misbehaved(f"returned {quoted(responses)}; expected a list of {len(requests)} responses")
        return list(map(self._result, requests, responses))

    def stop(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    def _request(self, item: Item) -> pb_utils.InferenceRequest:
        tensors = list(map(pb_utils.Tensor, item.inputs, item.inputs.values()))
        request = pb_utils.InferenceRequest(item.id, 0, tensors, item.outputs)
        if item.parameters:
            request._parameters = {k: v for k, v in item.parameters.items() if k not in _PROTOCOL_PARAMETERS}
        request._is_cancelled = item.is_cancelled
        return request

    def _result(self, request: pb_utils.InferenceRequest, response: object) -> Arrays | InferError:
        if response is None:
            response = request.get_response_sender()._response
        if not isinstance(response, pb_utils.InferenceResponse):
            return self._misbehaved(f"answered a request with {quoted(response)}; expected an InferenceResponse")
        if error := response._error:
            return InferError(error.code(), error.message() or f"model {quoted(self._spec.name)} gave no reason")
        arrays = {}
        for tensor in response._tensors:
            arrays[tensor._name] = tensor._array
        return arrays

    def _misbehaved(self, what: str) -> InferError:
        return InferError(Code.INTERNAL, f"{self._spec.file}: execute {what}")


def _import_model(spec: ModelSpec) -> Any:
    path = Path(spec.file)
    sys.path[:0] = [str(path.parent), spec.folder]
    sys.dont_write_bytecode = True  # a repository may be shared, or watched for changes
    # Triton's name for it, which leaves `import model` free for the model's own packages.
    name = f"{spec.version}.{path.stem}"
    package = importlib.util.spec_from_loader(str(spec.version), None, is_package=True)
    module_spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, spec.file))
    assert package and module_spec and module_spec.loader
    package.submodule_search_locations = [str(path.parent)]
    sys.modules[package.name] = importlib.util.module_from_spec(package)
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    if not hasattr(module, "TritonPythonModel"):
        raise LoadError(f"{spec.file}: has no class named TritonPythonModel")
    return module.TritonPythonModel
