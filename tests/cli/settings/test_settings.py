import argparse

import pytest

from inferbus.system.cluster_file import Cluster, announced, read_cluster_file
from inferbus.system.errors import SetupError
from inferbus_cli.launch.local_brokers import install_advice
from inferbus_cli.settings.flags import add_flags, as_variables, read_settings
from inferbus_cli.settings.server import ServeSettings


def settings(*arguments, **environment):
    add_flags(parser := argparse.ArgumentParser(), ServeSettings)
    return read_settings(ServeSettings, parser.parse_args(arguments), environment)


def test_the_defaults_are_tritons_ports_on_loopback():
    read = settings("--model-repository=m")
    assert (read.http_address, read.grpc_address) == ("127.0.0.1", "127.0.0.1")
    assert (read.http_port, read.grpc_port, read.metrics_port) == (8000, 8001, 8002)


def test_a_flag_wins_over_its_variable():
    read = settings("--http-port=1", INFERBUS_HTTP_PORT="2", INFERBUS_GRPC_PORT="3", INFERBUS_MODEL_REPOSITORY="a, b")
    assert (read.http_port, read.grpc_port, list(map(str, read.model_repository))) == (1, 3, ["a", "b"])


def test_settings_reach_a_child_unchanged():
    read = settings("--model-store=a,b", "--exit-on-error=FALSE", "--model-control-mode=explicit", "--load-model=x y")
    assert settings(**as_variables(read)) == read


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "--model-repository .* is required"),
        (["--model-repository=m", "--http-port=eighty"], "--http-port .* is 'eighty'"),
        (["--model-repository=m", "--load-model=a"], "--model-control-mode=explicit"),
    ],
)
def test_a_bad_setting_names_its_flag(arguments, words):
    with pytest.raises(SetupError, match=words):
        settings(*arguments)


def test_install_advice_fits_the_system():
    assert "apt-get install nats-server" in install_advice(["nats-server"], ["ubuntu", "debian"])
    assert "dnf install valkey" in install_advice(["redis-server"], ["fedora"])
    assert "nats.io" in install_advice(["nats-server"], ["unheard-of"])


def test_the_cluster_file_is_private_and_counts_only_while_its_cluster_runs():
    with announced(cluster := Cluster("nats://a", "redis://b", "c:1")) as path:
        assert (read_cluster_file(), path.stat().st_mode & 0o777) == (cluster, 0o600)
        left_by_a_kill = path.read_text()
    path.write_text(left_by_a_kill)
    assert read_cluster_file() is None
    path.unlink()
