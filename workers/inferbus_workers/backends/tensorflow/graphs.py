"""The two TensorFlow file formats, and how each matches a config's tensor names to those of its graph."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from inferbus.system.errors import LoadError, quoted
from inferbus_workers.backends.base import ModelSpec, added_inputs, added_outputs

_DEFAULT_SIGNATURE = "serving_default"
_WRITES = re.compile(
    r".*Assign|(Resource)?((Sparse)?Apply|CountUpTo)|(Resource)?Scatter(?!Nd$)|LookupTable(Insert|Remove)|Queue(En|De)queue"
)


class Port(NamedTuple):
    tensor: Any
    dtype: Any
    shape: Any


Ports = dict[str, Port]  # by the name in the config


def load_savedmodel(session: Any, spec: ModelSpec) -> tuple[Ports, Ports]:
    if not tf.saved_model.contains_saved_model(spec.file):
        raise LoadError(f"{spec.file}: holds no saved_model.pb; expected the folder that tf.saved_model.save wrote")
    tags = [tag.strip() for tag in (spec.parameter("TF_GRAPH_TAG") or "serve").split(",")]
    try:
        signatures = tf.compat.v1.saved_model.load(session, tags, spec.file).signature_def
    except RuntimeError as error:  # its message lists the tags that there are
        raise LoadError(f"{spec.file}: {error} Choose among them with the parameter TF_GRAPH_TAG") from None
    except Exception as error:  # the runtime's errors share no other base
        raise LoadError(f"{spec.file}: cannot be loaded as a SavedModel: {error}") from None
    signature = signatures[_choose_signature(sorted(name for name in signatures if not name.startswith("__")), spec)]
    inputs, outputs = (
        {name: _signature_port(session.graph, name, side[name], spec.file) for name in sorted(side)}
        for side in (signature.inputs, signature.outputs)
    )
    return inputs, outputs


def load_graphdef(session: Any, spec: ModelSpec) -> tuple[Ports, Ports]:
    try:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(Path(spec.file).read_bytes()), name="")
    except Exception as error:
        raise LoadError(f"{spec.file}: {error}; expected a binary GraphDef, or a SavedModel's folder") from None
    config = spec.config
    if not config["output"]:
        raise LoadError(f"{spec.file}: a GraphDef does not record its outputs; list them in config.pbtxt")
    inputs, outputs = (
        {name: _graph_port(session.graph, name, spec.file) for name in [*(t["name"] for t in config[side]), *added]}
        for side, added in (("input", added_inputs(config)), ("output", added_outputs(config)))
    )
    unfed = {name: _graph_port(session.graph, name, spec.file) for name in _unfed_placeholders(inputs, outputs)}
    return inputs | unfed, outputs


def keeps_state(outputs: Ports) -> bool:
    """Whether computing the outputs writes to a variable, a table or a queue, in the graph or in a function of it."""
    waiting = [port.tensor.op for port in outputs.values()]
    needed = set(waiting)
    while waiting:
        op = waiting.pop()
        waiting += (earlier := {*(tensor.op for tensor in op.inputs), *op.control_inputs} - needed)
        needed |= earlier
    nodes = [op.node_def for op in needed if op.type != "Const"]
    if any(map(_called_by, nodes)):
        uncalled = {each.signature.name: each for each in op.graph.as_graph_def().library.function}
        for node in nodes:  # which grows by the nodes of each function that is called
            for name in _called_by(node) & uncalled.keys():
                nodes += uncalled.pop(name).node_def
    return any(_WRITES.match(node.op) for node in nodes)


def _called_by(node: Any) -> set[str]:
    return {each.name for value in node.attr.values() for each in (value.func, *value.list.func) if each.name}


def _choose_signature(names: list[str], spec: ModelSpec) -> str:
    if not names:
        raise LoadError(f"{spec.file}: has no signature; save it again with tf.saved_model.save(..., signatures=...)")
    name = spec.parameter("TF_SIGNATURE_DEF") or (names[0] if len(names) == 1 else _DEFAULT_SIGNATURE)
    if name not in names:
        raise LoadError(f"{spec.file}: has no signature {quoted(name)}; set TF_SIGNATURE_DEF to one of {names}")
    return name


def _signature_port(graph: Any, name: str, info: Any, file: str) -> Port:
    if not info.name:
        raise LoadError(f"{file}: {quoted(name)} is sparse or ragged; save a signature that has only dense tensors")
    return Port(graph.get_tensor_by_name(info.name), tf.as_dtype(info.dtype), tf.TensorShape(info.tensor_shape))


def _graph_port(graph: Any, name: str, file: str) -> Port:
    try:
        tensor = graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    except (KeyError, ValueError):
        operations = graph.get_operations()
        ends = [op.name for op in operations if op.outputs and not (op.inputs and op.outputs[0].consumers())]
        ends = [end for end in ends if graph.get_operation_by_name(end).type != "Const"]
        raise LoadError(
            f"{file}: {quoted(name)} is in config.pbtxt, but not in the graph, whose ends are {quoted(ends)}"
        ) from None
    return Port(tensor, tensor.dtype.base_dtype, tensor.shape)


def _unfed_placeholders(inputs: Ports, outputs: Ports) -> list[str]:
    """The placeholders that the outputs depend on, beside those that `inputs` feed or cut off."""
    seen = {port.tensor.name for port in inputs.values()}
    waiting, found = [port.tensor for port in outputs.values()], []
    while waiting:
        if (tensor := waiting.pop()).name not in seen:
            seen.add(tensor.name)
            waiting += tensor.op.inputs
            if tensor.op.type == "Placeholder":
                found.append(tensor.op.name)
    return sorted(found)
