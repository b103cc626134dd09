import inspect
import re
import sys

import pynvml
import pytest

from inferbus.system.errors import SetupError
from inferbus_workers.devices import nvml
from inferbus_workers.devices.inventory import choose_gpus
from inferbus_workers.devices.nvml import NoGpus
from kit.fake_nvml import MIB, Machine, gpu, load_fake

FAKE = {name: each for name, each in vars(load_fake()).items() if name.lower().startswith(("nvml", "c_nvml"))}


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", load_fake())
    monkeypatch.setenv("FAKE_NVML", str(tmp_path))
    return lambda *gpus: Machine(tmp_path, *gpus)


def chosen(flag, visible=None):
    return "".join(
        each.uuid[-1] for each in choose_gpus(flag, {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    )


@pytest.mark.parametrize("name", FAKE)
def test_each_name_of_the_fake_is_the_real_librarys(name):
    fake, real = FAKE[name], getattr(pynvml, name)
    if isinstance(fake, int):
        assert fake == real
    elif inspect.isfunction(fake):
        needed = [name for name, each in inspect.signature(real).parameters.items() if each.default is each.empty]
        assert list(inspect.signature(fake).parameters) == needed
    else:
        example = fake(*[1] * max(1, len(inspect.signature(fake.__init__).parameters) - 1))
        known = vars(real(1)) if issubclass(fake, Exception) else dict(real._fields_)
        assert vars(example).keys() <= known.keys()


def test_the_fake_has_every_name_that_the_worker_uses():
    used = set(re.findall(r"nvml\.(\w+)", inspect.getsource(nvml)))
    assert len(used) > 10 and used <= FAKE.keys()


def test_readings_are_in_tritons_units_and_none_where_unsupported(machine_with):
    machine = machine_with(gpu("a", 100, foreign=MIB, percent=37, milliwatts=61500, millijoules=None))
    machine.allocate(0, 1, 4)
    (found,) = nvml.find_gpus()
    assert (found.memory(), found.bytes_by_process()) == ((100 * MIB, 5 * MIB), {1: 4 * MIB})
    assert (found.utilization(), found.power_watts(), found.energy_joules()) == (0.37, 61.5, None)
    machine.change(0, old_driver=True)
    assert found.bytes_by_process() == {}
    machine.change(0, lost=True)
    assert (found.memory(), found.bytes_by_process(), found.utilization()) == (None, {}, None)


def test_a_gpu_in_mig_mode_counts_as_its_slices_and_a_forbidden_one_not_at_all(machine_with):
    slices = [gpu("x", uuid="MIG-x"), None, gpu("y", uuid="MIG-y")]
    machine_with(gpu("a", forbidden=True), gpu("b", slices=slices), gpu("c", slices=[]), gpu("d", lost=True))
    assert chosen("all") == "xyc"
    assert chosen("all", "MIG-y") == "y"


@pytest.mark.parametrize(
    ("flag", "visible", "expected"),
    [
        ("ALL", None, "abc"),
        ("2, 0", None, "ca"),
        ("gpu-bb", None, "b"),
        ("all", "GPU-cccccccc,1", "cb"),
        ("1", "2,0", "a"),
        ("all", "1,-1,2", "b"),
    ],
)
def test_the_flag_chooses_among_the_visible_gpus(machine_with, flag, visible, expected):
    machine_with(gpu("a"), gpu("b"), gpu("c"))
    assert chosen(flag, visible) == expected


@pytest.mark.parametrize("flag", ["3", "-1", "0,0", "GPU-", "0,", "", "²"])
def test_a_bad_choice_lists_the_gpus(machine_with, flag):
    machine_with(gpu("a"), gpu("b"))
    with pytest.raises(SetupError, match=r"--gpus .* 1 \(Card b, GPU-bbbbbbbb\)"):
        chosen(flag)


def test_without_gpus_only_an_explicit_flag_stops_the_worker(machine_with, monkeypatch):
    monkeypatch.setattr(nvml, "has_driver", lambda: True)
    with pytest.raises(SetupError, match="driver does not answer"):
        chosen("all")
    with pytest.raises(NoGpus, match="driver does not answer"):
        chosen("auto")
    machine_with(gpu("a"))
    with pytest.raises(NoGpus, match="CUDA_VISIBLE_DEVICES is ''"):
        chosen("auto", "")
    assert chosen("auto") == "a"
