import json
from contextlib import ExitStack

import redis

from inferbus import Client
from kit.keys import bearer
from kit.processes import INFERBUS, Process, eventually, free_port, inferbus
from kit.repository import add_python
from kit.server import Server, json_request, serving


def redis_of(server):
    return redis.Redis.from_url(json.loads(server.cluster_file.read_text())["redis"])


def test_a_data_dir_serves_one_cluster_at_a_time_and_keeps_jobs_and_redis_between_them(repository, tmp_path):
    add_python(repository, "m")
    flag = f"--data-dir={tmp_path / 'my data'}"
    with serving("up", repository, flag) as first:
        redis_of(first).set("kept", "yes")
        with Client(first.nats_url) as client:
            done, waiting = (client.jobs.submit(model, range(30)) for model in ("m", "new"))
            list(client.jobs.results(done.id))
        rival = serving("up", repository, flag)
        try:
            rival.wait_for_log("another `inferbus up` keeps its state in")
        finally:
            rival.stop()
    add_python(repository, "new")
    with serving("up", repository, flag) as second, Client(second.nats_url) as client:
        for job in (done, waiting):
            assert [result.outputs["Y"].item() for result in client.jobs.results(job.id)] == list(range(30))
        assert eventually(lambda: redis_of(second).get("kept")) == b"yes"


def test_by_default_a_cluster_outlives_a_kill_and_added_processes_rejoin_it(repository, tmp_path):
    add_python(repository, "m")
    add_python(repository, "loaded")
    state = {"XDG_STATE_HOME": str(tmp_path / "state"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    flags = "--model-control-mode=explicit", "--load-model=m"

    def run(*arguments):
        done = inferbus(*arguments, INFERBUS_CLUSTER_FILE=str(first.cluster_file))
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def ask(server, model, secret):
        return server.post(f"/v2/models/{model}/infer", json_request(1), bearer(secret)).status

    with ExitStack() as stack:
        first = stack.enter_context(serving("up", repository, *flags, **state))
        (folder,) = tmp_path.glob("state/inferbus/clusters/models-*")
        assert f"are kept in {folder}" in first.log and folder.stat().st_mode & 0o077 == 0
        brokers = [f"--{name}={json.loads(first.cluster_file.read_text())[name]}" for name in ("nats", "redis")]
        worker = stack.enter_context(Process([*INFERBUS, "worker", *brokers], tmp_path / "worker.log", **state))
        added = stack.enter_context(Server("gateway", tmp_path, *brokers))
        worker.wait_for_log("the worker is ready")
        run("models", "push", add_python(tmp_path / "elsewhere", "pushed"))
        assert first.post("/v2/repository/models/loaded/load").status == 200
        assert first.post("/v2/logging", {"log_verbose_level": 1}).status == 200
        secret = run("keys", "create", "admin", "--role=admin")
        first.child.kill()
        first.child.wait()

        second = stack.enter_context(serving("up", repository, *flags, **state))

        def read(path):
            return second.send("GET", path, None, bearer(secret)).json

        eventually(lambda: len(read("/v2/fleet")["workers"]) == 2)
        eventually(lambda: [ask(each, "pushed", secret) for each in (second, added)] == [200, 200])
        assert [ask(each, "m", "") for each in (second, added)] == [401, 401]
        assert read("/v2/logging")["log_verbose_level"] == 0  # it ended with the run, as in Triton
        eventually(lambda: ask(second, "loaded", secret) == 200)


def test_a_cluster_that_may_replace_one_with_keys_is_closed_and_a_throwaway_one_is_apart(repository, tmp_path):
    port, state = f"--http-port={free_port()}", {"XDG_STATE_HOME": str(tmp_path / "state")}
    with serving("up", repository, port, **state) as keyed:
        secret = inferbus("keys", "create", "first", INFERBUS_CLUSTER_FILE=str(keyed.cluster_file)).stdout.strip()
    (folder,) = (clusters := tmp_path / "state/inferbus/clusters").glob("models-*")
    with serving("up", repository.rename(tmp_path / "moved"), port, **state) as moved:
        assert [moved.send("GET", "/v2", None, bearer(each)).status for each in ("", secret)] == [401, 401]
        assert f"--data-dir {folder}" in moved.log
    before = set(clusters.iterdir())
    with serving("up", tmp_path / "moved", port, "--ephemeral", **state) as throwaway:
        assert (throwaway.get("/v2").status, set(clusters.iterdir())) == (200, before)
