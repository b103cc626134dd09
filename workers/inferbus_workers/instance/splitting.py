"""Runs a batch in halves when a GPU has too little memory for the whole."""

import copy
import math
import os
import time
from collections.abc import Callable, Sequence

from inferbus.system.errors import Code, InferError, quoted
from inferbus.system.logs import own_logger
from inferbus_workers.backends.base import Arrays, DeviceLost, Item, Later, ModelSpec, OutOfDeviceMemory
from inferbus_workers.backends.failures import device_error

_log = own_logger("inferbus.backend")

REMEMBER_S = 60  # then a whole batch is tried again, since another model may have left

Answers = Sequence[Arrays | InferError | Later]


class SplittingBackend:
    """Raises `DeviceLost` for a fatal error in any runtime's words."""

    def __init__(
        self,
        model: str,
        execute: Callable[[Sequence[Item]], Answers],
        may_rerun: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._model = quoted(model)
        self._execute = execute
        self._may_rerun = may_rerun
        self._clock = clock
        self._too_many_bytes = math.inf  # of inputs
        self._forget_at = 0.0

    def execute(self, batch: Sequence[Item]) -> Answers:
        if self._too_many_bytes < math.inf and self._clock() >= self._forget_at:
            self._too_many_bytes = math.inf
        if len(batch) > 1 and self._too_many_bytes < math.inf and _input_bytes(batch) >= self._too_many_bytes:
            return self._in_halves(batch)
        try:
            return self._execute(batch)
        except Exception as error:
            if (failure := device_error(error)) is None:
                raise
            if not isinstance(failure, OutOfDeviceMemory):
                raise DeviceLost(str(failure)) from error
            reason = str(failure)
            del failure
        # Only here has the exception gone, and with it the frames that hold the failed run's tensors.
        rows = sum(item.rows for item in batch)
        if not self._may_rerun:
            raise self._exhausted(rows, "lower max_batch_size", reason)
        if len(batch) == 1:
            return [self._exhausted(rows, "send fewer rows or smaller inputs", reason)]
        answers = self._in_halves(batch)
        # Else one request was to blame, and must not shrink the batches of others.
        if not any(isinstance(answer, InferError) and answer.code is Code.RESOURCE_EXHAUSTED for answer in answers):
            _log.warning("model %s ran out of GPU memory on %d rows; such batches run in parts", self._model, rows)
            self._too_many_bytes = min(self._too_many_bytes, _input_bytes(batch))
            self._forget_at = self._clock() + REMEMBER_S
        return answers

    def _in_halves(self, batch: Sequence[Item]) -> Answers:
        middle = len(batch) // 2
        # A backend's outputs may lie in buffers that its next run fills again.
        first = [_copied(answer) if isinstance(answer, dict) else answer for answer in self.execute(batch[:middle])]
        return [*first, *self.execute(batch[middle:])]

    def _exhausted(self, rows: int, fix: str, reason: str) -> InferError:
        message = f"model {self._model} ran out of GPU memory on {rows} rows; {fix}, or free some memory: {reason}"
        return InferError(Code.RESOURCE_EXHAUSTED, message)


def may_use_gpu(spec: ModelSpec) -> bool:
    """A model of KIND_MODEL may, and so may Python code of any kind, if it can see one."""
    return spec.gpu is not None or bool(os.environ.get("CUDA_VISIBLE_DEVICES"))


def _input_bytes(batch: Sequence[Item]) -> int:
    return sum(array.nbytes for item in batch for array in item.inputs.values())


def _copied(answer: Arrays) -> Arrays:
    copied = copy.copy(answer)
    copied.update({name: array.copy() for name, array in answer.items()})
    return copied
