import numpy as np
import pytest
from google.protobuf import text_format

from inferbus.config.as_json import config_to_json
from inferbus.protocol.protos import model_config_pb2
from inferbus.system.errors import LoadError
from inferbus_workers.backends.base import Item
from inferbus_workers.instance.padded import PaddedBackend
from inferbus_workers.parameters.padding import MAX_WASTE, PAD, TRIM, read_padding
from kit.repository import BATCHED, parameter, tensor

TENSORS = BATCHED + tensor("input", "M", dims=[2, -1]) + tensor("input", "S", "BYTES") + tensor("output", "Z")


def padding(parameters, scheduler="dynamic_batching {}"):
    text = TENSORS + scheduler + "".join(parameter(*pair) for pair in parameters.items())
    return read_padding(config_to_json(text_format.Parse(text, model_config_pb2.ModelConfig())))


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({TRIM: "Y"}, "expected inferbus.pad"),
        ({PAD: "X", "inferbus.pad.waste": 1}, "expected inferbus.pad"),
        ({PAD: "absent"}, "names 'absent'"),
        ({PAD: "S"}, "names 'S'"),
        ({PAD: "X", TRIM: "X"}, "trim names 'X'"),
        ({PAD: "X=zero"}, "'X=zero'; expected inputs"),
        ({PAD: "X=1e60"}, "fills 'X' with 1e.60; expected numbers up to"),
        ({PAD: "X", MAX_WASTE: "nan"}, "expected 0 or more"),
    ],
)
def test_a_mistaken_parameter_is_named(parameters, words):
    with pytest.raises(LoadError, match=words):
        padding(parameters)


def test_padding_needs_dynamic_batching():
    with pytest.raises(LoadError, match="needs dynamic_batching"):
        padding({PAD: "X"}, scheduler="")


def test_each_input_is_filled_along_its_own_axis_and_only_the_named_outputs_are_trimmed():
    class Backend:
        def execute(self, batch):
            return [{"Y": item.inputs["X"], "Z": item.inputs["X"] + item.inputs["M"].sum(1)} for item in batch]

    batch = [Item({"X": np.ones((1, n)), "M": np.ones((1, 2, n))}, (), 1, "", None, bool) for n in (1, 2)]
    short, _ = PaddedBackend(Backend(), padding({PAD: "X=7, M", TRIM: "Y"})).execute(batch)
    assert (short["Y"].tolist(), short["Z"].tolist()) == ([[1]], [[3, 7]])
