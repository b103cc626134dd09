"""Triton's rules for model_warmup."""

from collections.abc import Iterator

from inferbus.config.problems import FieldPath, Problem, choose_among
from inferbus.config.tensors import has_type, shapes_agree, size_problems, type_name
from inferbus.protocol.protos import Message
from inferbus.system.errors import quoted


def warmup_problems(config: Message) -> Iterator[Problem]:
    declared = {tensor.name: tensor for tensor in config.input}
    known = [
        *declared,
        *(control.name for control in config.sequence_batching.control_input),
        *(state.input_name for state in config.sequence_batching.state),
        *(name for entry in config.batch_input for name in entry.target_name),
    ]
    most_rows = max(1, config.max_batch_size)
    for index, sample in enumerate(config.model_warmup):
        what, at = f"model_warmup {quoted(sample.name)}", ("model_warmup", index)
        if sample.batch_size > most_rows:
            message = f"{what} has batch_size {sample.batch_size}, but max_batch_size is {config.max_batch_size}"
            fix = f"write batch_size: {most_rows}"
            yield Problem(message, fix, (*at, "batch_size"), completable=not config.max_batch_size)
        if not sample.inputs:
            yield Problem(f"{what} has no inputs", 'add inputs { key: "..." value { ... } } for each input', at)
            continue
        missing = [name for name, tensor in declared.items() if not tensor.optional and name not in sample.inputs]
        if missing and sample.batch_size:  # Triton skips a sample of no rows
            yield Problem(f"{what} lacks the inputs {quoted(missing)}", "add them to its inputs", at)
        for name, data in sorted(sample.inputs.items()):
            data_what, data_at = f"input {quoted(name)} of {what}", (*at, "inputs", name)
            yield from _data_problems(data_what, data, (*data_at, "value"))
            if sample.batch_size and name in declared:
                yield from _disagreements(data_what, data, declared[name], (*data_at, "value"))
            elif sample.batch_size and name not in known:
                yield Problem(f"{data_what} is not the model's", choose_among(name, known), data_at, completable=True)


def _data_problems(what: str, data: Message, at: FieldPath) -> Iterator[Problem]:
    if not has_type(data):
        yield Problem(f"{what} has no data_type", "add the input's", at)
    yield from size_problems(what, data.dims, (*at, "dims"), fixed=True)
    if not (data.HasField("zero_data") or data.HasField("random_data") or data.input_data_file):
        yield Problem(f"{what} has no data", "add zero_data: true, random_data: true, or an input_data_file", at)


def _disagreements(what: str, data: Message, tensor: Message, at: FieldPath) -> Iterator[Problem]:
    if has_type(data) and has_type(tensor) and data.data_type != tensor.data_type:
        message = f"{what} is {type_name(data)}, but the model takes {type_name(tensor)}"
        yield Problem(message, f"write data_type: {type_name(tensor)}", (*at, "data_type"))
    if tensor.dims and not shapes_agree(data.dims, tensor.dims):
        message = f"{what} has dims {list(data.dims)}, but the model takes {list(tensor.dims)}"
        yield Problem(message, "write the input's dims, with a size for each -1 and no batch size", (*at, "dims"))
