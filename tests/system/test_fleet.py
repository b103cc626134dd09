"""`up` with two workers, and a second gateway beside its own."""

import json
import shutil

import pytest
from tritonclient.utils import InferenceServerException

from kit.processes import Redis, eventually
from kit.repository import BATCHED, MODELS, add_ensemble, add_python, parameter, step
from kit.sequences import OLDEST, advance
from kit.server import Server, floats, json_request, serving


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = tmp_path_factory.mktemp("fleet") / "models"
    add_python(repository, "tally", "tally", OLDEST)
    add_ensemble(repository, "around", step("tally", {"X": "X"}, {"Y": "Y"}), config=BATCHED.replace("8", "2"))
    add_python(repository, "cached", config=BATCHED + "response_cache { enable: true }")
    add_python(repository, "meter", "meter")
    return repository


@pytest.fixture(scope="module")
def gateways(repository):
    with Redis(repository.parent) as cache:
        flags = ["--workers=2", "--model-control-mode=explicit", "--load-model=around", "--load-model=cached"]
        flags += ["--cache-config=redis,host=127.0.0.1", f"--cache-config=redis,port={cache.port}"]
        with serving("up", repository, "--exit-timeout-secs=1", *flags) as first:
            cluster = json.loads(first.cluster_file.read_text())
            brokers = {"INFERBUS_NATS": cluster["nats"], "INFERBUS_REDIS": cluster["redis"]}
            with Server("gateway", repository.parent, "--min-workers=2", "--exit-timeout-secs=1", **brokers) as second:
                yield first, second


def instances(server, model):
    return [each for each in server.descendants() if any(word.startswith(model) for word in each.cmdline())]


@pytest.mark.parametrize("model", ["tally", "around"])
def test_a_sequence_may_change_gateway_with_every_request(gateways, threads, model):
    def run(key):
        return [advance(gateways[n % 2], model, key, key, start=n == 0, end=n == 5) for n in range(6)]

    assert list(threads.map(run, range(1, 13))) == [[key * n for n in range(1, 7)] for key in range(1, 13)]


@pytest.mark.parametrize("model", ["tally", "around"])
def test_requests_sent_ahead_keep_their_order_among_workers(gateways, threads, model):
    def run(key):
        with gateways[key % 2].stream() as stream:
            for n in range(20):
                stream.send(model, floats([n]), sequence_id=key, sequence_start=n == 0, sequence_end=n == 19)
            return stream.finish()

    assert list(threads.map(run, range(1, 9))) == [[sum(range(n + 1)) for n in range(20)]] * 8


def test_sequences_beyond_one_workers_slots_go_to_the_other(gateways):
    keys = range(1, 5)
    processes = [advance(gateways[0], "tally", key, 1, start=True, do="name process") for key in keys]
    assert len(set(processes)) == 2
    assert [advance(gateways[1], "tally", key, 1, end=True, do="name process") for key in keys] == processes


def test_a_new_sequence_does_not_wait_on_a_full_worker_while_the_other_has_room(gateways):
    def start(key):
        return advance(gateways[0], "tally", key, 1, start=True, do="name process")

    processes = [start(key) for key in range(1, 5)]
    for key in (1, 1, 1, 2, 2, 2):
        advance(gateways[0], "tally", key, 1, end=True)
        assert start(key) == processes[key - 1]
    with pytest.raises(InferenceServerException, match="is not open"):  # at once, though no slot is free
        advance(gateways[0], "tally", 5, 1)
    assert [advance(gateways[0], "tally", key, 1, end=True) for key in range(1, 5)] == [2] * 4


def test_workers_share_a_cache_in_redis(gateways, threads):
    def process(x):
        return gateways[1].infer("cached", {"X": floats([x])}, parameters={"do": "name process"})["Y"].item()

    makers = list(threads.map(process, range(40)))
    assert len(set(makers)) == 2
    assert [process(x) for x in range(40)] == makers


def ys(server, threads, model="meter"):
    """What many requests at once, and so every worker, give for 1."""
    return set(threads.map(lambda _: server.infer(model, {"X": floats([1])})["Y"].item(), range(20)))


def test_a_load_an_override_and_an_unload_each_act_on_every_worker(gateways, threads, repository):
    first, second = gateways
    with second.client("grpc") as client:
        client.load_model("meter")
        assert (ys(second, threads), len(instances(first, "meter"))) == ({1}, 2)
        eventually(lambda: first.metric("x_sum_so_far") == 20 or second.metric("x_sum_so_far") == 20)

        config = second.get("/v2/models/meter/config").json | {"parameters": {"factor": {"string_value": "5"}}}
        client.load_model("meter", config=json.dumps(config))
        assert ys(first, threads) == {5}
        with pytest.raises(InferenceServerException, match="could not convert"):
            client.load_model("meter", config=json.dumps(config).replace('"5"', '"five"'))
        assert ys(first, threads) == {5}

        client.unload_model("meter")
    eventually(lambda: not instances(first, "meter") and first.get("/v2/models/meter/ready").status != 200)
    eventually(lambda: first.metric("x_sum_so_far") is second.metric("x_sum_so_far") is None)
    assert [gateway.get("/v2/health/ready").status for gateway in gateways] == [200, 200]


def test_a_file_of_an_override_must_stay_within_its_model(gateways, tmp_path):
    with gateways[0].client("http") as client:
        for key in (f"file:{tmp_path}/model.py", "file:1/../../model.py", "file:"):
            with pytest.raises(InferenceServerException, match="a file such as file:1/"):
                client.load_model("sent", config="{}", files={key: b"1"})


def test_a_worker_that_replaces_another_loads_what_was_sent_to_the_fleet(gateways, threads):
    first, second = gateways
    config = first.get("/v2/models/cached/config").json | {"name": "sent", "instance_group": [], "response_cache": {}}
    with second.client("http") as client:
        client.load_model(
            "sent", config=json.dumps(config), files={"file:1/model.py": (MODELS / "add.py").read_bytes()}
        )
    before = instances(first, "sent")
    (worker := before[0].parent()).terminate()
    eventually(lambda: worker not in first.descendants() and len(instances(first, "sent")) == 2)
    assert (len(before), ys(second, threads, "sent")) == (2, {1})


def test_both_workers_follow_a_polled_repository(tmp_path, threads):
    add_python(repository := tmp_path / "models", "echo")
    with serving("up", repository, "--workers=2", "--model-control-mode=poll", "--repository-poll-secs=0.1") as server:
        old = instances(server, "echo")
        add_python(repository, "echo", config=BATCHED + parameter("factor", 2))
        eventually(lambda: ys(server, threads, "echo") == {2} and not set(old) & set(instances(server, "echo")))
        assert len(old) == len(instances(server, "echo")) == 2
        shutil.rmtree(repository / "echo")
        eventually(lambda: not instances(server, "echo"))
        eventually(lambda: server.post("/v2/models/echo/infer", json_request(1)).status == 404)
