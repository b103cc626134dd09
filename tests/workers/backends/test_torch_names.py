"""A config's name never gets a PyTorch model's tensor of another name."""

from typing import NamedTuple

import pytest
import torch

from inferbus.system.errors import InferError, LoadError
from inferbus_workers.backends.pytorch.names import match_names, places_of
from kit.backends import started
from kit.repository import tensor
from kit.server import floats

pytestmark = pytest.mark.filterwarnings("ignore")  # TorchScript is deprecated
X = {"x": floats(1)}


class Found(NamedTuple):
    boxes: torch.Tensor
    labels: torch.Tensor
    scores: torch.Tensor


class AsDict(torch.nn.Module):
    def forward(self, x):
        return {"boxes": x + 100, "labels": x + 10, "scores": x + 1}


class AsTuple(torch.nn.Module):
    def forward(self, x):
        return Found(x + 100, x + 10, x + 1)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    torch.jit.script(AsDict()).save(folder / "dict")
    torch.jit.script(AsTuple()).save(folder / "tuple")
    torch.export.save(torch.export.export(AsDict(), (torch.ones(1),)), folder / "exported.pt2")
    return lambda file, *outputs: started(
        "pytorch", folder / file, tensor("input", "x") + "".join(tensor("output", name) for name in outputs)
    )


@pytest.mark.parametrize("file", ["dict", "tuple", "exported.pt2"])
@pytest.mark.parametrize(
    "wanted", [{"scores": [2], "boxes": [101]}, {"b__2": [2], "a__0": [101]}, {"first": [101], "second": [11]}]
)
def test_outputs_go_by_name_or_by_index_or_in_order(load, file, wanted):
    assert load(file, *wanted)(X) == [wanted]


@pytest.mark.parametrize("file", ["dict", "tuple", "exported.pt2"])
@pytest.mark.parametrize("outputs", [("scores", "box"), ("Score", "Box"), ("a__1", "b")])
def test_a_misnamed_output_is_an_error_that_lists_the_models_names(load, file, outputs):
    with pytest.raises((LoadError, InferError), match="labels"):
        load(file, *outputs)(X)


@pytest.mark.parametrize("file", ["dict", "exported.pt2"])
def test_beside_a_key_a_name_that_is_none_gets_nothing(load, file):
    with pytest.raises((LoadError, InferError), match="confidence"):
        load(file, "boxes", "confidence")(X)


def test_the_other_keys_of_a_dict_still_answer(load):
    assert load("dict", "scores", "box")(X, outputs=("scores",))[0]["scores"] == [2]


@pytest.mark.parametrize("names", [["mask", "tokens"], ["Masks", "tokens"], ["INPUT__1", "tokens"]])
def test_an_input_is_not_put_in_the_place_of_another(names):
    with pytest.raises(LoadError, match="__INDEX"):
        match_names("input", names, places_of(["ids", "mask"]))


@pytest.mark.parametrize("names", [["INPUT0", "INPUT1"], ["input1", "other"]])
def test_an_order_that_no_name_contradicts_stands(names):
    assert match_names("input", names, places_of(["input1", "input2"])) == places_of(names)
