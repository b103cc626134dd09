"""Decides which batches run as CUDA graphs. A graph replays fixed addresses, so there is one for each set of shapes."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from inferbus_workers.backends.base import Config, DeviceLost, ModelSpec
from inferbus_workers.backends.failures import device_error
from inferbus_workers.backends.ignored import log, warn

MAX_GRAPHS = 32  # of one instance; each holds a copy of its inputs and outputs

Graph = TypeVar("Graph")
Shapes = Mapping[str, tuple[int, ...]]


class Graphs(Generic[Graph]):
    def __init__(self, spec: ModelSpec, config: Config) -> None:
        self._spec = spec
        self._batches = config["max_batch_size"] > 0
        self._wanted = config["optimization"].get("cuda", {}).get("graph_spec", [])
        self._graphs: dict[frozenset[tuple[str, tuple[int, ...]]], Graph] = {}
        self._captures = True

    def known(self, shapes: Shapes) -> Graph | None:
        if (graph := self._graphs.get(frozenset(shapes.items()))) is not None:
            log.debug("model %r replays its CUDA graph for %s", self._spec.name, shapes)
        return graph

    def capture(self, shapes: Shapes, capture: Callable[[], Graph]) -> None:
        """Call this once a batch has run well without a graph, so that a failure here is not a request's doing."""
        if self._captures and len(self._graphs) < MAX_GRAPHS and self._is_wanted(shapes):
            try:
                self._graphs[frozenset(shapes.items())] = capture()
            except Exception as error:
                if isinstance(device_error(error), DeviceLost):
                    raise
                self._captures = False
                warn_of_no_graphs(self._spec, error)

    def _is_wanted(self, shapes: Shapes) -> bool:
        return not self._wanted or any(self._matches(entry, shapes) for entry in self._wanted)

    def _matches(self, entry: Config, shapes: Shapes) -> bool:
        batch = (entry["batch_size"],) if self._batches else ()
        if not entry["input"]:
            return any(shape[: len(batch)] == batch for shape in shapes.values())
        # A ragged input has no batch dimension.
        return all(shapes.get(name) in ((*batch, *s["dim"]), tuple(s["dim"])) for name, s in entry["input"].items())


def warn_of_no_graphs(spec: ModelSpec, reason: object) -> None:
    warn(spec, f"no CUDA graph can be captured, so batches run without: {reason}")
