from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from inferbus_workers.scheduling.batcher import Batcher, BatchPolicy


@dataclass(eq=False)
class Item:
    arrived_ns: int = 0
    rows: int = 1
    shapes: str = "a"
    rank: int = 0
    length: int = 0


def filled(items, max_rows=8, preferred=(), delay=0):
    batcher = Batcher(BatchPolicy(max_rows, frozenset(preferred), delay))
    for item in items:
        batcher.add(item)
    return batcher


def test_without_a_delay_whatever_waits_leaves_at_once():
    items = [Item(), Item()]
    assert filled(items).take(0) == items


def test_a_partial_batch_leaves_when_its_oldest_request_is_due():
    items = [Item(0), Item(4)]
    batcher = filled(items, delay=5)
    assert (batcher.take(4), batcher.due_ns()) == ([], 5)
    assert batcher.take(5) == items


def test_the_largest_preferred_size_leaves_without_waiting():
    items = [Item() for _ in range(5)]
    assert filled(items, preferred={2, 4}, delay=5).take(0) == items[:4]


def test_rows_are_counted_and_a_request_is_never_split():
    items = [Item(rows=5), Item(rows=4)]
    batcher = filled(items, delay=5)
    assert batcher.take(0) == items[:1]
    assert batcher.take(5) == items[1:]


def test_like_shapes_join_across_an_unlike_one():
    first, odd, last = Item(0), Item(1, shapes="b"), Item(2)
    batcher = filled([first, odd, last])
    assert [batcher.take(2), batcher.take(2)] == [[first, last], [odd]]


def test_a_model_without_dynamic_batching_runs_requests_alone():
    items = [Item(), Item()]
    assert filled(items, max_rows=0).take(0) == items[:1]


def test_a_rerun_goes_first_and_alone():
    batcher, rerun = filled([Item()]), Item(9)
    batcher.add_alone_and_first(rerun)
    assert batcher.take(9) == [rerun]


@given(
    st.lists(st.tuples(st.sampled_from(["add", "add", "take", "remove"]), st.integers(1, 8), st.sampled_from("abc"))),
    st.sets(st.integers(1, 8)),
    st.integers(0, 5),
)
def test_every_request_leaves_once_in_a_legal_batch_led_by_the_oldest(actions, preferred, delay):
    batcher, waiting = filled([], preferred=preferred, delay=delay), []
    for now, (action, rows, shapes) in enumerate(actions + [("take", 1, "a")] * (len(actions) + delay)):
        if action == "add":
            waiting.append(Item(now, rows, shapes))
            batcher.add(waiting[-1])
        elif action == "remove" and waiting:
            assert batcher.remove(waiting.pop(rows % len(waiting)))
        elif batch := batcher.take(now):
            assert batch == [item for item in waiting if item.shapes == waiting[0].shapes][: len(batch)]
            assert sum(item.rows for item in batch) <= 8
            waiting = [item for item in waiting if item not in batch]
        else:
            assert not waiting or now < waiting[0].arrived_ns + delay
        assert len(batcher) == len(waiting)
    assert not waiting
