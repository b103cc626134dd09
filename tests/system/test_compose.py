"""compose.yaml, as Compose itself resolves it. No container is run."""

import json
import re
import shutil
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

import inferbus
from kit.containers import CAN_SYNC, ROOT, Container, Network, tool
from kit.processes import eventually
from kit.server import floats


def resolved(*flags, **variables):
    compose = ("docker-compose", "--file", ROOT / "compose.yaml", "--env-file", "/dev/null")
    return json.loads(tool(*compose, *flags, "config", "--format", "json", **variables).stdout)["services"]


@pytest.fixture(scope="module")
def services():
    return resolved("--profile", "*", SYNC_EACH_WRITE=CAN_SYNC, PRODUCERS="alice,bob", ENCRYPT_AT_REST="true")


def container(network, name, service):
    mounts = {
        each["target"]: each["source"] if each["type"] == "bind" else network.volume(each["source"])
        for each in service["volumes"]
    }
    return Container(network, name, service["command"], service.get("environment", {}), mounts)


def is_healthy(running, service):
    kind, *words = (word.replace("$$", "$") for word in service["healthcheck"]["test"])
    return running.run(*(["sh", "-c"] if kind == "CMD-SHELL" else []), *words).returncode == 0


def settled_status(url):
    """None while the gateway is starting."""
    try:
        return urllib.request.urlopen(url, b"{}").status
    except OSError as error:
        return None if getattr(error, "code", 503) == 503 else error.code


def test_with_no_variable_set_it_serves_the_examples_on_loopback():
    services = resolved()
    assert set(services) == {"setup", "nats", "redis", "gateway", "worker"}
    assert str(ROOT / "examples/models") in [each["source"] for each in services["worker"]["volumes"]]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_publishing_the_gateway_does_not_publish_its_metrics_and_keys_can_be_required():
    gateway = resolved(BIND_ADDRESS="192.0.2.1", REQUIRE_KEYS="true")["gateway"]
    assert [port["target"] for port in gateway["ports"] if port["host_ip"] != "127.0.0.1"] == [8000, 8001]
    assert gateway["environment"]["INFERBUS_REQUIRE_KEYS"] == "true"


def test_nothing_runs_as_root_and_whatever_stays_up_has_a_health_check(services):
    for name, service in services.items():
        assert service["user"].partition(":")[0] not in ("0", "root"), name
        assert "healthcheck" in service or service["restart"] == "no", name


def test_redis_is_not_published_and_workers_can_be_scaled(services):
    for name in ("redis", "worker", "gpu-worker"):
        assert not {"ports", "container_name"} & services[name].keys()


def test_each_volume_that_setup_fills_starts_as_the_users_own(services):
    made = re.search(r"install -d -o inferbus -g inferbus (.*?)\nUSER", (ROOT / "Dockerfile").read_text(), re.DOTALL)
    assert {each["target"] for each in services["setup"]["volumes"]} <= set(made[1].split())


def test_a_worker_sees_no_secret_but_its_own(services):
    assert [each["source"] for each in services["worker"]["volumes"] if "secrets" in each["source"]] == [
        "worker-secrets"
    ]


def test_a_gpu_worker_is_a_worker_with_gpus(services):
    worker, with_gpus = services["worker"], services["gpu-worker"]
    assert {key for key in with_gpus if with_gpus[key] != worker.get(key)} == {"profiles", "build", "deploy"}
    assert with_gpus["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_grafana_reads_a_prometheus_that_scrapes_the_gateway(services):
    def mounted(name, folder):
        (path,) = (each["source"] for each in services[name]["volumes"] if each["target"].startswith(folder))
        return yaml.safe_load(Path(path).read_text())

    def config_of(name):
        return mounted(name, {"prometheus": "/etc/prometheus/prometheus.yml", "grafana": f"{provisioning}/datas"}[name])

    provisioning = "/etc/grafana/provisioning"
    assert mounted("prometheus", f"/etc/prometheus/{config_of('prometheus')['rule_files'][0]}")["groups"]
    assert mounted("grafana", mounted("grafana", f"{provisioning}/dashboards")["providers"][0]["options"]["path"])[
        "panels"
    ]
    assert config_of("prometheus")["scrape_configs"][0]["static_configs"] == [{"targets": ["gateway:8002"]}]
    assert (
        config_of("grafana")["datasources"][0]["url"]
        == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    )


def test_the_services_own_commands_make_a_working_cluster(services, tmp_path):
    network = Network(tmp_path)
    names = ["setup", "nats", "redis", "gateway", "worker", "operator"]
    here = {name: container(network, name, services[name]) for name in names}
    # From another host, as docs/deploying.md says: the worker's passwords, and no repository.
    remote = services["worker"] | {"command": ["inferbus", "worker", "--health-port", "8003"]}
    remote["volumes"] = [each for each in remote["volumes"] if each["source"] == "worker-secrets"]
    remote["environment"] = remote["environment"] | {"INFERBUS_MODEL_CACHE_DIR": str(tmp_path / "cache")}
    here["remote"], services = container(network, "remote", remote), services | {"remote": remote}
    assert (setup := here["setup"].run()).returncode == 0, setup.stderr
    password = (network.volume("secrets") / "producer-bob/nats.password").read_text().strip()
    assert here["setup"].run().returncode == 0  # as at the next start, which must keep that password
    assert not is_healthy(here["redis"], services["redis"]) and not is_healthy(here["worker"], services["worker"])
    with ExitStack() as stack:
        running = {name: stack.enter_context(here[name].start()) for name in ("nats", "redis", "worker", "gateway")}
        running["gateway"].wait_for_log("HTTP +http")
        stack.enter_context(here["remote"].start()).wait_for_log("the worker is ready")
        for name in ("redis", "worker", "remote", "gateway"):
            eventually(lambda name=name: is_healthy(here[name], services[name]))
        assert (ran := here["operator"].run()).returncode == 0 and "scaled_total" in ran.stdout, ran.stderr
        running["worker"].stop()  # which leaves the remote one to answer
        request = {"inputs": [{"name": "values", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}
        url = f"http://127.0.0.1:{here['gateway'].ports[8000]}/v2/models/scaled_total/infer"
        with urllib.request.urlopen(url, json.dumps(request).encode()) as response:
            assert json.load(response)["outputs"][0]["data"] == [30]
        with inferbus.Client(f"nats://producer-bob:{password}@127.0.0.1:{network.ports[4222]}") as client:
            assert client.infer("scaled_total", {"values": floats([1, 2])})["total"].item() == 30

        assert here["operator"].run("inferbus", "keys", "create", "first").returncode == 0
        stack.close()
        assert "Violation" not in running["nats"].log
        shutil.rmtree(network.volume("redis-data"))
        network.volume("redis-data")
        for name in ("nats", "redis", "gateway"):
            stack.enter_context(here[name].start())
        assert eventually(lambda: settled_status(url)) == 401
