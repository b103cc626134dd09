"""The public clients, the documented wire format, and `inferbus infer`."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import msgpack
import nats
import numpy as np
import pytest

import inferbus
from kit import processes
from kit.repository import add_python, tensor
from kit.server import floats, serving

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("client") / "models"
    add_python(repository, "echo")
    add_python(repository, "words", "mirror", tensor("input", "W", "BYTES") + tensor("output", "W_out", "BYTES"))
    with serving("up", repository, f"--model-repository={EXAMPLES / 'models'}") as running:
        yield running


@pytest.fixture
def client(server):
    with inferbus.Client(server.nats_url) as client:
        yield client


def test_threads_share_a_client(client, threads):
    answers = threads.map(lambda number: client.infer("echo", {"X": floats([number])})["Y"].item(), range(200))
    assert list(answers) == list(range(200))


def test_strings_and_strided_arrays_are_taken_as_they_are(client):
    assert client.infer("words", {"W": ["é", "a\0"]})["W_out"].tolist() == ["é".encode(), b"a\0"]
    strided = np.arange(40_000, dtype=">f4").reshape(-1, 2).T
    assert np.array_equal(client.infer("echo", {"X": strided})["Y"], strided)


def test_a_hundred_megabytes_go_and_come_back_and_stay_the_callers(client):
    sent = np.arange(25_000_000, dtype=np.float32)[None]
    first = client.infer("echo", {"X": sent})["Y"]
    client.infer("echo", {"X": -sent})
    assert np.array_equal(first, sent)


@pytest.mark.parametrize(
    ("model", "inputs", "code"),
    [("absent", {"X": floats([1])}, inferbus.Code.NOT_FOUND), ("echo", {"X": [[1]]}, inferbus.Code.INVALID_ARGUMENT)],
)
def test_a_failure_is_raised_with_its_code(client, model, inputs, code):
    with pytest.raises(inferbus.InferError, match=model) as caught:
        client.infer(model, inputs)
    assert caught.value.code is code


def test_closing_ends_the_calls_that_wait(client, threads, gate):
    call = threads.submit(client.infer, "echo", {"X": floats([1])}, parameters=gate.parameters)
    gate.wait_until("entered")
    client.close()
    assert call.exception().code is inferbus.Code.CANCELLED
    gate.wait_until("cancelled")


async def test_the_async_client_finds_the_local_cluster(server, monkeypatch):
    monkeypatch.setenv("INFERBUS_CLUSTER_FILE", str(server.cluster_file))
    async with inferbus.AsyncClient() as client:
        answers = await asyncio.gather(*(client.infer("echo", {"X": floats([number])}) for number in range(500)))
    assert [answer["Y"].item() for answer in answers] == list(range(500))


def test_a_client_without_a_cluster_says_how_to_get_one():
    with pytest.raises(inferbus.InferError, match="inferbus up"):
        inferbus.Client()
    nowhere = f"nats://127.0.0.1:{processes.free_port()}"
    with inferbus.Client(nowhere) as client, pytest.raises(inferbus.InferError, match="cannot connect to NATS"):
        client.infer("echo", {})


async def test_a_producer_needs_only_nats_and_msgpack_and_garbage_harms_nobody(server):
    link = await nats.connect(server.nats_url)
    inbox = await link.subscribe("inferbus.v1.inbox.me")
    data = floats(1, 2).tobytes()
    for message in (b"\xc1 garbage", msgpack.packb([1, "me", [[7, [["X", "FP32", [1, 2], data]]]]])):
        await link.jetstream().publish("inferbus.v1.infer.echo", message)
    _, _, (reply,), *_ = msgpack.unpackb((await inbox.next_msg(processes.PATIENCE_S)).data)
    await link.close()
    assert reply[:4] == [7, None, [["Y", "FP32", [1, 2], data]], 1]


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        (["scaled_total", "values=1,2,3"], {"total": [[60]]}),
        (["echo", "X=[[1],[2]]"], {"Y": [[1], [2]]}),
        (["words", "W=a=b, é"], {"W_out": ["a=b, é"]}),
        (["echo", "X=1,5", "--classes=1"], {"Y": [["5.000000:1"]]}),
    ],
)
def test_infer_takes_types_and_shapes_from_the_model(server, arguments, printed):
    result = processes.inferbus("infer", *arguments, INFERBUS_CLUSTER_FILE=str(server.cluster_file))
    assert json.loads(result.stdout) == printed


@pytest.mark.parametrize(("arguments", "words"), [(["echo", "Z=1"], "['X']"), (["absent"], "unknown model 'absent'")])
def test_infer_reports_a_mistake_in_one_line(server, arguments, words):
    result = processes.inferbus("infer", "--url", server.http, *arguments)
    assert (result.returncode, result.stderr.count("\n"), words in result.stderr) == (1, 1, True)


def test_a_client_made_before_a_fork_can_be_closed_after_it():
    script = """
import os, signal, inferbus
with inferbus.Client("nats://127.0.0.1:1"):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    else:
        signal.alarm(5)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
