"""The files that a config names beside the model's own: labels, warmup inputs and initial states."""

from collections.abc import Iterator
from pathlib import Path

from inferbus.config.problems import FieldPath, Problem
from inferbus.config.tensors import datatype_of, has_type
from inferbus.config.text import read_labels
from inferbus.protocol.protos import Message
from inferbus.system.errors import LoadError, quoted
from inferbus_workers.backends.files import find_file
from inferbus_workers.repository import samples


def data_file_problems(config: Message, folder: Path) -> Iterator[Problem]:
    for index, output in enumerate(config.output):
        if name := output.label_filename:
            try:
                read_labels(find_file(folder, name) or folder / name)
            except LoadError as error:
                fix = "put the file beside config.pbtxt, or remove label_filename"
                yield Problem.from_error(f"cannot read the labels: {error}", ("output", index, "label_filename"), fix)
    for index, sample in enumerate(config.model_warmup):
        for name, data in sorted(sample.inputs.items()):
            at: FieldPath = ("model_warmup", index, "inputs", name, "value", "input_data_file")
            yield from _raw_file_problems(folder / "warmup", data.input_data_file, data, at)
    for index, state in enumerate(config.sequence_batching.state):
        for initial in state.initial_state[:1]:
            at = ("sequence_batching", "state", index, "initial_state", "data_file")
            yield from _raw_file_problems(folder / "initial_state", initial.data_file, initial, at)


def missing_labels(config: Message, folder: Path) -> Iterator[Problem]:
    for index, output in enumerate(config.output):
        path = find_file(folder, output.label_filename) if output.label_filename else None
        try:
            count = len(read_labels(path)) if path else None
        except LoadError:  # `data_file_problems` reports it
            continue
        if count is not None and output.dims and count < output.dims[-1]:
            message = f"{quoted(output.label_filename)} has {count} labels for dims {list(output.dims)}"
            yield Problem(message, "give it a line for each class", ("output", index, "label_filename"))


def _raw_file_problems(folder: Path, name: str, tensor: Message, at: FieldPath) -> Iterator[Problem]:
    if not name:
        return
    path = find_file(folder, name)
    if path is None or not path.is_file():
        yield Problem(f"{folder / name} is missing", f"put it in the model's {folder.name} folder", at)
    elif has_type(tensor) and min(tensor.dims, default=1) > 0:  # other dims have their own report
        try:
            samples.from_file(name, datatype_of(tensor), tuple(tensor.dims), folder, name)
        except LoadError as error:
            fix = "write the tensor's raw bytes to it, with a 4-byte length before each string"
            yield Problem(str(error), fix, at)
