from unittest.mock import Mock

import pytest

from inferbus_workers.instance.plan import Planner
from inferbus_workers.repository import read_model
from kit.repository import BATCHED, add_model, parameter

VARYING = f'backend: "onnxruntime"\n{BATCHED}instance_group {{ kind: KIND_CPU count: 1 }}\ndynamic_batching {{}}\n'


@pytest.mark.parametrize(
    ("config", "cores", "lanes"),
    [
        (VARYING, 2, 2),
        (VARYING, 1, 1),
        (VARYING, 16, 1),
        (VARYING.replace("count: 1", "count: 3"), 4, 3),
        (VARYING.replace("[-1]", "[7]"), 2, 1),
        (VARYING.replace("dynamic_batching {}", ""), 2, 1),
        (VARYING + parameter("intra_op_thread_count", 2), 2, 1),
    ],
)
def test_a_second_batch_overlaps_only_for_an_untuned_model_whose_shapes_vary(repository, config, cores, lanes):
    (source,) = read_model("m", add_model(repository, "m", config, {"model.onnx": ""}), None, "")
    (plan,) = Planner(source, source.config, Mock(gpus=[], restricts_cuda=False), cores).processes()
    assert plan.spec.lanes == lanes
