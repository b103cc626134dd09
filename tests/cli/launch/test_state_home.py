"""Which folder each `inferbus up` gets. No broker runs."""

import socket
from contextlib import nullcontext

import pydantic
import pytest

from inferbus.bus.nats_users import KEYS_STREAM
from inferbus.system.errors import SetupError
from inferbus_cli.launch.local_brokers import with_ports_chosen
from inferbus_cli.launch.state_home import kept_state
from inferbus_cli.settings.server import UpSettings


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "common", "moved"):
        (tmp_path / name).mkdir()


def running(repositories="a", port=8000, **settings):
    return kept_state(UpSettings(model_repository=repositories.split(), http_port=port, **settings))


def ran(*arguments, keys=False, **settings):
    with running(*arguments, **settings) as data:
        if keys:
            (data.path / "jetstream/jetstream/inferbus/streams" / KEYS_STREAM).mkdir(parents=True)
        return data


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (("a", 8000), ("./a/", 8000), True),
        (("a", 0), ("a", 0), True),
        (("a", 8000), ("a", 9000), True),
        (("a b", 8000), ("b a", 9000), True),
        (("a", 8000), ("a b", 8000), True),
        (("a b", 8000), ("b", 8000), True),
        (("s3://bucket/a", 8000), ("s3://bucket/a/", 9000), True),
        (("", 8000), ("", 8000), True),
        (("a", 8000), ("b", 8000), False),
        (("a", 8000), ("other/a", 8000), False),
        (("a", 8000), ("a b", 9000), False),
        (("common a", 8000), ("common b", 8000), False),
        (("a", 8000), ("", 8000), False),
        (("", 8000), ("a", 8000), False),
        (("", 8000), ("", 9000), False),
    ],
)
def test_a_cluster_is_known_by_its_repositories_and_its_port(first, second, is_same):
    assert (ran(*first).path == ran(*second).path) == is_same


def test_a_link_to_a_repository_may_be_followed_or_pointed_at_the_next_release(tmp_path):
    (link := tmp_path / "current").symlink_to("release-1")
    folders = {ran("release-1").path, ran("current").path}
    link.unlink()
    link.symlink_to("release-2")
    assert folders == {ran("current").path}


def test_clusters_that_ran_together_on_one_repository_each_keep_their_own():
    with running("a", 8000) as one, running("a", 9000) as two:
        assert one.path != two.path
    assert (ran("a", 9000).path, ran("a", 8000).path) == (two.path, one.path)
    assert ran("a", 7000).path not in (one.path, two.path)


def test_clusters_on_free_ports_run_together():
    with running("a", 0) as one, running("a", 0) as two:
        assert one.path != two.path


@pytest.mark.parametrize("port", [8000, 9000])
def test_a_cluster_that_is_running_is_not_started_again_without_its_state(port):
    ran("a", 8000)
    with running("a", 9000), pytest.raises(SetupError, match=r"another `inferbus up`.*--data-dir.*--ephemeral"):
        ran("a", port)


@pytest.mark.parametrize("keys", [False, True])
@pytest.mark.parametrize("folder", ["", "own"])
@pytest.mark.parametrize(
    ("later", "may_replace"), [(("moved", 8000), True), (("a b", 9000), True), (("b", 9000), False)]
)
def test_a_new_cluster_is_closed_if_it_may_replace_one_that_had_keys(keys, folder, later, may_replace):
    ran("a", 8000, keys=keys, data_dir=folder)
    assert ran(*later).record.must_enable_keys == (keys and may_replace)


def test_a_forgotten_or_mistyped_data_dir_opens_nothing():
    own = ran(keys=True, data_dir="own")
    for later in (ran(), ran(data_dir="onw")):
        assert later.path != own.path and later.record.must_enable_keys


def test_a_start_with_a_mistyped_repository_does_not_clear_the_way_for_an_open_cluster():
    ran("a", keys=True)
    ran("mvoed")
    assert ran("moved").record.must_enable_keys


def test_a_cluster_beside_a_running_one_is_not_closed_by_it():
    ran("a", 8000, keys=True)
    with running("a", 8000):
        assert not ran("a", 9000).record.must_enable_keys


def test_a_keys_file_counts_as_having_had_keys():
    assert not ran(require_keys=True).record.must_enable_keys
    ran(keys_file="keys.json")
    assert ran().record.must_enable_keys


def test_a_moved_repository_gets_its_state_back_by_naming_it_once():
    old = ran("a")
    assert ran("moved").path != old.path
    ran("moved", data_dir=str(old.path))
    assert ran("moved").path == old.path


def test_a_state_folder_that_cannot_be_written_stops_only_a_cluster_that_needs_it(tmp_path):
    (tmp_path / "state").write_text("")  # as permissions would not bind root
    with pytest.raises(SetupError, match=r"cannot use the state folder.*--data-dir.*--ephemeral"):
        ran()
    assert ran(data_dir="own").path == tmp_path / "own"


def test_a_damaged_record_is_not_taken_for_a_new_cluster():
    (ran().path / "inferbus-cluster.json").write_text("{")
    with pytest.raises(SetupError, match="damaged"):
        ran()


def test_a_throwaway_cluster_has_no_data_dir():
    with pytest.raises(pydantic.ValidationError, match="not both"):
        UpSettings(ephemeral=True, data_dir="data")


def test_the_brokers_keep_their_ports_unless_one_is_taken(caplog):
    def ports():
        with running() as data:
            chosen = with_ports_chosen(UpSettings(), data)
        return chosen.nats_port, chosen.redis_port

    nats, redis = ports()
    assert ports() == (nats, redis) and not caplog.text
    with socket.create_server(("127.0.0.1", nats)):
        moved = ports()
    assert moved[0] != nats and moved[1] == redis and "restart added workers" in caplog.text


@pytest.mark.parametrize("reason", [None, "repository", "bucket", "keys", "messages", "producer", "running", "given"])
def test_a_cluster_is_cleared_away_only_if_its_repository_is_gone_and_it_has_stored_nothing(reason):
    repository = {"repository": "a", "bucket": "s3://bucket/a"}.get(reason, "gone")
    old = ran(repository, keys=reason == "keys", data_dir="own" * (reason == "given"))
    (blocks := old.path / "jetstream/jetstream/inferbus/streams/some/msgs").mkdir(parents=True)
    (blocks / "1.blk").write_bytes(b"x" * (reason == "messages"))
    if reason == "producer":
        (old.path / "producer-red").mkdir()
    with running(repository) if reason == "running" else nullcontext():
        ran("b", 9000)
    assert old.path.exists() == bool(reason)
