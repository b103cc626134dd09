import os
import shutil

import pytest

from inferbus_workers.repository.folders import read_model, stamp_of
from inferbus_workers.sources.cache import ModelCache
from inferbus_workers.sources.snapshots import Snapshots
from kit.repository import BATCHED, add_model


@pytest.fixture
def folder(repository):
    return add_model(repository, "m", f'backend: "python"\n{BATCHED}', {"model.py": "", "state": "given"})


@pytest.fixture
def load(folder, tmp_path):
    async def load(host="a", snapshots=None):
        snapshots = snapshots or Snapshots(ModelCache(tmp_path / host, 2**20))
        snapshot = await snapshots.take(read_model("m", folder)[0])
        copy = (await snapshot.fetch()).folder
        await snapshot.note_loaded()
        return snapshot, copy

    return load


def append(path, text):
    with path.open("a") as file:
        file.write(text)


async def test_all_that_a_model_writes_reaches_its_folder_and_is_no_change_to_it(folder, load):
    stamps = stamp_of(folder), stamp_of(folder, 1)
    snapshot, copy = await load()
    assert not await snapshot.was_written_to()
    (copy / "cache/empty").mkdir(parents=True), (copy / "cache/blob").write_text("weights")
    (copy / "cache/relative").symlink_to("blob"), (copy / "cache/absolute").symlink_to(copy / "cache/blob")
    (copy / "1/state").write_text("saved"), (copy / "../beside").write_text("beside")
    (copy / os.fsdecode(b"caf\xe9")).touch()
    assert await snapshot.was_written_to()
    await snapshot.drop_copy()
    assert {(folder / "cache" / name).read_text() for name in ("blob", "relative", "absolute")} == {"weights"}
    assert (folder / "1/state").read_text() == "saved" and (folder / "../beside").read_text() == "beside"
    assert (folder / "cache/empty").is_dir() and (folder / os.fsdecode(b"caf\xe9")).exists()
    assert (stamp_of(folder), stamp_of(folder, 1)) == stamps
    (folder / "cache/blob").write_text("the user's")
    assert stamp_of(folder) != stamps[0]


async def test_what_a_killed_worker_had_not_written_back_is_there_at_the_next_start(folder, load):
    killed, copy = await load()
    (copy / "1/state").write_text("saved")
    os.close(killed._held)
    (folder / "1/model.py").write_text("# changed meanwhile")
    _, again = await load()
    assert (again / "1/state").read_text() == (folder / "1/state").read_text() == "saved" and not copy.exists()


async def test_what_the_user_has_changed_or_removed_stays_so(folder, load, caplog):
    snapshot, copy = await load()
    for name in ("1/state", "1/model.py", "new"):
        (copy / name).write_text("the model's")
    (folder / "1/state").write_text("the user's"), (folder / "new").write_text("the user's")
    (folder / "1/model.py").unlink()
    await snapshot.was_written_to()
    assert (folder / "1/state").read_text() == (folder / "new").read_text() == "the user's"
    assert not (folder / "1/model.py").exists() and "theirs stays" in caplog.text
    assert (copy / "1/state").read_text() == "the model's"
    shutil.rmtree(folder), (copy / "later").touch()
    await snapshot.drop_copy()
    assert not folder.exists()


async def test_a_model_can_remove_its_own_files_but_not_the_users(folder, load):
    snapshot, copy = await load()
    (copy / "tmp").mkdir(), (copy / "tmp/engine.part").write_text("engine")
    await snapshot.was_written_to()
    (copy / "tmp/engine.part").rename(copy / "engine"), (copy / "tmp").rmdir(), (copy / "1/state").unlink()
    await snapshot.drop_copy()
    assert (folder / "engine").exists() and (folder / "1/state").exists() and not (folder / "tmp").exists()


async def test_the_workers_of_a_host_and_a_reload_append_to_one_log(folder, load, tmp_path):
    first, copy = await load(snapshots=(snapshots := Snapshots(ModelCache(tmp_path / "a", 2**20))))
    append(copy / "log", "1")
    second, shared = await load()
    append(shared / "log", "2"), (folder / "1/model.py").write_text("# changed")
    third, reloaded = await load(snapshots=snapshots)
    append(reloaded / "log", "3"), append(copy / "log", "4")
    assert (await third.fetch()).made_by_model == {reloaded / "log"}
    for each in (first, second, third):
        await each.drop_copy()
    assert (folder / "log").read_text() == "1234"


async def test_between_hosts_the_later_write_wins_and_neither_sees_a_change(folder, load):
    stamp, (early, one), (late, other) = stamp_of(folder), await load("a"), await load("b")
    (one / "1/state").write_text("early"), os.utime(one / "1/state", (1, 1)), (other / "1/state").write_text("late")
    await late.drop_copy(), await early.drop_copy()
    assert (folder / "1/state").read_text() == "late" and stamp_of(folder) == stamp


async def test_a_copy_that_gave_way_is_made_again_with_what_its_model_wrote(load):
    snapshot, copy = await load()
    (copy / "1/state").write_text("saved"), (copy / "log").touch()
    await snapshot.drop_copy(), await snapshot.fetch()
    assert (copy / "1/state").read_text() == "saved" and (copy / "log").exists()


async def test_a_write_to_a_linked_file_reaches_its_target(folder, load, tmp_path):
    (folder / "1/state").rename(tmp_path / "state"), (folder / "1/state").symlink_to(tmp_path / "state")
    stamp, (snapshot, copy) = stamp_of(folder), await load()
    append(copy / "1/state", " and saved")
    await snapshot.drop_copy()
    assert (tmp_path / "state").read_text() == "given and saved" and stamp_of(folder) == stamp


async def test_state_that_the_user_removes_is_gone_at_the_next_load(folder, load):
    snapshot, copy = await load()
    (copy / "saved").touch()
    await snapshot.note_loaded()
    (folder / "saved").unlink()
    assert await snapshot.was_written_to() and (copy / "saved").exists()
    assert not ((await load())[1] / "saved").exists()


async def test_what_a_model_makes_or_replaces_outside_its_folder_is_kept(folder, load):
    for name in ("replaced", "edited"):
        (folder.parent / name).write_text("given")
    snapshot, copy = await load()
    for name in ("replaced", "edited", "unseen"):
        (copy / "../scratch").write_text("the model's"), (copy / "../scratch").replace(copy / ".." / name)
    os.utime(copy / "../edited", (1, 1)), (folder.parent / "edited").write_text("the user's")
    (folder.parent / "unseen").write_text("the user's"), (copy / "../unseen").touch()
    (copy / "../var").mkdir(), append(copy / "../var/log", "1")
    await snapshot.was_written_to()
    append(folder.parent / "var/log", "2"), append(copy / "../var/log", "3")
    await snapshot.drop_copy()
    found = [(folder.parent / name).read_text() for name in ("replaced", "edited", "unseen", "var/log")]
    assert found == ["the model's", "the user's", "the user's", "123"]


async def test_a_write_in_a_linked_folder_reaches_that_folder(folder, load, tmp_path):
    (tmp_path / "volume").mkdir(), (folder / "data").symlink_to(tmp_path / "volume")
    for _ in range(2):
        snapshot, copy = await load()
        append(copy / "data/runs", "x")
        await snapshot.drop_copy()
    assert (tmp_path / "volume/runs").read_text() == "xx" and (folder / "data").is_symlink()
