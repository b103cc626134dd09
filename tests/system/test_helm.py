"""The Helm chart, as Helm renders it. No Kubernetes is run."""

import argparse
import base64
import json
import re
import urllib.request
from contextlib import ExitStack, suppress

import pytest
import yaml

from inferbus_cli.settings.flags import add_flags, read_settings
from inferbus_cli.settings.server import GatewaySettings, WorkerSettings
from kit.containers import CAN_SYNC, ROOT, Container, Network, tool
from kit.processes import eventually

CHART = ROOT / "deploy/helm/inferbus"
TO_ZERO = ("autoscaling.mode=keda", "autoscaling.minWorkers=0", "autoscaling.prometheusUrl=http://prometheus:9090")
EVERYTHING = (
    *TO_ZERO,
    *("repository.urls={s3://bucket/a,s3://bucket/b}", "repository.credentialsSecret=aws", "image.pullSecrets={pull}"),
    *("gateway.tlsSecret=tls", "gateway.mutualTls=true", "metrics.serviceMonitor=true", "brokerFilesSecret=files"),
    *("worker.labels.gpu=a100", "worker.labels.zone=1", "worker.modelMemory=12GiB", "worker.nodeSelector.pool=gpu"),
    *("gateway.requireKeys=true", "nats.urlSecret=own-nats", "redis.urlSecret=own-redis"),
)


def helm(action, *values, check=True):
    return tool("helm", *action.split(), CHART, *(f"--set={value}" for value in values), check=check)


def rendered(*values):
    documents = filter(None, yaml.safe_load_all(helm("template prod --namespace ml", *values).stdout))
    return {(each["kind"], each["metadata"]["name"].removeprefix("prod-inferbus-")): each for each in documents}


def pods_of(release):
    kinds = ("Deployment", "StatefulSet")
    return {name: each["spec"]["template"] for (kind, name), each in release.items() if kind in kinds}


def settings_of(release, name, kind):
    add_flags(parser := argparse.ArgumentParser(), kind)
    (container,) = pods_of(release)[name]["spec"]["containers"]
    variables = {each["name"]: each.get("value", "") for each in container["env"]}
    return read_settings(kind, parser.parse_args(container["args"]), variables)


@pytest.mark.parametrize("values", [(), EVERYTHING, ("autoscaling.mode=hpa",)], ids=["defaults", "everything", "hpa"])
def test_it_lints_and_its_parts_fit_together(values):
    helm("lint --strict", *values)
    pods = pods_of(release := rendered(*values))
    for (kind, name), each in release.items():
        if kind == "Service":
            (pod,) = (pod for pod in pods.values() if pod["metadata"]["labels"] == each["spec"]["selector"])
            ports = {port["name"] for port in pod["spec"]["containers"][0]["ports"]}
            assert {port["targetPort"] for port in each["spec"]["ports"]} <= ports, name
    for name, pod in pods.items():
        (container,) = pod["spec"]["containers"]
        volumes = {"store", *(volume["name"] for volume in pod["spec"].get("volumes", []))}
        assert {mount["name"] for mount in container["volumeMounts"]} <= volumes, name
        assert pod["spec"]["securityContext"]["runAsNonRoot"] and container["resources"]["requests"], name
        assert {"livenessProbe", "readinessProbe"} <= container.keys(), name


def test_values_become_flags_that_the_servers_take():
    release = rendered(*EVERYTHING)
    gateway, worker = settings_of(release, "gateway", GatewaySettings), settings_of(release, "worker", WorkerSettings)
    assert gateway.min_workers == 0 and gateway.tls_files("grpc") == ("/tls/tls.crt", "/tls/tls.key", "/tls/ca.crt")
    assert gateway.require_keys
    assert list(map(str, worker.model_repository)) == ["s3://bucket/a", "s3://bucket/b"]
    assert "a100" in str(worker.labels) and worker.model_memory
    assert pods_of(release)["worker"]["spec"]["containers"][0]["envFrom"] == [{"secretRef": {"name": "aws"}}]
    assert set(pods_of(release)) == {"gateway", "worker"} and ("Secret", "secrets") not in release


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (["autoscaling.mode=hpa", "autoscaling.minWorkers=0"], "cannot scale to zero"),
        (["autoscaling.mode=keda"], "needs autoscaling.prometheusUrl"),
        (["gateway.mutualTls=true"], "needs gateway.tlsSecret"),
        (["worker.replica=2"], "replica"),
        (["nats.producers={a.b}"], "producers"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, words):
    assert words in helm("template prod", *values, check=False).stderr


def container(network, release, pod, spec):
    secrets = {key: base64.b64decode(value).decode() for key, value in release["Secret", "secrets"]["data"].items()}
    variables = {}

    def expanded(text):
        return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)

    for each in spec.get("env", []):
        value = expanded(each["value"]) if "value" in each else secrets[each["valueFrom"]["secretKeyRef"]["key"]]
        variables[each["name"]] = value
    sources = {mount["name"]: network.volume(f"{pod}-{mount['name']}") for mount in spec["volumeMounts"]}
    for volume in pods_of(release)[pod]["spec"].get("volumes", []):
        for item in volume.get("secret", {}).get("items", []) if volume["name"] in sources else []:
            (path := sources[volume["name"]] / item["path"]).parent.mkdir(exist_ok=True)
            path.write_text(secrets[item["key"]])
    sources["models"] = ROOT / "examples/models"
    mounts = {mount["mountPath"]: sources[mount["name"]] for mount in spec["volumeMounts"]}
    return Container(
        network, spec["name"], list(map(expanded, spec["command"] + spec.get("args", []))), variables, mounts
    )


def fetch(running, port, path, body=None):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{running.ports[port]}{path}", body) as response:
        return response.read().decode()
    return None


def test_the_pods_own_commands_make_a_cluster_that_scales_from_zero(tmp_path, threads):
    choices = ("repository.existingClaim=models", "nats.encryptAtRest=true", "nats.producers={alice}")
    release, network = rendered(*TO_ZERO, *choices, f"nats.syncEachWrite={CAN_SYNC}"), Network(tmp_path)
    specs = {name: pod["spec"]["containers"][0] for name, pod in pods_of(release).items()}
    here = {name: container(network, release, name, spec) for name, spec in specs.items()}

    def passes(name, probe):
        asked = specs[name][probe]["httpGet"]
        (port,) = (each["containerPort"] for each in specs[name]["ports"] if each["name"] == asked["port"])
        return fetch(here[name], port, asked["path"]) is not None

    def gauge(query):
        name = re.search(r"(\w+)\{", query)[1]
        values = re.findall(
            rf'^{name}\{{model="scale"\}} (\S+)', fetch(here["gateway"], 8002, "/metrics") or "", re.MULTILINE
        )
        return float(values[0]) if values else None

    setup = container(network, release, "nats", pods_of(release)["nats"]["spec"]["initContainers"][0])
    before = sorted(network.volume("nats-secrets").rglob("*"))
    assert (ran := setup.run()).returncode == 0, ran.stderr
    assert sorted(network.volume("nats-secrets").rglob("*")) == before  # that volume is read-only
    assert "replicas" not in release["Deployment", "worker"]["spec"]
    job_rows, depth = (each["metadata"]["query"] for each in release["ScaledObject", "worker"]["spec"]["triggers"])
    assert 'namespace="ml",service="prod-inferbus-metrics"' in depth
    with ExitStack() as stack:
        with here["worker"].start():
            eventually(lambda: passes("worker", "livenessProbe"))
            assert not passes("worker", "readinessProbe")  # there is no NATS yet
            nats, *_ = (stack.enter_context(here[name].start()) for name in ("nats", "redis", "gateway"))
            eventually(lambda: passes("worker", "readinessProbe") and gauge(depth) == 0)
        nats.stop()  # so that the gateway has to make the queues again
        eventually(lambda: not passes("gateway", "readinessProbe"))
        nats = stack.enter_context(here["nats"].start())
        eventually(lambda: passes("gateway", "livenessProbe") and passes("gateway", "readinessProbe"))
        request = {"inputs": [{"name": "values", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}
        answer = threads.submit(fetch, here["gateway"], 8000, "/v2/models/scale/infer", json.dumps(request).encode())
        eventually(lambda: gauge(depth) == 1)
        assert gauge(job_rows) == 0
        with here["worker"].start():
            assert json.loads(answer.result())["outputs"][0]["data"] == [10, 20]
        assert "Violation" not in nats.log
