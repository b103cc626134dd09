"""Output files: their values, resuming them, and leaving others' alone."""

import argparse
import contextlib
import csv
import datetime
import decimal
import itertools
import json
import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from inferbus.description import Description, Port, Sample
from inferbus.system.errors import SetupError
from inferbus_cli.batch import output as output_module
from inferbus_cli.batch.layout import Layout, Line
from inferbus_cli.batch.output import Destination, written
from inferbus_cli.batch.progress import Progress
from inferbus_cli.batch.reading import add_reading_flags, read_columns

OUTPUTS = Port("label", "BYTES", (1,)), Port("score", "FP32", (1,)), Port("vector", "FP16", (-1,))
MODEL = Description("model", 8, (Port("text", "BYTES", (1,)),), OUTPUTS)
FORMATS = ["jsonl", "csv", "parquet"]


def answer(label=b"yes"):
    return {"label": np.array([label], object), "score": np.float32([0.1]), "vector": np.float16([1, 2.5])}


def destination(path, overwrite=False, mix=False):
    return Destination(
        argparse.Namespace(output=str(path), output_format=None, overwrite=overwrite, allow_model_change=mix)
    )


def convert(source, path, label=b"yes"):
    add_reading_flags(parser := argparse.ArgumentParser())
    with (
        read_columns(parser.parse_args([str(source)]), MODEL) as columns,
        written(destination(path), Layout.of(MODEL, (), columns), {}) as output,
    ):
        for record in columns.table.records():
            output.add(Line(columns.carried(record), {} if record.problem else answer(label), record.problem, 3))
    return path


def count_to(last, path, overwrite=False, identity="same", stop_at=None, model="old", mix=False, modified_at=0):
    """Gives the row from which it went on."""
    to = destination(path, overwrite, mix)
    models = {"m": Description("m", 0, (), (), fingerprint=model, version=1, sample=Sample("alike", modified_at))}
    with written(to, Layout(["n"], {}, "error", version="model_version"), {"input": identity}, models) as output:
        for number in range(resumed_from := output.rows, last):
            if number == stop_at:
                raise KeyboardInterrupt
            output.add(Line({"n": str(number)}, {}, version=1))
    return resumed_from


def numbers_in(path):
    if path.suffix == ".parquet":
        return [int(row["n"]) for row in pq.read_table(path).to_pylist()]
    lines = path.read_text().splitlines()
    return [int(row["n"]) for row in (csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines))]


def test_each_format_has_carried_columns_then_outputs_then_the_error_and_the_version(tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text('{"text": "a", "label": 1, "any": [1]}\nbad\n{"text": "b", "label": 2.5, "any": "x"}\n')
    first, failed, _ = convert(source, tmp_path / "out.jsonl").read_text().splitlines()
    assert first == '{"label":1,"any":[1],"output_label":"yes","score":0.1,"vector":[1.0,2.5],"model_version":3}'
    assert json.loads(failed)["score"] is None and "not JSON" in json.loads(failed)["error"]
    assert convert(source, tmp_path / "out.csv").read_text().splitlines()[:2] == [
        "label,any,output_label,score,vector,error,model_version",
        '1,[1],yes,0.1,"[1.0,2.5]",,3',
    ]
    table = pq.read_table(convert(source, tmp_path / "out.parquet")).to_pydict()
    assert (table["label"], table["any"]) == ([1, None, 2.5], ["[1]", None, "x"])
    assert (table["output_label"], table["vector"]) == (["yes", None, "yes"], [[1, 2.5], None, [1, 2.5]])
    assert table["model_version"] == [3] * 3


def test_parquet_columns_keep_their_types_and_go_to_any_format(tmp_path):
    carried = {
        "at": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns", "UTC")),
        "day": [datetime.date(2024, 1, 2)],
        "cost": [decimal.Decimal("1.10")],
        "kind": pa.array(["a"]).dictionary_encode(),
        "raw": [b"\xff"],
        "nested": [{"a": [1, 2]}],
        "pairs": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
        "fixed": pa.array([[1, 2]], pa.list_(pa.float32(), 2)),
    }
    pq.write_table(pa.table({"text": ["a"], **carried}), source := tmp_path / "in.parquet")
    copied = pq.read_table(convert(source, tmp_path / "out.parquet"))
    assert copied.select(list(carried)).equals(pq.read_table(source, columns=list(carried)))
    row = json.loads(convert(source, tmp_path / "out.jsonl").read_text())
    assert (row["at"], row["cost"], row["raw"]) == ("2023-11-14 22:13:20.123456789Z", "1.10", {"base64": "/w=="})
    assert ",2024-01-02,1.10,a," in convert(source, tmp_path / "out.csv").read_text()


@pytest.mark.parametrize("text", ["=1+1", "+SUM(A1)", "-2+3", "@cmd", "\t=1", " =1", "\uff1d1"])
def test_no_cell_of_csv_is_a_formula(tmp_path, text):
    (source := tmp_path / "in.jsonl").write_text(json.dumps({"text": "a", text: text, "n": "-5.5", "s": "a;=1"}))
    header, row = csv.reader((lines := convert(source, tmp_path / "out.csv", text.encode()).read_text()).splitlines())
    assert header[0] == row[0] == row[3] == f"'{text}"
    assert ',-5.5,"a;=1",' in lines


def test_csv_goes_back_in_the_style_that_it_came_in(tmp_path):
    (source := tmp_path / "in.csv").write_text("text;cost\na;1,5\n", "utf-16")
    expected = 'cost;label;score;vector;error;model_version\n"1,5";yes;0,1;"[1.0,2.5]";;3\n'
    assert convert(source, tmp_path / "out.csv").read_bytes() == expected.encode("utf-8-sig")


@pytest.mark.parametrize("ending", FORMATS)
def test_a_run_killed_before_any_of_its_steps_on_disk_resumes_to_the_same_file(tmp_path, monkeypatch, ending):
    class Killed(BaseException):
        pass

    def step(real):
        def unless_killed(*arguments):
            if next(steps) >= last_step:  # and every step after it, since a dead process cleans nothing up
                raise Killed
            return real(*arguments)

        return unless_killed

    monkeypatch.setattr(output_module, "SAVE_EVERY_S", 0)
    starts = set()
    for last_step in range(18):
        path, steps = tmp_path / f"{last_step}.{ending}", itertools.count()
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(os, "fsync", step(lambda _: None))
            patch.setattr(os, "replace", step(os.replace))
            count_to(2, path)
        assert not path.exists() or numbers_in(path) == [0, 1]
        if (partial := destination(path).partial).exists():
            with partial.open("ab") as file:
                file.write(b"half a ro")
        starts.add(count_to(2, path))
        assert numbers_in(path) == [0, 1] and not partial.exists()
    assert starts == {0, 1, 2}


@pytest.mark.parametrize("name", ["out.csv", "out.csv.partial"])
def test_a_strangers_file_is_replaced_only_on_request(tmp_path, name):
    (tmp_path / name).write_text("precious")
    with pytest.raises(SetupError, match="not this run's work"):
        count_to(3, tmp_path / "out.csv")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "precious")]
    with pytest.raises(KeyboardInterrupt):
        count_to(3, tmp_path / "out.csv", overwrite=True, stop_at=2)
    assert count_to(3, tmp_path / "out.csv", overwrite=True) == 2
    assert numbers_in(tmp_path / "out.csv") == [0, 1, 2]


def test_another_runs_work_is_kept_whether_finished_or_not_and_so_are_edits(tmp_path):
    path = tmp_path / "out.jsonl"
    with pytest.raises(KeyboardInterrupt):
        count_to(3, path, stop_at=2)
    for resumed_from in (2, 3):
        with pytest.raises(SetupError, match="another input"):
            count_to(3, path, identity="other")
        assert count_to(3, path) == resumed_from
    assert count_to(3, path, overwrite=True) == 0
    path.write_text("edited")
    with pytest.raises(SetupError, match="not this run's work"):
        count_to(3, path)
    path.unlink()
    assert count_to(3, path) == 0


def test_neither_a_second_run_nor_a_file_that_appears_meanwhile_is_written_over(tmp_path):
    path, layout = tmp_path / "out.csv", Layout(["n"], {}, "error")
    with pytest.raises(SetupError, match="something else wrote"), written(destination(path), layout, {}):
        with pytest.raises(SetupError, match="another run is writing"):
            count_to(3, path, overwrite=True)
        path.write_text("precious")
    assert path.read_text() == "precious"


def test_the_time_left_counts_only_the_rows_of_this_run(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0)
    progress = Progress(total=10_000, done=5000, failed=2, quiet=True)
    assert progress.status(now=1) == "5,000 of 10,000 rows (50%), 2 failed, waiting"
    progress.done += 500
    assert progress.status(now=10) == "5,500 of 10,000 rows (55%), 2 failed, 50 rows/s, 1 min 30 s left"


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.parametrize("stop_at", [4, None])
@pytest.mark.parametrize("choice", ["overwrite", "mix"])
def test_rows_of_a_model_that_has_changed_are_kept_or_dropped_only_when_asked(tmp_path, ending, stop_at, choice):
    path = tmp_path / f"out.{ending}"
    with contextlib.suppress(KeyboardInterrupt):
        count_to(9, path, stop_at=stop_at)
    with pytest.raises(SetupError, match=f"model 'm' has changed since it answered {stop_at or 9} rows"):
        count_to(9, path, model="new")
    assert count_to(9, path, model="new", **{choice: True}) == (0 if choice == "overwrite" else stop_at or 9)
    assert numbers_in(path) == list(range(9))


@pytest.fixture
def begun_by_first_release(tmp_path):
    (tmp_path / "out.csv.partial").write_text("n,error\n0,\n1,\n")
    identity = {"input": "same", "output format": "csv", "set of columns": "['n', 'error']"}
    note = {"format": 1, "identity": identity, "rows": 2, "failed": 0, "size": 14, "models": {"m": "alike"}}
    (tmp_path / ".out.csv.inferbus").write_text(json.dumps(note | {"replaces": None, "finished": None}))
    return tmp_path / "out.csv"


def test_a_file_that_the_first_release_began_goes_on_in_its_own_columns(begun_by_first_release):
    assert count_to(3, begun_by_first_release) == 2
    assert begun_by_first_release.read_text() == "n,error\n0,\n1,\n2,\n"
    with pytest.raises(SetupError, match="has changed"):
        count_to(3, begun_by_first_release, model="new")


def test_such_a_file_is_not_trusted_once_bytes_outside_its_sample_may_have_changed(begun_by_first_release):
    with pytest.raises(SetupError, match="has changed"):
        count_to(3, begun_by_first_release, modified_at=time.time() + 9)
    assert count_to(1, begun_by_first_release, modified_at=time.time() + 9, overwrite=True) == 0
    assert begun_by_first_release.read_text() == "n,error,model_version\n0,,1\n"
