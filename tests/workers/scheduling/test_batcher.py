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


def filled(items, max_rows=8, preferred=(), delay=0, max_waste=None):
    batcher = Batcher(BatchPolicy(max_rows, frozenset(preferred), delay, max_waste))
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


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("ab"))), st.integers(0, 3))
def test_a_batch_is_led_by_the_oldest_of_the_lowest_rank_and_filled_by_rank(requests, max_rows):
    items = [Item(now, 1, shapes, rank) for now, (rank, shapes) in enumerate(requests)]
    batcher, waiting = filled(items, max_rows), sorted(items, key=lambda item: item.rank)
    while waiting:
        batch = batcher.take(len(items))
        assert batch == [item for item in waiting if item.shapes == waiting[0].shapes][: max(max_rows, 1)]
        waiting = [item for item in waiting if item not in batch]


def test_an_urgent_arrival_does_not_make_an_older_request_wait_past_the_delay():
    older, urgent = Item(0, rank=2), Item(4, rank=1)
    batcher = filled([older, urgent], delay=5)
    assert (batcher.take(4), batcher.due_ns()) == ([], 5)
    assert batcher.take(5) == [urgent, older]


def test_padding_joins_like_lengths_across_an_unlike_one():
    first, long, near = (Item(now, length=length) for now, length in enumerate([10, 50, 11]))
    batcher = filled([first, long, near], delay=5, max_waste=0.1)
    assert [batcher.take(2), batcher.take(2), batcher.take(6)] == [[first, near], [], [long]]


@given(
    st.lists(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 40)), max_size=6)),
    st.sets(st.integers(1, 8)),
    st.sampled_from([0, 0.1, 1]),
)
def test_padding_stays_within_its_cap_and_the_oldest_never_waits_for_company(arrivals, preferred, max_waste):
    batcher, waiting = filled([], preferred=preferred, max_waste=max_waste), []
    for now, requests in enumerate(arrivals + [[]] * sum(map(len, arrivals))):
        for rows, length in requests:
            waiting.append(Item(now, rows, length=length))
            batcher.add(waiting[-1])
        batch = batcher.take(now)
        rows, longest = sum(item.rows for item in batch), max((item.length for item in batch), default=0)
        assert batch[:1] == waiting[:1] and rows <= 8
        assert rows * longest <= (1 + max_waste) * sum(item.rows * item.length for item in batch)
        waiting = [item for item in waiting if item not in batch]
    assert len(batcher) == len(waiting) == 0
