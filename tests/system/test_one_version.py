"""A file, a map or a job is scored by one version, whatever happens to its model meanwhile."""

import json
import shutil

import numpy as np
import pytest

from inferbus import Client, Code, InferError
from inferbus.jobs import subjects
from inferbus.jobs.records import Record
from inferbus.jobs.rows import pack_answer, unpack_answer
from inferbus.jobs.storage import JobStorage
from inferbus.jobs.store import JobStore
from inferbus.mapping import mapper
from inferbus_cli.settings.brokers import NatsSettings
from kit.links import connected_link
from kit.processes import INFERBUS, Process, eventually, inferbus
from kit.repository import BATCHED, add_ensemble, add_model, add_python, step
from kit.server import floats, json_request, serving

CACHED = BATCHED + "response_cache { enable: true }\n"
# Nothing tells beforehand which model it calls, and it hides that model's errors.
CALLS = """
import pathlib, numpy as np, triton_python_backend_utils as pb_utils
class TritonPythonModel:
    def execute(self, requests):
        name = pathlib.Path(__file__).with_name("next").read_text()
        answers = [pb_utils.InferenceRequest(model_name=name, inputs=each.inputs()).exec() for each in requests]
        fallback = pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.full((1, 1), -1, np.float32))])
        return [fallback if each.has_error() else each for each in answers]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("one_version") / "models"
    for name in ("tried", "changing", "callee"):
        add_python(repository, name)
    for name in ("tried", "changing"):
        add_ensemble(repository, f"around_{name}", step(name, {"X": "X"}, {"Y": "Y"}), config=CACHED)
    for name, callee in {"caller": "callee", "calls_tried": "tried", "outermost": "around_caller"}.items():
        add_model(repository, name, f'backend: "python"\n{CACHED}', {"model.py": CALLS, "next": callee})
    add_ensemble(repository, "around_caller", step("caller", {"X": "X"}, {"Y": "Y"}), config=CACHED)
    flags = "--model-control-mode=explicit", "--load-model=*", "--cache-config=local,size=1000000"
    with serving("up", repository, *flags) as running:
        running.repository = repository
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(server.nats_url) as client:
        yield client


def run(server, *arguments):
    return inferbus(*arguments, INFERBUS_CLUSTER_FILE=str(server.cluster_file))


def answer_of(server, model):
    return server.infer(model, {"X": floats([0])})["Y"].item()


def retrain(server, model):
    """Under the same version number, it answers one more than before."""
    code = max((server.repository / model).glob("*/model.py"))
    code.write_text(code.read_text().replace("self.offset = ", "self.offset = 1 + "))
    assert server.post(f"/v2/repository/models/{model}/load").status == 200


def scores(results):
    return {each.error.code if each.error else (each.outputs["Y"].item(), each.version) for each in results}


def test_a_canary_answers_no_row_of_its_own_model_or_of_an_ensemble(server, client):
    add_python(server.repository, "tried", versions=[2])
    start = {"action": "start", "version": 2, "trial": {"percent": 90}}
    assert server.post("/v2/repository/models/tried/rollout", start).status == 200
    eventually(lambda: answer_of(server, "tried") == 1)
    for model in ("tried", "around_tried", "calls_tried"):
        job = client.jobs.submit(model, [0] * 40)
        assert scores(client.map(model, [0] * 40, batch_size=1)) == scores(client.jobs.results(job.id)) == {(0, 1)}
        assert client.jobs.status(job.id).version == 1
    assert scores(client.map("tried", [0], version=2)) == {(1, 2)}


@pytest.mark.parametrize(
    ("model", "change"), [("changing", "files"), ("around_changing", "files"), ("changing", "version")]
)
def test_a_map_stops_when_its_version_or_a_step_is_replaced(server, client, monkeypatch, model, change):
    monkeypatch.setattr(mapper, "REPLACED_AFTER_S", 0.2)
    before, results = answer_of(server, "changing"), []

    def rows():
        yield from [0] * 20
        if change == "files":
            retrain(server, "changing")
        else:
            add_python(server.repository, "changing", versions=[2])
            server.post("/v2/repository/models/changing/load")
        yield from range(1, 20)  # which no cache has

    with pytest.raises(InferError, match="version 1 of model 'changing' has been replaced"):
        results.extend(client.map(model, rows()))
    assert scores(results) == {(before, 1)}


def test_a_job_whose_model_is_replaced_fails_its_other_rows_and_leaves_the_next_job_alone(server, client):
    before = answer_of(server, "changing")
    job = server.post("/v2/models/around_changing/jobs", {"rows": [0] * 8, "more": True}).json["id"]
    eventually(lambda: client.jobs.status(job).answered == 8)
    retrain(server, "changing")
    server.post(f"/v2/jobs/{job}/rows", {"first": 8, "rows": list(range(1, 100))})
    later = client.jobs.submit("around_changing", [0])
    results = list(client.jobs.results(job))
    assert (scores(results[:8]), scores(results[8:]), len(results)) == ({(before, 1)}, {Code.NOT_FOUND}, 107)
    assert "submit the rows again" in results[-1].error.message
    assert scores(client.jobs.results(later.id)) == {(before + 1, 1)}
    assert client.jobs.status(job).fingerprint != client.jobs.status(later.id).fingerprint


def test_nothing_passes_off_old_answers_once_a_model_that_another_calls_is_retrained(server, client, tmp_path):
    np.save(source := tmp_path / "rows.npy", floats([0]))
    batch, submit = ("batch", "caller", source, "-o", tmp_path / "out.jsonl"), ("jobs", "submit", "caller", source)
    first = run(server, *submit).stdout.strip()
    assert scores(client.jobs.results(first)) == {(0, 1)}
    assert (run(server, *batch).returncode, answer_of(server, "caller")) == (0, 0)
    retrain(server, "callee")
    eventually(lambda: answer_of(server, "caller") == 1)
    assert "model 'callee' has changed" in run(server, *batch).stderr
    second = run(server, *submit).stdout.strip()
    assert scores(client.jobs.results(second)) == {(1, 1)}
    assert run(server, *submit).stdout.strip() == second
    named = run(server, *submit, "--key", client.jobs.status(first).key)
    assert named.returncode == 1 and first in named.stderr


def test_every_cache_on_the_way_to_a_retrained_callee_lets_go_and_no_other_does(server):
    def hits():
        return server.get("/v2/models/outermost/stats").json["model_stats"][0]["inference_stats"]["cache_hit"]["count"]

    before = answer_of(server, "outermost")
    eventually(lambda: answer_of(server, "outermost") == before and hits())
    retrain(server, "callee")
    eventually(lambda: answer_of(server, "outermost") == before + 1)


@pytest.mark.parametrize("model", ["caller", "outermost"])
def test_a_map_stops_for_a_model_that_it_has_called_and_for_no_other(server, client, monkeypatch, model):
    monkeypatch.setattr(mapper, "REPLACED_AFTER_S", 0.2)
    before, results, retrained = answer_of(server, "callee"), [], []

    def rows():
        for name in ("changing", "callee"):
            answered = len(results)
            while len(results) < answered + 50:
                yield 0
            retrain(server, name)
            retrained.append(name)
        yield from range(1, 20)  # which no cache has

    with pytest.raises(InferError, match="has been replaced"):
        for result in client.map(model, rows(), timeout_s=20):
            results.append(result)
    assert (scores(results), retrained) == ({(before, 1)}, ["changing", "callee"])


def test_a_job_holds_to_the_models_that_its_first_rows_called(server, client):
    before = answer_of(server, "callee")
    job = server.post("/v2/models/caller/jobs", {"rows": [0] * 8, "more": True}).json["id"]
    eventually(lambda: client.jobs.status(job).answered == 8)
    retrain(server, "callee")
    server.post(f"/v2/jobs/{job}/rows", {"first": 8, "rows": [1] * 8})
    results = list(client.jobs.results(job))
    assert (scores(results[:8]), scores(results[8:])) == ({(before, 1)}, {Code.NOT_FOUND})
    assert client.jobs.status(job).runs == ("callee",)


@pytest.mark.parametrize(("model", "changed"), [("callee", "changing"), ("callee", "callee"), ("caller", "callee")])
async def test_a_job_that_the_first_release_began_goes_on_only_with_older_models(server, client, model, changed):
    before = answer_of(server, "callee")
    job = server.post(f"/v2/models/{model}/jobs", {"rows": [0] * 8, "more": True}).json["id"]
    eventually(lambda: client.jobs.status(job).answered == 8)
    async with connected_link(NatsSettings(nats=server.nats_url)) as link:  # which noted no versions anywhere
        store = JobStore(JobStorage(link))
        part, revision = await store.parts.get(job, 0)
        content = await store.parts.content_of(part)
        content.answers = [pack_answer(unpack_answer(0, each)._replace(version=None)) for each in content.answers]
        assert await store.parts.put(job, 0, part, content, revision)
        await store.storage.delete_each(subjects.DATA, subjects.pins(job))
        record, revision = await store.read(subjects.NO_TENANT, job)
        record.pins = None
        assert await store.storage.put(subjects.record(subjects.NO_TENANT, job[:20]), record, revision)
    retrain(server, changed)
    server.post(f"/v2/jobs/{job}/rows", {"first": 8, "rows": [0] * 8})
    assert scores(list(client.jobs.results(job))[8:]) == {Code.NOT_FOUND if changed == "callee" else (before, 1)}


async def test_a_cancelled_jobs_requests_end_even_if_the_notice_is_lost(server, client, gate):
    job = client.jobs.submit("callee", [0], parameters=gate.parameters)
    gate.wait_until("entered")
    async with connected_link(NatsSettings(nats=server.nats_url)) as link:
        subject = subjects.record(subjects.NO_TENANT, job.id[:20])
        record, revision = await (storage := JobStorage(link)).get(subjects.RECORDS, subject, Record)
        record.cancelled = True
        assert await storage.put(subject, record, revision)
    gate.wait_until("cancelled")


@pytest.mark.parametrize("pins", [7, "{", json.dumps({"tried": "1"})])
def test_pins_that_cannot_be_read_are_refused(server, pins):
    for model in ("tried", "callee"):
        answer = server.post(f"/v2/models/{model}/infer", json_request(0, parameters={"inferbus.pins": pins}))
        assert answer.status == 400 and "inferbus.pins" in answer.json["error"]


def test_while_workers_have_different_files_bulk_work_keeps_to_one_set(server, client, tmp_path):
    before = answer_of(server, "changing")
    job = server.post("/v2/models/changing/jobs", {"rows": [0] * 8, "more": True}).json["id"]
    eventually(lambda: client.jobs.status(job).answered == 8)
    shutil.copytree(server.repository / "changing", tmp_path / "models/changing")
    retrain(server, "changing")
    command = [*INFERBUS, "worker", f"--model-repository={tmp_path / 'models'}", "--exit-timeout-secs=1"]
    with Process(command, tmp_path / "log", INFERBUS_CLUSTER_FILE=str(server.cluster_file)):
        eventually(lambda: answer_of(server, "changing") == before)
        server.post(f"/v2/jobs/{job}/rows", {"first": 8, "rows": [0] * 100})
        assert scores(client.jobs.results(job)) == {(before, client.jobs.status(job).version)}
        assert len(scores(client.map("changing", [0] * 40))) == 1
