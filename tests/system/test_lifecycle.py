"""Starting, and stopping."""

import json
import socket

import numpy as np
import pytest

from kit.processes import eventually, free_port, inferbus, is_listening, is_running
from kit.repository import BATCHED, add_ensemble, add_model, add_python, step
from kit.server import floats, json_request, serving

ANY_PORTS = ("--http-port=0", "--grpc-port=0", "--metrics-port=0")


def test_a_model_that_cannot_load_stops_the_server_with_file_line_and_cause(command, repository):
    add_model(repository, "bad_config", "max_batch_size: 1\nbackedn: 2\n", {"model.py": ""})
    add_model(repository, "bad_code", BATCHED, {"model.py": "\n\ndef oops(:\n"})
    result = inferbus(command, f"--model-repository={repository}", *ANY_PORTS)
    assert result.returncode == 1
    for words in (
        "bad_config/config.pbtxt:2",
        "backedn",
        "bad_code/1/model.py:3: SyntaxError",
        "--exit-on-error=false",
    ):
        assert words in result.stderr


def test_a_port_in_use_names_its_flag(command, repository):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = inferbus(
            command, f"--model-repository={repository}", *ANY_PORTS, f"--grpc-port={taken.getsockname()[1]}"
        )
    assert (result.returncode, "--grpc-port" in result.stderr) == (1, True)


def test_explicit_mode_loads_the_named_models_and_their_steps(command, repository):
    for name in ("part", "other"):
        add_python(repository, name)
    add_ensemble(repository, "whole", step("part", {"X": "X"}, {"Y": "Y"}))
    with serving(command, repository, "--model-control-mode=explicit", "--load-model=whole") as server:
        states = {row["name"]: row.get("state") for row in server.post("/v2/repository/index").json}
        assert states == {"other": None, "part": "READY", "whole": "READY"}
        assert server.get("/v2/health/ready").status == 200


def test_sigterm_drops_readiness_finishes_what_was_accepted_and_leaves_nothing(command, repository, threads, gate):
    add_python(repository, "part")
    add_ensemble(repository, "whole", step("part", {"X": "X"}, {"Y": "a"}), step("part", {"X": "a"}, {"Y": "Y"}))
    with serving(command, repository) as server:
        children = server.descendants()
        call = threads.submit(server.infer, "whole", {"X": floats([1])}, parameters=gate.parameters)
        gate.wait_until("entered")
        server.child.terminate()
        eventually(lambda: server.get("/v2/health/ready").status != 200)
        assert server.post("/v2/models/part/infer", json_request(1)).status == 503
        gate.open()
        assert (call.result()["Y"].item(), server.child.wait()) == (1, 0)
    assert not any(map(is_running, children)) and not server.cluster_file.exists()


def test_sigterm_waits_for_an_answer_that_is_still_being_compressed(repository, threads, gate):
    add_python(repository, "echo")
    sent = np.random.default_rng(0).random((1, 4_000_000), np.float32)
    with serving("serve", repository) as server:
        options = {"parameters": gate.parameters, "response_compression_algorithm": "gzip"}
        call = threads.submit(server.infer, "echo", {"X": sent}, **options)
        gate.wait_until("entered")
        server.child.terminate()
        eventually(lambda: server.get("/v2/health/ready").status != 200)
        gate.open()
        assert np.array_equal(call.result()["Y"], sent) and server.child.wait() == 0


def test_sigkill_leaves_no_process(command, repository):
    add_python(repository, "echo")
    with serving(command, repository) as server:
        children = server.descendants()
        server.child.kill()
        assert children
        eventually(lambda: not any(map(is_running, children)))


def test_the_caches_password_is_not_in_a_models_environment(command, repository):
    add_python(repository, "echo")
    entries = [f"redis,{entry}" for entry in ("host=127.0.0.1", f"port={free_port()}", "password=sesame")]
    with serving(command, repository, INFERBUS_CACHE_CONFIG=json.dumps(entries)) as server:
        (instance,) = server.descendants("echo_0")
        assert not any("sesame" in value for value in instance.environ().values())


def test_up_runs_its_workers_and_brokers_where_it_is_told(repository, threads, gate):
    add_python(repository, "echo")
    nats_port, redis_port = free_port(), free_port()
    with serving("up", repository, "--workers=2", f"--nats-port={nats_port}", f"--redis-port={redis_port}") as server:
        assert len(server.descendants("worker")) == 2
        assert is_listening(nats_port) and is_listening(redis_port)
        assert server.nats_url.endswith(f"@127.0.0.1:{nats_port}")
        password = server.nats_url.split(":")[2].split("@")[0]
        assert password not in server.log + "".join(word for each in server.descendants() for word in each.cmdline())


@pytest.mark.parametrize("program", ["worker", "--config"])  # the second is nats-server
def test_up_replaces_a_killed_program_and_its_request_is_answered(repository, threads, gate, program):
    add_python(repository, "echo")
    with serving("up", repository) as server:
        call = threads.submit(server.infer, "echo", {"X": floats([1])}, parameters=gate.parameters)
        gate.wait_until("entered")
        (victim,) = server.descendants(program)
        victim.kill()
        eventually(lambda: not is_running(victim))
        gate.open()
        assert call.result()["Y"].item() == 1
