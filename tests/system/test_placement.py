"""Which worker serves what, when it is loaded, and what `inferbus status` says of that."""

import contextlib
import json

import pytest

from kit.processes import INFERBUS, Process, eventually, inferbus
from kit.repository import BATCHED, add_ensemble, add_model, add_python, parameter, step
from kit.server import Server, floats, json_request, serving


class Fleet:
    def __init__(self, folder, nats, redis):
        self.folder, self.stack, self._workers = folder, contextlib.ExitStack(), 0
        self._brokers = {"INFERBUS_NATS": nats.url, "INFERBUS_REDIS": redis.url}

    def worker(self, repository, *flags):
        self._workers += 1
        command = [*INFERBUS, "worker", f"--model-repository={repository}", *flags]
        worker = self.stack.enter_context(Process(command, self.folder / f"{self._workers}.log", **self._brokers))
        worker.wait_for_log("the worker is ready")
        return worker

    def gateway(self, *flags):
        return self.stack.enter_context(Server("gateway", self.folder, *flags, **self._brokers))


@pytest.fixture
def fleet(tmp_path, nats, redis):
    with (fleet := Fleet(tmp_path, nats, redis)).stack:
        yield fleet


def status_of(server, name):
    return next(model for model in server.get("/v2/fleet").json["models"] if model["name"] == name)


def loaded(server):
    return [model["name"] for model in server.get("/v2/fleet").json["models"] if model["workers"]]


def ask(server, model, x=1, **parameters):
    return server.infer(model, {"X": floats([x])}, parameters=parameters)["Y"].item()


def test_an_ensemble_spans_the_hosts_that_fit_its_steps(fleet, repository):
    add_python(repository, "double", config=BATCHED + parameter("factor", 2) + parameter("inferbus.labels", "Zone=A"))
    add_python(repository, "triple", config=BATCHED + parameter("factor", 3) + parameter("inferbus.labels", "zone=b"))
    add_python(repository, "on_gpu", config=BATCHED + "instance_group { kind: KIND_GPU }")
    add_ensemble(repository, "both", step("double", {"X": "X"}, {"Y": "Z"}), step("triple", {"X": "Z"}, {"Y": "Y"}))
    first = fleet.worker(repository, "--labels=zone=a", "--gpus=none")
    gateway = fleet.gateway()
    refusal = gateway.post("/v2/models/triple/infer", json_request(1))
    assert refusal.status == 503 and "zone=b" in refusal.json["error"]
    shown = inferbus("status", "--url", gateway.http)
    assert shown.returncode == 0 and "zone=a" in shown.stdout
    assert all(words in shown.stdout for words in ("KIND_GPU", "zone=b", "no worker serves its step 'triple'"))
    second = fleet.worker(repository, "--labels=zone=b,rack=7", "--gpus=none")
    eventually(lambda: status_of(gateway, "both")["workers"] == 2)
    assert [ask(gateway, "both", x) for x in range(6)] == [6 * x for x in range(6)]
    assert (len(first.descendants()), len(second.descendants())) == (1, 1)


def test_replicas_are_kept_at_their_number_and_replaced_with_a_version_that_loads(fleet, repository, threads):
    add_python(repository, "single", config=BATCHED + parameter("inferbus.replicas", 1))
    workers = [fleet.worker(repository, "--model-control-mode=explicit", "--load-model=single") for _ in range(2)]
    gateway = fleet.gateway("--min-workers=2")
    eventually(lambda: sorted(len(worker.descendants()) for worker in workers) == [0, 1])
    assert len({ask(gateway, "single", do="name process") for _ in range(8)}) == 1
    (holder,) = [worker for worker in workers if worker.descendants()]
    config = gateway.get("/v2/models/single/config").json
    config["parameters"]["factor"] = {"string_value": "five"}
    assert (
        gateway.post("/v2/repository/models/single/load", {"parameters": {"config": json.dumps(config)}}).status == 400
    )
    (spare,) = set(workers) - {holder}
    eventually(lambda: spare.log.count("loaded model 'single'") == 3)  # at the start, with that config, and without
    add_model(repository, "single", files={"model.py": "import absent"}, versions=[2])
    assert gateway.post("/v2/repository/models/single/load").status == 400
    stopped = threads.submit(holder.stop)
    while not stopped.done():
        assert ask(gateway, "single") == 1
    assert ask(gateway, "single") == 1
    eventually(lambda: len(spare.descendants()) == 1)


def test_a_new_version_answers_once_every_worker_has_it(fleet, tmp_path):
    repositories = [tmp_path / "a", tmp_path / "b"]
    for repository in repositories:
        add_python(repository, "model")
        fleet.worker(repository, "--model-control-mode=poll", "--repository-poll-secs=0.1")
    gateway = fleet.gateway("--min-workers=2")
    add_python(repositories[0], "model", versions=[2])
    add_model(repositories[1], "model", files={"model.py": "import absent"}, versions=[2])
    eventually(lambda: len(gateway.get("/v2/fleet").json["problems"]) == 2)
    assert {ask(gateway, "model", 0) for _ in range(8)} == {0}
    assert [gateway.get(f"/v2/{path}/ready").status for path in ("health", "models/model/versions/2")] == [200, 400]
    add_python(repositories[1], "model", versions=[2])
    eventually(lambda: gateway.get("/v2/models/model").json["versions"] == ["2"])
    assert {ask(gateway, "model", 0) for _ in range(8)} == {1}


def test_requests_wait_for_a_fleet_that_has_scaled_to_zero(fleet, repository, threads):
    add_python(repository, "model")
    add_python(repository, "removed")
    gateway = fleet.gateway("--min-workers=0")
    assert gateway.metric("inferbus_queue_depth", model="") == 1
    worker = fleet.worker(repository)
    assert eventually(lambda: loaded(gateway) == ["model", "removed"])
    worker.stop()
    eventually(lambda: status_of(gateway, "model")["state"] == "scaled to zero")
    gateway.stop()
    gateway = fleet.gateway("--min-workers=0")
    eventually(lambda: gateway.get("/v2/models/model/ready").status == 200)
    assert gateway.get("/v2/health/ready").status == 200 and gateway.metric("inferbus_queue_depth") == 0
    answers = [threads.submit(ask, gateway, "model", x) for x in range(3)]
    eventually(lambda: gateway.metric("inferbus_queue_depth", model="model") == 3)
    assert eventually(lambda: status_of(gateway, "model")["queue"]["oldest_secs"] > 0.1)
    (repository / "removed").rename(repository.parent / "removed")
    fleet.worker(repository)
    assert [answer.result() for answer in answers] == [0, 1, 2]
    eventually(lambda: status_of(gateway, "removed")["state"] == "no worker")


def test_the_least_recently_used_model_makes_room_unless_it_is_busy_or_pinned(command, repository, threads, gate):
    for name in "abcd":
        add_python(repository, name, config=BATCHED + parameter("inferbus.memory", "1GB"))
    for name, size, load in (("pinned", "1GB", "PINNED"), ("huge", "3GB", "on_demand")):
        add_python(
            repository, name, config=BATCHED + parameter("inferbus.memory", size) + parameter("inferbus.load", load)
        )
    add_python(
        repository,
        "brief",
        config=BATCHED + parameter("inferbus.memory", "1kB") + parameter("inferbus.idle_unload_secs", 0.1),
    )
    with serving(command, repository, "--load-on-demand", "--model-memory=3.1GB") as server:
        assert loaded(server) == ["pinned"] and server.get("/v2/models/a/ready").status == 200
        assert status_of(server, "a")["state"] == "on demand"
        busy = threads.submit(ask, server, "a", **gate.parameters)
        gate.wait_until("entered")
        assert [ask(server, name) for name in "bc"] == [1, 1]
        eventually(lambda: loaded(server) == ["a", "c", "pinned"])
        gate.open()
        assert [busy.result(), ask(server, "a"), ask(server, "d")] == [1, 1, 1]
        eventually(lambda: loaded(server) == ["a", "d", "pinned"])
        refusal = server.post("/v2/models/huge/infer", json_request(1))
        assert (
            refusal.status == 503 and "2.8 GiB" in refusal.json["error"] and "--model-memory" in refusal.json["error"]
        )
        process = ask(server, "brief", do="name process")
        eventually(lambda: process not in [each.pid for each in server.descendants()])
        assert list(threads.map(lambda name: ask(server, name), "abcd" * 4)) == [1] * 16
        assert json.loads(inferbus("status", "--json", "--url", server.http).stdout)["ready"]
