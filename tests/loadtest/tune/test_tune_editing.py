import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferbus.config.text import parse_config, read_text
from inferbus_loadtest.tune import files
from inferbus_loadtest.tune.editing import with_settings
from inferbus_loadtest.tune.result import Edit

SERVED = {"backend": "onnxruntime", "max_batch_size": 8}
BY_HAND = """\
# Ranks search results.
max_batch_size: 8  # count: 7
dynamic_batching {
    # measured in March
    preferred_batch_size: [ 4, 8 ]
    preserve_ordering: true
}
instance_group [ { kind: KIND_CPU } ]
parameters: { key: "other" value: { string_value: "2" } }
parameters: { key: "intra_op_thread_count" value: { string_value: "2" } }  # shared host
"""
PARTS = [
    ["max_batch_size: 8", "max_batch_size : 0x8 ; # b", "max_batch_size:\n\t8"],
    [
        "",
        "dynamic_batching{}",
        "dynamic_batching: < preferred_batch_size: 2 preferred_batch_size: 4, > # d",
        "dynamic_batching { # d\n\tmax_queue_delay_microseconds: 100\n\tpreferred_batch_size: [2,\n4,]\n}",
    ],
    ["", "instance_group {}", "instance_group [\n  { # i\n    count: 3\n  },\n  { count: 3 name: 'é' }\n]"],
    ["", "parameters [{key: 'a' value {}}, {key: 'intra_op_thread_count' value {string_value: '1'}}] # p"],
]
SETTINGS = {"batch_size": (1, 8, 16), "queue_delay_us": (0, 500), "instances": (1, 4), "threads": (0, 4)}


def test_only_the_changed_values_move():
    changes = {"batch_size": 16, "queue_delay_us": 500, "instances": 2, "threads": 1}
    assert with_settings(BY_HAND, SERVED, changes) == (
        BY_HAND.replace("max_batch_size: 8", "max_batch_size: 16")
        .replace("preferred_batch_size: [ 4, 8 ]", "max_queue_delay_microseconds: 500")
        .replace("{ kind", "{ count: 2 kind")
        .replace('"2" } }  #', '"1" } }  #')
    )


def test_a_smaller_batch_is_preferred_so_that_large_requests_still_fit():
    assert with_settings(BY_HAND, SERVED, {"batch_size": 2}) == BY_HAND.replace("[ 4, 8 ]", "[ 2 ]")


def test_a_model_without_a_config_gets_just_the_settings():
    assert with_settings("", SERVED, {"instances": 4}) == "instance_group [ { count: 4 } ]\n"


def test_a_layout_that_cannot_be_kept_is_printed_anew_under_its_comments():
    text = "# mine\nmax_batch_size: 8 dynamic_batching { preferred_batch_size: [ 2, # ]\n 4 ] }"
    edited = with_settings(text, SERVED, {"batch_size": 1})
    assert edited.startswith("# mine\n")
    assert list(parse_config(edited, "").dynamic_batching.preferred_batch_size) == [1]


@settings(max_examples=100)
@given(
    st.tuples(*map(st.sampled_from, PARTS)).flatmap(st.permutations),
    st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in SETTINGS.items()}),
)
def test_any_layout_keeps_its_comments_and_takes_the_settings(parts, changes):
    edited = with_settings(text := "\n".join(parts) + " # end", SERVED, changes)
    config = parse_config(edited, "")
    assert edited.count("#") == text.count("#")
    found = {
        "batch_size": max(config.dynamic_batching.preferred_batch_size, default=config.max_batch_size),
        "queue_delay_us": config.dynamic_batching.max_queue_delay_microseconds,
        "instances": min((group.count for group in config.instance_group), default=0),
        "threads": int(config.parameters["intra_op_thread_count"].string_value or -1),
    }
    assert changes.items() <= found.items()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_applying_keeps_the_line_ends_the_mode_and_every_earlier_config(tmp_path, encoding):
    (file := tmp_path / "config.pbtxt").write_text(BY_HAND, encoding, newline="\r\n")
    file.chmod(0o640)
    original, kept = file.read_bytes(), []
    for count in (2, 4):
        edit = Edit(file, read_text(file), with_settings(read_text(file), SERVED, {"instances": count}))
        assert files.is_untouched(edit)
        kept.append(files.apply(edit))
        assert not files.is_untouched(edit)
    assert file.read_bytes() == BY_HAND.replace("{ kind", "{ count: 4 kind").replace("\n", "\r\n").encode()
    assert (file.stat().st_mode & 0o777, kept[0].read_bytes()) == (0o640, original)
    assert sorted(tmp_path.iterdir()) == [*kept, file]
