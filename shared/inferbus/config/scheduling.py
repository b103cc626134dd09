"""Triton's rules for dynamic_batching and sequence_batching."""

from collections.abc import Iterator

from inferbus.config.problems import FieldPath, Problem
from inferbus.config.tensors import has_type, shapes_agree, size_problems, type_name
from inferbus.protocol.protos import Message, model_config_pb2
from inferbus.system.errors import quoted

_CONTROL = model_config_pb2.ModelSequenceBatching.Control
_DELAY = model_config_pb2.ModelQueuePolicy.DELAY
_PAIRS = ("int32_false_true", "fp32_false_true", "bool_false_true")
_CORRID_TYPES = ("TYPE_UINT64", "TYPE_INT64", "TYPE_UINT32", "TYPE_INT32", "TYPE_STRING")


def dynamic_batching_problems(config: Message) -> Iterator[Problem]:
    batching, at = config.dynamic_batching, ("dynamic_batching",)
    yield from _preferred_size_problems(batching, config.max_batch_size, at)
    policies: dict[FieldPath, Message] = {(*at, "default_queue_policy"): batching.default_queue_policy}
    levels = batching.priority_levels
    if levels and not 1 <= batching.default_priority_level <= levels:
        message = f"default_priority_level {batching.default_priority_level} is outside 1 to priority_levels, {levels}"
        field = "default_priority_level" if batching.default_priority_level else "priority_levels"
        yield Problem(message, f"write default_priority_level: {levels}, or a lower number", (*at, field))
    for level, policy in sorted(batching.priority_queue_policy.items()):
        policies[policy_at := (*at, "priority_queue_policy", str(level))] = policy
        if levels and not 1 <= level <= levels:
            message = f"priority_queue_policy has the key {level}, outside 1 to priority_levels, {levels}"
            yield Problem(message, "change the key, or priority_levels", policy_at)
    if not batching.preserve_ordering:
        return
    if levels > 1:
        message = f"preserve_ordering cannot hold with {levels} priority_levels"
        yield Problem(message, "remove one of the two", (*at, "preserve_ordering"))
    for where, policy in policies.items():
        if policy.timeout_action == _DELAY and policy.default_timeout_microseconds:
            message = "preserve_ordering cannot hold with timeout_action DELAY"
            yield Problem(message, "write REJECT, or remove preserve_ordering", (*where, "timeout_action"))


def sequence_batching_problems(config: Message) -> Iterator[Problem]:
    sequences, at = config.sequence_batching, ("sequence_batching",)
    yield from _preferred_size_problems(sequences.oldest, config.max_batch_size, (*at, "oldest"))
    if not 0 <= (share := sequences.direct.minimum_slot_utilization) <= 1:
        message = f"minimum_slot_utilization is {share:g}"
        yield Problem(message, "write a share from 0 to 1", (*at, "direct", "minimum_slot_utilization"))
    yield from _name_problems(config)
    kinds = set()
    for index, tensor in enumerate(sequences.control_input):
        what, tensor_at = f"control_input {quoted(tensor.name)}", (*at, "control_input", index)
        if len(tensor.control) != 1:
            yield Problem(f"{what} has {len(tensor.control)} controls", "give each control_input one", tensor_at)
        for place, control in enumerate(tensor.control):
            control_at = (*tensor_at, "control", place)
            if control.kind not in _CONTROL.Kind.values():
                yield Problem(f"{what} has kind {control.kind}", f"write one of {_CONTROL.Kind.keys()}", control_at)
                continue
            if control.kind in kinds:
                message = f"{what} is a second {_CONTROL.Kind.Name(control.kind)}"
                yield Problem(message, "keep one control of each kind", (*control_at, "kind"))
            kinds.add(control.kind)
            yield from _control_problems(what, control, control_at)
    for index, state in enumerate(sequences.state):
        yield from _state_problems(state, (*at, "state", index))


def _preferred_size_problems(batching: Message, max_batch_size: int, at: FieldPath) -> Iterator[Problem]:
    for index, size in enumerate(batching.preferred_batch_size):
        if max_batch_size > 0 and not 0 < size <= max_batch_size:
            message = f"preferred_batch_size {size} is outside 1 to max_batch_size, {max_batch_size}"
            fix = "remove that size, or raise max_batch_size" if size > 0 else "remove that size"
            yield Problem(message, fix, (*at, "preferred_batch_size", index))


def _name_problems(config: Message) -> Iterator[Problem]:
    inputs = {name: "a batch_input" for entry in config.batch_input for name in entry.target_name}
    inputs |= {tensor.name: "an input" for tensor in config.input}
    # A state's output may also be a declared output, which is how a client gets to see it.
    for block, field, owners in (
        ("control_input", "name", inputs),
        ("state", "input_name", inputs),
        ("state", "output_name", {}),
    ):
        for index, entry in enumerate(getattr(config.sequence_batching, block)):
            name, at = getattr(entry, field), ("sequence_batching", block, index, field)
            if not name:
                yield Problem(f"a {block} has no {field}", f'add {field}: "..."', at)
            elif name in owners:
                message = f"{block} has {field} {quoted(name)}, which is also that of {owners[name]}"
                yield Problem(message, "keep one of the two, since the server supplies this tensor itself", at)
            owners.setdefault(name, f"a {block}")


def _control_problems(what: str, control: Message, at: FieldPath) -> Iterator[Problem]:
    pairs = [name for name in _PAIRS if getattr(control, name)]
    if control.kind == _CONTROL.CONTROL_SEQUENCE_CORRID:
        if type_name(control) not in _CORRID_TYPES:
            message = f"{what} carries the sequence's id as {type_name(control)}"
            yield Problem(message, f"set data_type to one of {', '.join(_CORRID_TYPES)}", (*at, "data_type"))
        if pairs:
            yield Problem(f"{what} carries the sequence's id, but has {pairs[0]}", "remove that", (*at, pairs[0]))
    elif len(pairs) != 1:
        yield Problem(f"{what} has {len(pairs)} of {', '.join(_PAIRS)}", "write one, as int32_false_true: [0, 1]", at)
    elif (count := len(getattr(control, pairs[0]))) != 2:
        yield Problem(f"{what} has {count} values in {pairs[0]}", "write two: false, then true", (*at, pairs[0]))


def _state_problems(state: Message, at: FieldPath) -> Iterator[Problem]:
    what = f"state {quoted(state.input_name)}"
    if not has_type(state):
        yield Problem(f"{what} has no data_type", "add one, such as TYPE_FP32", at)
    yield from size_problems(what, state.dims, (*at, "dims"))
    if len(state.initial_state) > 1:
        yield Problem(f"{what} has {len(state.initial_state)} initial states", "keep one", (*at, "initial_state", 1))
    for initial in state.initial_state[:1]:
        at = (*at, "initial_state", 0)
        if has_type(state) and initial.data_type != state.data_type:
            message = f"{what} is {type_name(state)}, but its initial_state is {type_name(initial)}"
            yield Problem(message, f"write data_type: {type_name(state)}", (*at, "data_type"))
        yield from size_problems(f"the initial_state of {what}", initial.dims, (*at, "dims"), fixed=True)
        if not shapes_agree(state.dims, initial.dims):
            message = f"{what} has dims {list(state.dims)}, but its initial_state has {list(initial.dims)}"
            yield Problem(message, "write the state's dims, with a size for each -1", (*at, "dims"))
        if not (initial.HasField("zero_data") or initial.data_file):
            yield Problem(f"the initial_state of {what} has no data", "add zero_data: true, or a data_file", at)
