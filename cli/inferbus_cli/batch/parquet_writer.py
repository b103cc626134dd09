"""Parquet. It ends in a footer and so cannot be appended to: rows are kept as Arrow batches until the last."""

import itertools
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from inferbus.description import Port
from inferbus.protocol.arrays import DTYPES
from inferbus.system.errors import SetupError, quoted
from inferbus_cli.batch.arrow import import_arrow, plain_type
from inferbus_cli.batch.layout import Layout, Line, jsonable, output_value, to_json
from inferbus_cli.batch.numbers import is_scalar
from inferbus_cli.batch.writers import Writer

GROUP_ROWS = 32768
GROUP_BYTES = 32 * 2**20
_SURVEY_ROWS = 1024
_LENGTH = struct.Struct("<Q")


class ParquetWriter(Writer):
    converts = True

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._arrow, self._parquet = import_arrow()
        self._carried = self._carried_types()  # none where no one type holds every value
        text = self._arrow.string()
        self._schema = self._arrow.schema(
            [
                *((name, kind or text) for name, kind in self._carried.items()),
                *((name, self._output_type(port)) for name, port in layout.outputs.items()),
                (layout.error, text),
                *([(layout.version, self._arrow.int64())] if layout.version else []),
            ]
        )

    def encode(self, lines: Sequence[Line]) -> bytes:
        arrow, layout = self._arrow, self._layout
        columns = [
            *(self._carried_column([each.carried.get(name) for each in lines], t) for name, t in self._carried.items()),
            *(self._output_column(port, lines) for port in layout.outputs.values()),
            arrow.array([line.error or None for line in lines], arrow.string()),
            *([arrow.array([line.version for line in lines], arrow.int64())] if layout.version else []),
        ]
        with arrow.ipc.new_stream(sink := arrow.BufferOutputStream(), self._schema) as stream:
            stream.write_table(arrow.Table.from_arrays(columns, schema=self._schema))
        data: bytes = sink.getvalue().to_pybytes()
        return _LENGTH.pack(len(data)) + data

    def convert(self, appended: IO[bytes], target: Path) -> None:
        with self._parquet.ParquetWriter(target, self._schema) as writer:
            for group in self._groups(appended):
                writer.write_table(self._arrow.concat_tables(group))

    def _groups(self, appended: IO[bytes]) -> Iterator[list[Any]]:
        group, rows, size = [], 0, 0
        while prefix := appended.read(_LENGTH.size):
            group.append(self._arrow.ipc.open_stream(appended.read(_LENGTH.unpack(prefix)[0])).read_all())
            rows, size = rows + len(group[-1]), size + group[-1].nbytes
            if rows >= GROUP_ROWS or size >= GROUP_BYTES:
                yield group
                group, rows, size = [], 0, 0
        if group:
            yield group

    def _carried_types(self) -> dict[str, Any]:
        arrow, source, names = self._arrow, self._layout.source, self._layout.carried
        if source is None or not names:
            return dict.fromkeys(names)
        if known := source.arrow_types():
            return {name: known[name] for name in names}
        types = dict.fromkeys(names, arrow.null())
        records = source.records()
        while block := list(itertools.islice(records, _SURVEY_ROWS)):
            for name, kind in types.items():
                types[name] = kind and self._widened(kind, [_plain(record.values.get(name)) for record in block])
            if source.all_text:  # one block shows all that there is to know
                break
        return {name: None if kind is None or _is_hollow(kind) else kind for name, kind in types.items()}

    def _widened(self, kind: Any, values: list[Any]) -> Any:
        arrow = self._arrow
        try:
            found = arrow.array(values).type
            schemas = [arrow.schema([("x", kind)]), arrow.schema([("x", found)])]
            return arrow.unify_schemas(schemas, promote_options="permissive")[0].type
        except (arrow.ArrowException, OverflowError):
            return None

    def _carried_column(self, values: list[Any], kind: Any) -> Any:
        if kind is None:
            return self._arrow.array([_as_string(value) for value in values], self._arrow.string())
        try:
            return self._arrow.array([_plain(value) for value in values], plain_type(kind)).cast(kind)
        except self._arrow.ArrowException as error:
            raise SetupError(f"a column does not fit Parquet's {kind} ({error}); write JSON Lines instead") from None

    def _output_type(self, port: Port) -> Any:
        dtype = DTYPES["FP32" if port.datatype in ("FP16", "BF16") else port.datatype]
        kind = self._arrow.string() if port.datatype == "BYTES" else self._arrow.from_numpy_dtype(dtype)
        for _ in () if is_scalar(port) else port.dims:
            kind = self._arrow.list_(kind)
        return kind

    def _output_column(self, port: Port, lines: Sequence[Line]) -> Any:
        values = [_nested(port, output_value(port, line.outputs.get(port.name))) for line in lines]
        return self._arrow.array(values, self._output_type(port))


def _nested(port: Port, value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return _as_string(value) if port.datatype == "BYTES" else _plain(value)
    if is_scalar(port) or (value.ndim > len(port.dims) and value.shape[0] != 1):
        problem = f"output {quoted(port.name)} has shape {list(value.shape)}, but its config says {list(port.dims)}"
        raise SetupError(f"{problem}; correct the config, or write JSON Lines")
    if value.ndim != len(port.dims):
        return _nested(port, value[0] if value.ndim > len(port.dims) else value[None])
    if port.datatype == "BYTES":
        return np.vectorize(_as_string, [object])(value).tolist()
    return value if value.ndim == 1 else value.tolist()


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _as_string(value: Any) -> str | None:
    value = jsonable(value)
    return value if value is None or isinstance(value, str) else to_json(value).decode()


def _is_hollow(kind: Any) -> bool:
    """Parquet has no type for what was only ever null, or an empty object."""
    return str(kind) in ("null", "struct<>") or "struct<>" in str(kind)
