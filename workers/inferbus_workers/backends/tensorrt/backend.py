"""TensorRT 10 and 11, for a `model.plan`."""

import copy
import ctypes
import os
from collections.abc import Sequence
from functools import partial

import msgspec
import numpy as np

from inferbus.system.errors import LoadError, invalid, quoted
from inferbus_workers.backends import completion
from inferbus_workers.backends.base import PLUGINS_VARIABLE, Arrays, Config, Item, ModelSpec, added_inputs
from inferbus_workers.backends.cuda.copy_streams import FreeList
from inferbus_workers.backends.cuda.device import Device
from inferbus_workers.backends.cuda.graphs import Graphs
from inferbus_workers.backends.failures import device_errors
from inferbus_workers.backends.ignored import warn_of_others
from inferbus_workers.backends.joining import Joiner
from inferbus_workers.backends.tensorrt.plan import Plan, Port
from inferbus_workers.backends.tensorrt.plan_instance import PlanInstance, Tensors


class TensorRtBackend:
    def __init__(self, spec: ModelSpec) -> None:
        warn_of_others(spec)
        self._spec = spec
        self._device = Device(spec)  # first, since TensorRT crashes where there is no GPU
        _load_plugins()
        with device_errors():
            self._plan = Plan(self._device.file)
        self._profiles = _profiles_named(spec.config, self._plan)
        self._shape_inputs = [port for port in self._plan.inputs.values() if port.is_shape_tensor]

    def complete_config(self, config: Config) -> Config:
        chooses = not config["max_batch_size"]
        batches = completion.complete(copy.deepcopy(config), *self._declared(True))["max_batch_size"] > 0
        config = completion.complete(config, *self._declared(batches))
        if batches and chooses:  # as in Triton, the plan's own limit
            config["max_batch_size"] = self._largest_batch()
        for tensors, ports in ((config["input"], self._plan.inputs), (config["output"], self._plan.outputs)):
            for tensor in tensors:
                if tensor["name"] in ports and ports[tensor["name"]].is_shape_tensor:
                    tensor["is_shape_tensor"] = True
        return config

    def start(self, config: Config) -> None:
        spec, plan, device = self._spec, self._plan, self._device
        self._batches = config["max_batch_size"] > 0
        self._check(config)
        self._joiner = Joiner(config, device.join, completion.scalars(self._declared(False)[0]))
        with device_errors():
            self._instances = FreeList(
                PlanInstance(plan, device, self._profiles, Graphs(spec, config) if device.settings.graphs else None)
                for _ in range(spec.instances)
            )

    def execute(self, batch: Sequence[Item]) -> list[Arrays]:
        with device_errors():
            self._device.enter()
            if not self._shape_inputs:
                return self._execute({}, batch)
            # Only requests whose shape tensors are equal can run together.
            alike: dict[tuple[tuple[int, ...], ...], list[int]] = {}
            for index, item in enumerate(batch):
                alike.setdefault(tuple(self._values(port, item) for port in self._shape_inputs), []).append(index)
            results: dict[int, Arrays] = {}
            for values, indices in alike.items():
                named = {port.name: each for port, each in zip(self._shape_inputs, values, strict=True)}
                results.update(zip(indices, self._execute(named, [batch[i] for i in indices]), strict=True))
            return [results[index] for index in range(len(batch))]

    def stop(self) -> None:
        del self._instances, self._plan, self._joiner, self._device

    def _execute(self, values: dict[str, tuple[int, ...]], batch: Sequence[Item]) -> list[Arrays]:
        rows = (sum(item.rows for item in batch),) if self._batches else ()
        run = partial(self._run, rows, {name: (*rows, *each) for name, each in values.items()}, batch[0].inputs)
        if values:
            others = ({name: array for name, array in item.inputs.items() if name not in values} for item in batch)
            batch = [msgspec.structs.replace(item, inputs=rest) for item, rest in zip(batch, others, strict=True)]
        return self._joiner.execute(batch, run)

    def _run(
        self, rows: tuple[int, ...], values: dict[str, tuple[int, ...]], sent: Arrays, inputs: Arrays, wanted: list[str]
    ) -> Arrays:
        plan, device = self._plan, self._device
        sizes = {name: array.shape for name, array in inputs.items()} | values
        if missing := [name for name in plan.inputs if name not in sizes]:
            raise invalid(f"the inputs {missing} are missing, and a TensorRT plan needs them all")
        profile, on_host = plan.best_profile(self._profiles, sizes), {}
        for name, each in values.items():
            on_host[name] = device.pinned((len(each),), sent[name].dtype)  # for its alignment
            on_host[name][:] = each
        with device.copy_streams.take() as copy_stream:
            on_device = copy_stream.upload(inputs)
            with self._instances.take() as instance:
                outputs = instance.run(profile, Tensors(on_device, on_host), copy_stream.outputs)
            arrays = outputs.on_host | copy_stream.download({n: t for n, t in outputs.on_device.items() if n in wanted})
        for name in wanted if rows else ():
            if plan.outputs[name].is_shape_tensor:  # as in Triton, each row gets the shape without the batch's size
                arrays[name] = np.tile(arrays[name][1:], (*rows, 1))
        return {name: arrays[name] for name in wanted}

    def _values(self, port: Port, item: Item) -> tuple[int, ...]:
        """A request's shape tensor, less the size of its batch, which it may or may not have put first."""
        if port.name not in item.inputs:
            raise invalid(f"the input {quoted(port.name)} is missing, and a TensorRT plan needs them all")
        values = item.inputs[port.name].reshape(-1).tolist()
        return tuple(values[len(values) - (port.shape[0] - 1) :] if self._batches else values)

    def _declared(self, batches: bool) -> tuple[list[completion.Declared], list[completion.Declared]]:
        def declared(port: Port) -> completion.Declared:
            batched_values = batches and port.is_shape_tensor and port.shape  # the first of them is the batch's size
            return completion.Declared(
                port.name, port.datatype, [-1, port.shape[0] - 1] if batched_values else port.shape
            )

        return list(map(declared, self._plan.inputs.values())), list(map(declared, self._plan.outputs.values()))

    def _largest_batch(self, unbatched: Sequence[str] = ()) -> int:
        return max(
            min((b.most[0] for name, b in self._plan.profiles[index].items() if name not in unbatched), default=2**31)
            for index in self._profiles
        )

    def _check(self, config: Config) -> None:
        plan = self._plan
        for tensors, ports in ((config["input"], plan.inputs), (config["output"], plan.outputs)):
            for tensor in tensors:
                if (
                    (port := ports.get(tensor["name"]))
                    and self._batches
                    and port.is_shape_tensor != tensor["is_shape_tensor"]
                ):
                    raise LoadError(
                        f"{plan.file}: tensor {quoted(port.name)} needs is_shape_tensor: "
                        f"{str(port.is_shape_tensor).lower()} in config.pbtxt"
                    )
        completion.check(config, *self._declared(self._batches), plan.file)
        given = [*(tensor["name"] for tensor in config["input"]), *added_inputs(config)]
        if missing := [name for name in plan.inputs if name not in given]:
            raise LoadError(f"{plan.file}: takes the inputs {missing}, which config.pbtxt leaves out")
        unbatched = [tensor["name"] for tensor in config["input"] if tensor["allow_ragged_batch"]]
        unbatched += [name for entry in config["batch_input"] for name in entry["target_name"]]
        if self._batches and (largest := self._largest_batch(unbatched)) < config["max_batch_size"]:
            raise LoadError(
                f"{plan.file}: the profiles {self._profiles} take batches of up to {largest}, but max_batch_size is "
                f"{config['max_batch_size']}; lower it, or name another profile in instance_group"
            )


def _profiles_named(config: Config, plan: Plan) -> list[int]:
    names = {name for group in config["instance_group"] for name in group["profile"] or ["0"]} or {"0"}
    known = [str(index) for index in range(len(plan.profiles))]
    if unknown := sorted(names.difference(known)):
        raise LoadError(f"{plan.file}: instance_group names the profiles {quoted(unknown)}, but the plan has {known}")
    return sorted(map(int, names))


def _load_plugins() -> None:
    """A library registers its plug-ins as it is loaded."""
    for path in filter(None, os.environ.get(PLUGINS_VARIABLE, "").split(";")):
        try:
            ctypes.CDLL(path)
        except OSError as error:
            raise LoadError(f"cannot load a library of --backend-config=tensorrt,plugins: {error}") from None
