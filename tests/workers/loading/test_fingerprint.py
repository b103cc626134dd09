"""What makes a model another one."""

import os
import random

import pytest

from inferbus.config.text import parse_config
from inferbus_workers.loading import fingerprint as module
from inferbus_workers.loading.fingerprint import confirmed, fingerprint_of, sample_of, stamps_of
from inferbus_workers.repository.folders import IN_PLACE, files_of, last_change, stamp_of
from kit.repository import parameter

WEIGHTS = bytes(2**21)


async def fingerprint(folder, config="", files=()):
    for name, content in {"1/model.onnx": WEIGHTS, "config.pbtxt": config.encode(), **dict(files)}.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        os.utime(path, (0, 0))  # as a copy that keeps times leaves it
    return await fingerprint_of(folder, stamps_of(folder, files_of(folder, 1)), parse_config(config, "config.pbtxt"))


async def test_a_copy_that_is_only_tuned_or_has_a_later_version_is_the_same_model(tmp_path):
    tuning = "instance_group { count: 4 } dynamic_batching {}" + parameter("inferbus.background.batch_ms", 10)
    beside = {"2/model.onnx": b"new", "inferbus.sha256": b"", "configs/gpu.pbtxt": b""}
    assert await fingerprint(tmp_path / "here") == await fingerprint(tmp_path / "there", tuning, beside)


async def test_any_one_byte_makes_another_model(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "PIECE_BYTES", 2**20)
    places = {0, 2**20 - 1, 2**20, 2**21 - 1, *random.Random(0).sample(range(2**21), 10)}
    changed = (WEIGHTS[:at] + b"\1" + WEIGHTS[at + 1 :] for at in places)
    found = {await fingerprint(tmp_path, files={"1/model.onnx": weights}) for weights in (WEIGHTS, *changed)}
    assert len(found) == len(places) + 1


@pytest.mark.parametrize("name", ["1/saved_model.pbtxt", "labels.txt", "1/lib/deep/z.py", "1/.cache/w", ".env"])
async def test_every_file_counts_however_many_there_are(tmp_path, name):
    many = {f"1/lib/{number}.py": b"" for number in range(300)}
    assert await fingerprint(tmp_path, files=many | {name: b"a"}) != await fingerprint(tmp_path, files={name: b"b"})


@pytest.mark.parametrize(
    "config",
    [
        parameter("threshold", 1),
        parameter("inferbus.run_if.step", "flag"),
        parameter("inferbus.pad", "ids=1"),
        'default_model_filename: "other.onnx"',
        'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } } }',
    ],
)
async def test_so_do_the_settings_that_change_answers(tmp_path, config):
    assert await fingerprint(tmp_path) != await fingerprint(tmp_path, config)


async def test_a_model_whose_file_was_written_while_it_loaded_is_like_no_other(tmp_path):
    before, stamps = await fingerprint(tmp_path), stamps_of(tmp_path, files_of(tmp_path, 1))
    assert confirmed(before, tmp_path, stamps) == before
    (tmp_path / "1/model.onnx").write_bytes(WEIGHTS[1:] + b"\1")
    assert confirmed(before, tmp_path, stamps) != before


async def test_the_sample_is_the_fingerprint_of_the_first_release(tmp_path):
    await fingerprint(tmp_path, config := parameter("threshold", 1), {"labels.txt": b"a"})
    os.utime(tmp_path / "1/model.onnx", (5, 5))
    os.utime(tmp_path / "labels.txt", (9, 9))
    sample = sample_of(tmp_path, files_of(tmp_path, 1), parse_config(config, "config.pbtxt"))
    assert (sample.fingerprint, sample.rest_modified_at) == ("79c34ad6c604459fa645f76441856bb1", 5)


async def test_what_tools_leave_in_a_folder_is_no_change(tmp_path):
    before = await fingerprint(tmp_path), stamp_of(tmp_path), stamp_of(tmp_path, 1)
    left = (".git/index", "1/.model.py.swp", "1/.#model.py", "1/._w", "1/__pycache__/m.pyc", "..2026_01_01/w", ".nfs0a")
    for name in (*left, "1/.cache/huggingface/download/w.metadata", ".inferbus-written.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    assert (stamp_of(tmp_path), stamp_of(tmp_path, 1)) == before[1:]
    assert await fingerprint(tmp_path) == before[0]


@pytest.mark.parametrize(("config", "is_polled"), [("", True), (parameter(IN_PLACE, "true"), False)])
async def test_hidden_weights_are_loaded_again_but_polling_overlooks_writes_in_place(tmp_path, config, is_polled):
    await fingerprint(tmp_path, config, {"1/.cache/w": b"1"})
    whole, version = stamp_of(tmp_path), stamp_of(tmp_path, 1)
    (tmp_path / "1/.cache/w").write_bytes(b"22")
    assert (stamp_of(tmp_path) != whole, stamp_of(tmp_path, 1) != version) == (is_polled, True)
    assert sample_of(tmp_path, files_of(tmp_path, 1), parse_config(config, "config.pbtxt")).rest_modified_at > 0


async def test_files_that_are_put_in_place_with_their_old_times_have_changed_now(tmp_path):
    await fingerprint(tmp_path)
    assert last_change(tmp_path, 1) >= (tmp_path / "1/model.onnx").stat().st_ctime > 0
