"""Instances share a model's weights, but never what it writes to."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from inferbus_workers.backends.pytorch.programs import load_program
from kit.backends import started
from kit.repository import tensor
from kit.server import floats

pytestmark = pytest.mark.filterwarnings("ignore")  # TorchScript is deprecated


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        with torch.no_grad():
            total = self.total[:1].add_(x)
        return total + 0


class Replaced(Total):
    def forward(self, x):
        self.total = self.total + x
        return self.total[:1] + 0


def saved(module, form, example, folder):
    if form == "export":
        torch.export.save(torch.export.export(module, (example,)), file := folder / "model.pt2")
    else:
        torch.jit.script(module).save(file := folder / "model.pt")
    return file


@pytest.mark.parametrize("form", ["script", "export"])
@pytest.mark.parametrize("module", [Total, Replaced])
def test_each_instance_has_its_own_state(tmp_path, module, form):
    file = saved(module(), form, torch.zeros(1), tmp_path)
    run = started("pytorch", file, tensor("input", "x") + tensor("output", "y"), instances=2)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        turns = ((first, 1), (second, 10), (first, 1), (second, 10))
        found = [instance.submit(run, {"x": floats(x)}).result()[0]["y"] for instance, x in turns]
    assert found == [[1], [10], [2], [20]]


@pytest.mark.parametrize("form", ["script", "export"])
def test_an_ordinary_network_is_not_copied(tmp_path, form):
    layers = torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.ReLU(inplace=True), torch.nn.Dropout()
    file = saved(torch.nn.Sequential(*layers).eval(), form, torch.ones(3, 2), tmp_path)
    assert not load_program(str(file), torch.device("cpu")).keeps_state()
