"""A model that OpenVINO has read, and the changes that fit it to a config before it is compiled."""

from typing import Any

import numpy as np

from inferbus.protocol.arrays import DTYPES
from inferbus.system.errors import LoadError, quoted
from inferbus_workers.backends.base import Config, ModelSpec, added_inputs, added_outputs, model_dims
from inferbus_workers.backends.completion import Declared
from inferbus_workers.backends.openvino.runtime import ov
from inferbus_workers.backends.openvino.settings import is_yes

TYPES = {
    "BOOL": ov.Type.boolean,
    "BF16": ov.Type.bf16,
    "BYTES": ov.Type.string,
    **{f"FP{bits}": getattr(ov.Type, f"f{bits}") for bits in (16, 32, 64)},
    **{f"INT{bits}": getattr(ov.Type, f"i{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": getattr(ov.Type, f"u{bits}") for bits in (8, 16, 32, 64)},
}
_COMPUTED_AS = {"INT64": "INT32", "UINT64": "INT32", "FP64": "FP32"}  # by the CPU plug-in, which wraps what is larger
DATATYPES = {element_type.get_type_name(): name for name, element_type in TYPES.items()}


class Model:
    def __init__(self, core: Any, spec: ModelSpec) -> None:
        self._file = spec.file
        self._takes_dims = is_yes(spec, "RESHAPE_IO_LAYERS")
        self._keeps_batch_fixed = is_yes(spec, "ENABLE_BATCH_PADDING") or is_yes(spec, "SKIP_OV_DYNAMIC_BATCHSIZE")
        try:
            self.graph = core.read_model(spec.file)
        except RuntimeError as error:
            raise LoadError(f"{spec.file}: OpenVINO cannot read it: {cause_of(error)}") from None
        self.inputs = _places(self.graph.inputs, "input", spec.config, added_inputs(spec.config))
        self.outputs = _places(self.graph.outputs, "output", spec.config, added_outputs(spec.config))
        self.padded: set[str] = set()  # the inputs that take only a full batch
        self.narrowed_inputs: dict[str, str] = {}  # the type that their values must fit
        self.narrowed_outputs: dict[str, str] = {}  # the config's type, which the runtime is not asked to convert to

    def describe(self) -> tuple[list[Declared], list[Declared]]:
        inputs = [self._declared(name, self.graph.input(place)) for name, place in self.inputs.items()]
        outputs = [self._declared(name, self.graph.output(place)) for name, place in self.outputs.items()]
        return inputs, [each._replace(datatype=self.narrowed_outputs.get(each.name, each.datatype)) for each in outputs]

    def fit_shapes(self, config: Config) -> None:
        """As in Triton, max_batch_size overrides the batch size that the model was saved with."""
        written = {tensor["name"]: tensor for tensor in config["input"]}
        not_in_rows = {name for entry in config["batch_input"] for name in entry["target_name"]}
        not_in_rows |= {name for name, tensor in written.items() if tensor.get("allow_ragged_batch")}
        size, changes = config["max_batch_size"], {}
        for name, place in self.inputs.items():
            if name in not_in_rows or not (saved := _shape_of(self.graph.input(place))):
                continue
            shape, dims = list(saved), model_dims(written.get(name, {}))
            if self._takes_dims and 0 < len(dims) <= len(shape):
                shape[-len(dims) :] = dims
            if size and len(dims) < len(shape) and shape[0] != -1 and not shape[0] == size == 1:
                shape[0] = size if self._keeps_batch_fixed else -1
                if self._keeps_batch_fixed:
                    self.padded.add(name)
            if shape != saved:
                changes[place] = shape
        try:
            if changes:
                self.graph.reshape({place: ov.PartialShape(shape) for place, shape in changes.items()})
        except RuntimeError as error:
            raise LoadError(
                f"{self._file}: cannot take the input shapes {list(changes.values())} of config.pbtxt: "
                f"{cause_of(error)}; use the shapes that it was saved with, and max_batch_size: 0"
            ) from None

    def fit_types(self, config: Config) -> None:
        """As in Triton, numbers are converted between the config's types and the model's."""
        steps = ov.preprocess.PrePostProcessor(self.graph)
        for side, places in (("input", self.inputs), ("output", self.outputs)):
            for tensor in config[side]:
                wanted = TYPES.get(tensor["data_type"].removeprefix("TYPE_"))
                if wanted is None or (place := places.get(tensor["name"])) is None:
                    continue
                port, served = getattr(self.graph, side)(place), DATATYPES[wanted.get_type_name()]
                own = DATATYPES.get(port.get_element_type().get_type_name(), "")
                if side == "input":
                    computes = own != served or any(
                        each.get_node().get_type_name() != "Result" for each in port.get_target_inputs()
                    )
                    if computes and _narrows(served, held := _COMPUTED_AS.get(own, own)):
                        self.narrowed_inputs[tensor["name"]] = held
                elif _narrows(own, served):
                    self.narrowed_outputs[tensor["name"]] = served
                    continue
                if own not in (served, "BYTES"):
                    getattr(steps, side)(place).tensor().set_element_type(wanted)
        self.graph = steps.build()

    def _declared(self, name: str, port: Any) -> Declared:
        if (type_name := port.get_element_type().get_type_name()) not in DATATYPES:
            raise LoadError(
                f"{self._file}: {quoted(name)} is a {type_name}, which no request can carry; "
                "save the model with another type for it"
            )
        return Declared(name, DATATYPES[type_name], _shape_of(port))


def cause_of(error: RuntimeError) -> str:
    """Leave out the lines that only say where in OpenVINO's source the error passed."""
    lines = (line.strip() for line in str(error).splitlines())
    return " ".join(line for line in lines if line and not line.startswith("Exception from ")) or str(error)


def _narrows(source: str, target: str) -> bool:
    """Whether some number of one type is out of the other's range, or has a fraction that it lacks."""
    if {source, target} & {"", "BYTES"} or (target in ("FP32", "FP64", "BF16") and source != "FP64"):
        return False
    return not np.can_cast(DTYPES[source], DTYPES[target])


def _places(ports: list[Any], side: str, config: Config, added: list[str]) -> dict[str, int]:
    """A port may have several names, or none. Those that the config uses come first."""
    used = {*(tensor["name"] for tensor in config[side]), *added}
    places: dict[str, int] = {}
    for place, port in enumerate(ports):
        fallback = port.get_any_name() if port.get_names() else f"{side.upper()}__{place}"
        places |= dict.fromkeys(sorted(port.get_names() & used) or [fallback], place)
    return places


def _shape_of(port: Any) -> list[int] | None:
    shape = port.get_partial_shape()
    return None if shape.rank.is_dynamic else [size.get_length() if size.is_static else -1 for size in shape]
