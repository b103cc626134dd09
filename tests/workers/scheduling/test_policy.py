import heapq
import itertools
import random
from dataclasses import dataclass

import pytest

from inferbus_workers.devices.batch_times import BatchTimes
from inferbus_workers.devices.scheduler import DeviceScheduler, DeviceShare, DeviceUse, Level
from inferbus_workers.scheduling.background import BackgroundPolicy, BackgroundShare
from inferbus_workers.scheduling.batcher import BatchPolicy
from inferbus_workers.scheduling.policy import MAX_CRASHES, ModelTraits, SchedulingPolicy

MS = 1_000_000
SEEDS = range(25)


@dataclass(eq=False)
class Request:
    arrived_ns: int = 0
    rows: int = 1
    shapes: str = "a"
    background: bool = False
    fatal: bool = False  # it kills the process that runs it
    rank: int = 0
    length: int = 0
    may_rerun: bool = True
    crashes: int = 0
    only_with: object = None


@dataclass(eq=False)
class Instance:
    device: DeviceUse


class Clock:
    def __init__(self):
        self.now_ns, self._events, self._numbers = 0, [], itertools.count()

    def at(self, when_ns, action):
        heapq.heappush(self._events, (when_ns, next(self._numbers), action))

    def run(self, until_ns=600_000 * MS):
        while self._events and self._events[0][0] <= until_ns:
            self.now_ns, _, action = heapq.heappop(self._events)
            action()


class Model:
    """The policy with what a worker puts around it. A batch takes 1 ms, and 1 ms more for each row."""

    def __init__(
        self, clock=None, device=None, level=Level.DEFAULT, instances=1, spare=False, max_rows=8, delay_ms=0,
        min_share=0.05, acquire=lambda _: True, **traits,
    ):  # fmt: skip
        self.clock, self.device, self.delay_ns = clock or Clock(), device or DeviceScheduler(True), delay_ms * MS
        times, peers = BatchTimes(), []
        for rows in (1, 8):
            times.observe(rows, (1 + rows) / 1000)
        share = DeviceShare(f"model {id(self)}", (level, 0), times, self.dispatch)
        peers += [DeviceUse(self.device, share, times, peers if spare else ()) for _ in range(instances + spare)]
        for use in peers:
            use.join(0)
        self.idle, self.traits = [Instance(use) for use in peers], ModelTraits(**traits)
        background = BackgroundShare(BackgroundPolicy(0.005, min_share), times)
        self.policy = SchedulingPolicy(
            BatchPolicy(max_rows, max_delay_ns=self.delay_ns), background, self.traits, acquire
        )
        self.running, self.started, self.answered, self.failed = [], [], [], []
        self.after_step = lambda decision: None
        self._timer = None

    def add(self, *requests):
        for request in requests:
            self.policy.queue_of(request).add(request)
        return list(requests)

    def decide(self, now_ms=0):
        decision = self.policy.schedule(self.idle, round(now_ms * MS))
        for batch in decision.batches:
            self.idle.remove(batch.instance)
        return decision

    def next_batches(self, now_ms=0):
        return [batch.requests for batch in self.decide(now_ms).batches]

    def send(self, requests):
        for request in requests:
            self.clock.at(request.arrived_ns, lambda request=request: (self.add(request), self.dispatch()))
        return requests

    def dispatch(self):
        decision = self.decide(self.clock.now_ns / MS)
        self.running += decision.batches
        self.started += decision.batches
        for batch in decision.batches:
            self.clock.at(self.clock.now_ns + length_ns(batch), lambda batch=batch: self._end(batch))
        self._timer = timer = object()
        if decision.wake_at_ns is not None:
            assert decision.wake_at_ns > self.clock.now_ns
            self.clock.at(decision.wake_at_ns, lambda: self._timer is timer and self.dispatch())
        self.after_step(decision)

    def _end(self, batch):
        if not any(each is batch for each in self.running):  # it died with another
            return
        crashed = any(request.fatal for request in batch.requests)
        for ended in list(self.running) if crashed and self.traits.shares_process else [batch]:
            self.running.remove(ended)
            self.idle.append(ended.instance)
            ended.instance.device.leave()
            self.policy.finished(ended, self.clock.now_ns)
            if crashed:
                self.failed += [r for r in ended.requests[::-1] if not self.policy.rerun(r, len(ended.requests), True)]
            else:
                self.answered += ended.requests
        self.dispatch()
        self.device.retry_held()


def length_ns(batch):
    return (1 + sum(request.rows for request in batch.requests)) * MS


def traffic(chance, count=120, fatal=0.0):
    gap_ms, background = chance.choice([0.2, 2, 10]), chance.choice([0, 0.3, 0.9])
    return [
        Request(at, chance.randint(1, 4), chance.choice("aab"), chance.random() < background, chance.random() < fatal)
        for at in itertools.accumulate(int(chance.expovariate(1 / gap_ms) * MS) for _ in range(count))
    ]


def any_model(chance, **given):
    drawn = {"instances": chance.randint(1, 4), "max_rows": chance.choice([0, 4, 16]), "spare": chance.random() < 0.3}
    drawn |= {"delay_ms": chance.choice([0, 0, 5]), "shares_process": chance.random() < 0.5}
    return Model(**drawn | {"spans_devices": chance.random() < 0.3} | given)


def test_a_partial_batch_says_when_it_is_due_and_leaves_then():
    model = Model(delay_ms=5)
    requests = model.add(Request(), Request(2 * MS))
    decision = model.decide(4)
    assert (decision.batches, decision.wake_at_ns, decision.crowded) == ([], 5 * MS, False)
    assert model.next_batches(5) == [requests]


def test_each_idle_instance_gets_a_batch_and_the_rest_is_crowded():
    model = Model(instances=2, max_rows=2)
    requests = model.add(*(Request() for _ in range(5)))
    decision = model.decide()
    assert ([batch.requests for batch in decision.batches], decision.crowded) == ([requests[:2], requests[2:4]], True)


def test_a_live_request_overtakes_background_ones_without_lingering():
    model = Model(delay_ms=100)
    _, live = model.add(Request(background=True), Request())
    assert model.next_batches() == [[live]]


def test_a_background_batch_is_kept_within_its_time():
    model = Model()
    requests = model.add(*(Request(background=True) for _ in range(8)))
    assert model.next_batches() == [requests[:4]]


def test_a_batch_that_the_rate_limiter_refuses_stays_in_the_queue():
    answers = [True, False]
    model = Model(acquire=lambda _: answers.pop())
    requests = model.add(Request())
    assert (model.next_batches(), model.next_batches()) == ([], [requests])


@pytest.mark.parametrize(
    ("waiting", "traits", "overlaps"),
    [(1, {}, False), (2, {}, True), (1, {"eager_batching": True}, True), (2, {"has_queue_rules": True}, False)],
)
def test_only_a_batch_that_gains_nothing_by_waiting_overlaps_the_running_one(waiting, traits, overlaps):
    model = Model(spare=True, max_rows=2, **traits)
    model.add(Request())
    model.decide()
    model.add(*(Request() for _ in range(waiting)))
    assert bool(model.next_batches()) == overlaps


def test_beside_an_urgent_model_a_batch_is_short_and_is_held_for_a_limited_time():
    urgent = Model(level=Level.MAX)
    humble = Model(device=urgent.device, max_rows=16)
    urgent.add(Request())
    urgent.decide()
    requests = humble.add(*(Request(rows=2) for _ in range(8)))
    humble.idle[0].device.share.times.observe(16, 0.1)
    held = humble.decide()
    assert not held.batches
    (batch,) = humble.next_batches(held.wake_at_ns / MS + 0.001)
    assert batch == requests[: len(batch)] and len(batch) < 4


def test_the_requests_of_a_failed_batch_run_again_one_by_one_and_then_fail():
    model, first, second = Model(instances=3), Request(), Request()
    later = model.add(Request())
    assert model.policy.rerun(second, 2, crashed=False) and model.policy.rerun(first, 2, crashed=False)
    assert model.next_batches() == [[first], [second], later]
    assert not model.policy.rerun(first, 1, crashed=False)


@pytest.mark.parametrize("crashed", [False, True])
def test_a_request_that_may_run_only_once_is_never_rerun(crashed):
    model = Model()
    assert not model.policy.rerun(Request(may_rerun=False), 2, crashed)
    assert not model.policy.take_all()


@pytest.mark.parametrize("seed", SEEDS)
def test_every_request_of_models_that_share_a_device_is_answered_once(seed):
    chance, clock = random.Random(seed), Clock()
    device = DeviceScheduler(one_at_a_time=chance.random() < 0.5)
    levels = [Level.MAX, Level.DEFAULT, Level.MIN]
    models = [any_model(chance, clock=clock, device=device, level=chance.choice(levels)) for _ in range(3)]
    sent = [model.send(traffic(chance)) for model in models]
    clock.run()
    for model, requests in zip(models, sent, strict=True):
        assert sorted(map(id, model.answered)) == sorted(map(id, requests))


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_starves_beside_endless_urgent_live_work(seed):
    chance = random.Random(seed)
    urgent = Model(level=Level.MAX, instances=chance.randint(1, 3))
    humble = any_model(chance, clock=urgent.clock, device=urgent.device)
    urgent.after_step = lambda _: len(urgent.policy.live) < 32 and urgent.add(*(Request() for _ in range(32)))
    own = urgent.send([Request(), Request(MS, background=True)])
    others = humble.send(traffic(chance, count=10))
    urgent.clock.run(1000 * MS)
    assert set(own) <= set(urgent.answered) and set(others) == set(humble.answered)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_instance_idles_while_a_request_could_run(seed):
    chance = random.Random(seed)
    model = any_model(chance, spare=False)

    def check(decision):
        if model.idle:
            assert not model.policy.background
            if lingering := [request.arrived_ns for request in model.policy.live]:
                assert model.clock.now_ns < decision.wake_at_ns == min(lingering) + model.delay_ns

    model.after_step = check
    requests = model.send(traffic(chance))
    model.clock.run()
    assert len(model.answered) == len(requests)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_suspect_runs_alone_so_that_only_the_guilty_fail(seed):
    chance = random.Random(seed)
    model = any_model(chance)

    def check(_decision):
        for batch in model.running:
            if any(request.crashes for request in batch.requests):
                assert len(batch.requests) == 1
                assert len(model.running) == 1 or not model.traits.shares_process

    model.after_step = check
    requests = model.send([Request(fatal=True), *traffic(chance, fatal=0.05)])
    model.clock.run()
    assert set(model.failed) == {request for request in requests if request.fatal}
    assert {request.crashes for request in model.failed} == {MAX_CRASHES}
    assert len(model.failed) + len(model.answered) == len(requests)


@pytest.mark.parametrize("seed", SEEDS)
def test_under_endless_live_work_the_background_keeps_to_its_share(seed):
    chance = random.Random(seed)
    share = chance.choice([0, 0.05, 0.2, 0.5])
    model = Model(instances=chance.randint(1, 3), max_rows=chance.choice([4, 16]), min_share=share)

    def refill(_decision=None):
        for queue, background in ((model.policy.live, False), (model.policy.background, True)):
            model.add(*(Request(background=background) for _ in range(64 - len(queue))))

    model.after_step = refill
    refill()
    model.dispatch()
    model.clock.run(2000 * MS)
    background_ns = sum(length_ns(batch) for batch in model.started if batch.requests[0].background)
    assert background_ns / sum(map(length_ns, model.started)) == pytest.approx(share, rel=0.1)
