"""Numbers that people type or keep in files reach a model unchanged, or are refused."""

import contextlib
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.mapping.rows import _numbers
from inferbus.protocol.arrays import exact_numbers
from inferbus.protocol.messages import Request
from inferbus.samples.requests import read_samples
from inferbus.system.errors import InferError, SetupError
from inferbus_cli.commands.infer import _read_input
from inferbus_gateway.http.generate import decode_prompt
from inferbus_gateway.http.json_tensors import read_data


def config(datatype, dims=(-1,)):
    port = {"name": "X", "data_type": f"TYPE_{datatype}", "dims": list(dims), "optional": False}
    return {"max_batch_size": 0, "input": [port]}


def sample(folder, values, datatype):
    (folder / "x.json").write_text(json.dumps({"X": values}))
    return read_samples([folder / "x.json"], config(datatype), 1)[0].inputs["X"].tolist()


@given(
    st.lists(st.integers(-(2**64), 2**65) | st.integers(-3, 300) | st.floats(), min_size=1, max_size=3),
    st.sampled_from(["BOOL", "UINT8", "INT32", "INT64", "UINT64"]),
)
def test_whole_numbers_are_exact_or_refused(values, datatype):
    try:
        converted = exact_numbers(values, datatype)
    except ValueError:
        return
    assert converted.tolist() == values


@pytest.mark.parametrize(
    ("values", "datatype"),
    [([2**60 + 1, 2.0], "INT64"), ([2**63 + 1, 1], "UINT64"), ([1, 0], "BOOL"), ([np.inf, 0.5], "BF16")],
)
def test_samples_keep_every_digit(tmp_path, values, datatype):
    assert sample(tmp_path, values, datatype) == values


@pytest.mark.parametrize(
    ("values", "datatype"),
    [
        ([[1, 2], [3], [4, 5, 6]], "FP32"),
        ([["a", "b"], ["c"]], "STRING"),
        ([1.5], "INT32"),
        ([256], "UINT8"),
        ([-1], "UINT64"),
        ([1.23457e18], "INT64"),
        ([70000], "FP16"),
        ([3.4e38], "BF16"),
        ([2], "BOOL"),
    ],
)
def test_samples_that_would_change_are_refused(tmp_path, values, datatype):
    with pytest.raises(SetupError, match="input 'X'"):
        sample(tmp_path, values, datatype)


@pytest.mark.parametrize(("values", "datatype"), [([1.23457e18], "INT64"), ([3.4e38], "BF16")])
def test_so_are_the_rows_of_a_file_or_job(values, datatype):
    with pytest.raises(InferError, match="input 'X'"):
        _numbers(SimpleNamespace(name="X", datatype=datatype), values)


def test_an_array_that_would_overflow_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.array([1e6]))
    with pytest.raises(SetupError, match="not FP16"):
        read_samples([tmp_path / "x.npy"], config("FP16"), 1)


@pytest.mark.parametrize(
    ("typed", "datatype"), [("[[1,2],[],[3]]", "FP32"), ("[1,[2]]", "INT32"), ('[["a","b"],["c"]]', "STRING")]
)
def test_infer_refuses_uneven_lists(typed, datatype):
    with pytest.raises(SetupError, match="unequal length"):
        _read_input(f"X={typed}", config(datatype))


@pytest.mark.parametrize(
    ("data", "shape", "datatype", "words"),
    [
        ([[1, 2], [3], [4, 5, 6]], (3, 2), "FP32", "unequal length"),
        ([[["a"], ["b"]], [["c", "d"], []]], (2, 2, 1), "BYTES", "unequal length"),
        ([[1, 2, 3], [4, 5, 6]], (3, 2), "FP32", r"lists of shape \[2, 3\]"),
        ([1, 3.4e38], (2,), "BF16", r"holds 3.4e\+38"),
    ],
)
def test_json_that_would_be_regrouped_or_changed_is_refused(data, shape, datatype, words):
    with pytest.raises(InferError, match=words):
        read_data("X", datatype, shape, math.prod(shape), data, 32)


@pytest.mark.parametrize("shape", [(6,), (1, 6), (1, 2, 3), (2, 3, 1)])
def test_json_lists_may_join_or_divide_dimensions(shape):
    assert read_data("X", "UINT8", shape, 6, [[1, 2, 3], [4, 5, 6]], 32) == bytes(range(1, 7))


@pytest.mark.parametrize(
    ("dims", "value", "shape"),
    [
        ([-1, -1], [[1, 2], [3, 4]], (2, 2)),
        ([-1, -1], [[1], [2]], (2, 1)),
        ([-1, -1], [1, 2], (1, 2)),
        ([-1, 2, 1], [[1, 2], [3, 4]], (2, 2, 1)),
        ([-1], [[1, 2]], (2,)),
        ([-1, 2], [[1, 2, 3], [4, 5, 6]], None),
        ([-1], [[1, 2], [3, 4]], None),
        ([-1, -1], [[1, 2], [3]], None),
    ],
)
def test_generate_keeps_the_rows_that_it_is_given(dims, value, shape):
    request = Request("m", [])
    with contextlib.nullcontext() if shape else pytest.raises(InferError, match="lists of"):
        decode_prompt(request, json.dumps({"X": value}).encode(), config("FP32", dims), 32)
        assert request.inputs[0].shape == shape
