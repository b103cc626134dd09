import json
import os
import subprocess
import sys
import warnings

import pytest
from onnx import TensorProto, helper

from inferbus_workers.backends.catalog import BACKENDS
from inferbus_workers.tools.check.paths import check_path
from kit.processes import inferbus
from kit.repository import BATCHED, X_TO_Y, add_ensemble, add_model, add_python, parameter, step, tensor

DYNAMIC = "dynamic_batching { }\n"
FIXED = "max_batch_size: 8\n" + tensor("input", "X", dims=[2]) + tensor("output", "Y", dims=[2])
EXECUTE = "class TritonPythonModel:\n    def execute(self, requests): ...\n"
FUSSY = """
from inferbus_workers.backends.api import LoadError

class Fussy:
    def __init__(self, spec):
        self.refusals = [LoadError("'Y' in config.pbtxt is unknown; write Z")]

    def start(self, config):
        raise self.refusals.pop()

    complete_config = execute = stop = lambda self, given: given
"""


def onnx_sum():
    left, right, total = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 2]) for name in ("left", "right", "total")
    )
    graph = helper.make_graph([helper.make_node("Add", ["left", "right"], ["total"])], "graph", [left, right], [total])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return {"model.onnx": model.SerializeToString()}


def assert_findings(path, severity, *expected):
    """Each of `expected` is a piece of "file:line: message; fix", and there are no others."""
    found = [f"{f.file}:{f.line}: {f.message}; {f.fix}" for f in check_path(path) if f.severity == severity]
    assert len(found) == len(expected), found
    for line, words in zip(found, expected, strict=True):
        assert words in line, found


def test_every_tensor_that_differs_from_an_onnx_file_gets_its_line_and_its_edit(repository):
    config = "max_batch_size: 4\n" + tensor("input", "left", dims=[5]) + tensor("input", "right", "INT8", [2])
    add_model(repository, "sum", config + 'output { name: "totl" }\ninstance_group { kind: CPU }', onnx_sum())
    result = inferbus("check", repository, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["errors"]) == (1, 4)
    errors = [finding for finding in report["findings"] if finding["severity"] == "error"]
    assert [(finding["line"], finding["fix"]) for finding in errors] == [
        (2, "write data_type: TYPE_FP32 dims: [2]"),
        (3, "write data_type: TYPE_FP32 dims: [2]"),
        (4, "write 'total'"),
        (5, "write kind: KIND_CPU"),
    ]
    assert "[-1, 2]" in errors[0]["message"] and "[-1, 5]" in errors[0]["message"]


def test_a_sound_repository_passes_and_the_command_imports_no_runtime(repository):
    add_model(repository, "sum", None, onnx_sum())
    add_ensemble(repository, "double", step("sum", {"left": "X", "right": "X"}, {"total": "Y"}), config=X_TO_Y)
    (repository / "double/config.pbtxt").write_text(
        (repository / "double/config.pbtxt").read_text().replace("[-1]", "[-1, 2]")
    )
    command = [sys.executable, "-X", "importtime", "-m", "inferbus_cli", "check", repository]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "0 errors, 0 warnings\n")
    assert "inferbus_workers" in result.stderr and "onnxruntime" not in result.stderr


def test_every_tensor_that_differs_from_an_openvino_model_is_reported_and_its_types_are_free(repository):
    config = 'backend: "openvino" default_model_filename: "model.onnx"\n' + tensor("input", "left", "INT32", [-1, 2])
    add_model(repository, "sum", config + tensor("input", "right", dims=[-1, 5]) + tensor("output", "totl"), onnx_sum())
    assert_findings(repository, "error", ":3: 1/model.onnx: input 'right' has shape [-1, 2]", "write 'total'")


def test_a_parameter_that_a_backend_refuses_gets_its_line(repository):
    add_model(repository, "sum", "\n" + parameter("intra_op_thread_count", "many"), onnx_sum())
    assert_findings(repository, "error", "config.pbtxt:2: parameter intra_op_thread_count")


def test_a_plug_in_is_started_only_once(repository, tmp_path, monkeypatch):
    (info := tmp_path / "site/fussy-1.0.dist-info").mkdir(parents=True)
    (info / "entry_points.txt").write_text("[inferbus.backends]\nfussy = fussy:Fussy\n")
    (info / "METADATA").write_text("Name: fussy\nVersion: 1.0\n")
    (info.parent / "fussy.py").write_text(FUSSY)
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
    add_model(repository, "m", f'backend: "fussy"\n{X_TO_Y}')
    assert_findings(repository, "error", ":3: 'Y' in config.pbtxt is unknown; write Z")


def test_an_exported_program_is_compared_by_the_names_of_its_arguments(repository):
    import torch

    class Scale(torch.nn.Module):
        def forward(self, values, factor):
            return values * factor

    config = (
        tensor("input", "factor", "INT64", [1]) + tensor("input", "values", dims=[4]) + tensor("output", "Y", dims=[3])
    )
    with warnings.catch_warnings(action="ignore"):
        exported = torch.export.export(Scale(), (torch.ones(3), torch.ones(1, dtype=torch.int64)))
        torch.export.save(exported, add_model(repository, "m", config) / "1/model.pt2")
    assert_findings(repository, "error", ":2: 1/model.pt2: input 'values' has shape [3], but config.pbtxt makes it [4]")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("\n\ndef oops(:\n", "model.py:3: SyntaxError"),
        (EXECUTE.replace("TritonPython", "My"), "model.py:1: has no class named TritonPythonModel; rename MyModel"),
        ("import absent\nclass TritonPythonModel: ...\n", "model.py:2: TritonPythonModel has no execute"),
        ("class TritonPythonModel(dict): ...\n", "has no execute"),
        (f"{EXECUTE}1 / 0\n", "model.py:3: ZeroDivisionError"),
        (f"{EXECUTE}import os\nos._exit(3)\n", "exited with status 3"),
    ],
)
def test_a_python_model_that_could_not_load_is_told_why(repository, source, words):
    assert_findings(add_model(repository, "m", X_TO_Y, {"model.py": source}), "error", words)


def test_a_python_model_completes_its_config_and_is_never_initialized(repository):
    source = f"""{EXECUTE}
    def initialize(self, args):
        open({str(repository / "initialized")!r}, "w")

    @staticmethod
    def auto_complete_config(config):
        print("chatter")
        config.set_max_batch_size(4)
        return config
"""
    add_model(repository, "m", X_TO_Y, {"model.py": source})
    assert_findings(repository, "warning", "max_batch_size is 4, but without dynamic_batching")
    assert not (repository / "initialized").exists()


def test_what_is_not_installed_is_only_a_warning(repository, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    add_model(repository, "a", None, onnx_sum())
    add_model(repository, "b", X_TO_Y, {"model.py": f"import absent\n{EXECUTE}"})
    extra = BACKENDS["onnxruntime"].extra
    assert_findings(repository, "warning", f"inferbus[{extra}]", "model.py:1: needs the package 'absent'")
    assert_findings(repository, "error")


def test_the_files_that_a_config_names_must_be_there(repository):
    data = "data_type: TYPE_FP32 dims: 2"
    config = (
        tensor("input", "X")
        + tensor("output", "Y", more='label_filename: "labels.txt"')
        + f'model_warmup {{ batch_size: 1 inputs {{ key: "X" value {{ {data} input_data_file: "x" }} }} }}\n'
        + f'sequence_batching {{ state {{ input_name: "I" output_name: "O" {data}\n'
        + f'initial_state {{ {data} data_file: "s" }} }} }}'
    )
    folder = add_python(repository, "m", config=config)
    (folder / "warmup").mkdir()
    (folder / "warmup/x").write_bytes(bytes(7))
    assert_findings(
        folder, "error", ":3: cannot read the labels", "7 bytes; FP32 of shape [2] needs 8", "state/s is missing"
    )


def test_one_ensemble_is_checked_with_its_steps_and_without_the_other_models(repository):
    add_python(repository, "part", config=FIXED + DYNAMIC)
    add_model(repository, "unrelated", "nonsense")
    steps = [
        step("prat", {"X": "X"}, {"Y": "a"}),
        step("part", {"X": "a"}, {"Y": "b"}, version=2),
        step("whole", {"X": "b"}, {"Y": "c"}),
        step("part", {"X": "c"}, {"Y": "Y"}),
    ]
    conditions = parameter("inferbus.run_if.0", "not flag") + parameter("inferbus.run_if.9", "a")
    folder = add_ensemble(repository, "whole", *steps, config=BATCHED.replace("[-1]", "[3]") + conditions)
    assert_findings(
        folder,
        "error",
        ":5: step 'prat' reads 'flag', which nothing provides",
        ":6: parameter 'inferbus.run_if.9' names no step",
        ":8: step 'prat' is not in the model repository; write 'part'",
        ":9: step 'part' asks for version 2",
        ":10: step 'whole' leads back",
        ":11: tensor 'Y' is FP32 [-1, 3] in the ensemble, but FP32 [-1, 2] in step 'part'",
    )


def test_decoupled_steps_must_follow_one_another_even_inside_another_ensemble(repository):
    add_python(repository, "stream", config=X_TO_Y + "model_transaction_policy { decoupled: true }")
    add_ensemble(repository, "inner", step("stream", {"X": "X"}, {"Y": "Y"}), config=X_TO_Y)
    for name, source in (("in_line", "a"), ("abreast", "X")):
        steps = step("stream", {"X": "X"}, {"Y": "a"}), step("inner", {"X": source}, {"Y": "Y"})
        add_ensemble(repository, name, *steps, config=X_TO_Y)
    assert_findings(repository, "error", "abreast/config.pbtxt:6: step 'stream' and step 'inner' are decoupled")


def test_what_this_server_lacks_is_an_error_in_a_repository_and_a_warning_in_a_file(repository):
    config = f'backend: "abacus"\nruntime: "x"\n{X_TO_Y}' + parameter("inferbus.colour", "red")
    folder = add_model(repository, "m", config)
    expected = (":1: backend 'abacus'", ":2: runtime 'x'", ":5: parameter 'inferbus.colour'")
    assert_findings(repository, "error", *expected)
    assert_findings(folder / "config.pbtxt", "warning", *expected)
    assert inferbus("check", folder / "config.pbtxt").returncode == 0


@pytest.mark.parametrize(
    ("config", "severity", "expected"),
    [
        (BATCHED, "warning", [":1: max_batch_size is 8, but without dynamic_batching"]),
        ("", "warning", ["sets nothing"]),
        (f"\x1b[32m{X_TO_Y}", "error", ["a terminal's colour code"]),
        (X_TO_Y + DYNAMIC, "warning", [":3: dynamic_batching never joins requests"]),
        (BATCHED + DYNAMIC, "warning", [":2: input 'X' has dims [-1], so only equal shapes"]),
        (BATCHED + DYNAMIC + parameter("inferbus.pad", "X"), "warning", []),
        (BATCHED.replace("[-1]", "[-1] allow_ragged_batch: true", 1) + DYNAMIC, "warning", []),
        (X_TO_Y + "optimization {\neager_batching: true }", "warning", [":4: optimization.eager_batching has no"]),
        ('input { name: "X" dims: 1 }', "warning", [":1: input 'X' has no data_type"]),
        (BATCHED + DYNAMIC + parameter("inferbus.pad", "Z"), "error", [":5: parameter inferbus.pad names 'Z'"]),
        (X_TO_Y + parameter("path", "${dir}"), "error", [":3: '${dir}' is an unfilled"]),
        ('input { name: "X" data_type: ${t} dims: 1 }\n' + tensor("output", "Y", dims=[0]), "error", ["${t}", "[0]"]),
    ],
)
def test_a_config_by_itself(tmp_path, config, severity, expected):
    (tmp_path / "m.pbtxt").write_text(config)
    assert_findings(tmp_path / "m.pbtxt", severity, *expected)


def test_a_folder_that_could_not_be_served_is_an_error(repository):
    assert_findings(repository / "absent", "error", "does not exist")
    assert_findings(repository, "error", "holds no model")
    add_model(repository, "empty", 'name: "other"\nbackend: "python"')
    (repository / "versionless").mkdir()
    assert_findings(repository, "error", "model.py is missing", ":1: name is 'other'", "no version folder")
