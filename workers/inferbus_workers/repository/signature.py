"""Holds requests and results to a model's configuration. No I/O."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from inferbus.config.tensors import datatype_of, shapes_agree
from inferbus.protocol.messages import Request
from inferbus.protocol.protos import Message
from inferbus.protocol.tensors import Shape, Tensor, check_declaration, check_size
from inferbus.system.errors import Code, InferError, invalid, quoted

_VERDICTS_KEPT = 512


@dataclass(frozen=True, slots=True)
class _Port:
    datatype: str
    dims: Shape  # what callers see, after the batch dimension
    model_dims: Shape | None  # what the model sees instead, where there is a reshape
    optional: bool = False
    ragged: bool = False
    is_shape: bool = False  # a TensorRT shape tensor, which has no batch dimension


class Accepted(NamedTuple):
    outputs: tuple[str, ...]
    rows: int
    shapes: Hashable  # equal for requests that can share a batch


class _Described(NamedTuple):
    """All that decides whether an input is valid."""

    name: str
    datatype: str
    shape: Shape
    size: int


class Signature:
    def __init__(self, config: Message) -> None:
        self._model = quoted(config.name)
        self._max_rows: int = config.max_batch_size
        self._batch_rank = 1 if config.max_batch_size else 0
        self._inputs = {t.name: _port(t, t.optional, t.allow_ragged_batch, t.is_shape_tensor) for t in config.input}
        self._outputs = {t.name: _port(t) for t in config.output}
        self._reshapes_inputs = any(port.model_dims is not None for port in self._inputs.values())
        # Requests come in few shapes, so most have been judged before.
        self._judge = lru_cache(_VERDICTS_KEPT)(self._check)

    def accept(self, request: Request) -> Accepted:
        """Check a request, and shape its inputs for the model."""
        described, count = [], 1 + len(request.other_ids)
        for tensor in request.inputs:
            described.append((tensor.name, tensor.datatype, tensor.shape, len(tensor.data) // count))
        accepted = self._judge(request.outputs, *described)
        if self._reshapes_inputs:
            request.inputs = [self.for_model(tensor) for tensor in request.inputs]
        return accepted

    def for_model(self, tensor: Tensor) -> Tensor:
        port = self._inputs.get(tensor.name)
        if port is None or port.model_dims is None or not self._fits(tensor.shape, port.dims):
            return tensor
        return Tensor(
            tensor.name, tensor.datatype, self._reshaped(tensor.shape, port.dims, port.model_dims), tensor.data
        )

    def is_optional(self, name: str) -> bool:
        return self._inputs[name].optional

    def finish(self, outputs: list[Tensor]) -> None:
        """Check what the model gave, and shape it for the caller."""
        for tensor in outputs:
            port = self._outputs[tensor.name]
            if tensor.datatype != port.datatype:
                raise self._bad_output(tensor, f"datatype {tensor.datatype}", port.datatype)
            if port.model_dims is not None:
                if not self._fits(tensor.shape, port.model_dims):
                    raise self._bad_output(tensor, f"shape {list(tensor.shape)}", self._shown(port.model_dims))
                tensor.shape = self._reshaped(tensor.shape, port.model_dims, port.dims)

    def adapt(self, name: str, tensor: Tensor, as_output: bool = False) -> Tensor:
        """Rename an ensemble's tensor as one of this model's.

        Between a model that batches and one that does not, a batch dimension of 1 comes or goes.
        """
        shape, port = tensor.shape, (self._outputs if as_output else self._inputs)[name]
        if len(shape) != len(port.dims) + self._batch_rank and not port.is_shape:
            if self._batch_rank and len(shape) == len(port.dims):
                shape = (1, *shape)
            elif len(shape) == len(port.dims) + 1 and shape[0] == 1:
                shape = shape[1:]
        return Tensor(name, tensor.datatype, shape, tensor.data)

    def _check(self, outputs: tuple[str, ...], *described: tuple[str, str, Shape, int]) -> Accepted:
        inputs = [_Described(*fields) for fields in described]
        shapes: dict[str, Shape | None] = {}
        for tensor in inputs:
            port = self._port_for(tensor)
            if tensor.name in shapes:
                raise invalid(f"input {quoted(tensor.name)} is given twice; model {self._model} expects it once")
            shapes[tensor.name] = None if port.ragged or port.is_shape else tensor.shape[self._batch_rank :]
        self._check_none_missing(list(shapes))
        for name in outputs:
            if name not in self._outputs:
                raise invalid(f"model {self._model} has no output {quoted(name)}; it has {list(self._outputs)}")
        rows = self._rows([tensor for tensor in inputs if not self._inputs[tensor.name].is_shape])
        return Accepted(tuple(dict.fromkeys(outputs or self._outputs)), rows, frozenset(shapes.items()))

    def _port_for(self, tensor: _Described) -> _Port:
        port = self._inputs.get(tensor.name)
        if port is None:
            raise invalid(f"model {self._model} has no input {quoted(tensor.name)}; it expects {list(self._inputs)}")
        check_declaration(tensor.name, tensor.datatype, tensor.shape)
        if tensor.datatype != port.datatype:
            raise self._bad_input(tensor, f"datatype {tensor.datatype}", port.datatype)
        if port.is_shape and self._batch_rank:
            if tensor.shape not in (port.dims, tuple(size + 1 for size in port.dims)):
                expected = f"{list(port.dims)}, or one more value if the first is the batch's size"
                raise self._bad_input(tensor, f"shape {list(tensor.shape)}", expected)
        elif not self._fits(tensor.shape, port.dims):
            hint = ", where the first dimension is the batch" if self._batch_rank else ""
            raise self._bad_input(tensor, f"shape {list(tensor.shape)}", self._shown(port.dims) + hint)
        check_size(*tensor)
        return port

    def _check_none_missing(self, given: list[str]) -> None:
        if missing := [name for name, port in self._inputs.items() if not port.optional and name not in given]:
            raise invalid(f"model {self._model} expects the inputs {missing}, but the request has only {given}")

    def _rows(self, inputs: Sequence[_Described]) -> int:
        if not (self._max_rows and inputs):
            return 1
        first, rows = inputs[0], inputs[0].shape[0]
        if not 0 < rows <= self._max_rows:
            raise self._bad_input(first, f"a batch of {rows}", f"a batch of 1 to {self._max_rows}")
        for tensor in inputs:
            if tensor.shape[0] != rows:
                expected = f"the same batch size as input {quoted(first.name)}, {rows}"
                raise self._bad_input(tensor, f"a batch of {tensor.shape[0]}", expected)
        return rows

    def _fits(self, shape: Shape, dims: Shape) -> bool:
        return len(shape) >= self._batch_rank and shapes_agree(shape[self._batch_rank :], dims)

    def _reshaped(self, shape: Shape, old: Shape, new: Shape) -> Shape:
        batch, rest = shape[: self._batch_rank], shape[self._batch_rank :]
        variable = (size for size, declared in zip(rest, old, strict=True) if declared == -1)
        return (*batch, *(next(variable) if size == -1 else size for size in new))

    def _shown(self, dims: Shape) -> str:
        return str([-1] * self._batch_rank + list(dims))

    def _bad_input(self, tensor: _Described, found: str, expected: str) -> InferError:
        return invalid(f"input {quoted(tensor.name)} has {found}; model {self._model} expects {expected}")

    def _bad_output(self, tensor: Tensor, found: str, expected: str) -> InferError:
        return InferError(
            Code.INTERNAL,
            f"model {self._model} gave output {quoted(tensor.name)} with {found}; its config says {expected}",
        )


def _port(tensor: Message, optional: bool = False, ragged: bool = False, is_shape: bool = False) -> _Port:
    model_dims = tuple(tensor.reshape.shape) if tensor.HasField("reshape") else None
    return _Port(datatype_of(tensor), tuple(tensor.dims), model_dims, optional, ragged, is_shape)
