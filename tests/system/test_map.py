"""`Client.map`, against a cluster."""

import asyncio
import itertools

import numpy as np
import pytest

import inferbus
from inferbus.mapping import mapper
from kit.processes import eventually
from kit.repository import BATCHED, DECOUPLED, add_model, add_python, tensor
from kit.server import serving

RAISES, EXITS, UNAVAILABLE, SLOW = -1, -2, -3, -4
PICKY = BATCHED + tensor("output", "together", "INT32", [1])
FIRST_ROW_ONLY = """
import triton_python_backend_utils as pb_utils
class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", r.inputs()[0].as_numpy()[:1])]) for r in requests]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("map") / "models"
    add_python(repository, "picky", "picky", PICKY + "instance_group { count: 2 }")
    add_python(repository, "words", "mirror", tensor("input", "W", "BYTES") + tensor("output", "W_out", "BYTES"))
    add_python(repository, "streams", config=BATCHED + DECOUPLED)
    add_model(repository, "careless", f'backend: "python"\n{BATCHED}', {"model.py": FIRST_ROW_ONLY})
    with serving("up", repository) as running:
        yield running


@pytest.fixture
def client(server):
    with inferbus.Client(server.nats_url) as client:
        yield client


def doubled(results):
    return [result.error or result.outputs["Y"].tolist() for result in results]


def test_rows_of_any_length_come_back_in_order_having_shared_requests(client):
    rows = [[number] * (1 + number % 3) for number in range(2000)]
    results = list(client.map("picky", ({"X": row} for row in rows), batch_size=8))
    assert [result.index for result in results] == list(range(2000))
    assert doubled(results) == [[2 * x for x in row] for row in rows]
    assert max(result.outputs["together"].item() for result in results) > 1


def test_unordered_results_do_not_wait_for_a_slow_row(client):
    indexes = [result.index for result in client.map("picky", [SLOW, *range(50)], ordered=False, batch_size=1)]
    assert sorted(indexes) == list(range(51)) != indexes


def test_a_row_that_fails_in_any_way_fails_alone(client, monkeypatch):
    monkeypatch.setattr(mapper, "FIRST_PAUSE_S", 0.001)
    bad = {20: RAISES, 45: EXITS, 70: UNAVAILABLE, 80: "ten", 81: {"Z": 1}, 82: [[1, 2], [3, 4]], 83: None}
    results = list(client.map("picky", [bad.get(number, number) for number in range(100)], batch_size=8))
    errors = {result.index: result.error.message for result in results if result.error}
    assert errors.keys() == bad.keys()
    assert "told to raise" in errors[20] and "not now" in errors[70] and "'ten'" in errors[80]
    assert all(result.outputs["Y"] == 2 * result.index for result in results if not result.error)


def test_an_endless_source_is_read_only_so_far_ahead_of_a_stuck_row(client, monkeypatch):
    monkeypatch.setattr(mapper, "MAX_HELD_ROWS", 50)
    source = itertools.chain([SLOW], numbers := itertools.count())
    results = client.map("picky", source)
    assert next(results).index == 0
    assert next(numbers) <= 50
    results.close()


def test_a_model_without_batches_takes_bare_text(client):
    results = client.map("words", ["é", ["a", b"\xff"]])
    assert [result.outputs["W_out"].tolist() for result in results] == [["é".encode()], [b"a", b"\xff"]]


def test_a_model_that_reads_only_a_requests_first_row_still_answers_every_row(client):
    assert doubled(client.map("careless", range(40), batch_size=8)) == [[number] for number in range(40)]


@pytest.mark.parametrize(
    ("model", "options", "problem"),
    [
        ("absent", {}, "unknown model"),
        ("streams", {}, "decoupled"),
        ("picky", {"outputs": ["Z"]}, "no output 'Z'"),
        ("picky", {"version": 1.5}, "version is 1.5"),
    ],
)
def test_what_no_row_could_survive_is_raised_at_once(client, model, options, problem):
    with pytest.raises(inferbus.InferError, match=problem):
        client.map(model, [1], **options)


class Dataset:
    """As PyTorch's, it has no __iter__."""

    def __getitem__(self, index):
        return [3, 4][index]


@pytest.mark.parametrize("version", ["1", np.int64(1)])
def test_a_map_and_a_job_take_the_same_rows_and_versions(client, version):
    job = client.jobs.submit("picky", Dataset(), version=version)
    assert (
        doubled(client.map("picky", Dataset(), version=version)) == doubled(client.jobs.results(job.id)) == [[6], [8]]
    )


@pytest.mark.parametrize("rows", [7, "text", {"X": [1]}])
def test_one_row_in_place_of_many_is_refused(client, rows):
    for call in (client.map, client.jobs.submit):
        with pytest.raises(inferbus.InferError, match="an item for each row"):
            list(call("picky", rows))


async def test_results_do_not_wait_for_an_asynchronous_sources_next_row(server):
    answered = asyncio.Event()

    async def rows():
        yield 1
        await answered.wait()
        yield 2

    async with inferbus.AsyncClient(server.nats_url) as client:
        results = []
        async for result in client.map("picky", rows()):
            results.append(result)
            answered.set()
        assert doubled(results) == [[2], [4]]
        assert doubled([result async for result in client.map("picky", range(3))]) == [[0], [2], [4]]


def test_closing_the_client_ends_a_map(client):
    results = client.map("picky", itertools.count())
    next(results)
    client.close()
    with pytest.raises(inferbus.InferError, match="closed"):
        list(results)


def test_no_row_is_lost_when_the_worker_and_then_nats_are_killed(server, client):
    victims = {500: lambda: server.descendants("worker"), 15_000: lambda: server.descendants("--config")}
    total = 0
    for result in client.map("picky", np.arange(30_000, dtype=np.float32)):
        assert result.error is None and result.outputs["Y"] == 2 * result.index == 2 * total
        total += 1
        if total in victims:
            eventually(victims[total])[0].kill()
    assert total == 30_000
