"""Tensors that are on a GPU outside any backend: in Python models, and in clients' shared memory."""

import base64
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import kit
from kit.gpu import ON_GPU, is_installed, logged
from kit.keys import add_key, bearer
from kit.repository import BATCHED, add_python, parameter
from kit.server import CLIENTS, floats

SIZE = 2**21


class ClientMemory:
    def __init__(self, child):
        self._child = child
        self.handle = base64.b64encode(bytes.fromhex(child.stdout.readline()))

    def write(self, start, array):
        self._ask("write", start, array.tobytes().hex())

    def read(self, start, count):
        return np.frombuffer(self._ask("read", start, 4 * count), np.float32)

    def _ask(self, *words):
        print(*words, file=self._child.stdin, flush=True)
        return bytes.fromhex(self._child.stdout.readline())


@pytest.fixture(scope="module")
def server(rig):
    rig.require("cupy")
    for library in ["cupy"] if rig.is_fake or not is_installed("torch") else ["cupy", "torch"]:
        config = BATCHED + ON_GPU + parameter("library", library)
        add_python(rig.repository, library, "on_gpu", config)
        add_python(rig.repository, f"{library}_outer", "on_gpu", config + parameter("inner", library))
    with rig.serve() as running:
        yield running


@pytest.fixture(scope="module")
def memory(rig, server):
    command = [sys.executable, "-P", Path(kit.__file__).with_name("cuda_client.py")]
    command.append(rig.folder / "memory" if rig.is_fake else "")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | rig.variables, **pipes) as child:
        yield ClientMemory(child)


@pytest.fixture
def client(server, memory, protocol):
    with server.client(protocol) as connected:
        connected.register_cuda_shared_memory("mine", memory.handle, 0, SIZE)
        yield connected
        connected.unregister_cuda_shared_memory()


def regions(status):
    return (
        status
        if isinstance(status, list)
        else [{"name": r.name, "device_id": r.device_id, "byte_size": r.byte_size} for r in status.regions.values()]
    )


def infer_in_regions(client, protocol, count, output_bytes, headers=None):
    x, y = CLIENTS[protocol].InferInput("X", [1, count], "FP32"), CLIENTS[protocol].InferRequestedOutput("Y")
    x.set_shared_memory("mine", 4 * count, 4)
    y.set_shared_memory("mine", output_bytes, SIZE // 2 + 12)
    client.infer("cupy", [x], outputs=[y], headers=headers)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_python_model_answers_with_gpu_tensors_and_passes_them_to_and_from_other_models(rig, server, library):
    if library == "torch" and rig.is_fake:
        pytest.skip("only a real GPU can show this")
    rig.require(library)
    assert server.infer(library, {"X": floats([1, 2, 3, 4, 5])})["Y"].tolist() == [[2, 6, 10]]
    assert server.infer(f"{library}_outer", {"X": floats([1, 2, 3, 4, 5])})["Y"].tolist() == [[40, 200]]


@pytest.mark.parametrize("count", [4, 2**17])
def test_tensors_are_read_from_cuda_memory_and_written_to_it_at_their_offsets(client, memory, protocol, count):
    memory.write(4, x := np.random.default_rng().random(count, np.float32))
    infer_in_regions(client, protocol, count, 2 * count)
    assert np.array_equal(memory.read(SIZE // 2 + 12, count // 2), 2 * x[::2])


def test_an_output_that_does_not_fit_its_part_of_a_region_is_refused(client, protocol):
    with pytest.raises(InferenceServerException, match="has 8 bytes"):
        infer_in_regions(client, protocol, 4, 7)


def test_a_cuda_region_is_listed_and_unregistered_apart_from_system_ones(server, client, protocol):
    assert "cuda_shared_memory" in server.get("/v2").json["extensions"]
    client.unregister_system_shared_memory()
    assert regions(client.get_system_shared_memory_status()) == []
    assert regions(client.get_cuda_shared_memory_status()) == [{"name": "mine", "device_id": 0, "byte_size": SIZE}]
    client.unregister_cuda_shared_memory("mine")
    assert logged(server, "closed the CUDA memory", server.log.count("opened the CUDA memory"))
    with pytest.raises(InferenceServerException, match="no region 'mine'"):
        infer_in_regions(client, protocol, 4, 8)


def test_a_cuda_region_does_not_exist_for_another_tenant(rig, memory, tmp_path):
    owner, stranger = (bearer(add_key(tmp_path / "keys.json", name, "admin")) for name in ("owner", "stranger"))
    flags = f"--keys-file={tmp_path / 'keys.json'}", "--model-control-mode=explicit", "--load-model=cupy"
    with rig.serve(*flags) as server:
        for number, protocol in enumerate(CLIENTS, 1):
            with server.client(protocol) as client:
                client.register_cuda_shared_memory("mine", memory.handle, 0, SIZE, headers=owner)
                memory.write(4, np.full(2, number, np.float32))
                assert regions(client.get_cuda_shared_memory_status(headers=stranger)) == []
                with pytest.raises(InferenceServerException, match="no region 'mine'"):
                    infer_in_regions(client, protocol, 2, 4, stranger)
                client.unregister_cuda_shared_memory(headers=stranger)
                infer_in_regions(client, protocol, 2, 4, owner)
                assert memory.read(SIZE // 2 + 12, 1) == 2 * number
                client.unregister_cuda_shared_memory(headers=owner)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("mine", {}, "already registered"),
        ("short", {"raw_handle": base64.b64encode(b"abc")}, "raw_handle of 3 bytes"),
        ("zeros", {"raw_handle": base64.b64encode(bytes(64))}, "cannot open the CUDA memory"),
        ("absent", {"device_id": 99}, "on GPU 99"),
        ("far", {"device_id": 2**40}, "cannot open the CUDA memory"),
        ("long", {"byte_size": 2**40}, "beyond the end of its memory"),
    ],
)
def test_a_bad_registration_is_refused_and_leaves_nothing(client, memory, name, changes, words):
    with pytest.raises(InferenceServerException, match=words):
        client.register_cuda_shared_memory(
            name, **{"raw_handle": memory.handle, "device_id": 0, "byte_size": SIZE} | changes
        )
    assert [region["name"] for region in regions(client.get_cuda_shared_memory_status())] == ["mine"]
