"""The settings that can be changed, and the values to try for each."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inferbus.samples.requests import Config

BATCH, DELAY, INSTANCES, THREADS = "batch_size", "queue_delay_us", "instances", "threads"
DEFAULT_THREADS = 0  # the backend's own choice, which follows the count of instances
THREAD_PARAMETERS = {
    "onnxruntime": "intra_op_thread_count",
    "openvino": "INFERENCE_NUM_THREADS",
    "pytorch": "INTRA_OP_THREAD_COUNT",
    "tensorflow": "TF_NUM_INTRA_THREADS",
}
DELAYS_US = (0, 500, 2000, 8000, 32_000)
BATCHES_UP_TO = 128  # or twice the model's max_batch_size
INSTANCES_UP_TO = 4  # or the cores, on a CPU

Point = tuple[int, ...]  # a value for each knob
Changes = dict[str, dict[str, int]]  # by model, then by setting


class Knob(NamedTuple):
    model: str
    name: str
    current: int
    values: tuple[int, ...]

    def beyond(self, value: int, direction: int) -> list[int]:
        """The values above (1) or below (-1) this one, nearest first."""

        def place(each: int) -> float:
            return direction * (math.inf if self.name == THREADS and each == DEFAULT_THREADS else each)

        return sorted((each for each in self.values if place(each) > place(value)), key=place)


@dataclass(frozen=True)
class Space:
    knobs: Sequence[Knob]

    @property
    def original(self) -> Point:
        return tuple(knob.current for knob in self.knobs)

    def index_of(self, model: str, name: str) -> int | None:
        return next((index for index, knob in enumerate(self.knobs) if knob[:2] == (model, name)), None)

    def moved(self, point: Point, values: Mapping[int, int]) -> Point:
        """`values` are by the knobs' indexes. Batches of one get no delay, which would let larger ones form."""
        moved = [values.get(index, value) for index, value in enumerate(point)]
        for index, knob in enumerate(self.knobs):
            delay = self.index_of(knob.model, DELAY) if knob.name == BATCH and moved[index] == 1 else None
            if delay is not None and (knob.current != 1 or not self.knobs[delay].current):
                moved[delay] = 0
        return tuple(moved)

    def changes(self, point: Point) -> Changes:
        changes: Changes = {}
        for knob, value in zip(self.knobs, point, strict=True):
            if value != knob.current:
                changes.setdefault(knob.model, {})[knob.name] = value
        return changes

    def grid(self) -> list[Point]:
        every = itertools.product(*(knob.values for knob in self.knobs))
        return list(dict.fromkeys(self.moved(point, {}) for point in every))


def space_for(configs: Mapping[str, Config], cores: int, limit_ms: float, given: Mapping[str, Sequence[int]]) -> Space:
    """`configs` are as a server has completed them. Values that are `given` for a setting replace the usual ones."""
    return Space(
        [
            Knob(model, name, current, tuple(sorted(set(given.get(name) or (*usual, current)))))
            for model, config in configs.items()
            for name, current, usual in _settings(config, cores, limit_ms)
        ]
    )


def described(changes: Changes) -> str:
    parts = [
        f"{model}: " + ", ".join(f"{name} {shown_value(name, value)}" for name, value in settings.items())
        for model, settings in changes.items()
    ]
    return "; ".join(parts) or "the current config"


def shown_value(name: str, value: int) -> str:
    return "default" if (name, value) == (THREADS, DEFAULT_THREADS) else str(value)


def _settings(config: Config, cores: int, limit_ms: float) -> Iterator[tuple[str, int, Sequence[int]]]:
    """Those that usually matter most come first."""
    groups = config.get("instance_group", ())
    on_cpu = all(group["kind"] == "KIND_CPU" for group in groups)
    if len({group["count"] for group in groups}) == 1:
        yield INSTANCES, groups[0]["count"], _doubling(max(INSTANCES_UP_TO, cores * on_cpu))
    if config.get("max_batch_size", 0) > 0 and "sequence_batching" not in config:
        batching, most = config.get("dynamic_batching"), config["max_batch_size"]
        current = 1 if batching is None else max(batching["preferred_batch_size"], default=most)
        yield BATCH, current, [*_doubling(max(BATCHES_UP_TO, 2 * most)), most]
        delay_us = batching["max_queue_delay_microseconds"] if batching else 0
        yield DELAY, delay_us, [each for each in DELAYS_US if each / 1000 < limit_ms / 2]
    if on_cpu and cores > 1 and (key := THREAD_PARAMETERS.get(config.get("backend", ""))):
        written = config["parameters"].get(key, {}).get("string_value", "").strip()
        yield THREADS, int(written) if written.isdecimal() else DEFAULT_THREADS, [DEFAULT_THREADS, *_doubling(cores)]


def _doubling(most: int) -> list[int]:
    return [*(2**power for power in range(most.bit_length())), most]
