import numpy as np
import pytest

from inferbus.system.errors import Code, InferError
from inferbus_workers.backends.base import DeviceLost, Item, WithParameters
from inferbus_workers.instance.splitting import REMEMBER_S, SplittingBackend


class Gpu:
    """It has room for so many rows, and writes every batch's outputs to the same buffer."""

    def __init__(self, room):
        self.room, self.tried, self.now, self.buffer = room, [], 0, np.zeros(100)

    def execute(self, batch):
        self.tried.append(sum(item.rows for item in batch))
        if self.tried[-1] > self.room:
            raise RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB")
        self.buffer[: len(batch)] = [item.inputs["X"][0] for item in batch]
        return [WithParameters({"Y": self.buffer[n : n + 1]}, {"place": n}) for n in range(len(batch))]


def items(*rows):
    return [Item({"X": np.full(count, n)}, ("Y",), count, "", None, bool) for n, count in enumerate(rows)]


def splitting(gpu, may_rerun=True):
    return SplittingBackend("m", gpu.execute, may_rerun, lambda: gpu.now)


def test_a_batch_is_halved_until_it_fits_and_each_request_keeps_its_answer():
    answers = splitting(Gpu(room=2)).execute(items(*[1] * 7))
    assert [answer["Y"].item() for answer in answers] == list(range(7))
    assert [answer.parameters["place"] for answer in answers] == [0, 0, 1, 0, 1, 0, 1]


def test_a_size_that_failed_is_not_tried_again_for_a_while():
    backend = splitting(gpu := Gpu(room=4))
    for gpu.now in (0, 1, REMEMBER_S):
        backend.execute(items(*[1] * 8))
    assert gpu.tried == [8, 4, 4, 4, 4, 8, 4, 4]


def test_a_request_that_is_too_large_fails_alone_and_shrinks_no_other_batch():
    backend = splitting(gpu := Gpu(room=4))
    first, large, last = backend.execute(items(1, 5, 1))
    assert (first["Y"].item(), large.code, last["Y"].item()) == (0, Code.RESOURCE_EXHAUSTED, 2)
    gpu.room = 8
    backend.execute(items(4, 4))
    assert gpu.tried[-1] == 8


def test_a_model_that_must_not_run_twice_is_not_split():
    with pytest.raises(InferError, match="out of GPU memory on 2 rows; lower max_batch_size"):
        splitting(gpu := Gpu(room=1), may_rerun=False).execute(items(1, 1))
    assert gpu.tried == [2]


@pytest.mark.parametrize(
    ("raised", "expected"),
    [(RuntimeError("CUDA error: device-side assert triggered"), DeviceLost), (KeyError(), KeyError)],
)
def test_other_errors_are_not_split(raised, expected):
    def execute(batch):
        assert len(batch) == 2
        raise raised

    with pytest.raises(expected):
        SplittingBackend("m", execute, may_rerun=True).execute(items(1, 1))
