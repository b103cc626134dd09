import contextlib
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.protocol.datatypes import DATATYPES
from inferbus.protocol.messages import Reply, Request
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code, InferError
from inferbus_gateway.core.io_options import IoOptions
from inferbus_gateway.http.codec import decode_request, outline_response, write_response
from inferbus_gateway.http.framing import MAX_HEAD_BYTES, ChunkedBody, take_head

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner))


def decoded(datatype, shape, data, **more):
    body = json.dumps({"inputs": [{"name": "X", "datatype": datatype, "shape": shape, "data": data, **more}]})
    decode_request(request := Request("m", []), body.encode(), None, None, 32)
    return request.inputs[0]


@given(st.lists(st.binary(min_size=1, max_size=40), max_size=5), st.integers(1, 30))
def test_a_chunked_body_is_the_same_however_it_is_cut(chunks, step):
    stream = b"".join(b"%x;note\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks) + b"0\r\nA: b\r\n\r\n"
    body, unread, ended = ChunkedBody(), bytearray(), []
    for start in range(0, len(stream), step):
        unread += stream[start : start + step]
        ended.append(body.take(unread))
    assert (body.body, unread) == (b"".join(chunks), b"")
    assert ended[-1] and not any(ended[:-1])


def test_a_head_is_taken_only_when_whole_and_leaves_what_follows():
    unread = bytearray(b"POST /a HTTP/1.1\r\nCONTENT-length: 2\r\n")
    assert take_head(unread) is None
    unread += b"\r\nabGET"
    head = take_head(unread)
    assert (head.target, head.length, head.keep_alive, unread) == (b"/a", 2, True, b"abGET")


@pytest.mark.parametrize(
    "headers",
    [
        b"Content-Length: -1",
        b"Content-Length: 1\r\nContent-Length: 2",
        b"Content-Length: 1\r\nTransfer-Encoding: chunked",
        b"Transfer-Encoding: gzip, chunked",
        b"A: " + b"a" * MAX_HEAD_BYTES,
    ],
    ids=range(5),
)
def test_a_head_with_no_one_meaning_is_refused(headers):
    with pytest.raises(InferError):
        take_head(bytearray(b"POST / HTTP/1.1\r\n" + headers + b"\r\n\r\n"))


def test_nested_data_and_numbers_outside_strict_json_are_read():
    tensor = decoded("FP32", [2, 2], [[1, float("inf")], [float("nan"), -0.5]])
    np.testing.assert_array_equal(np.frombuffer(tensor.data, np.float32), [1, np.inf, np.nan, -0.5])


@pytest.mark.parametrize(
    ("datatype", "value"), [("INT8", 300), ("UINT8", -1), ("INT32", 1.5), ("BOOL", 2), ("FP32", "1")]
)
def test_a_number_that_does_not_fit_is_refused_rather_than_wrapped(datatype, value):
    with pytest.raises(InferError, match=f"'X' holds {value!r}; {datatype} expects"):
        decoded(datatype, [1], [value])


@given(st.sampled_from(list(DATATYPES)) | values, st.lists(st.integers(-1, 3), max_size=2) | values, values, values)
def test_any_json_is_a_tensor_of_the_right_size_or_the_callers_error(datatype, shape, data, parameters):
    try:
        tensor = decoded(datatype, shape, data, parameters=parameters if isinstance(parameters, dict) else None)
    except InferError as error:
        assert error.code is Code.INVALID_ARGUMENT
    else:
        assert datatype == "BYTES" or len(tensor.data) == np.prod(shape) * DATATYPES[datatype].item_bytes


@given(st.binary(min_size=1))
def test_any_bytes_are_a_head_an_error_or_not_yet_either(data):
    with contextlib.suppress(InferError):
        head = take_head(bytearray(b"GET /" + data + b" HTTP/1.1\r\n\r\n"))
        assert head.method == b"GET"


def test_a_small_tensor_does_not_keep_the_inflated_body_that_it_came_in():
    entry = {"name": "X", "datatype": "UINT8", "shape": [1], "parameters": {"binary_data_size": 1}}
    text = json.dumps({"inputs": [entry]}).encode().ljust(100_000)
    body = bytearray(text + b"\7")
    decode_request(request := Request("m", []), memoryview(body), b"%d" % len(text), None, 32)
    body.clear()  # raises while any view of it lives
    assert request.inputs[0].data == b"\7"


def test_a_length_may_have_any_number_of_leading_zeros():
    assert take_head(bytearray(b"POST / HTTP/1.1\r\nContent-Length: " + b"0" * 5000 + b"7\r\n\r\n")).length == 7


def test_a_response_whose_first_outputs_are_written_at_once_is_finished_in_another_process():
    outputs = [Tensor(name, "UINT8", (size,), bytes(size)) for name, size in (("small", 2), ("large", 2**20 + 5))]
    outline, _, _ = outline_response("m", "", IoOptions(), Reply(outputs, 1))
    assert [isinstance(output.data, Tensor) for output in outline.outputs] == [False, True]
    written = json.loads(write_response(pickle.loads(pickle.dumps(outline))))
    assert [output["data"] for output in written["outputs"]] == [[0] * 2, [0] * (2**20 + 5)]
