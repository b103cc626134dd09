"""Pads a batch's inputs to its longest, and trims each request's outputs to its own length again."""

from collections.abc import Sequence

import numpy as np

from inferbus.arrays import Array
from inferbus.errors import InferError
from inferbus_workers.backends.base import Arrays, Backend, Item, Later
from inferbus_workers.padding import Padding


class PaddedBackend:
    def __init__(self, backend: Backend, padding: Padding) -> None:
        self._backend = backend
        self._padding = padding

    def execute(self, batch: Sequence[Item]) -> Sequence[Arrays | InferError | Later]:
        name, axis = next(iter(self._padding.input_axes.items()))
        lengths = [item.inputs[name].shape[axis] for item in batch]
        longest = max(lengths)
        for item, length in zip(batch, lengths, strict=True):
            if length < longest:
                item.inputs |= {name: self._pad(name, item.inputs[name], longest) for name in self._padding.fills}
        return [
            {name: self._trim(name, array, longest, length) for name, array in answer.items()}
            if isinstance(answer, dict)
            else answer
            for answer, length in zip(self._backend.execute(batch), lengths, strict=True)
        ]

    def _pad(self, name: str, array: Array, length: int) -> Array:
        axis = self._padding.input_axes[name]
        padded = np.full(
            (*array.shape[:axis], length, *array.shape[axis + 1 :]), self._padding.fills[name], array.dtype
        )
        padded[tuple(map(slice, array.shape))] = array
        return padded

    def _trim(self, name: str, array: Array, padded_length: int, length: int) -> Array:
        axis = self._padding.output_axes.get(name)
        if axis is None or array.shape[axis : axis + 1] != (padded_length,):
            return array
        return array[(*[slice(None)] * axis, slice(length))]
