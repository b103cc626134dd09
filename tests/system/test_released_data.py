"""A data folder that a release wrote opens whole. tests/released/make_data_dir.py says what is in it."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from inferbus import Client
from kit.keys import bearer
from kit.processes import eventually, inferbus
from kit.server import serving

ARCHIVES = sorted((Path(__file__).parents[1] / "released").glob("*.tar.xz"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(request.param) as packed:
        packed.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        packed.extractall(folder)
    flags = f"--data-dir={folder / 'data'}", "--producer=red", "--model-control-mode=poll", "--repository-poll-secs=0.2"
    with serving("up", folder / "models", *flags, XDG_CACHE_HOME=str(folder / "cache")) as running:
        running.folder, running.made = folder, json.loads((folder / "made.json").read_text())
        yield running


def ask(server, path, body=None, key="red"):
    return server.send("POST" if body else "GET", f"/v2/{path}", body, bearer(server.made["keys"].get(key)))


def infer(server, model, key="red"):
    request = {"inputs": [{"name": "X", "datatype": "INT64", "shape": [1, 1], "data": [0]}]}
    return ask(server, f"models/{model}/infer", request, key)


def printed_by(server, *arguments):
    run = inferbus(*arguments, "--json", INFERBUS_CLUSTER_FILE=str(server.cluster_file))
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def results_of(server, name):
    job, found = server.made["jobs"][name], []
    eventually(lambda: ask(server, f"jobs/{job}").json["state"] == "done")
    while page := ask(server, f"jobs/{job}/results?start={len(found)}").json["results"]:
        found += [result["outputs"]["Y"][0] for result in page]
    return found


def test_keys_limits_and_the_audit_log_are_kept(server):
    assert [infer(server, "local", key).status for key in (None, "revoked", "red", "admin")] == [401, 401, 200, 200]
    assert printed_by(server, "keys", "list")["limits"]["red"]["rate"] == 5000
    assert [record["target"] for record in printed_by(server, "audit", "--action=key.revoke")] == ["revoked"]


@pytest.mark.parametrize(("model", "value"), [("local", 1), ("pushed", 20)])
def test_the_last_push_answers_and_a_rolled_back_version_does_not(server, model, value):
    answer = infer(server, model).json
    assert (answer["model_version"], answer["outputs"][0]["data"]) == ("1", [value])
    assert "rolled back" in ask(server, "rollouts").body.decode()


def test_a_finished_job_has_its_results_and_its_owner(server):
    job, rows = server.made["jobs"]["finished"], server.made["rows"]
    assert results_of(server, "finished") == list(range(20, 20 + rows))
    assert ask(server, f"jobs/{job}", key="admin").status == 404
    address = server.nats_url.rpartition("@")[2]
    with Client(f"nats://producer-red:{server.made['producer_password']}@{address}") as client:
        assert client.jobs.status(job).answered == rows


def test_waiting_jobs_run_once_their_model_is_there(server):
    jobs, rows = server.made["jobs"], server.made["rows"]
    states = {job["key"]: job["state"] for job in ask(server, "jobs").json["jobs"]}
    assert states == {"finished": "done", "waiting": "running", "open": "open", "cancelled": "cancelled"}
    shutil.move(server.folder / "later", server.folder / "models")
    assert ask(server, f"jobs/{jobs['open']}/rows", {"first": rows, "rows": [{"X": [rows]}]}).status == 200
    assert results_of(server, "waiting") == list(range(300, 300 + rows))
    assert results_of(server, "open") == list(range(300, 301 + rows))
