"""--gateways. Connections are handed out in turn and each call makes a new one, so two calls meet both processes."""

import json
import os
import ssl
import time
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPSConnection

import psutil
import pytest
import trustme
from tritonclient.utils import InferenceServerException, shared_memory

from kit.fleet import Fleet
from kit.keys import add_key, bearer
from kit.processes import eventually, free_port, inferbus, is_running
from kit.repository import add_python
from kit.sequences import NEVER_IDLE, OLDEST, advance
from kit.server import CLIENTS, floats, json_request, serving

BOTH = range(2)
INFER = "/v2/models/echo/infer"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateways")
    add_python(folder / "models", "echo")
    add_python(folder / "models", "later")
    add_python(folder / "models", "tally", "tally", OLDEST)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--gateways=2", "--model-control-mode=explicit", "--load-model=echo", "--load-model=tally"]
    flags += ["--max-queued-requests=4", "--exit-timeout-secs=600", f"--trace-file={folder / 't.json'}"]
    with serving("up", folder / "models", *flags) as running:
        yield running
    assert "Traceback" not in running.log


@pytest.fixture
def memory(server):
    handle = shared_memory.create_shared_memory_region("r", key := f"/inferbus-test-{os.getpid()}", 8)
    with server.client("http") as client:
        client.register_system_shared_memory("r", key, 8)
    os.rename(f"/dev/shm{key}", f"/dev/shm{key}.moved")  # as in Triton, the name is needed only to register
    yield handle
    os.rename(f"/dev/shm{key}.moved", f"/dev/shm{key}")
    shared_memory.destroy_shared_memory_region(handle)
    server.post("/v2/systemsharedmemory/unregister")


def echo_in_region(server, protocol, memory, value):
    shared_memory.set_shared_memory_region(memory, [floats([value, 0])])
    x, y = CLIENTS[protocol].InferInput("X", [1, 1], "FP32"), CLIENTS[protocol].InferRequestedOutput("Y")
    x.set_shared_memory("r", 4)
    y.set_shared_memory("r", 4, offset=4)
    with server.client(protocol) as client:
        client.infer("echo", [x], outputs=[y])
    return shared_memory.get_contents_as_numpy(memory, "float32", [2])[1].item()


def who_answers(server, count):
    """The process at the other end of each of so many new connections."""
    with ExitStack() as stack:
        ports = []
        for _ in range(count):
            connection = stack.enter_context(closing(HTTPConnection(server.http)))
            connection.request("GET", "/v2/health/live")
            assert connection.getresponse().status == 200
            ports.append(connection.sock.getsockname()[1])
        peers = {
            c.raddr.port: each for each in server.descendants("gateway") for c in each.net_connections() if c.raddr
        }
        return [peers[port] for port in ports]


def test_connections_are_handed_out_in_turn_and_the_server_is_announced_once(server):
    first, second, *rest = who_answers(server, 4)
    assert first != second and rest == [first, second]
    assert server.log.count("console  http") == 1


def test_a_region_is_registered_and_unregistered_at_every_process(server, protocol, memory):
    assert [echo_in_region(server, protocol, memory, n + 1) for n in BOTH] == [1, 2]
    for _ in BOTH:
        again = server.post("/v2/systemsharedmemory/region/r/register", {"key": "/other", "byte_size": 1})
        assert "already registered" in again.json["error"]
    with server.client(protocol) as client:
        client.unregister_system_shared_memory("r")
    for _ in BOTH:
        with pytest.raises(InferenceServerException, match="no region 'r'"):
            echo_in_region(server, protocol, memory, 1)


def test_a_region_that_the_processes_cannot_open_is_refused_with_their_reason(server):
    asked = {"raw_handle": {"b64": "AAAA"}, "device_id": 0, "byte_size": 4}
    assert "region 'c'" in server.post("/v2/cudasharedmemory/region/c/register", asked).json["error"]
    assert server.post("/v2/cudasharedmemory/region/c/register", asked | {"device_id": 2**70}).status == 400
    assert [server.get("/v2/cudasharedmemory/status").json for _ in BOTH] == [[], []]


def test_a_change_is_answered_only_once_every_process_has_it(server, threads):
    _, other = who_answers(server, 2)
    other.suspend()
    try:
        change = threads.submit(server.post, "/v2/logging", {"log_verbose_level": 1})
        assert not wait([change], timeout=0.3).done
    finally:
        other.resume()
    assert change.result().status == 200
    assert [server.get("/v2/logging").json["log_verbose_level"] for _ in BOTH] == [1, 1]
    assert server.post("/v2/repository/models/later/load").status == 200
    assert [server.post("/v2/models/later/infer", json_request(1)).status for _ in BOTH] == [200, 200]


def test_one_rate_and_one_count_fill_one_trace_file(server, folder):
    server.post("/v2/trace/setting", {"trace_level": ["TIMESTAMPS"], "trace_rate": 3, "trace_count": 2})
    for name in "abcdefghi":
        assert server.post(INFER, json_request(1, id=name)).status == 200
    path = folder / "t.json.0"
    entries = json.loads(eventually(lambda: path.exists() and path.read_text()))
    assert sorted(each["request_id"] for each in entries if "request_id" in each) == ["c", "f"]
    assert {each["id"] for each in entries} == {1, 2}
    assert [server.get("/v2/trace/setting").json["trace_count"] for _ in BOTH] == ["0", "0"]


def test_the_processes_together_keep_the_bound_on_a_queue(server, threads, gate):
    calls = {threads.submit(server.post, INFER, json_request(1, parameters=gate.parameters)) for _ in range(6)}
    eventually(lambda: len(wait(calls, return_when=FIRST_COMPLETED).done) == 2)
    gate.open()
    assert sorted(call.result().status for call in calls) == [200] * 4 + [503] * 2


def test_a_process_that_dies_is_replaced_by_one_that_has_the_regions(server, memory):
    victim, survivor = who_answers(server, 2)
    victim.kill()
    eventually(lambda: not psutil.pid_exists(victim.pid))
    assert [echo_in_region(server, "http", memory, 3) for _ in BOTH] == [3, 3]
    eventually(lambda: set(who_answers(server, 2)) > {survivor})
    assert [echo_in_region(server, "http", memory, 4) for _ in BOTH] == [4, 4]
    assert [server.get("/v2/health/ready").status for _ in BOTH] == [200, 200]


@pytest.mark.parametrize("flags", [["--gateways=2"], ["--reuse-http-port"]])
def test_another_server_cannot_have_the_port(server, flags):
    ports = f"--http-port={server.http.rpartition(':')[2]}", "--grpc-port=0", "--metrics-port=0"
    result = inferbus("gateway", *ports, *flags, INFERBUS_CLUSTER_FILE=str(server.cluster_file))
    assert (result.returncode, "choose another --http-port" in result.stderr) == (1, True)


def test_at_sigterm_a_sequence_goes_on_at_any_process_and_its_end_lets_all_stop(server):
    children = server.descendants()
    assert advance(server, "tally", 7, 1, start=True) == 1
    server.child.terminate()
    eventually(lambda: [server.get("/v2/health/ready").status for _ in BOTH] == [400, 400])
    assert [server.post(INFER, json_request(1)).status for _ in BOTH] == [503, 503]
    assert [advance(server, "tally", 7, 1) for _ in BOTH] == [2, 3]
    assert advance(server, "tally", 7, 1, end=True) == 4
    assert server.child.wait(90) == 0 and not any(map(is_running, children))


def test_a_gateway_of_two_has_one_limit_and_one_page_of_metrics_and_dies_as_one(tmp_path, repository):
    add_python(repository, "echo")
    key = bearer(add_key(tmp_path / "keys", "ann", limits={"rate": 1e-3, "burst": 4}))
    (authority := trustme.CA()).issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    authority.configure_trust(trust := ssl.create_default_context())
    flags = ["--gateways=2", f"--keys-file={tmp_path / 'keys'}", f"--health-port={(probes := free_port())}"]
    flags += ["--http-use-ssl", f"--http-server-cert={tmp_path / 'pem'}", f"--http-server-key={tmp_path / 'pem'}"]

    def infer():
        with closing(HTTPSConnection(server.http, context=trust)) as connection:
            connection.request("POST", INFER, json.dumps(json_request(1)), key)
            return connection.getresponse().status

    with Fleet(tmp_path) as fleet, fleet.worker(f"--model-repository={repository}"), fleet.gateway(*flags) as server:
        eventually(lambda: server.send("GET", "/v2/health/ready", address=f"127.0.0.1:{probes}").status == 200)
        for _ in BOTH:
            with pytest.raises(OSError):  # a client without TLS
                server.get("/v2")
        assert [infer() for _ in range(6)] == [200] * 4 + [429] * 2
        eventually(lambda: server.metric("nv_inference_request_success") == 4)
        (victim := server.descendants("gateway")[0]).kill()
        eventually(lambda: not psutil.pid_exists(victim.pid))
        assert (server.metric("inferbus_tenant_requests"), server.metric("inferbus_tenant_refusals")) == (4, 2)
        page = server.send("GET", "/metrics", address=server.metrics).body.decode()
        series = [line.rpartition(" ")[0] for line in page.splitlines() if not line.startswith("#")]
        assert len(series) == len(set(series)) and server.metric("nv_inference_request_success") == 4
        children = server.descendants()
        server.child.kill()
        assert children and "Traceback" not in server.log
        eventually(lambda: not any(map(is_running, children)))


def test_a_sequence_whose_step_outlasts_its_idle_limit_goes_on_through_a_shutdown(repository, threads, gate):
    add_python(repository, "tally", "tally", OLDEST.replace(NEVER_IDLE, "max_sequence_idle_microseconds: 3000000"))
    with serving("up", repository, "--gateways=2", "--exit-timeout-secs=600") as server:
        assert advance(server, "tally", 7, 1, start=True) == 1
        server.child.terminate()
        time.sleep(0.5)  # the other process has nothing open, and drains
        slow = threads.submit(advance, server, "tally", 7, 1, **gate.parameters)
        time.sleep(3.5)  # and the first forgets the sequence
        gate.open()
        assert (slow.result(), advance(server, "tally", 7, 1, end=True)) == (2, 3)


def test_serve_names_up(repository):
    result = inferbus("serve", f"--model-repository={repository}", "--gateways=2")
    assert (result.returncode, "`inferbus up`" in result.stderr) == (1, True)
