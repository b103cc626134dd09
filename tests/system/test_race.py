"""The races run, and refuse what would make their figures false. Nothing here depends on speed."""

import dataclasses
import json
import shutil

import pytest

from inferbus.system.errors import SetupError
from inferbus_cli.main import main
from inferbus_loadtest.bench.racing.cases import CASES
from inferbus_loadtest.bench.racing.entrant import reached
from inferbus_loadtest.perf.target import Model
from kit.networks import with_outliers
from kit.repository import BATCHED, add_ensemble, add_model, add_python, parameter, step, tensor
from kit.server import Server

pytestmark = pytest.mark.skipif(not (shutil.which("wrk") and shutil.which("h2load")), reason="needs wrk and h2load")

ANSWERS_ONCE = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    answers = iter([True])

    def execute(self, requests):
        next(self.answers)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", r.inputs()[0].as_numpy())]) for r in requests]
"""


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    main(["bench", "race", f"--write-repository={(models := folder / 'models')}"])
    add_python(models, "wrong", config=BATCHED + parameter("factor", 2))
    for protocol in ("http", "grpc"):
        add_model(models, f"once_{protocol}", f'backend: "python"\n{BATCHED}', {"model.py": ANSWERS_ONCE})
    with Server("serve", folder, f"--model-repository={models}") as server:
        yield server


@pytest.fixture
async def entrant(other, tmp_path):
    async with reached("it", other.http, other.grpc, 0, tmp_path) as entrant:
        yield entrant


@pytest.fixture
def bench(capsys):
    def rows_of(*arguments):
        main(["bench", *arguments, "--rounds=1", "--seconds=1", "--warm-up-secs=0", "--json"])
        [rows] = json.loads(capsys.readouterr().out).values()
        assert all(
            row["a second"] > 0 and row["p50, ms"] <= row["p99, ms"] and row["CPU, µs a request"] for row in rows
        )
        return rows

    return rows_of


def test_a_running_server_is_raced_by_its_address(other, bench):
    address = [f"--other-url={other.http}", f"--other-grpc-url={other.grpc}", f"--other-pid={other.child.pid}"]
    ours, theirs = bench("race", "--case=grpc", "--mode=serve", *address)
    assert [(row["server"], row["cross-checked"]) for row in (ours, theirs)] == [("serve", True), ("the other", True)]
    assert ours["times the other"] == pytest.approx(ours["a second"] / theirs["a second"], abs=0.01)
    assert 50 < ours["memory, MB"] < theirs["memory, MB"]  # which has three models more


def test_an_ensemble_is_compared_with_the_bare_runtime_of_its_onnx_step(repository, bench):
    add_python(repository, "first")
    add_model(repository, "network", "max_batch_size: 8", {"model.onnx": with_outliers().SerializeToString()})
    steps = step("network", {"X": "M"}, {"Y": "Y"}), step("first", {"X": "X"}, {"Y": "M"})
    ends = tensor("input", "X", dims=[64]) + tensor("output", "Y", dims=[16])
    add_ensemble(repository, "both", *steps, config=f"max_batch_size: 8\n{ends}")
    ours, *bare = bench("race", "--model=both", f"--model-repository={repository}", "--mode=up")
    best = max(row["a second"] for row in bare)
    assert ours["of the bare runtime"] == pytest.approx(ours["a second"] / best, abs=0.001)


def test_growth_compares_more_connections_and_more_models_with_few(bench):
    few, *more = bench("growth", "--mode=serve", "--connections=100", "--models=12")
    assert [(row["connections"], row["models"]) for row in (few, *more)] == [(64, 10), (100, 10), (64, 12)]
    for row in more:
        assert row["clients served"] > row["connections"] / 4
        times = row["CPU, µs a request"] / few["CPU, µs a request"]
        assert 1 + row["CPU's growth, %"] / 100 == pytest.approx(times, rel=0.02)


@pytest.mark.parametrize("name", CASES)
async def test_each_case_passes_its_own_model_and_no_wrong_one(entrant, name):
    await entrant.runner(CASES[name])
    with pytest.raises(SetupError, match="it: model 'wrong' gave a wrong answer"):
        await entrant.runner(dataclasses.replace(CASES[name], model=Model("wrong")))


@pytest.mark.parametrize(("name", "complaint"), [("http", "requests got an error"), ("grpc", "count 0 successes")])
async def test_errors_under_load_do_not_pass_for_answers(entrant, name, complaint):
    runner = await entrant.runner(dataclasses.replace(CASES[name], model=Model(f"once_{name}"), clients=1))
    with pytest.raises(SetupError, match=complaint):
        await runner(1)


def test_a_program_that_is_not_there_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "agreement", "--repository=.", "--model=m", "--server=./no-server"])
    assert "cannot run './no-server'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--case=http", "sudo apt-get install wrk"),
        ("--case=embed", "named by --model"),
        ("--model=embed", "--model-repository"),
        ("--other-url=127.0.0.1:1", "needs --other-grpc-url"),
    ],
)
def test_a_race_that_cannot_start_says_what_it_lacks(flag, complaint, capsys, monkeypatch):
    monkeypatch.setattr("inferbus_loadtest.bench.racing.generators.which", lambda name: None)
    with pytest.raises(SystemExit):
        main(["bench", "race", flag])
    assert complaint in capsys.readouterr().err
