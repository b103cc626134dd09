"""The three PyTorch file formats, and how each matches a config's tensor names to its arguments and results."""

import dataclasses
import json
import warnings
import zipfile
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch.utils import _pytree as pytree

from inferbus.protocol.arrays import DTYPES
from inferbus.protocol.datatypes import to_config_type
from inferbus.system.errors import Code, InferError, LoadError, invalid, quoted
from inferbus_workers.backends.base import Config, added_inputs, added_outputs
from inferbus_workers.backends.completion import Declared
from inferbus_workers.backends.pytorch.checks import fitted, read_assumptions
from inferbus_workers.backends.pytorch.names import keys_of, match_names, places_of
from inferbus_workers.backends.pytorch.state import export_keeps_state, script_keeps_state

_DATATYPES = {f"torch.{dtype.name}": name for name, dtype in DTYPES.items()}


class Program(Protocol):
    def describe(self) -> tuple[list[Declared], list[Declared]]:
        """The inputs and outputs, or `LoadError` if the file does not say."""

    def bind(self, config: Config) -> None: ...

    def keeps_state(self) -> bool:
        """Whether a run may change what the next one gives."""

    def scalars(self) -> list[str]:
        """The bound inputs that the file says have no dimensions."""

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]: ...


def load_program(file: str, device: torch.device | None) -> Program:
    """Without a device, the weights stay where they were saved."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.namelist()
    except (zipfile.BadZipFile, OSError) as error:
        raise LoadError(f"{file}: not a TorchScript or .pt2 archive ({error})") from None
    if any("data/aotinductor/" in member for member in members):
        return Compiled(file, device)
    if any(member.endswith("models/model.json") for member in members):
        return Exported(file, device)
    if not any(member.endswith("constants.pkl") for member in members):
        raise LoadError(f"{file}: holds weights without a program; save it with torch.export.save or torch.jit.save")
    return Scripted(file, device)


class Scripted:
    """TorchScript, by Triton's rules for names."""

    def __init__(self, file: str, device: torch.device | None) -> None:
        self._file = file
        with warnings.catch_warnings(action="ignore"):  # the format is deprecated, which its user cannot help
            self._module = torch.jit.load(file, map_location=device).eval()  # type: ignore[no-untyped-call,unused-ignore]
        self._arguments = self._module.forward.schema.arguments[1:]
        self._takes_dict = [str(argument.type) for argument in self._arguments] == ["Dict[str, Tensor]"]

    def describe(self) -> tuple[list[Declared], list[Declared]]:
        raise LoadError(f"{self._file}: TorchScript does not record its tensors; list input and output in config.pbtxt")

    def bind(self, config: Config) -> None:
        self._output_names = _names(config, "output")
        self._outputs: dict[tuple[str, ...], dict[str, int]] = {}  # by the names that a result has
        if self._takes_dict:
            return
        inputs, arguments = _names(config, "input"), [argument.name for argument in self._arguments]
        positions = match_names(f"{self._file}: input", inputs, places_of(arguments))
        needed = {index for index, argument in enumerate(self._arguments) if not argument.has_default_value()}
        _check_inputs(self._file, positions, needed, arguments)
        self._keywords = {name: arguments[position] for name, position in positions.items()}

    def keeps_state(self) -> bool:
        return script_keeps_state(self._module)

    def scalars(self) -> list[str]:
        return []

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if self._takes_dict:
            result = self._module(inputs)
        else:
            result = self._module(**{self._keywords[name]: value for name, value in inputs.items()})
        if isinstance(result, dict):
            if not result.keys().isdisjoint(self._output_names):  # then a name that is no key gets nothing
                return result
            return _pick(self._places(tuple(map(str, result))), list(result.values()))
        several = isinstance(result, tuple) or (isinstance(result, list) and result and not isinstance(result[0], str))
        return _pick(self._places(getattr(result, "_fields", ())), result if several else [result])

    def _places(self, own: tuple[str, ...]) -> dict[str, int]:
        if (places := self._outputs.get(own)) is None:
            try:
                places = match_names(f"{self._file}: output", self._output_names, places_of(own))
            except LoadError as error:
                raise InferError(Code.INTERNAL, str(error)) from None
            self._outputs = {own: places}
        return places


class _Flat:
    """Both kinds of .pt2 take and give flat lists, whose places have paths such as ARGS[0] and RESULT[logits]."""

    def __init__(self, file: str, in_spec: Any, out_spec: Any) -> None:
        self._file = file
        self._in_spec = in_spec
        self._input_paths = [("ARGS", "KWARGS")[path[0].idx] + _spelled(path[1:]) for path in _paths(in_spec)]
        self._output_paths = ["RESULT" + _spelled(path) for path in _paths(out_spec)]
        self._input_names: Sequence[str] = ()

    def bind(self, config: Config) -> None:
        inputs = _names(config, "input")
        own = keys_of(self._input_paths) | places_of(self._input_names) | places_of(self._input_paths)
        positions = match_names(f"{self._file}: input", inputs, own)
        _check_inputs(self._file, positions, set(range(len(self._input_paths))), self._input_paths)
        self._inputs = sorted(inputs, key=positions.__getitem__)
        outputs, keys = _names(config, "output"), keys_of(self._output_paths)
        own = keys | places_of(self._output_paths)
        self._outputs = match_names(f"{self._file}: output", outputs, own)
        partly_named = bool(keys) and 0 < len(own.keys() & outputs) < len(outputs)
        if partly_named or max(self._outputs.values(), default=0) >= len(self._output_paths):
            raise LoadError(f"{self._file}: gives {self._output_paths}, but config.pbtxt has {list(self._outputs)}")

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if missing := [name for name in self._inputs if name not in inputs]:
            raise invalid(f"the inputs {missing} are missing, and a .pt2 model needs them all")
        return _pick(self._outputs, self._call([inputs[name] for name in self._inputs]))

    def _call(self, values: list[Any]) -> list[Any]:
        raise NotImplementedError


class Exported(_Flat):
    def __init__(self, file: str, device: torch.device | None) -> None:
        self._program = torch.export.load(file)
        if device is not None and device.type == "cuda":
            from torch.export.passes import move_to_device_pass

            self._program = move_to_device_pass(self._program, device)
        self._module = self._program.module()
        super().__init__(file, self._program.call_spec.in_spec, self._program.call_spec.out_spec)
        self._input_names = [str(name) for name in self._program.graph_signature.user_inputs]

    def describe(self) -> tuple[list[Declared], list[Declared]]:
        values, signature = self._examples(), self._program.graph_signature
        inputs, outputs = (
            [self._declared(f"{side}__{index}", values.get(name)) for index, name in enumerate(names)]
            for side, names in (("INPUT", signature.user_inputs), ("OUTPUT", signature.user_outputs))
        )
        return inputs, outputs

    def describe_bound(self) -> tuple[list[Declared], list[Declared]]:
        """Under the names of the config that it was bound to."""
        inputs, outputs = self.describe()
        return (
            [tensor._replace(name=name) for name, tensor in zip(self._inputs, inputs, strict=True)],
            [outputs[place]._replace(name=name) for name, place in self._outputs.items()],
        )

    def keeps_state(self) -> bool:
        return export_keeps_state(self._program)

    def scalars(self) -> list[str]:
        examples = map(self._examples().get, self._program.graph_signature.user_inputs)
        return [name for name, each in zip(self._inputs, examples, strict=True) if getattr(each, "ndim", None) == 0]

    def _examples(self) -> dict[str, Any]:
        return {node.name: node.meta.get("val") for node in self._program.graph.nodes}

    def _declared(self, name: str, value: Any) -> Declared:
        if not isinstance(value, torch.Tensor) or str(value.dtype) not in _DATATYPES:
            raise LoadError(f"{self._file}: {name} is {quoted(value)}, which is not a tensor that a request can carry")
        return Declared(name, _DATATYPES[str(value.dtype)], [size if type(size) is int else -1 for size in value.shape])

    def _call(self, values: list[Any]) -> list[Any]:
        arguments, keywords = pytree.tree_unflatten(values, self._in_spec)
        try:
            return pytree.tree_leaves(self._module(*arguments, **keywords))
        except AssertionError as error:
            shapes = {name: list(value.shape) for name, value in zip(self._inputs, values, strict=True)}
            raise invalid(f"the shapes {shapes} are outside those that the model was exported for: {error}") from None


class Compiled(_Flat):
    def __init__(self, file: str, device: torch.device | None) -> None:
        from torch._inductor import aoti_load_package

        # Its native code would take an address on the wrong device for one of its own.
        if device is not None and (built_for := _compiled_for(file) or device.type) != device.type:
            kind = "KIND_CPU" if built_for == "cpu" else "KIND_GPU"
            raise LoadError(
                f"{file}: was compiled for {built_for}, not {device.type}; ask for {kind} in instance_group"
            )
        index = -1 if device is None or device.type == "cpu" else device.index
        self._loader = aoti_load_package(file, device_index=index).loader
        super().__init__(file, *map(pytree.treespec_loads, self._loader.get_call_spec()))
        assumptions = read_assumptions(file)
        self._assumptions = assumptions if len(assumptions) == len(self._input_paths) else []

    def describe(self) -> tuple[list[Declared], list[Declared]]:
        raise LoadError(f"{self._file}: a compiled .pt2 does not record its tensors; list them in config.pbtxt")

    def bind(self, config: Config) -> None:
        super().bind(config)
        self._has_sequences = "sequence_batching" in config
        written = {tensor["name"]: tensor["data_type"] for tensor in config["input"]}
        for name, assumed in zip(self._inputs, self._assumptions, strict=False):
            datatype = _DATATYPES.get(str(assumed.dtype))
            wanted = to_config_type(datatype) if datatype else str(assumed.dtype)
            if written.get(name, wanted) != wanted:
                raise LoadError(
                    f"{self._file}: input {quoted(name)} is {wanted}, but config.pbtxt says {written[name]}"
                )

    def keeps_state(self) -> bool:
        """The file does not say. Its runs take turns, so only what a sequence leaves for its next request matters."""
        return self._has_sequences

    def scalars(self) -> list[str]:
        return [name for name, assumed in zip(self._inputs, self._assumptions, strict=False) if not assumed.sizes]

    def _call(self, values: list[Any]) -> list[Any]:
        if self._assumptions:
            values = fitted(self._inputs, values, self._assumptions)
        results: list[Any] = self._loader.run(values)
        return results


def _compiled_for(file: str) -> str | None:
    with zipfile.ZipFile(file) as archive:
        described = (json.loads(archive.read(name)) for name in archive.namelist() if name.endswith("_metadata.json"))
        return next((each["AOTI_DEVICE_KEY"] for each in described if "AOTI_DEVICE_KEY" in each), None)


def _names(config: Config, side: str) -> list[str]:
    added = added_inputs(config) if side == "input" else added_outputs(config)
    return list(dict.fromkeys([*(tensor["name"] for tensor in config[side]), *added]))


def _check_inputs(file: str, positions: dict[str, int], needed: set[int], arguments: Sequence[str]) -> None:
    taken = set(positions.values())
    if len(taken) < len(positions) or not needed <= taken <= set(range(len(arguments))):
        raise LoadError(f"{file}: takes the arguments {list(arguments)}, but config.pbtxt has {list(positions)}")


def _pick(positions: dict[str, int], results: Sequence[Any]) -> dict[str, Any]:
    return {name: results[position] for name, position in positions.items() if position < len(results)}


def _paths(spec: Any) -> list[Any]:
    return [path for path, _ in pytree.tree_flatten_with_path(pytree.tree_unflatten(range(spec.num_leaves), spec))[0]]


def _spelled(path: Sequence[Any]) -> str:
    return "".join(f"[{dataclasses.astuple(key)[0]}]" for key in path)
