"""JetStream's encryption, judged by what is in its files."""

import pytest

from inferbus import Client
from inferbus.system.errors import SetupError
from inferbus_cli.launch.broker_configs import kept_storage_key, nats_config
from kit.processes import inferbus
from kit.repository import add_python, tensor
from kit.server import serving

ROW, WEIGHTS = "a patient's record", "weights that cost a fortune"
TEXT = tensor("input", "X", "BYTES") + tensor("output", "X_out", "BYTES")


def readable_in(folder):
    files = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    return {text for text in (ROW, WEIGHTS) if any(text.encode() in content for content in files)}


def test_a_key_hides_the_jobs_and_models_that_were_there_and_those_to_come(repository, tmp_path):
    data, key = tmp_path / "data", tmp_path / "keys/storage.key"
    (add_python(tmp_path / "own", "echo", "mirror", TEXT) / "1/weights").write_text(WEIGHTS)

    def push_and_submit(server):
        push = inferbus("models", "push", tmp_path / "own/echo", INFERBUS_CLUSTER_FILE=str(server.cluster_file))
        assert push.returncode == 0, push.stderr
        with Client(server.nats_url) as client:
            return client.jobs.submit("echo", [{"X": [ROW]}])

    cache = f"--model-cache-dir={tmp_path / 'cache'}"
    with serving("up", repository, f"--data-dir={data}", cache) as server:
        before = push_and_submit(server)
    assert readable_in(data) == {ROW, WEIGHTS}
    (tmp_path / "own/echo/1/weights").write_text(f"newer {WEIGHTS}")
    with serving("up", repository, f"--data-dir={data}", cache, f"--storage-key-file={key}") as server:
        after = push_and_submit(server)
        with Client(server.nats_url) as client:
            for job in (before, after):
                assert [row.outputs["X_out"].item() for row in client.jobs.results(job.id)] == [ROW.encode()]
    assert readable_in(data) == set() and key.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("key", "words"), [("", "no key"), ("b" * 32, "another key")])
def test_an_encrypted_store_is_not_opened_without_its_key(tmp_path, key, words):
    for _ in range(2):
        assert "a" * 32 in nats_config({}, tmp_path, storage_key="a" * 32, sync_each_write=False)
    with pytest.raises(SetupError, match=words):
        nats_config({}, tmp_path, storage_key=key, sync_each_write=False)


def test_a_key_is_one_long_line_however_it_was_saved(tmp_path):
    (path := tmp_path / "key").write_bytes(b"\xef\xbb\xbf" + b"k" * 32 + b"\r\n")
    assert kept_storage_key(path) == "k" * 32
    for content, words in ((b"short\n", "at least 32"), (b"", "one line"), (bytes(range(128, 192)), "one line")):
        path.write_bytes(content)
        with pytest.raises(SetupError, match=words):
            kept_storage_key(path)
