"""Tells an ONNX input of unknown rank from a scalar, which the runtime reports alike. It needs no `onnx` package."""

import mmap
from typing import Any

# The way from a model to its inputs' shapes, by the field numbers of onnx.proto. All other fields are passed over.
_FIELDS = {
    "Model": "field { name: 'graph' number: 7 type_name: 'Graph' }",
    "Graph": "field { name: 'input' number: 11 type_name: 'Value' label: LABEL_REPEATED }",
    "Value": "field { name: 'name' number: 1 type: TYPE_STRING } field { name: 'type' number: 2 type_name: 'Type' }",
    "Type": "field { name: 'tensor_type' number: 1 type_name: 'Tensor' }",
    "Tensor": "field { name: 'shape' number: 2 type: TYPE_BYTES }",
}


def inputs_of_unknown_rank(file: str) -> set[str]:
    """A file in the runtime's own format is taken to have none, as every file is by Triton."""
    # Only the few models that have such an input pay for these imports.
    from google.protobuf import descriptor_pb2, message, message_factory, text_format

    schema = "name: 'ranks' " + "".join(f"message_type {{ name: '{name}' {body} }}" for name, body in _FIELDS.items())
    classes: Any = message_factory.GetMessages([text_format.Parse(schema, descriptor_pb2.FileDescriptorProto())])
    with open(file, "rb") as source, mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        try:
            with memoryview(mapped) as content:
                model = classes["Model"].FromString(content)
        except message.DecodeError:
            return set()
    return {value.name for value in model.graph.input if not value.type.tensor_type.HasField("shape")}
