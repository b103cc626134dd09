"""The columns of an output file, and its values as text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson

from inferbus.description import Description, Port
from inferbus.jobs.rows import bytes_as_json
from inferbus.protocol.arrays import DTYPES, Array
from inferbus_cli.batch.columns import Columns
from inferbus_cli.batch.numbers import is_scalar
from inferbus_cli.batch.tables import Table, unused_name


class Line(NamedTuple):
    """One row of the output."""

    carried: Mapping[str, Any]
    outputs: Mapping[str, Array]  # by the model's names
    error: str = ""
    version: int | None = None


@dataclass(frozen=True)
class Layout:
    carried: Sequence[str]
    outputs: Mapping[str, Port]  # by column
    error: str
    source: Table | None = None  # for the carried columns' types, and the style of CSV
    decimal: str | None = None
    version: str | None = None  # a file that release 0.1.0 began has no such column

    @classmethod
    def of(cls, model: Description, only: Sequence[str], columns: Columns) -> "Layout":
        """A carried column keeps its name, so an output of the same name gets `output_` before it."""
        carried, ports = columns.carried_names, {port.name: port for port in model.outputs}
        taken = list(carried)

        def column_for(name: str) -> str:
            taken.append(name if unused_name(name, taken) == name else unused_name(f"output_{name}", taken))
            return taken[-1]

        outputs = {column_for(name): ports[name] for name in dict.fromkeys(only or ports)}
        return cls(carried, outputs, column_for("error"), columns.table, columns.decimal, column_for("model_version"))

    @property
    def names(self) -> list[str]:
        return [*self.carried, *self.outputs, self.error, *filter(None, [self.version])]


def output_value(port: Port, array: Array | None) -> Any:
    """An output of one element is that element."""
    if array is None:
        return None
    if array.dtype in (DTYPES["BF16"], DTYPES["FP16"]):
        array = array.astype(np.float32)
    return array.flat[0] if array.size == 1 and is_scalar(port) else array


def jsonable(value: Any) -> Any:
    if isinstance(value, bytes):
        return bytes_as_json(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OS":
        return [jsonable(each) for each in value] if value.ndim else jsonable(value.item())
    return value


def _encode_numpy(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return str(value)
    try:  # orjson writes a 32-bit float in its own few digits, not in those of the nearest 64-bit one
        return msgspec.Raw(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY))
    except TypeError:
        return value.tolist()


to_json = msgspec.json.Encoder(enc_hook=_encode_numpy).encode
