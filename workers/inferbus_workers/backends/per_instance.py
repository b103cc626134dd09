"""For a model that changes itself as it runs. Its instances cannot share one copy, or they would mix their requests."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Model = TypeVar("Model")


class PerInstance(Generic[Model]):
    """Each instance is one thread for life, and a sequence stays with its instance."""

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
