"""An ensemble's wiring: whether it makes sense, and which steps can run. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inferbus.config.rules import client_shape, datatype_of, shapes_agree
from inferbus.errors import LoadError, quoted
from inferbus.protos import Message

RUN_IF = "inferbus.run_if."


class Condition(NamedTuple):
    tensor: str
    expected: bool


@dataclass(frozen=True, eq=False)
class Step:
    model: str
    version: int | None
    inputs: Mapping[str, str]  # the model's name for a tensor, to the ensemble's
    outputs: Mapping[str, str]
    condition: Condition | None = None

    @property
    def reads(self) -> list[str]:
        return [*self.inputs.values(), *([self.condition.tensor] if self.condition else [])]

    def __str__(self) -> str:
        return f"step {quoted(self.model)}"


@dataclass(frozen=True)
class Plan:
    """The steps that some set of outputs needs."""

    waits_for: Mapping[Step, int]  # how many other steps
    unblocks: Mapping[Step, Sequence[Step]]
    wanted: Mapping[Step, tuple[str, ...]]  # the outputs to ask its model for


def steps_of(config: Message) -> list[Step]:
    written = config.ensemble_scheduling.step
    conditions = {key: value.string_value.strip() for key, value in config.parameters.items() if key.startswith(RUN_IF)}
    keys = [(f"{RUN_IF}{index}", f"{RUN_IF}{step.model_name}") for index, step in enumerate(written)]
    if stray := sorted(conditions.keys() - {key for pair in keys for key in pair}):
        names = [step.model_name for step in written]
        raise LoadError(f"parameter {quoted(stray[0])} names no step; end it with one of {names}, or a step's index")
    return [
        Step(
            step.model_name,
            # Protobuf cannot tell a missing model_version from 0, and people do leave it out.
            step.model_version if step.model_version > 0 else None,
            dict(sorted(step.input_map.items())),
            dict(sorted(step.output_map.items())),
            _condition(conditions.get(by_index, conditions.get(by_name))),
        )
        for step, (by_index, by_name) in zip(written, keys, strict=True)
    ]


def _condition(text: str | None) -> Condition | None:
    return None if text is None else Condition(text.removeprefix("not ").strip(), not text.startswith("not "))


class Graph:
    def __init__(self, config: Message, step_configs: Mapping[Step, Message]) -> None:
        """Raises `LoadError` unless every request can run to its end."""
        self.steps = list(step_configs)
        self.producers: dict[str, Step] = {}
        self._inputs = [tensor.name for tensor in config.input]
        self._outputs = [tensor.name for tensor in config.output]
        if not self.steps:
            raise LoadError("ensemble_scheduling has no step")
        for step in self.steps:
            _check_step(step, step_configs[step], config.max_batch_size)
            self._add_producer(step)
        self._check_sources()
        self._check_for_cycles()
        _check_types(config, step_configs)

    def plan(self, outputs: Collection[str]) -> Plan:
        needed = set(outputs)
        # A request for everything also runs the steps that are there for their side effects.
        everything = needed == set(self._outputs)
        chosen = set(self.steps) if everything else {self.producers[name] for name in needed}
        unexplored = list(chosen)
        while unexplored:
            step = unexplored.pop()
            needed.update(step.reads)
            unexplored += self._sources(step) - chosen
            chosen |= self._sources(step)
        steps = [step for step in self.steps if step in chosen]
        return Plan(
            {step: len(self._sources(step)) for step in steps},
            {step: [later for later in steps if step in self._sources(later)] for step in steps},
            {step: tuple(own for own, name in step.outputs.items() if name in needed) for step in steps},
        )

    def _sources(self, step: Step) -> set[Step]:
        return {self.producers[name] for name in step.reads if name in self.producers}

    def _add_producer(self, step: Step) -> None:
        for name in step.outputs.values():
            if name in self.producers or name in self._inputs:
                earlier = self.producers.get(name, "the ensemble's input")
                raise LoadError(f"tensor {quoted(name)} comes from both {earlier} and {step}; rename one")
            self.producers[name] = step

    def _check_sources(self) -> None:
        known = [*self._inputs, *self.producers]
        for step in self.steps:
            for name in step.reads:
                if name not in known:
                    raise LoadError(f"{step} reads {quoted(name)}, which nothing provides; the tensors are {known}")
        for name in self._outputs:
            if name not in self.producers:
                raise LoadError(f"no step writes the output {quoted(name)}; the steps write {list(self.producers)}")

    def _check_for_cycles(self) -> None:
        stuck = set(self.steps)
        while runnable := {step for step in stuck if not self._sources(step) & stuck}:
            stuck -= runnable
        if stuck:
            raise LoadError(f"these wait for each other's outputs: {', '.join(sorted(map(str, stuck)))}")


def _check_step(step: Step, config: Message, max_batch_size: int) -> None:
    for side, mapped, tensors in (("input", step.inputs, config.input), ("output", step.outputs, config.output)):
        names = [tensor.name for tensor in tensors]
        for name in mapped:
            if name not in names:
                raise LoadError(f"{step} maps the {side} {quoted(name)}, but that model has only {names}")
    for tensor in config.input:
        if not tensor.optional and tensor.name not in step.inputs:
            raise LoadError(f"{step} has no input_map for its model's input {quoted(tensor.name)}")
    if 0 < config.max_batch_size < max_batch_size:
        raise LoadError(f"max_batch_size is {max_batch_size}, but {step} takes at most {config.max_batch_size}")


def _check_types(config: Message, step_configs: Mapping[Step, Message]) -> None:
    uses = [(tensor.name, "the ensemble", config, tensor) for tensor in (*config.input, *config.output)]
    for step, step_config in step_configs.items():
        for mapped, tensors in ((step.inputs, step_config.input), (step.outputs, step_config.output)):
            uses += [(mapped[t.name], str(step), step_config, t) for t in tensors if t.name in mapped]
    first_uses: dict[str, tuple[str, Message, Message]] = {}
    for name, where, owner, tensor in uses:
        first_where, first_owner, first = first_uses.setdefault(name, (where, owner, tensor))
        shape, first_shape = client_shape(owner, tensor), client_shape(first_owner, first)
        if tensor.data_type != first.data_type or not (
            shapes_agree(shape, first_shape) or shapes_agree(tensor.dims, first.dims)
        ):
            raise LoadError(
                f"tensor {quoted(name)} is {datatype_of(first)} {first_shape} in {first_where}, "
                f"but {datatype_of(tensor)} {shape} in {where}"
            )
