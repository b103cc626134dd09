"""What a worker does again and again must not grow with the models that nobody calls."""

from collections import Counter
from unittest.mock import AsyncMock, Mock

from inferbus.config.text import parse_config
from inferbus_workers.fleet.idle_policy import BACKLOG_TICKS, QUIET_QUEUES_A_TICK, IdlePolicy
from inferbus_workers.fleet.lazy_version import LazyVersion
from inferbus_workers.fleet.model import Model
from inferbus_workers.fleet.tally import Tally
from inferbus_workers.parameters.placement import read_placement


def test_only_the_counts_of_versions_in_use_are_taken():
    tally = Tally(False, on_news := Mock())
    used, idle = (tally.statistics_of(Model(name, None), 1) for name in ("used", "idle"))
    idle.take = Mock()
    used.count("restarts"), used.count("restarts")
    assert tally.take() == {("used", 1, "restarts"): 2}
    assert (tally.take(), on_news.call_count, idle.take.called) == ({}, 1, False)


def test_a_version_is_reported_for_as_long_as_it_is_busy():
    tally, model = Tally(False, on_news := Mock()), Model("m", None)
    model.versions[1] = version = Mock(number=1, waiting=3, busy=True)
    tally.statistics_of(model, 1).on_change()
    assert tally.take() == tally.take() == {("m", 1, "waiting"): 3}
    version.waiting, version.busy = 0, False
    assert tally.take() == {} and on_news.call_count == 3


async def test_quiet_queues_are_asked_in_turns_and_one_that_stays_full_gets_help():
    def standing_by(name):
        config = parse_config(f'name: "{name}"', "c")
        version = LazyVersion(1, config, {}, Mock(), read_placement(config), AsyncMock(), Mock())
        version.stands_by, version.begin_waking = True, Mock()
        model = Mock(serving=True, default=version, versions={1: version})
        model.name = name
        return model

    models = {str(number): standing_by(str(number)) for number in range(200)}
    bus = Mock(backlog=AsyncMock(side_effect=lambda name: int(name == "199")))
    idle_policy, ticks = IdlePolicy(models, bus, Mock(), 0), 200 // QUIET_QUEUES_A_TICK + BACKLOG_TICKS - 1
    for _ in range(ticks):
        await idle_policy.help_out()
    asked = Counter(call.args[0] for call in bus.backlog.call_args_list)
    assert asked.keys() == models.keys() and asked.total() <= ticks * (QUIET_QUEUES_A_TICK + 1)
    assert [name for name, model in models.items() if model.default.begin_waking.called] == ["199"]
