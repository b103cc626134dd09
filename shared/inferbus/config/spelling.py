"""Guesses which field or constant of Triton's configuration its writer meant."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from inferbus.config.problems import closest
from inferbus.protocol.protos import model_config_pb2

Descriptor = Any
Place = tuple[str, ...]

_NEARLY_THE_SAME = 0.82
_ALIKE = 0.7
# Names that articles invent, or that other servers use.
_FIELD_SYNONYMS = {
    "batch_size": "max_batch_size",
    "batching": "dynamic_batching",
    "cache": "response_cache",
    "device": "kind",
    "dtype": "data_type",
    "enabled": "enable",
    "instance_count": "count",
    "instances": "instance_group",
    "labels": "label_filename",
    "model": "model_name",
    "model_name": "name",
    "queue_policy": "default_queue_policy",
    "ragged": "allow_ragged_batch",
    "shape": "dims",
    "timeout_microseconds": "default_timeout_microseconds",
    "type": "data_type",
    "version": "model_version",
    "warmup": "model_warmup",
}
_SCHEDULER_WORDS = ("scheduler", "scheduling", "scheduling_choice", "scheduling_policy")
_CONSTANT_SYNONYMS = {
    "BFLOAT16": "BF16",
    "BOOLEAN": "BOOL",
    "BYTES": "STRING",
    "CUDA": "GPU",
    "DOUBLE": "FP64",
    "FLOAT": "FP32",
    "FLOAT16": "FP16",
    "FLOAT32": "FP32",
    "FLOAT64": "FP64",
    "HALF": "FP16",
    "INT": "INT32",
    "LONG": "INT64",
    "STR": "STRING",
}
_OTHER_TIME_UNIT = re.compile(r"_(ms|millis|milliseconds|s|secs?|seconds)$")


class Guess(NamedTuple):
    fix: str
    place: Place = ()  # of the field that was meant, from the top level
    only_misspelt: bool = False  # so its value can be read as it stands


def guess_field(written: str, block: Descriptor, here: Place) -> Guess:
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", written).lower()
    beside = list(block.fields_by_name)
    if name in _SCHEDULER_WORDS:
        return Guess("write dynamic_batching { }, sequence_batching { } or ensemble_scheduling { } at the top level")
    if name in ("enable", "enabled") and here[-1:] in (("dynamic_batching",), ("sequence_batching",)):
        return Guess(f"remove it, since an empty {here[-1]} {{ }} is enough")
    name, other_unit = _OTHER_TIME_UNIT.subn("_microseconds", name)
    name = re.sub(r"_us$", "_microseconds", name)
    synonym = _FIELD_SYNONYMS.get(name, "")
    meant = (
        (synonym if synonym in beside and name not in beside else None)
        or closest(name, beside, _NEARLY_THE_SAME)
        or (synonym if name not in _places() else None)
        or closest(name, _places(), _NEARLY_THE_SAME)
        or closest(name, beside, _ALIKE)
    )
    if meant is None:
        return Guess(f"remove it, or write one of {', '.join(beside)}")
    unit = ", and convert the value" if other_unit and meant.endswith("_microseconds") else ""
    if meant in beside:
        return Guess(f"write {meant}{unit}", (*here, meant), only_misspelt=True)
    place = min(_places()[meant], key=lambda each: (each[: len(here)] != here, len(each)))
    nested = " { ".join(place) + ": ..." + " }" * (len(place) - 1)
    return Guess(f"write {nested} at the top level{unit}", place)


def guess_constant(written: str, names: list[str]) -> str | None:
    word = re.sub(r"^(TYPE|KIND|DT)_", "", written.strip("\"'").upper())
    word = _CONSTANT_SYNONYMS.get(word, word)
    return next((name for name in names if f"_{name}".endswith(f"_{word}")), None) or closest(word, names, 0.85)


@functools.cache
def _places() -> dict[str, list[Place]]:
    places: dict[str, list[Place]] = {}
    for place in _walk(model_config_pb2.ModelConfig.DESCRIPTOR, ()):
        places.setdefault(place[-1], []).append(place)
    return places


def _walk(block: Descriptor, here: Place) -> Iterator[Place]:
    for field in block.fields:
        yield (*here, field.name)
        if field.message_type:
            yield from _walk(field.message_type, (*here, field.name))
