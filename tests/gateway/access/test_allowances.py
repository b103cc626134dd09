"""Tenants' limits at a gateway that counts alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.protocol.context import own_sequence_id
from inferbus.protocol.messages import TENANTS_SEQUENCE_IDS
from inferbus.system.errors import InferError, OverLimitError
from inferbus_gateway.access import accounts
from inferbus_gateway.access.accounts import Accounts
from inferbus_gateway.access.limiter import Limiter
from inferbus_gateway.access.records import Quota


class Gate:
    def __init__(self, **limits):
        self.now = 100.0
        self.accounts, self.limiter = Accounts(lambda: self.now), Limiter(None, lambda: self.now)
        self.set_limits(**limits)

    def set_limits(self, **limits):
        self.accounts.set_limits({tenant.replace("all", "*"): Quota(**each) for tenant, each in limits.items()})

    def wait_s(self, tenant="a", model="m", rows=1):
        """0 if the request is let in."""
        try:
            assert self.limiter.enter(self.accounts.of(tenant, model), rows)
        except OverLimitError as error:
            return error.retry_after_s
        return 0

    def admitted(self, tries, *arguments):
        return sum(not self.wait_s(*arguments) for _ in range(tries))


@given(st.lists(st.tuples(st.floats(0, 0.5), st.integers(1, 10)), max_size=200))
def test_rows_never_exceed_the_burst_and_the_rate_and_a_refusal_says_when_to_come_back(arrivals):
    gate, spent = Gate(a={"rate": 7, "burst": 10, "unit": "rows"}), 0
    for gap_s, rows in arrivals:
        gate.now += gap_s
        if wait_s := gate.wait_s(rows=rows):
            gate.now += wait_s + 1e-9
            assert not gate.wait_s(rows=rows)
        spent += rows
        assert spent <= 10 + 7 * (gate.now - 100) + 1e-6


def test_a_batch_beyond_the_burst_is_paid_for_afterwards():
    gate = Gate(a={"rate": 10, "unit": "rows"})
    assert (gate.wait_s(rows=64), gate.wait_s()) == (0, pytest.approx(5.5))


def test_each_model_has_a_bucket_and_its_refusals_cost_the_tenant_nothing():
    gate = Gate(a={"rate": 10, "model_rates": {"big-*": 3, "*-2": 2}})
    assert [gate.admitted(20, "a", model) for model in ("big-1", "big-2", "small")] == [3, 2, 5]
    assert gate.admitted(20, "b", "big-1") == 20


def test_all_tenants_can_share_a_models_rate():
    gate = Gate(a={"rate": 3}, all={"model_rates": {"m": 5}})
    assert [gate.admitted(9, *use) for use in (("a", "m"), ("b", "m"), ("b", "other"))] == [3, 2, 9]


def test_changing_one_limit_keeps_the_others_levels_and_the_requests_in_flight():
    gate = Gate(a={"rate": 2}, b={})
    assert (gate.admitted(5, "a"), gate.admitted(5, "b")) == (2, 5)
    gate.set_limits(a={"rate": 2}, b={"max_in_flight": 6})
    assert (gate.admitted(5, "a"), gate.admitted(5, "b")) == (0, 1)


def test_idle_tenants_are_forgotten_before_busy_ones(monkeypatch):
    monkeypatch.setattr(accounts, "MAX_ACCOUNTS", 8)
    gate = Gate(a={"max_in_flight": 1})
    assert gate.admitted(2) == 1
    for number in range(100):
        gate.accounts.of(str(number), "m")
    assert len(gate.accounts.by_use) <= 8 and gate.admitted(1) == 0


_uses = st.tuples(st.text("a/1%", min_size=1, max_size=4), st.integers(1, 12) | st.text("a/1", min_size=1, max_size=3))


@given(st.sets(_uses))
def test_no_two_tenants_sequences_share_an_id(uses):
    ids = {own_sequence_id(*use) for use in uses}
    assert len(ids) == len(uses) and all(isinstance(each, str) or each in TENANTS_SEQUENCE_IDS for each in ids)


@pytest.mark.parametrize("asked", [-1, 1.5, True])
def test_an_id_that_cannot_be_made_a_tenants_own_is_refused(asked):
    with pytest.raises(InferError, match="sequence_id"):
        own_sequence_id("a", asked)
