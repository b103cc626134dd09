import math

import pytest

from inferbus.config.text import parse_config
from inferbus.protocol.messages import Request
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import InferError
from inferbus_workers.repository.signature import Signature
from kit.repository import tensor


def signature(*tensors):
    return Signature(parse_config('name: "m" max_batch_size: 8\n' + "".join(tensors), ""))


def zeros(name, *shape):
    return Tensor(name, "FP32", shape, bytes(4 * math.prod(shape)))


def test_only_like_shapes_may_share_a_batch_unless_ragged():
    model = signature(tensor("input", "A"), tensor("input", "B", more="allow_ragged_batch: true"))
    shapes = [
        model.accept(Request("m", [zeros("A", 1, a), zeros("B", 1, b)])).shapes for a, b in ((2, 2), (2, 5), (3, 2))
    ]
    assert shapes[0] == shapes[1] != shapes[2]


def test_a_reshape_applies_on_the_way_in_and_out():
    model = signature(
        *(tensor(side, "A", dims=[-1, 4], more="reshape { shape: [-1,2,2] }") for side in ("input", "output"))
    )
    model.accept(request := Request("m", [zeros("A", 2, 3, 4)]))
    assert request.inputs[0].shape == (2, 3, 2, 2)
    model.finish(request.inputs)
    assert request.inputs[0].shape == (2, 3, 4)


def test_an_optional_input_does_not_stand_in_for_a_required_one():
    model = signature(tensor("input", "A"), tensor("input", "B", more="optional: true"))
    assert model.accept(Request("m", [zeros("A", 3, 1)])).rows == 3
    with pytest.raises(InferError, match=r"expects the inputs \['A'\]"):
        model.accept(Request("m", [zeros("B", 1, 1)]))


def test_inputs_must_agree_on_the_batch():
    with pytest.raises(InferError, match=r"'B' has a batch of 2.*'A', 1"):
        signature(tensor("input", "A"), tensor("input", "B")).accept(Request("m", [zeros("A", 1, 1), zeros("B", 2, 1)]))
