"""Between one row's values and the tensors of a request that holds several. No I/O."""

import math
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from inferbus.description import Description, Port
from inferbus.protocol.arrays import Array, exact_numbers, to_array
from inferbus.protocol.tensors import Shape, Tensor, join_strings
from inferbus.system.errors import InferError, invalid, quoted


class RowResult(NamedTuple):
    """`index` is the row's place in the input, from 0. A row that failed has an `error` and no `outputs`."""

    index: int  # type: ignore[assignment]
    outputs: dict[str, Array]
    error: InferError | None = None
    version: int | None = None  # of the model that gave the outputs


class Row(Struct, gc=False):
    index: int
    shapes: tuple[tuple[str, Shape], ...]  # equal for rows that can share a request
    data: list[bytes]  # for each of those
    weight: int  # in bytes, and at least 1


def check_takes_rows(model: Description, outputs: Sequence[str]) -> None:
    name = quoted(model.name)
    if model.decoupled or model.sequences:
        kind = "is decoupled" if model.decoupled else "keeps state between the requests of a sequence"
        raise invalid(f"model {name} {kind}, so it does not give one answer for each row; call it on a gRPC stream")
    known = [port.name for port in model.outputs]
    if unknown := [output for output in outputs if output not in known]:
        raise invalid(f"model {name} has no output {quoted(unknown[0])}; it has {quoted(known)}")


def check_are_rows(rows: object, may_be_async: bool = False) -> None:
    is_iterable = isinstance(rows, Iterable) or hasattr(rows, "__getitem__")  # as PyTorch's data sets are
    is_iterable |= may_be_async and isinstance(rows, AsyncIterable)
    if not is_iterable or isinstance(rows, Mapping | str | bytes):
        raise invalid(f"the rows are one {type(rows).__name__}; expected an iterable with an item for each row")


def encode_row(model: Description, index: int, values: object) -> Row:
    """Raises `InferError` for values that do not fit the model."""
    if not isinstance(values, Mapping):
        if (sole := model.sole_input) is None:
            raise invalid(f"the row is {quoted(values)}; expected a mapping of the inputs {_names(model)}")
        values = {sole.name: values}
    shapes, data = [], []
    for port in model.inputs:
        if (value := values.get(port.name)) is not None:
            shape, encoded = _encode(port, value)
            shapes.append((port.name, shape))
            data.append(encoded)
        elif not port.optional:
            raise invalid(f"the row has no value for input {quoted(port.name)}")
    if len(values) > len(data) and (unknown := values.keys() - {port.name for port in model.inputs}):
        raise invalid(f"model {quoted(model.name)} has no input {quoted(unknown.pop())}; it has {_names(model)}")
    return Row(index, tuple(shapes), data, max(1, sum(map(len, data))))


def as_tensors(model: Description, rows: Sequence[Row]) -> list[Tensor]:
    datatypes = {port.name: port.datatype for port in model.inputs}
    batch = (len(rows),) if model.max_batch_size else ()
    return [
        Tensor(name, datatypes[name], (*batch, *shape), b"".join([row.data[place] for row in rows]))
        for place, (name, shape) in enumerate(rows[0].shapes)
    ]


def split_outputs(model: Description, tensors: Sequence[Tensor], count: int) -> list[dict[str, Array]] | None:
    """None if the model did not give one of each output for each of several rows."""
    rows: list[dict[str, Array]] = [{} for _ in range(count)]
    for tensor in tensors:
        array = to_array(tensor)
        if model.max_batch_size and array.shape[:1] == (count,):
            for place, row in enumerate(rows):
                row[tensor.name] = array[place, ...].copy()  # a view would keep its neighbours, or a worker's memory
        elif count == 1:
            rows[0][tensor.name] = array.copy()
        else:
            return None
    return rows


def _encode(port: Port, value: Any) -> tuple[Shape, bytes]:
    if port.datatype != "BYTES":
        array = _numbers(port, value)
        return _fitted(port, array.shape), array.tobytes()
    if isinstance(value, str | bytes):
        return _fitted(port, ()), join_strings([_text(port, value)])
    array = np.asarray(value, object)
    return _fitted(port, array.shape), join_strings([_text(port, each) for each in array.flat])


def _text(port: Port, value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    try:
        if isinstance(value, str | int | float | np.number):
            return str(value).encode()
    except UnicodeEncodeError:
        pass
    raise _misfit(port, value, "text, or evenly nested lists of it")


def _numbers(port: Port, value: Any) -> Array:
    try:
        return exact_numbers(value, port.datatype)
    except ValueError as expected:
        raise _misfit(port, value, str(expected)) from None


def _fitted(port: Port, shape: Shape) -> Shape:
    """A row may leave out or add leading dimensions of 1, and may give a fixed shape's values as one flat list."""
    dims = port.dims
    if shape == dims or (len(shape) <= 1 and -1 not in dims and math.prod(shape) == math.prod(dims)):
        return dims
    extra = len(shape) - len(dims)
    fitted = shape[extra:] if extra > 0 and math.prod(shape[:extra]) == 1 else (1,) * -extra + shape
    if len(fitted) == len(dims) and all(wanted in (-1, size) for size, wanted in zip(fitted, dims, strict=True)):
        return fitted
    raise invalid(f"input {quoted(port.name)} has shape {list(shape)}; expected {list(dims)} for one row")


def _misfit(port: Port, value: object, expected: str) -> InferError:
    return invalid(f"input {quoted(port.name)} is {quoted(value)}; expected {expected}")


def _names(model: Description) -> str:
    return quoted([port.name for port in model.inputs])
