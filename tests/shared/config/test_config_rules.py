import pytest

from inferbus.config.rules import check_config, config_problems
from inferbus.config.text import examine_config
from inferbus.system.errors import LoadError
from inferbus_workers.repository.folders import read_model
from kit.repository import BATCHED, add_python

FIRST_FREE_LINE = BATCHED.count("\n") + 1
START = "kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1]"
ZEROS = "data_type: TYPE_FP32 dims: 2 zero_data: true"
DELAYS = "timeout_action: DELAY default_timeout_microseconds: 1"


def dynamic(fields):
    return f"dynamic_batching {{ {fields} }}"


def sequences(*fields):
    return f"sequence_batching {{ {' '.join(fields)} }}"


def control(fields=START, name="S"):
    return f'control_input {{ name: "{name}" control {{ {fields} }} }}'


def state(*initial, fields='input_name: "I" output_name: "O" data_type: TYPE_FP32 dims: -1'):
    return f"state {{ {fields} {' '.join(f'initial_state {{ {each} }}' for each in initial)} }}"


def warmup(data=ZEROS, name="X", rows=1, more=""):
    return f'model_warmup {{ batch_size: {rows} inputs {{ key: "{name}" value {{ {data} }} }} {more} }}'


def resources(*fields):
    return f"instance_group {{ rate_limiter {{ {' '.join(f'resources {{ {each} }}' for each in fields)} }} }}"


@pytest.mark.parametrize(
    ("written", "words"),
    [
        (dynamic("priority_levels: 2"), "default_priority_level 0 is outside"),
        (dynamic("priority_levels: 2 default_priority_level: 3"), "default_priority_level 3 is outside"),
        (dynamic("priority_levels: 1 default_priority_level: 1 priority_queue_policy { key: 2 }"), "the key 2"),
        (dynamic("priority_levels: 2 default_priority_level: 1 preserve_ordering: true"), "2 priority_levels"),
        (dynamic(f"preserve_ordering: true default_queue_policy {{ {DELAYS} }}"), "DELAY"),
        (dynamic(f"preserve_ordering: true priority_queue_policy {{ key: 1 value {{ {DELAYS} }} }}"), "DELAY"),
        (sequences('control_input { name: "S" }'), "0 controls"),
        (sequences(control(), control(name="T")), "second CONTROL_SEQUENCE_START"),
        (sequences(control("kind: CONTROL_SEQUENCE_END")), "has 0 of"),
        (sequences(control(f"{START} bool_false_true: [false, true]")), "has 2 of"),
        (sequences(control("fp32_false_true: [1]")), "1 values"),
        (sequences(control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32")), "id as TYPE_FP32"),
        (sequences(control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT32 int32_false_true: 0")), "but has"),
        (sequences(control(name="X")), "that of an input"),
        (sequences(control(name="I"), state()), "that of a control_input"),
        (sequences(state(fields='input_name: "I" data_type: TYPE_FP32')), "no output_name"),
        (sequences(state(fields='input_name: "I" output_name: "O"')), "no data_type"),
        (sequences(state(ZEROS, ZEROS)), "2 initial states"),
        (sequences(state(ZEROS.replace("FP32", "INT8"))), "initial_state is TYPE_INT8"),
        (sequences(state(ZEROS.replace("dims: 2", "dims: -1"))), "fixed sizes"),
        (sequences(state(f"{ZEROS} dims: 3")), "dims [-1], but its initial_state has [2, 3]"),
        (sequences(state("data_type: TYPE_FP32 dims: 2")), "has no data"),
        (sequences("direct { minimum_slot_utilization: 1.5 }"), "is 1.5"),
        (sequences("oldest { preferred_batch_size: 9 }"), "preferred_batch_size 9"),
        ('batch_input { target_name: "N" data_type: TYPE_INT32 }', "0 source_input"),
        ('batch_input { target_name: "N" data_type: TYPE_INT32 source_input: "x" }', "write 'X'"),
        ('batch_input { target_name: "N" data_type: TYPE_INT64 source_input: "X" }', "TYPE_INT32 or TYPE_FP32"),
        ('batch_input { target_name: "X" data_type: TYPE_INT32 source_input: "X" }', "already in use"),
        ('batch_output { target_name: "Z" source_input: "X" }', "not an output"),
        ("model_warmup { batch_size: 1 }", "no inputs"),
        (warmup(rows=9), "batch_size 9"),
        (warmup("dims: 2 zero_data: true"), "no data_type"),
        (warmup("data_type: TYPE_FP32 dims: 2"), "has no data;"),
        (warmup(ZEROS.replace("dims: 2", "dims: -1")), "fixed sizes"),
        (warmup(f"{ZEROS} dims: 3"), "dims [2, 3], but the model takes [-1]"),
        (warmup(ZEROS.replace("FP32", "FP16")), "the model takes TYPE_FP32"),
        (warmup(more=f'inputs {{ key: "Q" value {{ {ZEROS} }} }}'), "is not the model's"),
        (sequences(control()) + warmup(name="S"), "lacks the inputs ['X']"),
        ("response_cache { enable: true } model_transaction_policy { decoupled: true }", "decoupled"),
        ("response_cache { enable: true } sequence_batching { }", "sequence_batching"),
        (resources("count: 1"), "no name"),
        (resources('name: "R"', 'name: "R"'), "listed twice"),
        (resources('name: "R"') + resources('name: "R" global: true'), "global in one group only"),
    ],
)
def test_a_broken_rule_is_one_problem_on_its_line(written, words):
    reading = examine_config(BATCHED + written)
    (problem,) = [*reading.problems, *config_problems(reading.config)]
    assert words in str(problem)
    assert reading.locate(problem).line == FIRST_FREE_LINE


@pytest.mark.parametrize(
    "written",
    [
        dynamic("priority_levels: 2 default_priority_level: 2 priority_queue_policy { key: 1 }"),
        dynamic("preserve_ordering: true default_queue_policy { default_timeout_microseconds: 1 }"),
        sequences(control(), control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING", "C"), state(ZEROS)),
        sequences(state(fields='input_name: "I" output_name: "Y" data_type: TYPE_FP32 dims: -1')),
        'batch_input { target_name: "N" data_type: TYPE_FP32 source_input: "X" }',
        'batch_output { target_name: "Y" source_input: "X" }',
        warmup(rows=8),
        resources('name: "R" count: 2') * 2,
    ],
)
def test_a_config_within_the_rules_passes(written):
    check_config(examine_config(BATCHED + written).config)


def test_a_server_is_told_the_file_and_line_of_every_broken_rule(repository):
    written = dynamic("\npreferred_batch_size: [\n4,\n9 ]\npriority_levels: 2\n")
    (source,) = read_model("m", add_python(repository, "m", config=BATCHED + written))
    with pytest.raises(LoadError) as raised, source.blamed():
        check_config(source.config)
    places = [line.partition(": ")[0] for line in str(raised.value).splitlines()]
    assert places == [f"{source.config_path}:8", f"{source.config_path}:9"]
