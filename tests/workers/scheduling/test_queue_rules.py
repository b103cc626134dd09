import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

from inferbus.protocol.protos import model_config_pb2
from inferbus.system.errors import Code, InferError
from inferbus_workers.scheduling.queue_rules import Place, QueueRules

LEVELS = "priority_levels: 3 default_priority_level: 2 "


def batching(text):
    return text_format.Parse(text, model_config_pb2.ModelDynamicBatching())


def rules(text):
    return QueueRules("m", batching(text))


def test_a_model_without_levels_or_policies_needs_no_rules():
    texts = ["priority_levels: 1", "default_queue_policy {}", LEVELS, "default_queue_policy { max_queue_size: 1 }"]
    assert [QueueRules.apply_to(batching(text)) for text in texts] == [False, False, True, True]


@pytest.mark.parametrize(("asked", "level"), [(1, 1), (3, 3), (0, 2), (4, 2), (2**64 - 1, 2)])
def test_a_priority_outside_the_levels_is_the_default(asked, level):
    assert rules(LEVELS).enter({"priority": asked}).rank == 2 * level


@pytest.mark.parametrize("key", ["priority", "timeout"])
@pytest.mark.parametrize("value", [-1, 1.5, "1", True])
def test_a_priority_or_timeout_must_be_a_whole_number(key, value):
    with pytest.raises(InferError, match=f"{key} .* whole number"):
        rules(LEVELS).enter({key: value})


@pytest.mark.parametrize(
    ("default_us", "allowed", "asked_us", "timeout_s"),
    [(0, True, 0, None), (0, True, 5, 5e-6), (9, True, 5, 5e-6), (9, True, 20, 9e-6), (9, False, 5, 9e-6)],
)
def test_a_request_may_only_shorten_its_timeout_and_only_where_allowed(default_us, allowed, asked_us, timeout_s):
    policy = f"default_queue_policy {{ default_timeout_microseconds: {default_us} allow_timeout_override: {allowed} }}"
    assert rules(policy).enter({"timeout": asked_us}).timeout_s == timeout_s


def test_a_levels_own_policy_replaces_the_default_whole():
    own = "priority_queue_policy { key: 1 value { timeout_action: DELAY } }"
    queue = rules(f"{LEVELS} {own} default_queue_policy {{ default_timeout_microseconds: 1000000 }}")
    assert [queue.enter({"priority": 1}), queue.enter(None)] == [Place(2, None, True), Place(4, 1, False)]


def test_each_level_fills_alone_and_a_delayed_request_frees_its_own_place():
    queue = rules(LEVELS + "default_queue_policy { max_queue_size: 1 }")
    place = queue.enter(None)
    queue.enter({"priority": 3})
    with pytest.raises(InferError, match="max_queue_size of 1") as caught:
        queue.enter(None)
    queue.leave(place.rank + 1)
    assert (caught.value.code, queue.enter(None)) == (Code.UNAVAILABLE, place)


@given(st.lists(st.tuples(st.sampled_from(["enter", "enter", "leave", "leave late"]), st.integers(1, 3))))
def test_a_request_is_refused_exactly_when_its_level_is_full(actions):
    queue, waiting = rules(LEVELS + "default_queue_policy { max_queue_size: 2 }"), {1: [], 2: [], 3: []}
    for action, level in actions:
        if action == "enter" and len(waiting[level]) == 2:
            with pytest.raises(InferError, match="max_queue_size"):
                queue.enter({"priority": level})
        elif action == "enter":
            waiting[level].append(queue.enter({"priority": level}))
        elif waiting[level]:
            queue.leave(waiting[level].pop().rank + (action == "leave late"))
