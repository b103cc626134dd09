import os

import pytest

from inferbus.system.errors import LoadError
from inferbus_workers.repository.folders import read_model
from inferbus_workers.sources.cache import ModelCache
from inferbus_workers.sources.snapshots import Snapshots
from kit.repository import BATCHED, add_model


@pytest.fixture
def folder(repository):
    return add_model(repository, "m", f'backend: "python"\n{BATCHED}', {"model.py": "", "w": "old"}, versions=[1, 2])


def new_snapshots(tmp_path, max_bytes=2**20):
    return Snapshots(ModelCache(tmp_path / "cache", max_bytes))


def is_idle(_snapshot):
    return True


async def take(snapshots, folder):
    return await snapshots.take(read_model("m", folder)[0])


async def test_workers_share_a_copy_and_the_last_removes_it(folder, tmp_path):
    first, second = new_snapshots(tmp_path), new_snapshots(tmp_path)
    (copy,) = {(await (await take(each, folder)).fetch()).folder for each in (first, second)}
    (folder / "2/w").write_text("new")
    await first.release([*first.taken])
    assert (copy / "2/w").read_text() == "old"
    await second.release([*second.taken])
    assert not os.listdir(tmp_path / "cache/copies") and (folder / "1/w").exists()


async def test_only_what_the_version_needs_and_what_has_changed_takes_room(folder, tmp_path):
    (folder / "env/bin").mkdir(parents=True), (folder / "env/bin/python").touch()
    snapshots = new_snapshots(tmp_path)
    before = (await (await take(snapshots, folder)).fetch()).folder
    (folder / "2/model.py").write_text("# changed")
    after = (await (await take(snapshots, folder)).fetch()).folder
    assert (after / "2/w").samefile(before / "2/w") and (before / "2/model.py").read_text() == ""
    assert (after / "1").is_symlink() and (after / "env").is_symlink()


async def test_linked_files_are_copied_and_untidy_ones_do_no_harm(folder, tmp_path):
    (tmp_path / "weights").write_text("old")
    for name, target in {"linked": tmp_path / "weights", "loop": folder, "dangling": tmp_path / "absent"}.items():
        (folder / "2" / name).symlink_to(target)
    os.mkfifo(folder / "2/pipe"), (folder / "2" / os.fsdecode(b"caf\xe9")).touch()
    copy = (await (await take(new_snapshots(tmp_path), folder)).fetch()).folder
    (tmp_path / "weights").write_text("new")
    assert (copy / "2/linked").read_text() == "old"
    assert sorted(os.listdir(copy / "2")) == sorted(os.listdir(folder / "2"))


async def test_an_idle_copy_gives_way_and_is_made_again_only_from_the_same_files(folder, tmp_path):
    snapshot = await take(snapshots := new_snapshots(tmp_path, max_bytes=1), folder)
    await snapshot.fetch(), await snapshots.trim(lambda _: False)
    assert snapshot.copy
    await snapshots.trim(is_idle), await snapshots.copy_ahead(snapshot, is_idle)
    assert not os.listdir(tmp_path / "cache/copies")
    assert ((await snapshot.fetch()).folder / "2/w").read_text() == "old"
    await snapshots.trim(is_idle)
    (folder / "2/w").write_text("newer")
    with pytest.raises(LoadError, match="2/w has changed since the load began"):
        await snapshot.fetch()
    assert not os.listdir(tmp_path / "cache/copies")


async def test_what_a_killed_worker_left_is_removed(folder, tmp_path):
    (left := tmp_path / "cache/copies/0123").mkdir(parents=True)
    await take(new_snapshots(tmp_path), folder)
    assert not left.exists()


async def test_a_cache_folder_that_cannot_be_written_does_not_stop_a_load(folder, tmp_path):
    (tmp_path / "cache").touch()
    copy = (await (await take(new_snapshots(tmp_path), folder)).fetch()).folder
    (folder / "2/w").write_text("new")
    assert (copy / "2/w").read_text() == "old"


@pytest.mark.parametrize("place", ["2", "2/assets", "."])
async def test_files_beside_a_python_interpreter_are_copied_too(folder, tmp_path, place):
    (folder / place / "bin").mkdir(parents=True), (folder / place / "bin/python").touch()
    (folder / place / "w").write_text("old")
    copy = (await (await take(new_snapshots(tmp_path), folder)).fetch()).folder
    (folder / place / "w").write_text("new")
    assert (copy / place / "w").read_text() == "old" and (copy / place / "bin").is_symlink()
