"""A runtime's threads: how many its operators get, and the copies of a model for instances that cannot share one."""

import threading
from collections.abc import Callable, Container
from typing import Generic, TypeVar

FEW_CORES = 4  # up to here, sleeping threads that outnumber the cores cost less than an idle core

Model = TypeVar("Model")


def is_onnx_tuned(parameters: Container[str]) -> bool:
    return "intra_op_thread_count" in parameters or "session.intra_op.allow_spinning" in parameters


def fitting_pool(cores: int, callers: int) -> int:
    """Each caller adds its own thread to the pool, and together they fill the cores."""
    return max(1, cores - callers + 1)


def default_pool(cores: int, callers: int) -> int:
    """Two instances are some backends' default, which on two cores would leave a lone batch with one thread."""
    return cores if cores <= min(callers, FEW_CORES) else fitting_pool(cores, callers)


class PerInstance(Generic[Model]):
    """For a model that changes itself as it runs, whose instances would otherwise mix their requests.

    Each instance is one thread for life, and a sequence stays with its instance.
    """

    def __init__(self, first: Model, load_another: Callable[[], Model], count: int) -> None:
        self.copies = [first, *(load_another() for _ in range(count - 1))]
        self._unclaimed = self.copies.copy()
        self._thread = threading.local()

    def mine(self) -> Model:
        if len(self.copies) == 1:
            return self.copies[0]
        if not hasattr(self._thread, "model"):
            self._thread.model = self._unclaimed.pop()
        model: Model = self._thread.model
        return model
