"""Loads a model through its backend, as an instance would, and runs single requests on it."""

import copy
from pathlib import Path

from inferbus.config.as_json import config_from_json, config_to_json
from inferbus.config.rules import fill_defaults
from inferbus.system.errors import InferError, LoadError
from inferbus.system.host import usable_cores
from inferbus_workers.backends.base import Arrays, Config, Item, ModelSpec
from inferbus_workers.backends.catalog import create_backend


def lone_spec(config: Config, folder: Path, version: int, file: Path, gpu: int | None = None) -> ModelSpec:
    """For the only instance on a machine."""
    return ModelSpec(
        name=config["name"],
        version=version,
        folder=str(folder.absolute()),
        file=str(file.absolute()),
        config=config,
        instance_name=f"{config['name']}_0",
        instance_kind="CPU" if gpu is None else "GPU",
        lanes=1,
        cores=usable_cores(),
        threads=usable_cores(),
        completes_config=True,
        gpu=gpu,
    )


class Trial:
    def __init__(self, spec: ModelSpec) -> None:
        self._backend = create_backend(spec)
        fill_defaults(completed := config_from_json(self._backend.complete_config(copy.deepcopy(spec.config))))
        self.config = config_to_json(completed)
        self._backend.start(self.config)

    def run(self, inputs: Arrays) -> Arrays:
        """The inputs have the shapes that the model's file takes."""
        rows = len(next(iter(inputs.values()))) if self.config["max_batch_size"] else 1
        outputs = tuple(tensor["name"] for tensor in self.config["output"])
        (result,) = self._backend.execute([Item(inputs, outputs, rows, "", None, lambda: False)])
        if isinstance(result, InferError):
            raise result
        if not isinstance(result, dict):
            raise LoadError("a model that streams its answers cannot be tried")
        return result

    def stop(self) -> None:
        self._backend.stop()
