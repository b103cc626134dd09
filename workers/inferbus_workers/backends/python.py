"""Python models, written as for Triton: a `model.py` with a class named TritonPythonModel."""

import asyncio
import contextlib
import importlib.util
import inspect
import itertools
import json
import os
import sys
import threading
from collections.abc import Coroutine, Sequence
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, cast

import triton_python_backend_utils as pb_utils
from inferbus.protocol.messages import PROTOCOL_PARAMETERS, TENANT, TRACEPARENT
from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, LoadError, quoted
from inferbus_workers.backends.base import (
    Arrays,
    BatchError,
    Config,
    Item,
    Later,
    LiteralError,
    ModelSpec,
    Stream,
    WithParameters,
    describe_exception,
)
from inferbus_workers.backends.tracebacks import log_exception
from triton_python_backend_utils import _host, _origins
from triton_python_backend_utils._requests import incoming

MAX_FILES_SEARCHED = 1000  # for calls to other models; any further one shows itself by its first call


class PythonBackend:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._loop = asyncio.new_event_loop()
        self._loop_thread: threading.Thread | None = None
        asyncio.set_event_loop(self._loop)
        _host.model_dir = str(Path(spec.folder, str(spec.version)))
        _origins.follow_into_threads()
        self.calls_models = _mentions_calls(Path(spec.folder))
        self._model_class = _import_model(spec)
        self._source = Path(spec.file).read_bytes()

    def complete_config(self, config: Config) -> Config:
        if not hasattr(self._model_class, "auto_complete_config"):
            return config
        completed = self._model_class.auto_complete_config(pb_utils.ModelConfig(json.dumps(config)))
        if not isinstance(completed, pb_utils.ModelConfig):
            raise LoadError(f"{self._spec.file}: auto_complete_config must return the config that it is given")
        return completed.as_dict()

    def start(self, config: Config) -> None:
        spec = self._spec
        self._decoupled = pb_utils.using_decoupled_model_transaction_policy(config)
        self._iterative = config.get("sequence_batching", {}).get("iterative_sequence", False)
        self._model = self._model_class()
        if not hasattr(self._model, "execute"):
            raise LoadError(f"{spec.file}: TritonPythonModel has no execute method")
        if hasattr(self._model, "initialize"):
            self._model.initialize(
                {
                    "model_config": json.dumps(config),
                    "model_instance_kind": spec.instance_kind,
                    "model_instance_name": spec.instance_name,
                    "model_instance_device_id": str(spec.gpu or 0),
                    "model_repository": spec.folder,
                    "model_version": str(spec.version),
                    "model_name": spec.name,
                }
            )

    def execute(self, batch: Sequence[Item]) -> list[Arrays | InferError | Later]:
        requests = [self._request(item) for item in batch]
        if self.calls_models or _origins.has_called:
            # A request that wants no outputs only fills a sequence's slot.
            _origins.work_for({item.number: item.parameters for item in batch if item.outputs})
            responses = self._model.execute(_origins.Batch(requests))
        else:
            responses = self._model.execute(list(requests))
        if inspect.iscoroutine(responses):
            responses = self._await(responses, batch)
        if responses is None:
            responses = [None] * len(requests)
        elif self._decoupled:
            raise self._misbehaved("returned responses; a decoupled model sends them, and returns None")
        if not isinstance(responses, list | tuple) or len(responses) != len(requests):
            raise self._misbehaved(f"returned {quoted(responses)}; expected a list of {len(requests)} responses")
        return [self._result(request, responses[index]) for index, request in enumerate(requests)]

    def stop(self) -> None:
        _origins.work_for({})
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    def _await(self, execution: Coroutine[Any, Any, Any], batch: Sequence[Item]) -> Any:
        if self._iterative or not self._decoupled:
            return self._loop.run_until_complete(execution)
        # As in Triton, the next batch may begin while this one waits.
        if self._loop_thread is None:
            self._loop_thread = threading.Thread(target=self._run_loop, daemon=True)
            self._loop_thread.start()
        self._loop.call_soon_threadsafe(tasks.spawn, self._answer_for(execution, batch))
        self._loop.call_soon_threadsafe((taken := threading.Event()).set)
        taken.wait()  # a loop that is stuck then shows as a hung batch, and one that is busy takes no more work
        return None

    def _run_loop(self) -> None:
        try:
            self._loop.run_forever()
        except BaseException as error:  # such as sys.exit(), after which nothing could be answered
            log_exception(error)
            os._exit(1)

    async def _answer_for(self, execution: Coroutine[Any, Any, Any], batch: Sequence[Item]) -> None:
        try:
            await execution
        except Exception as error:
            failure = BatchError(Code.INTERNAL, describe_exception(error, self._spec))
            for item in batch:
                if item.stream is not None and not item.stream.closed:
                    item.stream.send(failure, final=True)

    def _request(self, item: Item) -> pb_utils.InferenceRequest:
        request = incoming(item.id, item.inputs, item.outputs, self._spec.name)
        if parameters := item.parameters:
            request._parameters = {k: v for k, v in parameters.items() if k not in PROTOCOL_PARAMETERS}
            request._correlation_id = cast(int | str, parameters.get("sequence_id", 0))
            request._flags = bool(parameters.get("sequence_start")) + 2 * bool(parameters.get("sequence_end"))
            request._timeout = cast(int, parameters.get("timeout", 0))
            request._traceparent = cast(str, parameters.get(TRACEPARENT, ""))
            _origins.has_tenants |= TENANT in parameters
        request._is_cancelled, request._origin = item.is_cancelled, (item.number, parameters)
        if item.stream is not None:
            request._forward = partial(self._forward, item.stream, item.number)
        return request

    def _forward(self, stream: Stream, number: int, response: pb_utils.InferenceResponse | None, final: bool) -> None:
        _origins.note_response(number)
        stream.send(self._contents(response) if response else None, final)

    def _result(self, request: pb_utils.InferenceRequest, response: object) -> Arrays | InferError | Later:
        if request._release_flags == pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE:
            if self._iterative:
                return Later.RESCHEDULED
            return self._misbehaved("rescheduled a request; that needs sequence_batching { iterative_sequence: true }")
        if self._decoupled:
            return Later.STREAMING
        if response is None and (sent := request.get_response_sender().responses):
            if len(sent) > 1:
                return self._misbehaved(f"sent {len(sent)} responses to a request; only a decoupled model may")
            response = sent[0]
        if not isinstance(response, pb_utils.InferenceResponse):
            return self._misbehaved(f"answered a request with {quoted(response)}; expected an InferenceResponse")
        return self._contents(response)

    def _contents(self, response: pb_utils.InferenceResponse) -> Arrays | InferError:
        if error := response._error:
            kind = LiteralError if error.message().encode(errors="replace") in self._source else InferError
            return kind(error.code(), error.message() or f"model {quoted(self._spec.name)} gave no reason")
        arrays = {}
        for tensor in response._tensors:
            arrays[tensor._name] = tensor._array
        return WithParameters(arrays, response._parameters) if response._parameters else arrays

    def _misbehaved(self, what: str) -> InferError:
        return InferError(Code.INTERNAL, f"{self._spec.file}: execute {what}")


def _mentions_calls(folder: Path) -> bool:
    for path in itertools.islice(folder.rglob("*.py"), MAX_FILES_SEARCHED):
        with contextlib.suppress(OSError):
            if b"InferenceRequest(" in path.read_bytes():
                return True
    return False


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
