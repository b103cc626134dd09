import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.config.mistakes import MAX_MISTAKES, Salvage
from inferbus.config.syntax import MAX_DEPTH, read_outline
from inferbus.config.text import examine_config, parse_config
from inferbus.system.errors import LoadError
from kit.repository import parameter

GOOD = """name: "m"
max_batch_size: 8
input [
  { name: "X", data_type: TYPE_FP32, dims: [3, -1] },
  { name: "Y" "Z"; data_type: TYPE_INT64 dims: 2 optional: True }
]
output < name: 'O' data_type: TYPE_STRING dims: [1] reshape: { shape: [] } >
dynamic_batching {  # a comment with { and "
  max_queue_delay_microseconds: 100
  priority_queue_policy { key: 1 value { timeout_action: DELAY } }
}
instance_group [ { kind: KIND_CPU count: 2 } ]
parameters { key: "a" value: { string_value: "b # c" } }
"""


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("queue_policy { max_queue_size: 4 }", "dynamic_batching { default_queue_policy"),
        ("scheduler { }", "dynamic_batching { }, sequence_batching { }"),
        ("rate_limiter { priority: 1 }", "instance_group { rate_limiter"),
        ("max_queue_delay_microseconds: 5", "dynamic_batching { max_queue_delay_microseconds"),
        ("dynamic_batching { max_batch_size: 5 }", "write max_batch_size: ... at the top level"),
        ("dynamic_batching { max_queue_delay_ms: 5 }", "max_queue_delay_microseconds, and convert"),
        ("dynamic_batching { enable: true }", "an empty dynamic_batching { } is enough"),
        ("sequence_batching { max_candidate_sequences: 5 }", "sequence_batching { oldest { max_candidate"),
        ("maxBatchSize: 5", "write max_batch_size"),
        ("inputs { }", "write input"),
        ("input { shape: [1, 2] }", "write dims"),
        ("colour: 1", "remove it, or write one of name, "),
        ("input { data_type: FP32 }", "write data_type: TYPE_FP32"),
        ('input { data_type: "float16" }', "write data_type: TYPE_FP16"),
        ("input { data_type: TYPE_BYTES }", "write data_type: TYPE_STRING"),
        ("input { data_type: TYPE_COMPLEX }", "one of TYPE_BOOL, "),
        ("instance_group { kind: GPU }", "write kind: KIND_GPU"),
        ("platform: ensemble", 'write platform: "ensemble"'),
        ("platform: \u201censemble\u201d", 'write "ensemble"'),
        ('platform: "ensemble', "no closing quote"),
        ('max_batch_size: "8"', "write max_batch_size: 8"),
        ("max_batch_size = 8", "write ':'"),
        ("max_batch_size 8", "add ':'"),
        ("max_batch_size: [8]", "remove the [ ]"),
        ("dynamic_batching", "has no value"),
        ('parameters { key: "a" value: "b" }', 'value { string_value: "b" }'),
        ('input [ name: "X" dims: 1 ]', "put { } around them"),
        ("dynamic_batching { } sequence_batching { }", "keep one of the two"),
        ("dynamic_batching {", "never closed"),
        ("}", "remove it"),
        ("// note", "with #"),
        ("{% if gpu %}", "render the template"),
        ("max_batch_size: ${size}", "'${size}' is an unfilled"),
        ("max_batch_size: {{ size }}", "'{{ size }}' is an unfilled"),
        ("max_batch_size: MAX_BATCH", "'MAX_BATCH' looks like an unfilled"),
        ('default_model_filename: "${name}.onnx"', "'${name}' is an unfilled"),
        ('input { data_type: "${type}" }', "'${type}' is an unfilled"),
    ],
)
def test_a_mistake_is_named_once_with_its_line_and_its_fix(written, words):
    with pytest.raises(LoadError) as raised:
        parse_config(f'name: "m"\n{written}\nbackend: "python"\n', "config.pbtxt")
    (message,) = str(raised.value).splitlines()
    assert message.startswith("config.pbtxt:2:") and words in message


def test_a_server_leaves_placeholders_in_parameters_to_the_model():
    text = "# ${comment}\n" + parameter("path", "${HOME}/weights")
    assert parse_config(text, "").parameters["path"].string_value == "${HOME}/weights"
    assert [problem.line for problem in examine_config(text, free_text_too=True).problems] == [2]


def test_the_outline_of_a_good_config_means_what_protobuf_reads():
    salvage = Salvage(read_outline(GOOD))
    assert (salvage.problems, salvage.config) == ([], parse_config(GOOD, ""))


SLIPS = [
    (2, "max_batch_size", "max_bacth_size"),
    (4, "TYPE_FP32", "FP32"),
    (5, "dims: 2", "dims = 2"),
    (7, "TYPE_STRING", "BYTES"),
    (9, "100", '"100"'),
    (10, "DELAY", "delay"),
    (12, "instance_group", "instance_groups"),
]


@given(st.sets(st.sampled_from(SLIPS)))
def test_every_slip_is_found_and_the_meaning_is_recovered(slips):
    text = GOOD
    for _, right, wrong in slips:
        text = text.replace(right, wrong)
    reading = examine_config(text)
    assert [problem.line for problem in reading.problems] == sorted(line for line, _, _ in slips)
    assert reading.config == parse_config(GOOD, "")


PIECES = re.split(r"(\W)", GOOD)
JUNK = st.sampled_from([*PIECES, "${x}", "{{", "/*", "\\", "\u201c", "\0", "1e999", '"\\xff"']) | st.text(max_size=2)


@given(st.dictionaries(st.integers(0, len(PIECES) - 1), JUNK, max_size=8))
def test_a_damaged_config_gets_problems_on_lines_that_exist(changes):
    text = "".join(changes.get(index, piece) for index, piece in enumerate(PIECES))
    for problem in examine_config(text).problems:
        assert problem.fix and 1 <= (problem.line or 1) <= text.count("\n") + 1


def test_nesting_and_the_number_of_mistakes_are_limited():
    assert any(f"{MAX_DEPTH} deep" in problem.message for problem in examine_config("input { " * 5000).problems)
    assert len(examine_config("colour: 1\n" * 1000).problems) == MAX_MISTAKES
    with pytest.raises(LoadError, match="and 20 more"):
        parse_config("colour: 1\n" * 30, "")
