"""The tensor datatypes of the KServe v2 protocol."""

from typing import NamedTuple


class Datatype(NamedTuple):
    item_bytes: int  # 0 where elements vary in length
    numpy_name: str


DATATYPES = {
    "BOOL": Datatype(1, "bool"),
    "UINT8": Datatype(1, "uint8"),
    "UINT16": Datatype(2, "uint16"),
    "UINT32": Datatype(4, "uint32"),
    "UINT64": Datatype(8, "uint64"),
    "INT8": Datatype(1, "int8"),
    "INT16": Datatype(2, "int16"),
    "INT32": Datatype(4, "int32"),
    "INT64": Datatype(8, "int64"),
    "FP16": Datatype(2, "float16"),
    "BF16": Datatype(2, "bfloat16"),
    "FP32": Datatype(4, "float32"),
    "FP64": Datatype(8, "float64"),
    "BYTES": Datatype(0, "object"),
}


def from_config_type(config_type: str) -> str:
    """Turn config.pbtxt's name for a type, such as TYPE_STRING, into the protocol's."""
    return "BYTES" if config_type == "TYPE_STRING" else config_type.removeprefix("TYPE_")


def to_config_type(datatype: str) -> str:
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
