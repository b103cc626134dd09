"""Which rollbacks, loads and unloads the next server begins with. No server runs."""

import shutil

import pytest

from inferbus.registry.records import ModelOrder
from inferbus.registry.rollouts import PREFIX, Rollout
from inferbus.system.errors import SetupError
from inferbus_cli.launch.kept_rollouts import RegistryWithRollouts, RolloutStore, pass_on
from inferbus_cli.launch.last_run import is_overruled
from inferbus_cli.launch.state_home import ROLLBACKS

TRYING = Rollout(phase="trying", stable=1, candidate=2)
ROLLED_BACK, PROMOTED = TRYING.ended("rolled back", 2), TRYING.ended("promoted", 2)
RETRYING = Rollout(phase="trying", stable=1, candidate=2, rejected_before=(2,))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    for version in (1, 2, 3):
        (tmp_path / f"a/m/{version}").mkdir(parents=True)
        (tmp_path / f"a/m/{version}/model.py").write_text(str(version))


def cluster_goes_through(*rollouts):
    for before, after in zip((None, *rollouts), rollouts, strict=False):
        pass_on(RolloutStore(ROLLBACKS, ["a"]), "m", before, after)


async def started(*repositories, own=True):
    await (registry := RegistryWithRollouts(repositories)).restore(own=own)
    return registry


async def rejected(*repositories, own=True):
    rollout = (await started(*repositories, own=own)).catalog.rollout("m")
    return rollout and rollout.rejected


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([TRYING], None),
        ([TRYING, PROMOTED], None),
        ([Rollout(phase="held", stable=1)], None),
        ([TRYING, ROLLED_BACK], (2,)),
        ([PROMOTED, PROMOTED.ended("rolled back", 2)], (2,)),
        ([ROLLED_BACK, RETRYING], (2,)),
        ([ROLLED_BACK, RETRYING, RETRYING.ended("promoted", 2)], None),
        ([ROLLED_BACK, Rollout(phase="held", stable=2, rejected_before=(2,))], None),
        ([ROLLED_BACK, None], None),
    ],
)
async def test_only_a_rollback_is_passed_on_and_only_until_it_is_taken_back(history, expected):
    cluster_goes_through(*history)
    assert await rejected("a") == await rejected("other", "./a/", own=False) == expected


async def test_another_cluster_adds_its_rollbacks_and_clears_none_that_it_never_had():
    cluster_goes_through(ROLLED_BACK)
    cluster_goes_through(Rollout(phase="held", stable=1), None)
    cluster_goes_through(Rollout(phase="trying", stable=1, candidate=3).ended("rolled back", 3))
    assert await rejected("a") == (2, 3)


@pytest.mark.parametrize(
    ("own", "stable"),
    [(PROMOTED, 2), (Rollout(phase="trying", stable=2, candidate=3).ended("rolled back", 3), 1)],
)
async def test_serve_keeps_a_version_that_was_rolled_back_elsewhere_only_if_it_chose_it(own, stable):
    await (await started("a")).put_order(PREFIX + "m", own.model_dump_json())
    cluster_goes_through(ROLLED_BACK)
    assert (await started("a")).catalog.rollout("m").stable == stable
    assert 2 in await rejected("a", own=False)


async def test_a_rollback_follows_a_link_or_a_move_but_not_a_copy_or_a_namesake(tmp_path):
    cluster_goes_through(ROLLED_BACK)
    shutil.copytree("a", "copy")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/m").symlink_to(tmp_path / "a/m")
    assert (await rejected("links"), await rejected("copy")) == ((2,), None)
    (tmp_path / "copy/m/2/model.py").write_text("retrained")
    shutil.move("a", "moved")
    assert (await rejected("moved"), await rejected("copy")) == ((2,), None)
    (tmp_path / "a/m").mkdir(parents=True)
    assert await rejected("moved") == (2,)


async def test_a_damaged_rollback_is_not_taken_for_none(tmp_path):
    cluster_goes_through(ROLLED_BACK)
    next(tmp_path.glob("state/**/*.json")).write_text("{")
    with pytest.raises(SetupError, match="damaged; remove it"):
        await started("a")


@pytest.mark.parametrize(
    ("before", "now", "ended"),
    [
        ("*", "*", ""),
        ("m a", "a m", ""),
        ("m", "m a", "load"),
        ("m", "*", "load"),
        ("m", "a", "load"),
        ("a", "m", "load unload"),
        ("a", "*", "load unload"),
        ("*", "m", "load unload"),
    ],
)
def test_other_flags_end_plain_loads_and_the_unloads_of_models_that_they_newly_ask_for(before, now, ended):
    orders = {
        "load": ModelOrder(load=True),
        "unload": ModelOrder(load=False),
        "override": ModelOrder(load=True, config="{}"),
    }
    flags = set(before.split()), set(now.split())
    assert [kind for kind, order in orders.items() if is_overruled("m", order, *flags)] == ended.split()
