from collections import deque
from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from inferbus_workers.scheduling.batcher import BatchPolicy
from inferbus_workers.scheduling.slots import Sequence, SlotPolicy, Slots


@dataclass(eq=False)
class Item:
    arrived_ns: int = 0
    shapes: str | None = "a"
    rows: int = 1
    rank: int = 0
    length: int = 0


def assigned(policy, *queues, instances="x"):
    slots, sequences = Slots(policy), [Sequence(number, deque(queue)) for number, queue in enumerate(queues)]
    for sequence in sequences:
        slots.add(sequence)
    slots.assign_backlog(instances)
    return slots, sequences


def test_the_emptiest_instance_fills_first_and_the_rest_wait_for_a_slot():
    slots, sequences = assigned(SlotPolicy(2), *[[]] * 6, instances="xy")
    assert [sequence.instance for sequence in sequences] == ["x", "y", "x", "y", None, None]
    slots.remove(sequences[1])
    slots.assign_backlog("xy")
    assert [sequence.instance for sequence in sequences[4:]] == ["y", None]


def test_direct_leaves_a_silent_sequences_place_empty_and_drops_the_empty_tail():
    slots, (_, second, _) = assigned(SlotPolicy(4), [], [Item()], [])
    assert slots.next_batch("x", 0) == ([None, second], None)


def test_direct_runs_the_oldest_shape_and_passes_over_inputs_on_their_way():
    slots, (*_, oldest) = assigned(SlotPolicy(3), [Item(0, None)], [Item(2, "a")], [Item(1, "b")])
    assert slots.next_batch("x", 2) == ([None, None, oldest], None)


def test_direct_waits_for_its_minimum_use_until_the_delay_ends():
    slots, (first, second) = assigned(SlotPolicy(4, min_use=0.5, max_delay_ns=5), [Item(1)], [])
    assert [slots.next_batch("x", now) for now in (5, 6)] == [([], 6), ([first], None)]
    second.waiting.append(Item(2))
    assert slots.next_batch("x", 2) == ([first, second], None)


def test_oldest_takes_one_request_from_each_sequence_by_age():
    slots, (late, early, _) = assigned(SlotPolicy(3, BatchPolicy(2)), [Item(2)], [Item(0), Item(1)], [Item(3)])
    assert slots.next_batch("x", 3) == ([early, late], None)


def test_oldest_says_when_a_partial_batch_is_due():
    slots, _ = assigned(SlotPolicy(2, BatchPolicy(2, max_delay_ns=5)), [Item(1)])
    assert slots.next_batch("x", 1) == ([], 6)


@given(st.lists(st.text("ab", min_size=1, max_size=4), max_size=12), st.integers(1, 3), st.booleans())
def test_every_sequence_runs_to_its_end_in_one_place(scripts, size, oldest):
    queues = [[Item(now, shapes) for now, shapes in enumerate(script)] for script in scripts]
    slots, sequences = assigned(SlotPolicy(size, BatchPolicy(size) if oldest else None), *queues, instances="xy")
    places = {}
    for instance in "xy" * sum(map(len, scripts)):
        batch, _ = slots.next_batch(instance, 9)
        running = {(instance, 0 if oldest else slot, each) for slot, each in enumerate(batch) if each}
        assert len(running) <= len(slots.on(instance)) <= size
        assert len({sequence.waiting.popleft().shapes for *_, sequence in running}) <= 1
        for *place, sequence in running:
            assert places.setdefault(sequence, place) == place
            if not sequence.waiting:
                slots.remove(sequence)
        slots.assign_backlog("xy")
    assert not any(sequence.waiting for sequence in sequences)
