import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass

import pytest

from inferbus_workers.devices.batch_times import BatchTimes
from inferbus_workers.devices.scheduler import (
    IN_USE_S,
    PATIENCE_IN_BATCHES,
    DeviceScheduler,
    DeviceShare,
    DeviceUse,
    Level,
    quickest_first,
)


@dataclass
class Instance:
    occupies: bool = False
    background: bool = False
    live_at: float = 0


def share(scheduler, model, level=Level.DEFAULT, target_s=0, fixed_s=0.005, row_s=0.008, retry=lambda: None):
    times = BatchTimes()
    for rows in (1, 32):
        times.observe(rows, fixed_s + row_s * rows)
    scheduler.add(made := DeviceShare(model, (level, target_s), times, retry, instances=[Instance()]))
    return made


def test_equals_are_neither_held_nor_sized():
    scheduler = DeviceScheduler(one_at_a_time=True)
    one, other = share(scheduler, "one"), share(scheduler, "other")
    other.instances[0].occupies = True
    assert (scheduler.ranked, scheduler.most_rows(one, False, 32, 0), scheduler.ask(one, False, 32, 0)) == (
        False,
        32,
        0,
    )


def test_batches_are_sized_to_the_tightest_target_until_its_model_has_long_been_unused():
    scheduler = DeviceScheduler(one_at_a_time=True)
    heavy, loose = share(scheduler, "heavy"), share(scheduler, "loose", Level.TARGETED, 0.1)
    assert scheduler.most_rows(heavy, False, 32, 0) == 10
    light = share(scheduler, "light", Level.TARGETED, 0.04)
    light.observe(1, 0.003)
    light.observe(1, 0.030)  # it waited for the device
    assert [scheduler.most_rows(each, False, 32, 0) for each in (heavy, loose, light)] == [3, 3, 32]
    assert scheduler.most_rows(heavy, False, 32, IN_USE_S) == 32


def test_a_batch_waits_for_a_more_urgent_one_but_not_for_ever():
    scheduler = DeviceScheduler(one_at_a_time=False)
    heavy, light = share(scheduler, "heavy"), share(scheduler, "light", Level.MAX)
    light.instances[0].occupies = True
    assert scheduler.ask(heavy, False, 1, 1) == pytest.approx(PATIENCE_IN_BATCHES * 0.013)
    assert scheduler.ask(heavy, False, 1, 1.05) > 0
    assert scheduler.ask(heavy, False, 1, 1.06) == 0
    heavy.instances[0].occupies = True
    assert scheduler.ask(light, False, 32, 2) == 0


def test_a_batch_too_short_to_matter_is_not_held():
    scheduler = DeviceScheduler(one_at_a_time=True)
    share(scheduler, "light", Level.MAX).instances[0].occupies = True
    assert scheduler.ask(share(scheduler, "tokenizer", fixed_s=0.0002, row_s=0.0001), False, 1, 0) == 0


def test_background_batches_rank_below_every_other_models_live_ones():
    scheduler = DeviceScheduler(one_at_a_time=False)
    bulk, humble = share(scheduler, "bulk", Level.MAX), share(scheduler, "humble", Level.MIN)
    humble.instances[0].occupies = True
    assert (scheduler.most_rows(bulk, True, 32, 0), scheduler.most_rows(bulk, False, 32, 0)) == (2, 32)
    assert scheduler.ask(bulk, True, 2, 0) > 0
    humble.instances[0].background = True
    assert scheduler.ask(bulk, True, 2, 0) == 0


@pytest.mark.parametrize("one_at_a_time", [True, False])
def test_lesser_models_alternate_on_a_gpu_and_run_side_by_side_on_cores(one_at_a_time):
    scheduler = DeviceScheduler(one_at_a_time)
    share(scheduler, "light", Level.MAX)
    first, second = share(scheduler, "first"), share(scheduler, "second")
    first.instances[0].occupies = True
    assert bool(scheduler.ask(second, False, 1, 0)) == one_at_a_time
    first.instances[0].occupies = False
    assert bool(scheduler.ask(first, False, 1, 0.01)) == one_at_a_time
    scheduler.retry_held()  # whose requests have gone, so that neither asks again
    assert not scheduler.held


def serving(count, batch_s):
    scheduler, share = DeviceScheduler(True), DeviceShare("m", (Level.DEFAULT, 0), BatchTimes(), list)
    uses = [DeviceUse(scheduler, share, BatchTimes()) for _ in range(count)]
    for use in uses:
        use.join(0)
    for _ in range(20):
        share.times.observe(1, batch_s)
    return uses


@pytest.mark.parametrize(("slow_s", "expected"), [(0.5, "ffs"), (0.015, "fsf")])
def test_of_unequal_gpus_the_one_that_would_finish_first_is_used_first(slow_s, expected):
    slow, fast = serving(1, slow_s), serving(2, 0.01)
    assert "".join("f" if use in fast else "s" for use in quickest_first(slow + fast)) == expected


def test_nothing_is_learnt_from_warm_up_or_from_a_batch_that_waited_for_an_instance():
    times, peers = BatchTimes(), []
    share = DeviceShare("m", (Level.DEFAULT, 0), times, list)
    peers += [DeviceUse(DeviceScheduler(True), share, times, peers) for _ in range(2)]
    peers[0].start(1, False, 0)
    peers[0].succeeded(9)
    peers[0].leave()
    for use, seconds in zip(peers, (0.01, 0.02), strict=True):
        use.join(0)
        use.start(1, False, 0)
        use.succeeded(seconds)
    assert (times.batches, times.seconds_for(1)) == (1, 0.01)


class Simulation:
    """A device that runs one batch at a time, in the order of their arrival."""

    def __init__(self, enabled):
        self.scheduler, self.now, self.free_at = DeviceScheduler(True, enabled), 0, 0
        self.events, self.numbers = [], itertools.count()

    def at(self, when, action):
        heapq.heappush(self.events, (when, next(self.numbers), action))

    def run(self, seconds):
        while self.events and self.now < seconds:
            self.now, _, action = heapq.heappop(self.events)
            action()


class Model:
    def __init__(self, world, name, rank, fixed_s, row_s, most):
        self.world, self.length_s, self.most = world, lambda rows: fixed_s + row_s * rows, most
        self.share = DeviceShare(name, rank, BatchTimes(), self.dispatch, instances=[Instance()])
        self.waiting, self.latencies = deque(), []
        world.scheduler.add(self.share)

    def arrive(self):
        self.waiting.append(self.world.now)
        self.dispatch()

    def dispatch(self):
        world, (instance,), began = self.world, self.share.instances, self.world.now
        if instance.occupies or not self.waiting:
            return
        rows = world.scheduler.most_rows(self.share, False, min(self.most, len(self.waiting)), began)
        if wait_s := world.scheduler.ask(self.share, False, rows, began):
            world.at(began + wait_s + 1e-9, self.dispatch)
            return
        instance.occupies, instance.live_at = True, began
        world.free_at = max(world.free_at, began) + self.length_s(rows)
        batch = [self.waiting.popleft() for _ in range(rows)]
        world.at(world.free_at, lambda: self.finish(batch, began))

    def finish(self, batch, began):
        self.share.instances[0].occupies = False
        for observe in (self.share.times.observe, self.share.observe):
            observe(len(batch), self.world.now - began)
        self.latencies += [self.world.now - arrived for arrived in batch]
        self.dispatch()
        self.world.scheduler.retry_held()


def simulate(seed, enabled=True, heavies=1, rate=50, seconds=20):
    world, chance, due = Simulation(enabled), random.Random(seed), 0
    light = Model(world, "light", (Level.TARGETED, 0.04), 0.003, 0, 1)
    others = [Model(world, f"heavy {n}", (Level.DEFAULT, 0), 0.005, 0.008, 32) for n in range(heavies)]
    for heavy in others:
        heavy.waiting.extend([0] * 200 * seconds)
        heavy.dispatch()
    while (due := due + chance.expovariate(rate)) < seconds:
        world.at(due, light.arrive)
    world.run(seconds)
    p99_s = sorted(light.latencies)[math.floor(0.99 * len(light.latencies))]
    return p99_s, [len(heavy.latencies) / seconds / (32 / 0.261) for heavy in others]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("heavies", [1, 3])
def test_a_light_model_meets_its_target_and_the_heavy_ones_share_most_of_the_rest(seed, heavies):
    p99_s, shares = simulate(seed, heavies=heavies)
    assert p99_s <= 0.04 and sum(shares) >= 0.65 and min(shares) >= 0.9 * max(shares)


def test_without_sharing_the_light_model_waits_out_whole_batches():
    assert simulate(0, enabled=False)[0] > 0.25


def test_an_urgent_model_that_saturates_the_device_does_not_starve_the_others():
    assert simulate(0, rate=500, seconds=5)[1][0] > 0.1
