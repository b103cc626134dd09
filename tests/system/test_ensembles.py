import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from kit.processes import eventually
from kit.repository import BATCHED, add_ensemble, add_python, parameter, step, tensor
from kit.server import floats, serving

HUNDRED_MB = 25_000_000  # floats


def link(model, source, target, version=-1):
    return step(model, {"X": source}, {"Y": target}, version)


@pytest.fixture(scope="module")
def server(command, tmp_path_factory):
    repository = tmp_path_factory.mktemp(command) / "models"
    add_python(repository, "double", config=BATCHED + parameter("factor", 2) + "dynamic_batching {}")
    add_python(repository, "versioned", config=BATCHED + "version_policy { all {} }", versions=(0, 1, 3))
    two_inputs = BATCHED.replace('"X"', '"A"') + tensor("input", "B")
    add_python(repository, "add", "add", two_inputs.replace("output { ", 'output { label_filename: "labels.txt" '))
    (repository / "add" / "labels.txt").write_text("cat\ndog\n")
    join = step("add", {"A": "a", "B": "b"}, {"Y": "Y"})
    add_ensemble(repository, "diamond", join, link("double", "X", "a"), link("versioned", "X", "b", version=1))
    add_ensemble(repository, "nested", link("diamond", "X", "a"), link("versioned", "a", "Y"))
    add_ensemble(repository, "pinned", link("versioned", "X", "Y", version=0))
    add_ensemble(repository, "unpinned", link("versioned", "X", "Y").replace("model_version: -1", ""))
    with serving(command, repository) as running:
        yield running


def test_branches_join_and_ensembles_nest(server, protocol):
    assert server.infer("diamond", {"X": floats([1, 2], [3, 4])}, protocol)["Y"].tolist() == [[3, 6], [9, 12]]
    assert server.infer("nested", {"X": floats([1, 2])}, protocol)["Y"].tolist() == [[5, 8]]


def test_concurrent_runs_keep_their_tensors_apart(server, threads):
    answers = threads.map(lambda number: server.infer("diamond", {"X": floats([number])})["Y"].item(), range(100))
    assert list(answers) == [3 * number for number in range(100)]


def test_an_ensemble_takes_its_steps_labels(server):
    assert server.infer("diamond", {"X": floats([1, 2])}, outputs=["Y"], classes=1)["Y"].item() == b"6.000000:1:dog"


def test_a_steps_error_names_the_step_and_keeps_its_code(server):
    with pytest.raises(InferenceServerException, match=r"'nested', step 'diamond'.*told to refuse") as caught:
        server.infer("nested", {"X": floats([1])}, parameters={"do": "refuse"})
    assert caught.value.status() == "400"


def test_steps_are_counted_under_their_own_models(server):
    before = server.statistics("add")["inference_count"]
    server.infer("nested", {"X": floats([1], [2])})
    eventually(lambda: server.statistics("add")["inference_count"] >= before + 2)


def test_a_hundred_megabytes_pass_through_every_step(server, protocol):
    sent = np.arange(HUNDRED_MB, dtype=np.float32)[None] % 1000
    assert np.array_equal(server.infer("diamond", {"X": sent}, protocol)["Y"], sent * 3)


def test_a_step_that_writes_to_its_input_does_not_change_its_siblings(server):
    sent = np.ones((1, 500_000), np.float32)
    assert np.array_equal(server.infer("diamond", {"X": sent}, parameters={"do": "scribble"})["Y"], sent * 3)


def test_a_large_input_that_a_model_keeps_is_not_overwritten(server):
    kept, later = (np.full((1, 500_000), value, np.float32) for value in (1, 2))
    server.infer("double", {"X": kept}, parameters={"do": "keep"})
    for _ in range(3):
        assert np.array_equal(server.infer("double", {"X": later}, parameters={"do": "recall"})["Y"], kept)


def test_a_step_runs_version_zero_if_it_says_so_and_the_highest_if_it_names_none(server):
    found = {name: server.infer(name, {"X": floats([1])})["Y"].item() for name in ("pinned", "unpinned")}
    assert found == {"pinned": 0, "unpinned": 3}
