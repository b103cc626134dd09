from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.system.errors import InferError
from inferbus_cli.launch.gateway_group import _of_one_process
from inferbus_cli.settings.server import GatewaySettings
from inferbus_gateway.core.admission import REQUEST_BYTES, Admission, Budget

STEP_S = 0.001


class Simulation:
    """A model that answers one request at a time, in order, and callers who leave when their patience ends."""

    def __init__(self, service_s):
        self.now, self.service_s = 0.0, service_s
        self.admission = Admission(65536, 2**30, Budget(2**40), lambda: self.now)
        self.waiting, self.running, self.free_at = deque(), None, 0.0

    def run(self, seconds, rate, patience_s):
        """Give how many a second were answered, and how many refused."""
        began, sent, answered, refused = self.now, 0, 0, 0
        while self.now < began + seconds:
            self.now += STEP_S
            while sent < (self.now - began) * rate:
                sent += 1
                try:
                    self.waiting.append((self.now + patience_s, self.admission.enter("m", 1, "me")))
                except InferError:
                    refused += 1
            while self.waiting and self.waiting[0][0] <= self.now:
                self.waiting.popleft()[1](False)
            if self.now >= self.free_at:
                if self.running:
                    in_time = self.now < self.running[0]
                    answered += in_time
                    self.running[1](in_time)
                self.running = self.waiting.popleft() if self.waiting else None
                self.free_at = self.now + (self.service_s - STEP_S / 2 if self.running else 0)
        return answered / seconds, refused / seconds


@pytest.mark.parametrize(("service_s", "patience_s"), [(0.01, 0.2), (0.02, 1), (0.02, 10), (0.5, 5)])
def test_at_ten_times_capacity_impatient_callers_still_get_the_models_capacity(service_s, patience_s):
    simulation = Simulation(service_s)
    simulation.run(10 + 3 * patience_s, 10 / service_s, patience_s)
    answered, _ = simulation.run(20, 10 / service_s, patience_s)
    assert answered >= 0.9 / service_s


def test_shedding_ends_with_the_overload():
    simulation = Simulation(0.02)
    assert simulation.run(10, 500, 1)[1] > 0
    simulation.run(5, 25, 1)
    assert simulation.run(1, 500, 300)[1] == 0


def test_patient_callers_and_one_burst_of_impatient_ones_are_never_shed():
    simulation = Simulation(0.02)
    assert [simulation.run(*phase)[1] for phase in ((0.2, 500, 0.5), (1, 1, 0.5), (10, 500, 300))] == [0, 0, 0]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 150)) | st.integers(0, 9)))
def test_each_model_stays_within_its_limits_and_is_refused_only_at_them(steps):
    admission, held = Admission(4, 100, Budget(2**40), lambda: 0.0), []
    for step in steps:
        if isinstance(step, int):
            if held:
                held.pop(step % len(held))[2](True)
            continue
        sizes = [size for model, size, _ in held if model == step[0]]
        if not sizes or (len(sizes) < 4 and sum(sizes) + step[1] <= 100):
            held.append((*step, admission.enter(*step, "me")))
        else:
            with pytest.raises(InferError, match="--max-queued"):
                admission.enter(*step, "me")


def test_a_busy_caller_who_allows_too_little_time_sheds_nobody_elses_load():
    now = 0.0
    admission = Admission(65536, 2**30, Budget(2**40), lambda: now)
    patient = deque(admission.enter("m", 1, "me") for _ in range(64))
    for step in range(10_000):
        hasty = admission.enter("m", 1, "me")
        now += STEP_S
        hasty(False)
        if step % 20 == 0:
            patient.popleft()(True)
            patient.append(admission.enter("m", 1, "me"))
    assert len(patient) == 64


def flood(admission, model, size, client):
    """Give how to end each request that was taken, and the refusal."""
    taken = []
    with pytest.raises(InferError) as refusal:
        while True:
            taken.append(admission.enter(model, size, client))
    return taken, str(refusal.value)


@pytest.mark.parametrize("size", [0, 120_000, 5_000_000])
def test_floods_of_many_models_share_one_budget_and_leave_room_for_a_quiet_one(size):
    admission = Admission(65536, 2**26, budget := Budget(2**28), lambda: 0.0)
    floods = [flood(admission, f"m{number}", size, "me") for number in range(24)]
    assert 2**27 < sum(len(taken) for taken, _ in floods) * (size + REQUEST_BYTES) <= 2**28
    assert "--max-total-queued-bytes" in floods[-1][1]
    admission.enter("quiet", 500_000, "me")(True)
    for taken, _ in floods:
        for leave in taken:
            leave(True)
    assert (budget.used_bytes, budget.held_bytes) == (0, {})


def test_a_request_that_is_copied_into_a_message_counts_each_copy():
    admission = Admission(65536, 2**26, budget := Budget(2**28), lambda: 0.0, copies=4)
    admission.enter("m", 1000, "me")
    admission.enter("m", 2**20, "me")
    assert budget.used_bytes == 4000 + 2**20 + 2 * REQUEST_BYTES


@pytest.mark.parametrize("setting", ["tensor_memory_bytes", "max_total_queued_bytes"])
def test_the_processes_of_a_gateway_divide_its_budget(setting):
    assert _of_one_process(GatewaySettings(gateways=4, **{setting: 4000}), {}).max_total_queued_bytes == 1000


def test_a_queue_that_one_client_has_filled_takes_a_little_more_from_others():
    admission = Admission(65536, 2**26, Budget(2**40), lambda: 0.0)
    counts = [len(flood(admission, "m", 2**20, client)[0]) for client in "abcd"]
    assert counts == [64, 3, 3, 2]


def test_a_lone_request_that_is_larger_than_the_budget_leaves_others_their_part():
    budget = Budget(1000)
    budget.take(("red", ""), 1300)
    budget.take(("blue", "m"), 100)
    with pytest.raises(InferError, match="--max-total-queued-bytes"):
        budget.take(("green", "m"), 100)
