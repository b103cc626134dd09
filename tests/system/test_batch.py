"""`inferbus batch`, by itself and against a cluster."""

import argparse
import json
import subprocess
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

from inferbus_cli.batch.engine import chosen_bus, on_thread
from kit.processes import INFERBUS, Process, eventually, inferbus, is_running
from kit.repository import BATCHED, add_ensemble, add_model, add_python, step, tensor
from kit.server import serving

RAISES, SLOW = -1, -4
CALLS_PICKY = """
import triton_python_backend_utils as pb_utils
class TritonPythonModel:
    def execute(self, requests):
        calls = [
            pb_utils.InferenceRequest(model_name="picky", requested_output_names=["Y"], inputs=request.inputs())
            for request in requests
        ]
        return [call.exec() for call in calls]
"""


@pytest.fixture(autouse=True)
def picky(repository):
    add_python(repository, "picky", "picky", BATCHED + tensor("output", "together", "INT32", [1]))


def test_bad_rows_are_reported_by_line_and_the_rest_go_on_through_a_cluster(repository, tmp_path):
    source, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    values = {10: RAISES, 20: "many"}
    source.write_text("Orders\n\nName;x\n" + "".join(f"é{n};{values.get(n, f'{n},5')}\n" for n in range(300)), "utf-16")
    with serving("up", repository) as server:
        run = inferbus("batch", "picky", source, "-o", output, "--only=Y", "--nats", server.nats_url)
        unknown = inferbus("batch", "absent", source, "-o", tmp_path / "none.csv", "--nats", server.nats_url)
    assert run.returncode == 3 and f"{source}, line 14: " in run.stderr and "line 24: input 'X' is 'many'" in run.stderr
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert "told to raise" in rows[10].pop("error") and "'many'" in rows[20].pop("error")
    assert [row.pop("model_version") for row in rows] == [None if n in values else 1 for n in range(300)]
    assert rows == [{"Name": f"é{n}", "Y": None if n in values else [2 * n + 1]} for n in range(300)]
    assert unknown.returncode == 1 and "unknown model 'absent'" in unknown.stderr
    assert not list(tmp_path.glob("*none*"))


def test_a_killed_run_leaves_no_process_and_the_same_command_finishes_it(repository, tmp_path):
    values = np.arange(1000, dtype=np.float32)
    values[[10, 20, 30, 500, 501, 990]] = SLOW
    np.save(source := tmp_path / "in.npy", values)
    output, note = tmp_path / "out.parquet", tmp_path / ".out.parquet.inferbus"
    arguments = ["batch", "picky", source, "-o", output, "--model-repository", repository, "--batch-size=1"]
    with Process([*INFERBUS, *arguments], tmp_path / "log") as first:
        eventually(lambda: note.exists() and json.loads(note.read_text())["rows"])
        instances = first.descendants()
        first.child.kill()
    eventually(lambda: instances and not any(map(is_running, instances)))
    assert not output.exists()
    second = inferbus(*arguments)
    assert second.returncode == 0 and "resuming after row" in second.stderr, second.stderr
    table = pq.read_table(output).to_pydict()
    assert table["row"] == list(range(1000)) and table["Y"] == (2 * values[:, None]).tolist()


def test_a_pipe_goes_through_a_model_that_calls_another(repository, tmp_path):
    add_model(repository, "caller", f'backend: "python"\n{BATCHED}', {"model.py": CALLS_PICKY})
    add_model(repository, "broken", "not a config")
    flags = ["--input-format=lines", "-o", tmp_path / "out.csv", "--model-repository", repository, "--keep-inputs"]
    subprocess.run([*INFERBUS, "batch", "caller", "-", *flags], input=b"1 2\n\n3\n", check=True, timeout=170)
    assert (tmp_path / "out.csv").read_text() == 'line,text,Y,error,model_version\n1,1 2,"[2.0,4.0]",,1\n3,3,[6.0],,1\n'


def test_an_output_is_not_taken_for_done_once_a_step_of_its_model_has_changed(repository, tmp_path):
    add_ensemble(repository, "chain", step("picky", {"X": "X"}, {"Y": "Y"}), config=BATCHED)
    (source := tmp_path / "in.csv").write_text("X\n1\n")
    arguments = ["batch", "chain", source, "-o", tmp_path / "out.csv", "--model-repository", repository]
    assert inferbus(*arguments).returncode == 0
    with (repository / "picky/1/model.py").open("a") as code:
        code.write("# retrained\n")
    again = inferbus(*arguments)
    assert again.returncode == 1 and "model 'picky' has changed" in again.stderr


def test_the_input_is_never_the_output(repository, tmp_path):
    (source := tmp_path / "in.csv").write_text("X\n1\n")
    run = inferbus("batch", "picky", source, "-o", source, "--model-repository", repository, "--overwrite")
    assert run.returncode == 1 and "both the input and the output" in run.stderr and source.read_text() == "X\n1\n"


def test_its_loop_has_stopped_before_the_interpreter_ends(nats):
    with on_thread(chosen_bus(argparse.Namespace(model_repository=None, nats=nats.url))):
        (thread,) = (each for each in threading.enumerate() if each.name == "inferbus-batch")
    assert not thread.is_alive()
