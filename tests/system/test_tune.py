import argparse
import json
import signal

import pytest

from inferbus_cli import OWN_COMMAND
from inferbus_cli.commands import tune
from inferbus_cli.main import main
from inferbus_loadtest.bench.kit.simulated import write_simulated
from inferbus_loadtest.perf.traffic import Inputs
from inferbus_loadtest.tune import search
from inferbus_loadtest.tune.rig import Job, running
from inferbus_loadtest.tune.space import BATCH, DELAY
from kit.processes import INFERBUS, Process, eventually, is_running
from kit.repository import BATCHED, add_ensemble, add_model, step, tensor


@pytest.fixture
def config(repository):
    """Of a step that sleeps as long for a batch as for a row, and is given rows one by one."""
    file = write_simulated(repository, "slow", 20, 0, config={"dynamic_batching": None}) / "config.pbtxt"
    file.write_text(f"# Keep me.\n{file.read_text()}")
    ends = "max_batch_size: 8\n" + tensor("input", "X", "INT64", [1]) + tensor("output", "Y", "INT64", [1])
    add_ensemble(repository, "whole", step("slow", {"X": "X"}, {"Y": "Y"}), config=ends)
    return file


@pytest.mark.parametrize("applies", [False, True])
def test_an_ensemble_s_step_is_tuned_and_replaced_only_when_asked(config, tmp_path, capsys, monkeypatch, applies):
    # Short runs within a long budget, so that a slow machine still ends its search.
    monkeypatch.setattr("inferbus_cli.commands.tune.run_s_for", lambda budget_s: 0.1)
    monkeypatch.setattr("inferbus_loadtest.tune.trials.MAX_CONCURRENCY", 8)
    monkeypatch.setattr(search, "ROUNDS", 1)
    monkeypatch.chdir(tmp_path)
    before = config.read_text()
    space = ["--batch-sizes=8", "--instances=1", "--queue-delays=0"]
    main(["tune", "whole", "--model-repository=models", "--p99=30s", *space, "--json", *["--apply"] * applies])
    printed = capsys.readouterr()
    result, written = json.loads(printed.out), config if applies else config.with_name("config.tuned.pbtxt")
    assert (result["best"]["changes"], result["written"]) == ({"slow": {"batch_size": 8}}, {"slow": str(written)})
    assert result["gain"] > 1.5
    assert written.read_text() == f"{before}dynamic_batching {{ }}\n"
    assert (config.with_name("config.before-1.pbtxt") if applies else config).read_text() == before
    assert "slow: batch_size 8 -> " in printed.err
    assert result["verdict"] in (tmp_path / "whole-tuning.html").read_text()


@pytest.mark.parametrize("flag", ["--model-config-name=fast", "--server-flag=--model-config-name=fast"])
def test_the_config_that_is_served_is_the_one_that_is_tuned(config, repository, flag):
    (named := config.parent / "configs/fast.pbtxt").parent.mkdir()
    named.write_text(config.read_text())
    tune.add_arguments(parser := argparse.ArgumentParser())
    job = tune._job(parser.parse_args(["whole", f"--model-repository={repository}", flag]))
    assert (job.config_file("slow"), job.config_file("whole")) == (named, repository / "whole/config.pbtxt")
    assert job.serve[-1] == "--model-config-name=fast"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_search_leaves_no_process_and_changes_no_file(config, repository, tmp_path, number):
    def files():
        return {path: path.read_bytes() for path in repository.rglob("*") if path.is_file() and path.suffix != ".pyc"}

    before, flags = files(), [f"--model-repository={repository}", f"--report={repository}/report.html", "--apply"]
    with Process([*INFERBUS, "tune", "slow", *flags], tmp_path / "log", TMPDIR=str(tmp_path)) as tuner:
        family = eventually(lambda: len(found := tuner.descendants()) > 1 and found)
        tuner.child.send_signal(number)
        assert tuner.child.wait(60) == (130 if number == signal.SIGINT else -number)
    eventually(lambda: not any(map(is_running, family)))
    assert files() == before and "Traceback" not in tuner.log


async def test_a_config_that_does_not_load_or_is_over_the_memory_budget_is_a_problem(repository, monkeypatch):
    monkeypatch.setattr("inferbus_loadtest.tune.trials.MAX_CONCURRENCY", 1)
    file = write_simulated(repository, "m", 1, 0, parameters={"inferbus.max_instances": "2"}) / "config.pbtxt"
    serve = [*OWN_COMMAND, "serve", f"--model-repository={repository}"]
    async with running(Job("m", serve, lambda name: file, Inputs(), 30_000, 0.1, memory_bytes=2**20)) as rig:
        too_many = rig.space.moved(rig.space.original, {rig.space.index_of("m", "instances"): 4})
        assert "does not load" in (await rig.trial(too_many, 1)).problem
        assert "over the budget of 1 MiB" in (await rig.trial(rig.space.original, 1)).problem


async def test_batching_is_rejected_for_a_model_that_mixes_its_rows(repository):
    source = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        total = sum(request.inputs()[0].as_numpy() for request in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", total)]) for _ in requests]
"""
    file = add_model(repository, "m", f'backend: "python"\n{BATCHED}', {"model.py": source}) / "config.pbtxt"
    serve = [*OWN_COMMAND, "serve", f"--model-repository={repository}"]
    async with running(Job("m", serve, lambda name: file, Inputs(), 30_000, 1, values={DELAY: [10**6]})) as rig:
        batched = {rig.space.index_of("m", BATCH): 2, rig.space.index_of("m", DELAY): 10**6}
        trial = await rig.trial(rig.space.moved(rig.space.original, batched), 1)
    assert trial.problem == "it changes the answers in ['Y']"


def test_mistakes_are_named_before_a_server_starts(config, repository, capsys):
    for arguments, words in (
        (["absent"], "there is no model 'absent'"),
        (["whole", "--p99=50"], "with its unit"),
        (["whole", f"--report={config}/report.html"], "name another place in --report"),
    ):
        with pytest.raises(SystemExit):
            main(["tune", f"--model-repository={repository}", *arguments])
        assert words in capsys.readouterr().err
