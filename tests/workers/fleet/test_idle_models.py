"""What a worker does again and again must not grow with the models that nobody calls."""

from collections import Counter
from unittest.mock import AsyncMock, Mock

from inferbus.config.text import parse_config
from inferbus_workers.fleet.idle_policy import BACKLOG_TICKS, QUIET_QUEUES_A_TICK, IdlePolicy
from inferbus_workers.fleet.lazy_version import LazyVersion
from inferbus_workers.fleet.model import Model
from inferbus_workers.fleet.reporter import Reporter
from inferbus_workers.parameters.placement import read_placement


def new_reporter():
    return Reporter(Mock(), {}, Mock(), Mock(), {}, 0, False)


def test_only_the_counts_of_versions_in_use_are_taken():
    reporter = new_reporter()
    used, idle = (Model(name, None, None, reporter.new_statistics).statistics_of(1) for name in ("used", "idle"))
    idle.take = Mock()
    used.count("restarts"), used.count("restarts")
    assert reporter.take_counts() == {("used", 1, "restarts"): 2}
    assert (reporter.take_counts(), idle.take.called) == ({}, False)


def test_a_version_is_reported_for_as_long_as_it_is_busy():
    model = Model("m", None, None, (reporter := new_reporter()).new_statistics)
    model.versions[1] = version = Mock(number=1, waiting=3, busy=True)
    model.statistics_of(1).on_change()
    assert reporter.take_counts() == reporter.take_counts() == {("m", 1, "waiting"): 3}
    version.waiting, version.busy = 0, False
    assert reporter.take_counts() == {}
    version.waiting = 1
    assert reporter.take_counts() == {}  # it is no longer asked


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
        await idle_policy.load_for_backlogs()
    asked = Counter(call.args[0] for call in bus.backlog.call_args_list)
    assert asked.keys() == models.keys() and asked.total() <= ticks * (QUIET_QUEUES_A_TICK + 1)
    assert [name for name, model in models.items() if model.default.begin_waking.called] == ["199"]
