import base64
import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.config.as_json import config_to_json
from inferbus.config.text import parse_config
from inferbus.samples.requests import Sample, read_samples, reshaped
from inferbus.system.errors import SetupError
from inferbus_workers.tools.optimize import graphs, int8
from inferbus_workers.tools.optimize.job import Bounds
from inferbus_workers.tools.optimize.measures import output_errors
from inferbus_workers.tools.optimize.profiles import profile_for, read_shapes
from inferbus_workers.tools.optimize.versions import Original
from kit import networks
from kit.repository import add_model, parameter, tensor


def config(*tensors, rows=8):
    return config_to_json(parse_config(f"max_batch_size: {rows} {' '.join(tensors)}", "config"))


TOKENS = config(tensor("input", "ids", "INT64"), tensor("input", "mask", "INT32", [2]))
IDS, MASK = [[1, 2, 3], [4, 5, 6]], [[1, 0], [0, 1]]
ROWS = [{"ids": ids, "mask": mask} for ids, mask in zip(IDS, MASK, strict=True)]
AS_JSON = {
    "rows": json.dumps(ROWS),
    "lines": "\r\n".join(map(json.dumps, ROWS)) + "\r\n\r\n",
    "columns": json.dumps({"IDS": IDS, "mask": MASK, "label": ["a", None]}),
    "streams": json.dumps({"data": [[row] for row in ROWS]}),
    "perf_analyzer": json.dumps(
        {
            "data": [
                {"ids": {"content": ids, "shape": [3]}, "mask": {"b64": base64.b64encode(np.int32(mask)).decode()}}
                for ids, mask in zip(IDS, MASK, strict=True)
            ]
        }
    ),
    "request": json.dumps(
        {"inputs": [{"name": "ids", "shape": [2, 3], "data": [*IDS[0], *IDS[1]]}, {"name": "mask", "data": MASK}]}
    ),
}


def read(path, model=TOKENS, most=10):
    return [{name: array.tolist() for name, array in s.inputs.items()} for s in read_samples([path], model, most)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", AS_JSON)
def test_each_form_of_json_gives_the_same_requests(tmp_path, form, encoding):
    (path := tmp_path / "samples.JSON").write_bytes(AS_JSON[form].encode(encoding))
    assert read(path) == [{name: [values] for name, values in row.items()} for row in ROWS]
    assert [array.dtype for array in read_samples([path], TOKENS, 1)[0].inputs.values()] == [np.int64, np.int32]


def test_numpy_files_and_folders_of_them_give_the_same_requests(tmp_path):
    for name in ("each", "columns"):
        (tmp_path / name).mkdir()
    np.savez(tmp_path / "all.npz", ids=IDS, mask=MASK)
    for number, row in enumerate(ROWS):
        np.savez(tmp_path / f"each/{number}.npz", **row)
    for name, array in (("ids", IDS), ("mask", MASK)):
        np.save(tmp_path / f"columns/{name}.npy", array)
    for litter in ("each/._0.npz", "columns/README.md"):
        (tmp_path / litter).write_text("no sample")
    expected = [{name: [values] for name, values in row.items()} for row in ROWS]
    assert read(tmp_path / "all.npz") == read(tmp_path / "each") == read(tmp_path / "columns") == expected


def test_a_text_input_takes_lines_and_whole_files(tmp_path):
    (tmp_path / "a.txt").write_bytes("caf\xe9\r\n\r\nsecond \r\n".encode("utf-8-sig"))
    (tmp_path / "b.JPG").write_bytes(b"\xff\xd8\n\0")
    texts = [sample["T"] for sample in read(tmp_path, config(tensor("input", "T", "BYTES", [1])))]
    assert texts == [[[b"caf\xc3\xa9"]], [[b"second "]], [[b"\xff\xd8\n\0"]]]


@pytest.mark.parametrize(
    ("rows", "dims", "stored", "count", "shape"),
    [
        (8, [2, 3], (2, 3), 1, (1, 2, 3)),
        (8, [2, 3], (5, 1, 2, 3), 5, (1, 2, 3)),
        (8, [1], (5,), 5, (1, 1)),
        (0, [1, 2, 3], (5, 2, 3), 5, (1, 2, 3)),
        (0, [-1, 3], (5, 3), 1, (5, 3)),
        (0, [-1, 3], (4, 5, 3), 4, (5, 3)),
    ],
)
def test_an_array_is_divided_by_the_models_shape(tmp_path, rows, dims, stored, count, shape):
    np.save(path := tmp_path / "x.npy", np.zeros(stored))
    samples = read_samples([path], config(tensor("input", "X", dims=dims), rows=rows), 10)
    assert [sample.inputs["X"].shape for sample in samples] == [shape] * count


def test_samples_are_taken_from_the_whole_file_and_reshaped_as_the_config_says(tmp_path):
    np.save(path := tmp_path / "x.npy", np.arange(1000))
    model = config(tensor("input", "X", dims=[1], more="reshape { shape: [] }"))
    assert [reshaped(s, model).inputs["X"].tolist() for s in read_samples([path], model, 4)] == [
        [0],
        [250],
        [500],
        [750],
    ]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"ids": [1]}, "lacks the input 'mask'"),
        ({"ids": [1.5], "mask": [1, 1]}, "'ids' cannot be read: it holds values that are not INT64"),
        ({"ids": [1], "mask": [2**40, 1]}, "'mask' cannot be read: it holds values that are not INT32"),
        ({"ids": [1], "mask": [[1, 1, 1]]}, r"has shape \[1, 3\]; the model takes \[N, 2\]"),
        ({"ids": IDS, "mask": [1, 1]}, "different numbers of samples"),
        ({"ids": [[1], [1, 2]], "mask": MASK}, "'ids' cannot be read"),
    ],
)
def test_a_sample_that_does_not_fit_is_named(tmp_path, entry, words):
    (path := tmp_path / "s.jsonl").write_text(f"{json.dumps(ROWS[0])}\n{json.dumps(entry)}")
    with pytest.raises(SetupError, match=f"s.jsonl, entry 2.*{words}"):
        read(path)


def test_a_pickle_is_never_loaded(tmp_path):
    np.savez(path := tmp_path / "s.npz", ids=np.array([print], object))
    with pytest.raises(SetupError, match="no NumPy file of numbers"):
        read(path)


KEYS = st.sampled_from(["data", "inputs", "ids", "mask", "name", "shape", "content", "b64"])
LEAVES = st.none() | st.integers() | st.floats() | KEYS


@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=12))
def test_any_json_gives_fitting_requests_or_a_plain_error(tmp_path_factory, value):
    (path := tmp_path_factory.getbasetemp() / "any.json").write_text(
        json.dumps({"mask": [1, 1], "ids": value}) + json.dumps(value)
    )
    try:
        assert all(np.shape(sample["mask"]) == (1, 2) for sample in read(path))
    except SetupError as error:
        assert "any.json" in str(error)


@pytest.mark.parametrize(
    ("old", "new", "error", "worst"),
    [
        ([[3.0, 4.0], [0.0, 0.0]], [[3.0, 4.5], [0.0, 0.0]], 0.1, 0.1),
        ([[1.0, -math.inf]], [[1.0, -math.inf]], 0, 0),
        ([[1.0, 2.0]], [[1.0, math.nan]], math.inf, math.inf),
        ([[3.0], [4.0]], [[3.0, 3.0], [4.0]], 0.6, 1),
        ([[1, 2], [3, 4]], [[1, 2], [3, 5]], 0.25, 0.5),
    ],
)
def test_the_error_is_relative_and_counts_whole_numbers_as_right_or_wrong(old, new, error, worst):
    (found,) = output_errors(*([{"Y": np.array(each)} for each in side] for side in (old, new)))
    assert (found.error, found.worst_sample) == pytest.approx((error, worst))


def test_a_plans_variable_dimensions_must_be_given():
    samples = [Sample("", {"ids": np.zeros((1, size))}) for size in (5, 9, 30)]
    with pytest.raises(SetupError, match=r"--shape ids=1x1:8x9:8x30$"):
        profile_for(TOKENS, {}, samples)
    assert profile_for(TOKENS, read_shapes(["ids=1x1:4X64:8x512"]), samples) == {
        "ids": Bounds([1, 1], [4, 64], [8, 512]),
        "mask": Bounds([1, 2], [8, 2], [8, 2]),
    }
    for wrong in ("ids=1x1:4x64:4x512", "ids=1:4:8", "ids=1x9:8x5:8x9", "mask=1x2:8x2:8x3", "other=1:1:1", "ids=1x1"):
        with pytest.raises(SetupError, match=r"^--shape"):
            profile_for(TOKENS, read_shapes([wrong]), samples)


def test_int8_for_tensorrt_has_only_symmetric_int8_scales(tmp_path):
    samples = [Sample("", {"X": image[None]}) for image in networks.images(4)]
    model, _ = next(int8.candidates(networks.classifier(), samples, True, tmp_path))
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    zero_points = [weights[node.input[2]] for node in model.graph.node if node.op_type.endswith("uantizeLinear")]
    assert len(zero_points) == 12 and all(point.dtype == np.int8 and not point.any() for point in zero_points)
    assert {node.domain for node in model.graph.node} == {""}


def test_a_model_too_large_for_one_file_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "ONE_FILE_BYTES", 2000)
    source = graphs.write(networks.classifier(), tmp_path / "source.onnx")
    samples = [Sample("", {"X": image[None]}) for image in networks.images(4)]
    half = graphs.to_fp16(graphs.read_original(source, ["X"]), tmp_path)
    eighth, _ = next(int8.candidates(graphs.read_original(source, ["X"]), samples, False, tmp_path))
    for model in (half, eighth):
        onnx.checker.check_model(path := graphs.write(model, tmp_path / "model.onnx"))
        assert 2 * path.stat().st_size < graphs.size_of(path) < 0.6 * graphs.size_of(source)


def test_publishing_never_replaces_anything(repository, tmp_path):
    folder = add_model(repository, "m", None, {"model.onnx": ""}, versions=(1, 7))
    (folder / "8").write_text("a file in the way")
    drafts = [add_model(tmp_path, f"draft{n}", None, {"model.onnx": str(n)}) / "1" for n in range(8)]
    with ThreadPoolExecutor(8) as threads:
        numbers = list(threads.map(Original(folder / "7/model.onnx").publish, drafts))
    assert sorted(numbers) == list(range(9, 17))
    assert [(folder / f"{number}/model.onnx").read_text() for number in numbers] == list("01234567")


def test_a_plans_config_drops_only_what_is_onnx_runtimes(repository, tmp_path):
    kept = f"max_batch_size: 4 dynamic_batching {{}} {parameter('inferbus.at_most_once', 1)}"
    own = f'platform: "onnxruntime_onnx" default_model_filename: "a.onnx" {parameter("gpu_mem_limit", 1)}'
    folder = add_model(repository, "m", f"{kept} {own} instance_group {{ kind: KIND_CPU }}", {"a.onnx": ""})
    assert Original(folder).prepare_plan_config(tmp_path).default_model_filename == "model.plan"
    assert parse_config((tmp_path / "config.pbtxt").read_text(), "") == parse_config(f'{kept} backend: "tensorrt"', "")
