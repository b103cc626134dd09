"""A real Prometheus scrapes a cluster, and is asked all that the dashboard and the alerts ask."""

import json
import re
import shutil
import urllib.parse

import pytest
import yaml

from kit.containers import ROOT, tool
from kit.processes import Process, eventually, free_port, inferbus
from kit.repository import BATCHED, add_python, watched
from kit.server import json_request, serving

MONITORING = ROOT / "deploy/monitoring"
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]
RULES = [rule for group in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"] for rule in group["rules"]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("monitoring") / "models"
    add_python(repository, "model", config=BATCHED + watched(20), versions=[1, 2])
    add_python(repository, "fragile")
    with serving("up", repository) as server:
        trial = {"percent": 100, "shadow": True, "max_slowdown": 0}
        shadow = {"action": "start", "version": 2, "stable": 1, "trial": trial}
        assert server.post("/v2/repository/models/model/rollout", shadow).status == 200
        key = inferbus("keys", "create", "team", "--rate=1000", INFERBUS_CLUSTER_FILE=str(server.cluster_file)).stdout
        eventually(lambda: server.get("/v2").status == 401)
        headers = {"Authorization": f"Bearer {key.strip()}"}
        server.call = lambda model, x=1, **orders: server.post(
            f"/v2/models/{model}/infer", json_request(x, parameters=orders), headers
        )
        yield server


@pytest.fixture(scope="module")
def query(server, tmp_path_factory):
    tool("promtool", "check", "config", MONITORING / "prometheus.yml")
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    shutil.copy(MONITORING / "alerts.yml", folder)
    config = (MONITORING / "prometheus.yml").read_text().replace("gateway:8002", server.metrics).replace("5s", "500ms")
    (folder / "prometheus.yml").write_text(config)
    flags = [
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}",
        f"--web.listen-address={address}",
    ]

    def query(text):
        text = text.replace("$model", ".+").replace("$__rate_interval", "1m")
        answer = server.send("GET", f"/api/v1/query?query={urllib.parse.quote(text)}", address=address).json
        return [float(each["value"][1]) for each in answer["data"]["result"] if each["value"][1] != "NaN"]

    with Process([shutil.which("prometheus"), *flags], folder / "prometheus.log") as prometheus:
        prometheus.wait_for_log("Server is ready to receive")
        yield query


def test_every_panel_has_data(server, query):
    def unanswered():
        assert server.call("model").status == 200
        return [text for text in QUERIES if "nv_gpu" not in text and not query(text)]

    eventually(lambda: not unanswered())
    assert len(QUERIES) > 15 and not any(query(text) for text in QUERIES if "nv_gpu" in text)


def test_the_alerts_read_what_is_exported_and_fire_for_a_model_that_keeps_dying(server, query):
    names = {name for rule in RULES for name in re.findall(r"\b(?:inferbus|nv_inference)_\w+", rule["expr"])}
    eventually(lambda: all(map(query, names)))
    assert [rule["alert"] for rule in RULES if query(rule["expr"])] == []
    for _ in range(3):
        assert server.call("fragile", do="exit").status >= 500
    expected = ["InferbusRequestsFailing", "InferbusInstancesRestarting"]
    eventually(lambda: [rule["alert"] for rule in RULES if query(rule["expr"])] == expected)
    drift = next(rule["expr"] for rule in RULES if rule["alert"] == "InferbusDrift")
    eventually(lambda: server.call("model", x=50).status == 200 and query(drift))


def test_histograms_count_each_answer_in_its_bounds(server):
    assert server.call("model").status == 200
    answers = eventually(lambda: server.metric("nv_inference_request_success", model="model"))
    stages = "inferbus_stage_duration_seconds"
    for stage in ("request", "queue", "compute_infer"):
        eventually(
            lambda stage=stage: server.metric(f"{stages}_bucket", model="model", stage=stage, le="65.536") >= answers
        )
    assert server.metric(f"{stages}_bucket", model="model", stage="request", le="0.000125") < answers
    assert server.metric("inferbus_batch_rows_bucket", model="model", le="1") >= answers
