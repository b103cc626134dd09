import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.protocol.messages import TENANT, Request
from inferbus.system.errors import Code
from inferbus_workers.instance.frames import Failure, Respond, Results, Scope
from inferbus_workers.scheduling.tenant_errors import ErrorScreen

SECRET = "card 4111"


def failure(scope=Scope.REQUEST, text=SECRET):
    return Failure(Code.INTERNAL, text, scope)


def request(number, tenant):
    return Request("m", [], None, ("Y",) if tenant else (), "", {TENANT: tenant} if tenant else None, number=number)


class Rig:
    def __init__(self):
        self.timers, self.seen = [], []
        self.screen = ErrorScreen("m", lambda _, callback: self.timers.append(callback))
        self.screen.note_tenant()

    def results(self, tenants, outcome):
        done, _ = self.screen.watch([request(*each) for each in enumerate(tenants)], lambda *_: None)
        done(outcome, False)
        return outcome

    def streams(self, *tenants):
        requests = [request(*each) for each in enumerate(tenants)]
        _, failed = self.screen.watch(requests, lambda *_: None)
        return [self.screen.watch_stream(each, failed, self.seen.append) for each in requests]

    def texts(self):
        while self.timers:
            self.timers.pop(0)()
        return [frame.result.message for frame in self.seen if isinstance(frame.result, Failure)]


@pytest.mark.parametrize(
    ("tenants", "scope", "shown"),
    [("aa", Scope.BATCH, True), (["a", ""], Scope.BATCH, True), ("ab", Scope.BATCH, False), ("ab", Scope.SERVER, True)],
)
def test_a_batchs_exception_is_shown_only_if_the_batch_is_one_tenants(tenants, scope, shown):
    assert (SECRET in Rig().results(tenants, Results([], failure=failure(scope))).failure.message) is shown


def test_an_error_that_the_model_returns_is_shown_unless_another_tenant_gets_one_too():
    results = [[failure()], [failure()], [[]]]
    assert Rig().results("aab", Results(results.copy())).results == results
    results = [[failure()], [failure(text=f"b: {SECRET}")], [[]]]
    [first], [second], [third] = Rig().results("abc", Results(results)).results
    assert (SECRET in first.message + second.message, first.scope, third) == (False, Scope.BATCH, [])


def test_the_errors_within_a_group_count_too():
    [first], [second] = Rig().results("ab", Results([[[], failure()], [failure()]])).results
    assert SECRET not in first.message + second.message


def test_an_exception_after_the_other_tenants_stream_has_ended_is_still_withheld():
    first, second = (rig := Rig()).streams("a", "b")
    first(Respond(0, [], True))
    second(Respond(1, failure(Scope.BATCH), True))
    assert ["other tenants" in text for text in rig.texts()] == [True]


@pytest.mark.parametrize(
    ("tenant", "text", "shown"), [("b", SECRET, 0), ("a", SECRET, 2), ("b", "too long", 1), ("b", f"b: {SECRET}", 0)]
)
def test_like_errors_that_go_to_two_tenants_streams_of_different_batches_are_withheld(tenant, text, shown):
    rig = Rig()
    rig.streams("a")[0](Respond(0, failure(), True))
    rig.streams(tenant)[0](Respond(0, failure(text=text), True))
    assert rig.texts().count(SECRET) == shown


@given(st.lists(st.sampled_from(["response", "error", "exception", "tick"])))
def test_a_streams_responses_keep_their_order_while_errors_are_held(events):
    (respond,) = (rig := Rig()).streams("a")
    results, sent = {"response": [], "error": failure(), "exception": failure(Scope.BATCH)}, []
    for number, event in enumerate(events):
        if event != "tick":
            sent.append(number)
            respond(Respond(number, results[event], False))
        elif rig.timers:
            rig.timers.pop(0)()
    assert set(rig.texts()) <= {SECRET}
    assert [frame.number for frame in rig.seen] == sent
