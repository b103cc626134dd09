"""Pads a batch's inputs to its longest, and trims each request's outputs to its own length again."""

from collections.abc import Callable, Sequence
from functools import partial

import msgspec
import numpy as np

from inferbus.protocol.arrays import Array
from inferbus.system.errors import InferError
from inferbus_workers.backends.base import Arrays, Backend, Item, Later, Stream, WithParameters
from inferbus_workers.parameters.padding import Padding


class PaddedBackend:
    def __init__(self, backend: Backend, padding: Padding) -> None:
        self._backend = backend
        self._padding = padding

    def execute(self, batch: Sequence[Item]) -> Sequence[Arrays | InferError | Later]:
        name, axis = next(iter(self._padding.input_axes.items()))
        lengths = [item.inputs[name].shape[axis] for item in batch]
        longest = max(lengths)
        padded = [self._padded(item, longest, length) for item, length in zip(batch, lengths, strict=True)]
        return [
            self._trimmed(answer, longest, length) if isinstance(answer, dict) else answer
            for answer, length in zip(self._backend.execute(padded), lengths, strict=True)
        ]

    def _padded(self, item: Item, padded_length: int, length: int) -> Item:
        if length == padded_length:
            return item
        inputs = item.inputs | {name: self._pad(name, item.inputs[name], padded_length) for name in self._padding.fills}
        trim = partial(self._trimmed, padded_length=padded_length, length=length)
        return msgspec.structs.replace(item, inputs=inputs, stream=item.stream and _TrimmedStream(item.stream, trim))

    def _pad(self, name: str, array: Array, length: int) -> Array:
        axis = self._padding.input_axes[name]
        padded = np.full(
            (*array.shape[:axis], length, *array.shape[axis + 1 :]), self._padding.fills[name], array.dtype
        )
        padded[tuple(map(slice, array.shape))] = array
        return padded

    def _trimmed(self, answer: Arrays, padded_length: int, length: int) -> Arrays:
        arrays = {name: self._trim(name, array, padded_length, length) for name, array in answer.items()}
        return WithParameters(arrays, answer.parameters) if type(answer) is WithParameters else arrays

    def _trim(self, name: str, array: Array, padded_length: int, length: int) -> Array:
        axis = self._padding.output_axes.get(name)
        if axis is None or array.shape[axis : axis + 1] != (padded_length,):
            return array
        return array[(*[slice(None)] * axis, slice(length))]


class _TrimmedStream:
    def __init__(self, stream: Stream, trim: Callable[[Arrays], Arrays]) -> None:
        self._stream = stream
        self._trim = trim

    @property
    def closed(self) -> bool:
        return self._stream.closed

    def send(self, answer: Arrays | InferError | None, final: bool) -> None:
        self._stream.send(self._trim(answer) if isinstance(answer, dict) else answer, final)
