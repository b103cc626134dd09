"""Jobs, through the client, HTTP and the command, on one cluster."""

import json
import re

import numpy as np
import pytest

from inferbus import AsyncClient, Client, Code, InferError
from inferbus.jobs.queue import PartClaimer
from inferbus.jobs.storage import JobStorage
from inferbus.jobs.store import JobStore
from inferbus_cli.settings.brokers import NatsSettings
from inferbus_workers.jobs.claimed_part import ClaimedPart
from inferbus_workers.jobs.consumer import MAX_TRIES
from kit.links import connected_link
from kit.processes import eventually, inferbus
from kit.repository import BATCHED, X_TO_Y, add_ensemble, add_model, add_python, parameter, step, tensor
from kit.server import serving

BATCHING = BATCHED + "dynamic_batching {}\n"
PICKY = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        if any((x == 13).any() for x in inputs):
            raise ValueError("unlucky")
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)]) for x in inputs]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (repository := tmp_path_factory.mktemp("jobs") / "models").mkdir()
    add_python(repository, "double", config=BATCHING + parameter("factor", 2))
    add_python(repository, "late.comer", config=X_TO_Y)
    add_python(repository, "later")
    add_python(repository, "latest")
    add_python(repository, "scale", config=BATCHED + parameter("factor", 10))
    add_model(repository, "picky", f'backend: "python"\n{BATCHING}', {"model.py": PICKY})
    add_model(
        repository,
        "text",
        'backend: "python"\n' + tensor("input", "X", "BYTES") + tensor("output", "Y", "BYTES"),
        {"model.py": PICKY},
    )
    add_ensemble(
        repository,
        "once",
        step("double", {"X": "X"}, {"Y": "Y"}),
        config=BATCHED + parameter("inferbus.at_most_once", "true"),
    )
    loaded = [f"--load-model={name}" for name in ("double", "scale", "picky", "text", "once")]
    with serving(
        "up", repository, "--model-control-mode=explicit", "--job-bytes-per-owner=30000000", *loaded
    ) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.nats_url) as client:
        yield client


def outcomes(client, job, **options):
    return [each.error or each.outputs["Y"].tolist() for each in client.jobs.results(job.id, **options)]


def error_of(act, *arguments, **options):
    with pytest.raises(InferError) as raised:
        act(*arguments, **options)
    return raised.value


def test_every_row_is_answered_in_order_and_can_be_read_from_any_row(client):
    job = client.jobs.submit("double", ({"X": [n]} for n in range(3000)))
    assert outcomes(client, job) == [[2 * n] for n in range(3000)]
    assert outcomes(client, job, start=2990) == [[2 * n] for n in range(2990, 3000)]
    job = client.jobs.status(job.id)
    assert (job.state, job.rows, job.answered, job.failed) == ("done", 3000, 3000, 0)
    assert job in client.jobs.list()


def test_a_job_of_no_rows_is_done(client):
    job = client.jobs.submit("double", [])
    assert (job.state, outcomes(client, job)) == ("done", [])


async def test_the_async_client_does_the_same(server):
    async with AsyncClient(server.nats_url) as client:
        job = await client.jobs.submit("double", np.arange(6).reshape(3, 2))
        assert [each.outputs["Y"].tolist() async for each in client.jobs.results(job.id)] == [[0, 2], [4, 6], [8, 10]]


def test_a_key_gives_the_same_job_and_runs_nothing_twice(server, client):
    job = client.jobs.submit("picky", range(10), key="a key. *")
    outcomes(client, job)
    runs = eventually(lambda: (count := server.statistics("picky")["inference_count"]) >= 10 and count)
    assert client.jobs.submit("picky", range(10), key="a key. *") == client.jobs.status(job.id)
    assert server.statistics("picky")["inference_count"] == runs
    for model, rows in [("double", range(10)), ("picky", range(1, 11)), ("picky", range(9)), ("picky", range(11))]:
        assert error_of(client.jobs.submit, model, rows, key="a key. *").code is Code.ALREADY_EXISTS


def test_a_submit_that_was_cut_short_goes_on_from_where_it_stopped(client):
    with pytest.raises(ZeroDivisionError):
        client.jobs.submit("double", (n if n < 1500 else 1 / 0 for n in range(2000)), key="cut")
    (cut,) = [job for job in client.jobs.list() if job.key == "cut"]
    assert cut.state == "open" and 0 < cut.rows <= 1500
    assert outcomes(client, client.jobs.submit("double", range(2000), key="cut")) == [[2 * n] for n in range(2000)]


def test_a_bad_row_fails_alone_with_its_reason(client):
    rows = [1, 13, "word", {"Z": 1}, object(), [[1, 2], [3]], 2]
    first, *failed, last = outcomes(client, job := client.jobs.submit("picky", rows))
    assert (first, last, client.jobs.status(job.id).failed) == ([1], [2], 5)
    for error, words in zip(
        failed, ["unlucky", "expected numbers", "input 'X'", "cannot be stored", "equal"], strict=True
    ):
        assert words in error.message


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [("once", {}, "twice"), ("double", {"version": 7}, "no version 7"), ("double", {"outputs": "Z"}, "no output 'Z'")],
)
def test_a_job_that_can_never_run_ends_with_the_reason_in_each_row(client, model, options, words):
    assert [words in error.message for error in outcomes(client, client.jobs.submit(model, [1, 2], **options))] == [
        True
    ] * 2


def test_rows_and_results_may_be_larger_than_a_message(client):
    rows = [np.arange(size, dtype=np.float32) for size in (3, 700_000, 30_000, 30_000, 5, 150_000)]
    results = client.jobs.results(client.jobs.submit("double", rows).id)
    assert [np.array_equal(result.outputs["Y"], 2 * row) for result, row in zip(results, rows, strict=True)] == [
        True
    ] * 6


def test_rows_past_an_owners_limit_of_bytes_are_refused(client):
    refusal = error_of(client.jobs.submit, "double", [bytes(30_000_001)])
    assert refusal.code is Code.RESOURCE_EXHAUSTED and "--job-bytes-per-owner" in refusal.message


def test_a_job_waits_for_a_model_that_has_no_worker_yet(server, client):
    job = client.jobs.submit("late.comer", range(20), keep_s=3600)
    assert (job.state, job.expires_at, outcomes(client, job, wait=False)) == ("running", None, [])
    assert server.post("/v2/repository/models/late.comer/load").status == 200
    assert outcomes(client, job) == [[n] for n in range(20)]


def test_cancelling_stops_the_running_rows_and_leaves_other_jobs(server, client, gate):
    job = client.jobs.submit("double", range(500), parameters=gate.parameters)
    other = client.jobs.submit("double", [4])
    gate.wait_until("entered")
    assert client.jobs.cancel(job.id).state == "cancelled"
    gate.wait_until("cancelled")
    assert outcomes(client, other) == [[8]]
    assert error_of(outcomes, client, job).code is Code.CANCELLED
    assert client.jobs.cancel(other.id).state == "done"
    assert f'"action": "job.cancel", "target": "{job.id}", "outcome": "done"' in server.log


@pytest.mark.parametrize("job_id", ["0" * 28, "*", "a.>", ""])
def test_an_unknown_job_is_not_found(client, job_id):
    assert error_of(client.jobs.status, job_id).code is Code.NOT_FOUND


def test_http_takes_rows_in_several_requests_that_may_be_repeated(server, client):
    opening = {"key": "http", "rows": ["a", {"X": ["b", "ü"]}], "more": True}
    job = server.post("/v2/models/text/jobs", opening).json
    path, rest = f"/v2/jobs/{job['id']}", {"first": 2, "rows": [{"base64": "/w=="}, {"X": {"base64": "?"}}]}
    assert (job["state"], server.post("/v2/models/text/jobs", opening).json["id"]) == ("open", job["id"])
    assert "send those between" in server.post(f"{path}/rows", rest | {"first": 3}).json["error"]
    assert [server.post(f"{path}/rows", rest).json["rows"] for _ in range(2)] == [4, 4]
    eventually(lambda: server.get(path).json["state"] == "done")
    page = server.get(f"{path}/results?start=1").json
    assert [each.get("outputs") for each in page["results"]] == [{"Y": ["b", "ü"]}, {"Y": [{"base64": "/w=="}]}, None]
    assert (page["next"], page["results"][2]["row"], page["results"][2]["code"]) == (4, 3, "INVALID_ARGUMENT")
    assert server.get(path).json in server.get("/v2/jobs").json["jobs"]
    assert client.jobs.status(job["id"]).failed == 1


def test_large_rows_are_converted_outside_the_gateway_and_the_worker(server):
    values = [number + 0.5 for number in range(100_000)]
    job = server.post("/v2/models/double/jobs", {"rows": [values, [*values, "word"]]}).json
    eventually(lambda: server.get(f"/v2/jobs/{job['id']}").json["state"] == "done")
    good, bad = (server.get(f"/v2/jobs/{job['id']}/results?start={row}").json["results"][0] for row in (0, 1))
    assert good["outputs"]["Y"] == [2 * value for value in values]
    assert bad["code"] == "INVALID_ARGUMENT"
    assert len({process.ppid() for process in server.descendants("inferbus.transfer.offload")}) == 2


def test_http_cancels(server):
    job = server.post("/v2/models/nobody/jobs", {"rows": [1]}).json
    assert server.post(f"/v2/jobs/{job['id']}/cancel").json["state"] == "cancelled"


@pytest.mark.parametrize(
    "body", [{}, {"rows": 1}, {"rows": [], "kye": "a"}, {"rows": [], "key": ""}, {"rows": [], "keep_secs": 0}, b"["]
)
def test_http_refuses_a_bad_body(server, body):
    assert server.post("/v2/models/double/jobs", body or b"{}").status == 400


def test_the_command_submits_a_file_once_and_prints_its_results(server, tmp_path):
    def jobs(*arguments):
        return inferbus("jobs", *arguments, INFERBUS_CLUSTER_FILE=str(server.cluster_file))

    (rows := tmp_path / "rows.csv").write_text("name;x\r\na;1,5\r\nb;word\r\nc;3\r\n", "utf-8-sig")
    (config := tmp_path / "config.pbtxt").write_text(BATCHING.replace("-1", "1"))
    job_id = jobs("submit", "double", rows, "--config", config).stdout.strip()
    assert json.loads(jobs("submit", "double", rows, "--config", config, "--json").stdout)["id"] == job_id
    printed = jobs("results", job_id)
    first, bad, last = map(json.loads, printed.stdout.splitlines())
    assert (first, last, printed.returncode) == (
        {"row": 0, "outputs": {"Y": [3]}, "model_version": 1},
        {"row": 2, "outputs": {"Y": [6]}, "model_version": 1},
        3,
    )
    assert "line 3" in bad["error"]
    assert re.search(rf"{job_id} +double +done +3 +3 +1 ", jobs("list").stdout)
    assert "--config" in jobs("submit", "absent", rows).stderr


async def load_after_losing_workers(server, model, count):
    async with connected_link(NatsSettings(nats=server.nats_url)) as link:
        await (claimer := PartClaimer(storage := JobStorage(link), model, "=")).open()
        hand = await ClaimedPart.of(JobStore(storage), "=", await claimer.take())
        for _ in range(count):  # as each of those workers would have
            await hand.count_try()
        hand.claim.give_back()
    server.post(f"/v2/repository/models/{model}/load")


async def test_an_unload_does_not_count_against_the_row_that_it_interrupts(server, client, gate):
    job = client.jobs.submit("latest", [1], parameters=gate.parameters)
    await load_after_losing_workers(server, "latest", MAX_TRIES - 1)
    gate.wait_until("entered")
    server.post("/v2/repository/models/latest/unload")
    gate.wait_until("cancelled")
    gate.open()
    server.post("/v2/repository/models/latest/load")
    assert outcomes(client, job) == [[1]]


async def test_a_row_that_workers_keep_being_lost_with_fails_and_its_neighbours_are_answered(server, client):
    job = client.jobs.submit("later", [1, 2, 3])
    await load_after_losing_workers(server, "later", MAX_TRIES)
    lost, *others = outcomes(client, job)
    assert "were lost" in lost.message and others == [[2], [3]]


def test_serve_refuses_jobs_and_names_up(repository):
    add_python(repository, "m")
    with serving("serve", repository) as server:
        for answer in (server.post("/v2/models/m/jobs", {"rows": [1]}), server.get("/v2/jobs")):
            assert "inferbus up" in answer.json["error"]
