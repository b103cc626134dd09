"""An ensemble's wiring: whether it makes sense, and which steps can run. No I/O."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inferbus.config.parameters import parameter_text
from inferbus.config.problems import FieldPath, Problem, choose_among, raise_any
from inferbus.config.tensors import client_shape, datatype_of, has_type, shapes_agree
from inferbus.protocol.protos import Message
from inferbus.system.errors import quoted

RUN_IF = "inferbus.run_if."


class Condition(NamedTuple):
    tensor: str
    expected: bool
    parameter: str = ""


@dataclass(frozen=True, eq=False)
class Step:
    model: str
    version: int | None
    inputs: Mapping[str, str]  # the model's name for a tensor, to the ensemble's
    outputs: Mapping[str, str]
    condition: Condition | None = None
    at: FieldPath = ()  # in the ensemble's config
    index: int = 0

    @property
    def reads(self) -> list[str]:
        return [*self.inputs.values(), *([self.condition.tensor] if self.condition else [])]

    def __str__(self) -> str:
        return f"step {quoted(self.model)}"


@dataclass(frozen=True)
class Plan:
    """The steps that some set of outputs needs."""

    first: Sequence[Step]
    waits_for: dict[Step, int]  # how many other steps
    unblocks: Mapping[Step, Sequence[Step]]
    wanted: Mapping[Step, tuple[str, ...]]  # the outputs to ask its model for


def steps_of(config: Message) -> list[Step]:
    raise_any(_stray_conditions(config))
    return written_steps(config)


def written_steps(config: Message) -> list[Step]:
    """Unlike `steps_of`, this passes over conditions that name no step."""
    return [
        Step(
            step.model_name,
            step.model_version if step.model_version >= 0 else None,
            dict(sorted(step.input_map.items())),
            dict(sorted(step.output_map.items())),
            _condition(config, f"{RUN_IF}{index}") or _condition(config, f"{RUN_IF}{step.model_name}"),
            ("ensemble_scheduling", "step", index),
            index,
        )
        for index, step in enumerate(config.ensemble_scheduling.step)
    ]


def _condition(config: Message, key: str) -> Condition | None:
    if (text := parameter_text(config, key)) is None:
        return None
    return Condition(text.removeprefix("not ").strip(), not text.startswith("not "), key)


class Graph:
    def __init__(self, config: Message, step_configs: Mapping[Step, Message]) -> None:
        """Raises `LoadError` unless every request can run to its end."""
        self.steps = list(step_configs)
        raise_any(wiring_problems(config, self.steps, step_configs))
        self.producers = {name: step for step in self.steps for name in step.outputs.values()}
        self._outputs = [tensor.name for tensor in config.output]

    def plan(self, outputs: Collection[str]) -> Plan:
        needed = set(outputs)
        # A request for everything also runs the steps that are there for their side effects.
        everything = needed == set(self._outputs)
        last = set(self.steps) if everything else {self.producers[name] for name in needed}
        chosen = last | _upstream(last, self.producers)
        steps = [step for step in self.steps if step in chosen]
        needed.update(*(step.reads for step in steps))
        sources = {step: _sources(step, self.producers) for step in steps}
        return Plan(
            [step for step in steps if not sources[step]],
            {step: len(sources[step]) for step in steps},
            {step: [later for later in steps if step in sources[later]] for step in steps},
            {step: tuple(own for own, name in step.outputs.items() if name in needed) for step in steps},
        )


def _sources(step: Step, producers: Mapping[str, Step]) -> set[Step]:
    return {producers[name] for name in step.reads if name in producers}


def _upstream(steps: Collection[Step], producers: Mapping[str, Step]) -> set[Step]:
    """All that must run before some of these."""
    found, unexplored = set[Step](), list(steps)
    while unexplored:
        fresh = _sources(unexplored.pop(), producers) - found
        unexplored += fresh
        found |= fresh
    return found


def wiring_problems(config: Message, steps: Sequence[Step], step_configs: Mapping[Step, Message]) -> Iterator[Problem]:
    """A step that `step_configs` lacks is checked as far as the ensemble's own config allows."""
    yield from _stray_conditions(config)
    if not steps:
        yield Problem("ensemble_scheduling has no step", "add one for each model to run", ("ensemble_scheduling",))
        return
    for step in steps:
        if not step.model:
            yield Problem("a step has no model_name", 'add model_name: "..."', step.at)
        if step in step_configs:
            yield from _step_problems(step, step_configs[step], config.max_batch_size)
    yield from _flow_problems(config, steps)
    yield from _type_problems(config, step_configs)
    yield from _stream_problems(steps, step_configs)


def _stray_conditions(config: Message) -> Iterator[Problem]:
    names = [step.model_name for step in config.ensemble_scheduling.step]
    known = {f"{RUN_IF}{ending}" for ending in (*names, *range(len(names)))}
    for key in sorted(config.parameters):
        if key.startswith(RUN_IF) and key not in known:
            fix = f"end it with one of {names}, or a step's index"
            yield Problem(f"parameter {quoted(key)} names no step", fix, ("parameters", key))


def _step_problems(step: Step, config: Message, max_batch_size: int) -> Iterator[Problem]:
    for side, mapped, tensors in (("input", step.inputs, config.input), ("output", step.outputs, config.output)):
        names = [tensor.name for tensor in tensors]
        for name in mapped:
            if name not in names:
                message = f"{step} maps the {side} {quoted(name)}, but that model has only {names}"
                yield Problem(message, choose_among(name, names), (*step.at, f"{side}_map", name))
    for tensor in config.input:
        if not tensor.optional and tensor.name not in step.inputs:
            fix = f'add input_map {{ key: "{tensor.name}" value: "..." }}'
            yield Problem(f"{step} has no input_map for its model's input {quoted(tensor.name)}", fix, step.at)
    if 0 < config.max_batch_size < max_batch_size:
        message = f"max_batch_size is {max_batch_size}, but {step} takes at most {config.max_batch_size}"
        yield Problem(
            message, f"write max_batch_size: {config.max_batch_size}, or raise the step's", ("max_batch_size",)
        )


def _flow_problems(config: Message, steps: Sequence[Step]) -> Iterator[Problem]:
    inputs = [tensor.name for tensor in config.input]
    producers: dict[str, Step] = {}
    for step in steps:
        for own, name in step.outputs.items():
            if name in producers or name in inputs:
                earlier = producers.get(name, "the ensemble's input")
                message = f"tensor {quoted(name)} comes from both {earlier} and {step}"
                yield Problem(message, "rename one", (*step.at, "output_map", own))
            else:
                producers[name] = step
    known = [*inputs, *producers]
    for step in steps:
        reads: list[tuple[str, FieldPath]] = [(name, (*step.at, "input_map", own)) for own, name in step.inputs.items()]
        if step.condition:
            reads.append((step.condition.tensor, ("parameters", step.condition.parameter)))
        for name, at in reads:
            if name not in known:
                others = [each for each in known if producers.get(each) is not step]
                yield Problem(f"{step} reads {quoted(name)}, which nothing provides", choose_among(name, others), at)
    for index, tensor in enumerate(config.output):
        if tensor.name not in producers:
            fix = f"make it the value of an output_map; the steps write {list(producers)}"
            yield Problem(f"no step writes the output {quoted(tensor.name)}", fix, ("output", index))
    stuck = set(steps)
    while runnable := {step for step in stuck if stuck.isdisjoint(map(producers.get, step.reads))}:
        stuck -= runnable
    if waiting := [step for step in steps if step in stuck]:
        message = f"these wait for each other's outputs: {', '.join(map(str, waiting))}"
        yield Problem(message, "have one of them read an earlier tensor", waiting[0].at)


def _stream_problems(steps: Sequence[Step], step_configs: Mapping[Step, Message]) -> Iterator[Problem]:
    """Nothing says which response of one stream goes with which of another, so each must follow the last."""
    producers = {name: step for step in steps for name in step.outputs.values()}
    decoupled = [step for step, model in step_configs.items() if model.model_transaction_policy.decoupled]
    streaming = {step: _upstream([step], producers) for step in decoupled}
    for one, other in itertools.combinations(streaming, 2):
        if one not in streaming[other] and other not in streaming[one]:
            message = f"{one} and {other} are decoupled and side by side"
            yield Problem(message, "call them from a Python model", other.at)


def _type_problems(config: Message, step_configs: Mapping[Step, Message]) -> Iterator[Problem]:
    uses: list[tuple[str, str, Message, Message, FieldPath]] = [
        (tensor.name, "the ensemble", config, tensor, (side, index))
        for side in ("input", "output")
        for index, tensor in enumerate(getattr(config, side))
    ]
    for step, model in step_configs.items():
        for field, mapped, tensors in (
            ("input_map", step.inputs, model.input),
            ("output_map", step.outputs, model.output),
        ):
            uses += [
                (mapped[t.name], str(step), model, t, (*step.at, field, t.name)) for t in tensors if t.name in mapped
            ]
    first_uses: dict[str, tuple[str, Message, Message]] = {}
    for name, where, owner, tensor, at in uses:
        if not has_type(tensor):  # which its own config is told about
            continue
        first_where, first_owner, first = first_uses.setdefault(name, (where, owner, tensor))
        shape, first_shape = client_shape(owner, tensor), client_shape(first_owner, first)
        if tensor.data_type != first.data_type or not (
            shapes_agree(shape, first_shape) or shapes_agree(tensor.dims, first.dims)
        ):
            message = (
                f"tensor {quoted(name)} is {datatype_of(first)} {first_shape} in {first_where}, "
                f"but {datatype_of(tensor)} {shape} in {where}"
            )
            yield Problem(
                message, f"give both the same {'dims' if tensor.data_type == first.data_type else 'data_type'}", at
            )
