import asyncio
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.system.errors import LoadError
from inferbus_workers.sources.cache import ModelCache
from inferbus_workers.sources.manifest import File, describe, read_manifest

SIZE = 2**16


class Shelf:
    """Each file is SIZE times the letter of its tag."""

    def __init__(self, folder, room_for):
        self._cache, self.reads, self.cut_short = ModelCache(folder, int((room_for + 0.5) * SIZE)), [], ""

    async def take(self, name, tags):
        files = [File(path=f"1/{number}.bin", size=SIZE, tag=tag) for number, tag in enumerate(tags)]
        return await self._cache.checkout(name, files, ["1"], self._read)

    async def _read(self, file):
        self.reads.append(file.tag)
        yield file.tag.encode() * (SIZE - (file.tag == self.cut_short))


async def test_the_least_recently_used_model_makes_room_but_never_one_in_use(tmp_path):
    storage = Shelf(tmp_path, room_for=3)
    held = await storage.take("held", "h")
    folders = {name: (await storage.take(name, name)).folder for name in "ab"}
    for age, folder in enumerate([held.folder, folders["a"], folders["b"]]):
        os.utime(folder.parent, (age, age))
    await storage.take("a", "a")
    await Shelf(tmp_path, room_for=3).take("c", "c")
    assert [folder.exists() for folder in (held.folder, *folders.values())] == [True, True, False]


async def test_a_file_is_fetched_once_unless_it_has_been_changed_in_the_cache(tmp_path):
    storage = Shelf(tmp_path, room_for=9)
    first, same = await asyncio.gather(storage.take("m", "ab"), storage.take("m", "ab"))
    await storage.take("m", "ac")
    assert (first.folder, sorted(storage.reads)) == (same.folder, ["a", "b", "c"])
    (first.folder / "1/1.bin").write_bytes(b"spoilt")
    assert ((await storage.take("m", "ab")).folder / "1/1.bin").read_bytes() == b"b" * SIZE


async def test_a_file_that_arrives_in_part_is_never_given_out(tmp_path):
    storage = Shelf(tmp_path, room_for=9)
    storage.cut_short = "b"
    with pytest.raises(LoadError, match=f"arrived with {SIZE - 1} of"):
        await storage.take("m", "ab")
    storage.cut_short = ""
    assert ((await storage.take("m", "ab")).folder / "1/1.bin").read_bytes() == b"b" * SIZE


@given(st.lists(st.sampled_from(["a", "..", ".", "/", "/", "\0", "\\", "é"]), max_size=7).map("".join), st.booleans())
def test_no_path_in_a_manifest_leads_out_of_its_model(path, is_folder):
    fields = {"files": [], "folders": [path]} if is_folder else {"files": [{"path": path, "size": 0}]}
    try:
        read_manifest(json.dumps(fields).encode())
    except LoadError:
        assert "\0" in path or {"", ".", ".."} & set(path.split("/"))
    else:
        assert "\0" not in path and os.path.normpath(os.path.join("/m", path)) == f"/m/{path}"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": 2, "files": []}, "newer inferbus"),
        ({"files": [{"path": "a", "size": 0}, {"path": "a/b", "size": 0}]}, "both a file and a folder"),
        ({"files": [{"path": "a", "size": 1, "pieces": ["pushed"]}]}, "pattern"),
    ],
)
def test_a_manifest_is_checked_when_it_is_read(fields, message):
    with pytest.raises(LoadError, match=message):
        read_manifest(json.dumps(fields).encode())


def test_a_folder_is_described_through_its_links_and_without_litter(tmp_path):
    for name in ("1/__pycache__", "1/.libs", "3"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("1/__pycache__/x.pyc", "1/.libs/x.so"):
        (tmp_path / name).touch(0o755)
    (tmp_path / "2").symlink_to("1")
    (tmp_path / "3/up").symlink_to("..")
    manifest = describe(tmp_path)
    assert [(file.path, file.executable) for file in manifest.files] == [("1/.libs/x.so", True), ("2/.libs/x.so", True)]
    assert "3" in manifest.folders


async def test_what_a_model_writes_beside_its_downloaded_files_is_not_taken_for_them(tmp_path):
    storage = Shelf(tmp_path, room_for=9)
    (written := (await storage.take("m", "ab")).folder / "1/.cache").write_text("made at load")
    assert (await storage.take("m", "ab")).made_by_model == {written}
