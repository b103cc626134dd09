"""Whether a PyTorch program writes to its own tensors or attributes as it runs. In doubt, it does."""

import operator
import warnings
from typing import Any

import torch


def script_keeps_state(module: Any) -> bool:
    """Freezing turns every attribute that is never written into a constant."""
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = torch.jit.freeze(module, optimize_numerics=False).graph
    except RuntimeError:
        return True
    return bool(graph.findAllNodes("prim::GetAttr") or graph.findAllNodes("prim::SetAttr"))


def export_keeps_state(program: Any) -> bool:
    signature, top = program.graph_signature, program.graph_module
    if signature.buffers_to_mutate:
        return True
    for module in top.modules():  # a block under no_grad or autocast is a graph of its own
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for origin in map(_origin, _written_by(node)):
                if origin.op != "call_function" and not (module is top and origin.name in signature.user_inputs):
                    return True
    return False


def _written_by(node: Any) -> list[Any]:
    arguments = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
    given = dict(zip((each.name for each in arguments), node.args, strict=False)) | dict(node.kwargs)
    written: list[Any] = []
    torch.fx.node.map_arg([given.get(each.name) for each in arguments if each.is_write], written.append)
    return written


def _origin(node: Any) -> Any:
    """Follow views back to the tensor that owns the memory."""
    while node.op == "call_function" and node.args and isinstance(node.args[0], torch.fx.Node):
        returns = node.target._schema.returns if hasattr(node.target, "_schema") else ()
        if node.target is not operator.getitem and not any(each.alias_info for each in returns):
            break
        node = node.args[0]
    return node
