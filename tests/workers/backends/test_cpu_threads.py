from unittest.mock import Mock

import pytest

from inferbus_workers.backends.onnx.backend import _session_options
from inferbus_workers.executor.plan import Planner
from inferbus_workers.repository.folders import read_model
from kit.repository import BATCHED, add_model, parameter

VARYING = f'backend: "onnxruntime"\n{BATCHED}instance_group {{ kind: KIND_CPU count: 1 }}\ndynamic_batching {{}}\n'
TWO = VARYING.replace("count: 1", "count: 2")
SPINNING = "session.intra_op.allow_spinning"


def spec_of(repository, config, cores):
    (source,) = read_model("m", add_model(repository, "m", config, {"model.onnx": ""}), None, "")
    (plan,) = Planner(source, source.config, Mock(gpus=[], restricts_cuda=False), cores).processes()
    return plan.spec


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
    assert spec_of(repository, config, cores).lanes == lanes


@pytest.mark.parametrize(
    ("config", "cores", "pool", "spins"),
    [
        (TWO, 1, 1, True),
        (TWO, 2, 2, False),
        (TWO, 4, 3, True),
        (TWO, 16, 15, True),
        (TWO.replace("count: 2", "count: 16"), 16, 1, True),
        (TWO + parameter("intra_op_thread_count", 1), 2, 1, True),
        (TWO + parameter(SPINNING, 1), 2, 1, True),
        (VARYING, 2, 2, False),
        (VARYING.replace("[-1]", "[7]"), 2, 2, True),
    ],
)
def test_a_lone_batch_gets_all_of_a_few_cores_and_crowded_threads_sleep(repository, config, cores, pool, spins):
    options = _session_options(spec_of(repository, config, cores))
    assert options.intra_op_num_threads == pool
    try:
        spinning = options.get_session_config_entry(SPINNING)
    except RuntimeError:  # not set
        spinning = "1"
    assert (spinning == "1") == spins
