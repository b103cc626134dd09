"""What commands have in common."""

import asyncio
import os
import subprocess

import pytest

from inferbus.system.errors import SetupError
from inferbus_cli.http_client import Server
from inferbus_cli.launch.health import answering_probes
from inferbus_cli.main import main
from kit.keys import add_key
from kit.processes import INFERBUS, free_port


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_command_whose_reader_has_gone_ends_without_a_word(tmp_path, unbuffered):
    add_key(tmp_path / "keys", "a")
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        command = [*INFERBUS, "keys", "list", f"--keys-file={tmp_path}/keys"]
        run = subprocess.run(
            command, stdout=pipe, stderr=subprocess.PIPE, env=os.environ | {"PYTHONUNBUFFERED": unbuffered}
        )
    assert (run.returncode, run.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("flags", "words"), [(["--url=[::1"], "--url is '[::1'"), (["--url=[::1", "--key-file=k"], "needs its certificate")]
)
def test_a_mistake_in_how_to_reach_a_server_is_named(capsys, flags, words):
    with pytest.raises(SystemExit, match="1"):
        main(["status", *flags])
    assert words in capsys.readouterr().err


async def test_a_probe_gets_the_whole_reason_whatever_its_letters_and_an_address_may_end_in_a_slash():
    async with answering_probes("127.0.0.1", port := free_port(), lambda: ["'модель' is loading"]):
        with pytest.raises(SetupError, match=r"HTTP 503: 'модель' is loading$"):
            await asyncio.to_thread(Server(f"127.0.0.1:{port}/").send, "/v2/health/ready")
