"""Health, metadata, the index, statistics and metrics."""

import time

import pytest

from kit.processes import eventually
from kit.repository import BATCHED, add_model, add_python
from kit.server import floats, json_request, serving

ODD_NAME = 'a b.*>"é'


@pytest.fixture(scope="module")
def server(command, tmp_path_factory):
    repository = tmp_path_factory.mktemp(command) / "models"
    for name in ("echo", "counted", ODD_NAME):
        add_python(repository, name, config=BATCHED + "dynamic_batching {}")
    add_python(repository, "queued")
    add_model(repository, "broken", BATCHED, {"model.py": "\nimport no_such_module\n"})
    with serving(command, repository, "--exit-on-error=false") as running:
        yield running


def test_health_tells_which_models_are_ready(server, protocol):
    with server.client(protocol) as client:
        assert (client.is_server_live(), client.is_server_ready()) == (True, False)
        assert [client.is_model_ready(name) for name in ("echo", "broken", "absent")] == [True, False, False]


def test_both_protocols_describe_a_model_alike(server):
    with server.client("http") as http, server.client("grpc") as grpc:
        described, typed = http.get_model_metadata("echo"), grpc.get_model_metadata("echo")
        assert described["inputs"] == [{"name": "X", "datatype": "FP32", "shape": [-1, -1]}]
        assert (list(typed.inputs[0].shape), list(typed.versions)) == ([-1, -1], described["versions"])
        assert http.get_model_config("echo")["dynamic_batching"]["preferred_batch_size"] == [8]
        assert list(grpc.get_model_config("echo").config.dynamic_batching.preferred_batch_size) == [8]
        assert http.get_server_metadata()["extensions"] == list(grpc.get_server_metadata().extensions)


def test_the_index_gives_the_file_line_and_cause_of_a_failed_load(server):
    rows = {row["name"]: row for row in server.post("/v2/repository/index").json}
    assert (rows["echo"]["state"], rows["broken"]["state"]) == ("READY", "UNAVAILABLE")
    assert "broken/1/model.py:2: ModuleNotFoundError: No module named 'no_such_module'" in rows["broken"]["reason"]


def test_an_odd_name_stays_text(server, protocol):
    assert server.infer(ODD_NAME, {"X": floats([4])}, protocol)["Y"].item() == 4
    eventually(lambda: server.metric("nv_inference_request_success", model=ODD_NAME))


def test_statistics_and_metrics_count_requests_rows_and_failures(server):
    assert server.metric("nv_inference_count", model="counted", version="1") == 0
    server.infer("counted", {"X": floats([1], [2], [3])})
    server.infer("counted", {"X": floats([1])})
    server.post("/v2/models/counted/infer", json_request(1, parameters={"do": "refuse"}))
    eventually(lambda: server.statistics("counted")["inference_stats"]["fail"]["count"])
    counted = server.statistics("counted")
    assert (counted["inference_stats"]["success"]["count"], counted["inference_count"]) == (2, 4)
    assert [batches["batch_size"] for batches in counted["batch_stats"]] == [1, 3]
    names = ("request_success", "count", "exec_count", "request_failure")
    assert [server.metric(f"nv_inference_{name}", model="counted") for name in names] == [2, 4, 2, 1]


def test_pending_counts_what_waits_and_not_what_runs(server, threads, gate):
    threads.submit(server.infer, "echo", {"X": floats([1])}, parameters=gate.parameters)
    gate.wait_until("entered")
    for _ in range(3):
        threads.submit(server.infer, "echo", {"X": floats([1])})
    eventually(lambda: server.metric("nv_inference_pending_request_count", model="echo") == 3)
    gate.open()
    eventually(lambda: server.metric("nv_inference_pending_request_count", model="echo") == 0)


def test_queue_time_covers_the_wait_before_a_worker_takes_the_request(server, threads, gate):
    threads.submit(server.infer, "queued", {"X": floats([1])}, parameters=gate.parameters)
    gate.wait_until("entered")
    for _ in range(12):  # far more than a worker holds of a model that does not batch
        threads.submit(server.infer, "queued", {"X": floats([1])})
    eventually(lambda: server.metric("nv_inference_pending_request_count", model="queued") == 12)
    time.sleep(0.5)
    gate.open()
    eventually(lambda: server.statistics("queued")["inference_stats"]["success"]["count"] == 13)
    times = server.statistics("queued")["inference_stats"]
    assert times["success"]["ns"] > times["queue"]["ns"] > 12 * 0.5e9
    assert server.metric("nv_inference_queue_duration_us", model="queued") == times["queue"]["ns"] // 1000
