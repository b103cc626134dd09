"""`triton_python_backend_utils` with no server, as a model's own unit tests use it."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pytest

import triton_python_backend_utils as pb_utils
from inferbus.protocol.arrays import DTYPES
from kit.repository import MODELS

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def test_importing_it_brings_in_no_server():
    code = "import sys, triton_python_backend_utils; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"nats", "redis", "grpc", "pydantic", "inferbus_workers"} & set(imported)


def test_a_model_can_be_called_directly():
    model = runpy.run_path(str(MODELS / "add.py"))["TritonPythonModel"]()
    (response,) = model.execute([pb_utils.InferenceRequest(inputs=[pb_utils.Tensor(n, np.ones(1)) for n in "AB"])])
    assert pb_utils.get_output_tensor_by_name(response, "Y").as_numpy().item() == 2


def test_a_sender_keeps_what_it_is_given_and_closes_at_the_final_flag():
    sender, response = pb_utils.InferenceRequest().get_response_sender(), pb_utils.InferenceResponse()
    sender.send(response)
    sender.send(flags=FINAL)
    with pytest.raises(pb_utils.TritonModelException, match="has had its final response"):
        sender.send(response)
    assert sender.responses == [response]


@pytest.mark.parametrize("ask", [pb_utils.InferenceRequest(model_name="m").exec, lambda: pb_utils.load_model("m")])
def test_what_needs_a_server_says_so(ask):
    with pytest.raises(pb_utils.TritonModelException, match="needs a running server"):
        ask()


def test_a_metric_keeps_its_own_value_and_the_rules_of_its_kind():
    counter = pb_utils.MetricFamily("calls", "", pb_utils.MetricFamily.COUNTER).Metric()
    counter.increment(2)
    for misuse in (counter.increment, counter.set, counter.observe):
        with pytest.raises(pb_utils.TritonModelException, match="a counter"):
            misuse(-1)
    assert counter.value() == 2


@pytest.mark.parametrize("datatype", [name for name in DTYPES if name != "BYTES"])
def test_dlpack_carries_every_number_type_without_a_copy(datatype):
    sent = np.ones((2, 3), DTYPES[datatype])
    found = pb_utils.Tensor.from_dlpack("Y", pb_utils.Tensor("X", sent).to_dlpack()).as_numpy()
    assert (found.dtype, found.shape, np.shares_memory(found, sent)) == (sent.dtype, sent.shape, True)


def test_dlpack_refuses_strings_and_a_used_capsule():
    pb_utils.Tensor.from_dlpack("Y", capsule := pb_utils.Tensor("X", np.ones(1)).to_dlpack())
    with pytest.raises(pb_utils.TritonModelException, match="has not been used"):
        pb_utils.Tensor.from_dlpack("Y", capsule)
    with pytest.raises(pb_utils.TritonModelException, match="cannot carry strings"):
        pb_utils.Tensor("X", np.array([b"a"], object)).to_dlpack()


def test_completing_a_config_fills_gaps_and_refuses_to_contradict_it():
    config = pb_utils.ModelConfig(json.dumps({"input": [{"name": "X", "data_type": "TYPE_FP32", "dims": []}]}))
    config.add_input(whole := {"name": "X", "data_type": "TYPE_FP32", "dims": [2]})
    with pytest.raises(ValueError, match=r"dims \[2\] in config.pbtxt, but \[3\]"):
        config.add_input(whole | {"dims": [3]})
    assert config.as_dict()["input"] == [whole]


def test_a_responses_parameters_are_read_as_json_as_they_were_when_it_was_made():
    response = pb_utils.InferenceResponse(parameters=(given := {"a": True, "b": -1, "c": np.str_("é")}))
    given.clear()
    assert json.loads(response.parameters()) == {"a": True, "b": -1, "c": "é"}
    assert pb_utils.InferenceResponse().parameters() == "{}"


@pytest.mark.parametrize("parameters", [[], {1: 1}, {"a": None}, {"a": [1]}, {"a": 2**64}, {"a": "\ud800"}], ids=ascii)
def test_response_parameters_that_could_not_be_sent_are_refused_where_they_are_made(parameters):
    with pytest.raises(pb_utils.TritonModelException, match="parameter"):
        pb_utils.InferenceResponse(parameters=parameters)


@pytest.mark.parametrize("dtype", [object, "S1", "U1", np.dtypes.StringDType()], ids=str)
def test_a_tensor_of_strings_keeps_the_values_that_it_was_made_with(dtype):
    made = pb_utils.Tensor("Y", array := np.array(["a"], dtype))
    array[0] = "b"
    assert pb_utils.serialize_byte_tensor(made.as_numpy().astype(object)) == b"\1\0\0\0a"


def test_so_does_one_whose_elements_can_be_refilled():
    array = np.empty((2, 1), object)
    array[0, 0], array[1, 0] = buffer, words = bytearray(b"a"), ["a"]
    made = pb_utils.Tensor("Y", array)
    buffer[:], words[:] = b"b", ["b"]
    assert made.as_numpy().tolist() == [[b"a"], [b"['a']"]]


@pytest.mark.parametrize("make", [pb_utils.Tensor, pb_utils.Tensor.from_dlpack])
def test_as_in_triton_scattered_numbers_are_copied_and_contiguous_ones_may_be_filled_later(make):
    array = np.zeros((2, 2))
    column, row = make("Y", array[:, 0]), make("Y", array[0])
    array[:] = 1
    assert (column.as_numpy().tolist(), row.as_numpy().tolist()) == ([0, 0], [1, 1])


def test_what_a_sender_keeps_is_as_it_was_when_it_was_sent():
    sender, array = pb_utils.InferenceRequest().get_response_sender(), np.zeros(1)
    for array[0] in (1, 2):
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", array)]))
    assert [response.output_tensors()[0].as_numpy().item() for response in sender.responses] == [1, 2]
