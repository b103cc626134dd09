import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.config.text import parse_config
from inferbus.system.errors import LoadError
from inferbus_workers.repository.ensemble_graph import Graph, steps_of
from kit.repository import BATCHED, step, tensor

MODELS = {
    "f": BATCHED,
    "g": BATCHED,
    "small": BATCHED.replace("8", "2"),
    "ints": BATCHED.replace("FP32", "INT32"),
}


def graph(*steps, config=BATCHED):
    ensemble = parse_config(f"{config} ensemble_scheduling {{ {''.join(steps)} }}", "")
    return Graph(ensemble, {each: parse_config(MODELS[each.model], "") for each in steps_of(ensemble)})


def link(model, source, target):
    return step(model, {"X": source}, {"Y": target})


def test_steps_wait_for_their_inputs_whatever_order_they_are_written_in():
    plan = graph(link("g", "a", "Y"), link("f", "X", "a")).plan(["Y"])
    assert {each.model: count for each, count in plan.waits_for.items()} == {"f": 0, "g": 1}


def test_asking_for_some_outputs_skips_the_other_steps():
    plan = graph(link("f", "X", "Y"), link("g", "X", "Z"), config=BATCHED + tensor("output", "Z")).plan(["Z"])
    assert [each.model for each in plan.waits_for] == ["g"]


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([], "no step"),
        ([link("f", "typo", "Y")], "reads 'typo'"),
        ([link("f", "X", "other")], "output 'Y'"),
        ([link("f", "X", "Y"), link("g", "X", "Y")], "comes from both"),
        ([link("f", "a", "Y"), link("g", "Y", "a")], "wait for each other"),
        ([step("f", {"typo": "X"}, {"Y": "Y"})], "maps the input 'typo'"),
        ([step("f", {}, {"Y": "Y"})], "no input_map"),
        ([link("small", "X", "Y")], "at most 2"),
        ([link("ints", "X", "Y")], "FP32.*INT32"),
    ],
)
def test_wiring_that_cannot_work_is_refused_at_load(steps, words):
    with pytest.raises(LoadError, match=words):
        graph(*steps)


@given(st.data(), st.integers(1, 8))
def test_a_plan_runs_just_the_steps_that_an_output_needs_each_after_its_input(data, count):
    names = [f"t{index}" for index in range(count)]
    sources = {name: data.draw(st.sampled_from(["X", *names[:index]])) for index, name in enumerate(names)}
    config = f"max_batch_size: 8 {tensor('input', 'X')} {''.join(tensor('output', name) for name in names)}"
    steps = data.draw(st.permutations([link("f", source, name) for name, source in sources.items()]))
    needed = [data.draw(st.sampled_from(names))]
    plan = graph(*steps, config=config).plan(needed[:1])
    while sources[needed[0]] != "X":
        needed.insert(0, sources[needed[0]])
    ran = [each for each, waits in plan.waits_for.items() if not waits]
    for each in ran:
        ran += plan.unblocks[each]
    assert [each.outputs["Y"] for each in ran] == needed and len(plan.waits_for) == len(needed)
