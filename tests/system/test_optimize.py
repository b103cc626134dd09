import json

import numpy as np
import onnx
import pytest

from kit import networks
from kit.processes import eventually, inferbus
from kit.repository import add_ensemble, add_model, add_python, step, tensor
from kit.server import serving

PORTS = tensor("input", "X", dims=(3, 8, 8)) + tensor("output", "Y", dims=(10,))
CONFIG = f'backend: "onnxruntime" max_batch_size: 4 {PORTS}'


def add_classifier(repository, config=CONFIG, **options):
    return add_model(repository, "net", config, {"model.onnx": networks.classifier(**options).SerializeToString()})


def optimize(*arguments, status=0):
    done = inferbus("optimize", *arguments, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) if done.stdout else done.stderr


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_a_polling_server_serves_each_new_version_under_the_old_config(repository, tmp_path):
    folder = add_classifier(repository, f"{CONFIG} version_policy {{ all {{}} }}", opset=11)
    np.save(samples := tmp_path / "images.npy", networks.images(40))
    with serving("serve", repository, "--model-control-mode=poll", "--repository-poll-secs=0.05") as server:
        half = optimize(folder, "--precision=FP16")
        eighth = optimize(folder, "--precision=int8", "--samples", samples)
        eventually(lambda: server.get("/v2/models/net/versions/3/ready").status == 200)
        answers = [server.infer("net", {"X": networks.images(4)}, model_version=v)["Y"] for v in "123"]
    assert "cannot load" not in server.log and sorted(path.name for path in folder.iterdir()) == [
        *"123",
        "config.pbtxt",
    ]
    assert 0 < relative_error(answers[1], answers[0]) < 0.002 < relative_error(answers[2], answers[0]) < 0.05
    assert (eighth["from_version"], eighth["calibration_samples"], eighth["checked_samples"]) == (1, 30, 10)
    assert eighth["errors"][0]["error"] == pytest.approx(relative_error(answers[2], answers[0]), rel=0.5)
    assert eighth["converted_bytes"] < half["converted_bytes"] < 0.6 * half["original_bytes"]
    assert half["converted_bytes"] == (folder / "2/model.onnx").stat().st_size and "random inputs" in half["notes"][0]
    assert [timing["rows"] for timing in half["timings"]] == [1, 4]
    assert json.loads((folder / "3/optimized.json").read_text()) | {"written": str(folder / "3")} == eighth
    onnx.checker.check_model(folder / "2/model.onnx")
    assert "quantized already" in optimize(folder / "3", "--precision=fp16", status=1)


def test_past_the_tolerance_nothing_is_written(repository, tmp_path):
    folder = add_classifier(repository)
    np.save(samples := tmp_path / "images.npy", networks.images(8))
    done = inferbus("optimize", folder, "--precision=int8", "--samples", samples, "--tolerance=0.001%")
    assert done.returncode == 3 and "Refused: the error is past the tolerance of 0.001% on 2 samples" in done.stdout
    assert "3 of 3 layers" in done.stderr and "1 of 3 layers" in done.stdout
    assert sorted(path.name for path in folder.rglob("*")) == ["1", "config.pbtxt", "model.onnx"]


def test_an_overflow_in_fp16_is_refused_whatever_the_tolerance(repository):
    report = optimize(add_classifier(repository, None, gain=100), "--precision=fp16", "--tolerance=1", status=3)
    assert report["overflow"] == "wide" and report["written"] is None


def test_samples_may_come_through_the_ensemble_that_prepares_them(repository, tmp_path):
    add_model(repository, "net", None, {"model.onnx": networks.with_outliers().SerializeToString()})
    add_python(repository, "front", config=f"max_batch_size: 4 {tensor('input', 'X')} {tensor('output', 'Y')}")
    steps = step("front", {"X": "raw"}, {"Y": "ready"}), step("net", {"X": "ready"}, {"Y": "Y"})
    add_ensemble(
        repository, "all", *steps, config=f"max_batch_size: 4 {tensor('input', 'raw')} {tensor('output', 'Y')}"
    )
    rows = np.random.default_rng(0).random((60, 64)).tolist()
    (samples := tmp_path / "load.json").write_text(json.dumps({"data": [{"raw": row} for row in rows]}))
    report = optimize(repository / "net", "--precision=int8", "--through=all", "--samples", samples, "--dry-run")
    assert report["checked_samples"] == 15  # which would be refused, were the outliers not smoothed
    assert report["accepted"] and not (repository / "net/2").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--precision=int8"], "give --samples"),
        (["--precision=fp16", "--samples=missing.npy"], "missing.npy: No such file"),
        (["--precision=fp16", "--gpus=none"], "there is no GPU"),
    ],
)
def test_mistakes_are_named(repository, flags, words):
    assert words in optimize(add_classifier(repository), *flags, status=1)
