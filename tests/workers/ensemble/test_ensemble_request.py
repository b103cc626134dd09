"""A group of any size goes through an ensemble by the same rules. The test plays the steps' models."""

from types import SimpleNamespace

import pytest
from google.protobuf import text_format

from inferbus.bus.memory import MemoryBus
from inferbus.protocol import counters
from inferbus.protocol.messages import Reply, Request
from inferbus.protocol.protos import model_config_pb2
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import invalid
from inferbus.system.tasks import poll_until
from inferbus_workers.ensemble.scheduler import EnsembleScheduler
from inferbus_workers.repository.signature import Signature
from inferbus_workers.telemetry.statistics import Statistics
from kit.repository import step, tensor

PORTS = "max_batch_size: 8 " + tensor("input", "X", "UINT8", [1]) + tensor("output", "Y", "UINT8", [1])
STEPS = step("first", {"X": "X"}, {"Y": "a"}) + step("second", {"X": "a"}, {"Y": "Y"})


def config(name, text=""):
    return text_format.Parse(f'name: "{name}" {PORTS} {text}', model_config_pb2.ModelConfig())


def step_model(step):
    own, kinds = config(step.model), dict.fromkeys(("decoupled", "runs_once", "keeps_state"), False)
    return SimpleNamespace(config=own, signature=Signature(own), labels={}, max_group_rows=8, **kinds)


def answer(data):
    return Reply([Tensor("Y", "UINT8", (1, 1), data)])


class Rig:
    async def start(self, ids):
        """Each request's one byte is its id, and its timeout is that byte's value."""
        bus, self.calls, self.replies = MemoryBus(), [], {}
        self.statistics = Statistics(lambda: None, summarises=False)
        own = config("chain", f"ensemble_scheduling {{ {STEPS} }}")
        await bus.consume("chain", 8, EnsembleScheduler(1, own, {}, self.statistics, bus, step_model).submit)
        for name in ("first", "second"):
            await bus.consume(name, 8, self.calls.append)
        self.tickets = {}
        for each in ids:
            request = Request("chain", [Tensor("X", "UINT8", (1, 1), each.encode())], id=each, timeout_s=ord(each))
            self.tickets[each] = bus.submit(request, self.replies.setdefault(each, []).append)
        await poll_until(lambda: self.calls, 10)
        return self

    def echo(self):
        """Answer every call, and give the model and the ids of each."""
        seen = []
        while self.calls:
            request = (call := self.calls.pop(0)).request
            seen.append((request.model, "".join([request.id, *request.other_ids])))
            call.respond(answer(request.inputs[0].data))
        return seen

    def answers(self):
        return {id: [reply.error or reply.outputs[0].data for reply in each] for id, each in self.replies.items()}

    def counts(self):
        counts = self.statistics.take()
        return [counts[name] for name in (counters.SUCCESS, counters.failures("OTHER"), counters.failures("CANCELED"))]


@pytest.mark.parametrize("ids", ["a", "acb"])
async def test_each_step_is_called_once_for_a_group_with_its_longest_timeout(ids):
    rig = await Rig().start(ids)
    assert rig.calls[0].request.timeout_s > ord(max(ids)) - 1
    assert rig.echo() == [("first", ids), ("second", ids)]
    assert (rig.answers(), rig.counts()) == ({each: [each.encode()] for each in ids}, [len(ids), 0, 0])


async def test_a_step_that_fails_a_group_is_tried_by_each_member_and_fails_a_group_of_one():
    rig = await Rig().start("ab")
    for _ in ("the group", "a"):
        rig.calls.pop(0).respond(Reply.failure(invalid("no")))
    assert rig.echo() == [("first", "b"), ("second", "b")]
    assert str(rig.answers()["a"][0]).endswith(": no")
    assert (rig.answers()["b"], rig.counts()) == ([b"b"], [1, 1, 0])


async def test_members_with_answers_of_their_own_go_on_singly_and_repeat_no_step():
    rig = await Rig().start("abc")
    rig.calls.pop().respond(Reply([], each=[answer(b"x"), Reply.failure(invalid("no")), answer(b"z")]))
    assert rig.echo() == [("second", "a"), ("second", "c")]
    assert (rig.answers()["a"], rig.answers()["c"], rig.counts()) == ([b"x"], [b"z"], [2, 1, 0])


@pytest.mark.parametrize("ids", ["a", "ab"])
async def test_a_step_is_cancelled_at_once_when_the_last_caller_leaves(ids):
    rig = await Rig().start(ids)
    for each in ids:
        assert not rig.calls[0].cancelled
        rig.tickets[each].cancel()
    assert (rig.calls[0].cancelled, rig.counts()) == (True, [0, 0, len(ids)])


async def test_a_group_that_ends_soon_after_a_caller_leaves_is_not_split():
    rig = await Rig().start("ab")
    rig.tickets["a"].cancel()
    assert rig.echo() == [("first", "ab"), ("second", "ab")]
    assert (rig.answers(), rig.counts()) == ({"a": [], "b": [b"b"]}, [1, 0, 1])


async def test_a_slow_step_is_cancelled_for_a_caller_who_left_and_called_again_for_the_rest():
    rig = await Rig().start("ab")
    rig.tickets["a"].cancel()
    await poll_until(lambda: len(rig.calls) > 1, 10)
    assert rig.calls.pop(0).cancelled
    assert rig.echo() == [("first", "b"), ("second", "b")]
    assert (rig.answers(), rig.counts()) == ({"a": [], "b": [b"b"]}, [1, 0, 1])
