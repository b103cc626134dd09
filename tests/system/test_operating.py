"""What an operator turns on with tritonserver's flags. Under `up`, each must reach the process that acts on it."""

import gzip
import http.client
import json
import math
import os
import zlib
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from kit.processes import eventually, inferbus
from kit.repository import BATCHED, add_ensemble, add_python, parameter, step
from kit.server import CLIENTS, as_inputs, floats, json_request, serving

CACHED = "response_cache { enable: true }\n"
INFER, REGION = "/v2/models/echo/infer", "/v2/systemsharedmemory/region/r"
TRUSTED = "127.0.0.2"
FLAGS = (
    "--cache-config=local,size=8000000",
    "--metrics-config=summary_latencies=true",
    "--metrics-config=summary_quantiles=0.5:0.05,0.75:0.01",
    "--trace-config=rate=7",
    "--http-header-forward-pattern=^X-Tenant$|priority",
    "--grpc-header-forward-pattern=^x-team$",
    "--model-config-name=tuned",
    f"--trust-peers={TRUSTED}/32",
    "--pinned-memory-pool-byte-size=1",
)


@pytest.fixture(scope="module")
def server(command, tmp_path_factory):
    repository = tmp_path_factory.mktemp(command) / "models"
    add_python(repository, "echo")
    add_python(repository, "meter", "meter", BATCHED + 'metric_tags { key: "team-name" value: "search" }')
    (configs := add_python(repository, "cached") / "configs").mkdir()
    (configs / "tuned.pbtxt").write_text(BATCHED + CACHED + parameter("factor", 3))
    add_ensemble(repository, "cached_whole", step("echo", {"X": "X"}, {"Y": "Y"}), config=BATCHED + CACHED)
    with serving(command, repository, *FLAGS) as running:
        yield running


def test_a_flag_without_meaning_here_is_warned_of_once(server):
    assert server.log.count("--pinned-memory-pool-byte-size has no effect") == 1


def test_a_flag_that_is_unsafe_to_ignore_stops_the_command(command, repository):
    result = inferbus(command, f"--model-repository={repository}", "--allow-sagemaker=true")
    assert (result.returncode, "--allow-sagemaker is not supported" in result.stderr) == (1, True)


def test_a_named_config_is_preferred_where_a_model_has_one(server):
    assert [server.infer(model, {"X": floats([1])})["Y"].item() for model in ("cached", "echo")] == [3, 1]


@pytest.mark.parametrize("model", ["cached", "cached_whole"])
@pytest.mark.parametrize("size", [2, 400_000])
def test_the_cache_answers_the_same_request_but_not_its_bytes_in_another_shape(server, model, size):
    def run_number(rows):
        x = np.ones((rows, size // rows), np.float32)
        return server.infer(model, {"X": x}, parameters={"do": "count runs"})["Y"].max()

    first = run_number(1)
    assert [run_number(2), run_number(1)] == [first + 1, first]


def test_an_error_is_not_cached(server):
    request = json_request(1, parameters={"do": "refuse"})
    assert [server.post("/v2/models/cached/infer", request).status for _ in range(2)] == [400, 400]


def test_a_cached_response_keeps_its_parameters(server, gate):
    gate.open()
    request = json_request(1, parameters=(sent := {"do": "return parameters", **gate.parameters}))
    server.post("/v2/models/cached/infer", request)
    (entered := Path(f"{sent['gate']}.entered")).unlink()
    assert (server.post("/v2/models/cached/infer", request).json["parameters"], entered.exists()) == (sent, False)


@pytest.fixture
def memory(server):
    """A file of shared memory, in which the region r has 16 bytes from offset 4."""
    path = Path(f"/dev/shm/inferbus-test-{os.getpid()}")
    path.write_bytes(floats([9, 1, 2, 0, 0, 9]).tobytes())
    try:
        assert server.post(f"{REGION}/register", {"key": f"/{path.name}", "offset": 4, "byte_size": 16}).status == 200
        yield path
    finally:
        path.unlink()
        server.post("/v2/systemsharedmemory/unregister")


def infer_in_region(server, protocol, output_bytes=8, **options):
    x, y = CLIENTS[protocol].InferInput("X", [1, 2], "FP32"), CLIENTS[protocol].InferRequestedOutput("Y")
    x.set_shared_memory("r", 8)
    y.set_shared_memory("r", output_bytes, offset=8)
    with server.client(protocol) as client:
        client.infer("cached", [x], outputs=[y], **options)


def test_tensors_are_read_and_written_at_their_offsets_within_a_regions_own(server, protocol, memory):
    infer_in_region(server, protocol)
    assert np.fromfile(memory, np.float32).tolist() == [9, 1, 2, 3, 6, 9]


def test_an_output_that_does_not_fit_writes_nothing(server, protocol, memory):
    with pytest.raises(InferenceServerException, match="has 8 bytes"):
        infer_in_region(server, protocol, output_bytes=4)
    assert np.fromfile(memory, np.float32).tolist() == [9, 1, 2, 0, 0, 9]


def test_a_region_that_has_shrunk_fails_only_its_request(server, protocol, memory):
    os.truncate(memory, 6)
    with pytest.raises(InferenceServerException, match="has shrunk"):
        infer_in_region(server, protocol)
    assert server.post(INFER, json_request(1)).status == 200


def test_a_key_names_only_a_plain_file_of_shared_memory(server, memory, tmp_path):
    (elsewhere := tmp_path / "elsewhere").write_bytes(bytes(8))
    (link := memory.with_suffix(".link")).symlink_to(elsewhere)
    os.mkfifo(pipe := memory.with_suffix(".pipe"))
    keys = [f"../..{elsewhere}", link.name, pipe.name, f"{memory.name}\0", f"{memory.name}.absent", "/", "x" * 300]
    try:
        found = [server.post(f"{REGION}2/register", {"key": key, "byte_size": 0}).status for key in keys]
    finally:
        link.unlink()
        pipe.unlink()
    assert found == [400] * len(keys)


def test_a_relayed_caller_may_infer_but_not_use_shared_memory_or_overrides(server, protocol, memory):
    relayed = {"x-forwarded-for": "192.0.2.1"}  # the stock client adds to the headers that it is given
    assert server.infer("echo", {"X": floats([1])}, protocol, headers=dict(relayed))["Y"].item() == 1
    with server.client(protocol) as client:
        for attempt in (
            lambda: infer_in_region(server, protocol, headers=dict(relayed)),
            lambda: client.register_system_shared_memory("other", memory.name, 4, headers=dict(relayed)),
            lambda: client.unregister_system_shared_memory(headers=dict(relayed)),
            lambda: client.get_system_shared_memory_status(headers=dict(relayed)),
            lambda: client.load_model("echo", config="{}", headers=dict(relayed)),
        ):
            with pytest.raises(InferenceServerException, match=r"\[(403|StatusCode.PERMISSION_DENIED)\].*trust-peers"):
                attempt()


@pytest.mark.parametrize(("source", "status"), [(TRUSTED, 200), ("127.0.0.3", 403)])
def test_trust_peers_admits_a_proxy_by_its_own_address(server, source, status):
    with closing(http.client.HTTPConnection(server.http, source_address=(source, 0))) as connection:
        connection.request("GET", "/v2/systemsharedmemory/status", headers={"X-Forwarded-For": TRUSTED})
        assert connection.getresponse().status == status


@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
@pytest.mark.parametrize("size", [1, 400_000])
def test_the_stock_clients_compress_in_either_direction(server, encoding, size):
    sent = np.arange(size, dtype=np.float32)[None]
    both_ways = {"request_compression_algorithm": encoding, "response_compression_algorithm": encoding}
    assert np.array_equal(server.infer("echo", {"X": sent}, **both_ways)["Y"], sent)
    assert np.array_equal(server.infer("echo", {"X": sent}, "grpc", compression_algorithm=encoding)["Y"], sent)


@pytest.mark.parametrize(("encoding", "inflate"), [("gzip", gzip.decompress), ("deflate", zlib.decompress)])
def test_an_answer_is_compressed_when_asked_and_an_error_never(server, encoding, inflate):
    answer, error = (server.post(INFER, body, {"Accept-Encoding": encoding}) for body in (json_request(5), b"{"))
    assert json.loads(inflate(answer.body))["outputs"][0]["data"] == [5]
    assert (answer.headers["Content-Encoding"], error.headers.get("Content-Encoding")) == (encoding, None)


def test_matching_headers_become_parameters_but_never_the_protocols_own(server):
    orders, headers = {"do": "return parameters"}, {"x-tenant": "a", "x-team": "b", "priority": "high"}
    answer = server.post(INFER, json_request(1, parameters=orders), headers)
    assert answer.json["parameters"] == orders | {"x-tenant": "a"}
    assert server.post("/v2/models/echo/generate", {"X": 1, **orders}, headers).json["x-tenant"] == "a"
    with server.client("grpc") as client, server.stream(**{"x-team": "b"}) as stream:
        unary = client.infer("echo", as_inputs({"X": floats([1])}, "grpc"), headers=headers, parameters=orders)
        stream.send("echo", floats([1]), parameters=orders)
        for found in (result.get_response().parameters for result in (unary, stream.next_result())):
            assert (found["x-team"].string_param, "x-tenant" in found) == ("b", False)


def test_grpcs_own_health_check_says_serving(server):
    with grpc.insecure_channel(server.grpc) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


def test_a_models_trace_settings_lie_over_the_servers_which_lie_over_the_flags(server):
    def rates():
        return [server.get(f"/v2{path}/trace/setting").json["trace_rate"] for path in ("", "/models/echo")]

    with server.client("grpc") as client:
        for model, rate, expected in [("echo", "1", "71"), (None, "2", "21"), ("echo", None, "22"), (None, None, "77")]:
            client.update_trace_settings(model, {"trace_rate": rate})
            assert rates() == list(expected)


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("logging", {"log_info": False, "log_verbose_level": -1}),
        ("logging", {"log_info": False, "log_file": "elsewhere"}),
        ("trace/setting", {"trace_rate": "1", "trace_level": ["OFF", "TENSORS"]}),
        ("trace/setting", {"trace_rate": "1", "trace_file": "elsewhere"}),
    ],
)
def test_a_change_of_settings_with_one_bad_part_changes_nothing(server, path, change):
    before = server.get(f"/v2/{path}").json
    assert (server.post(f"/v2/{path}", change).status, server.get(f"/v2/{path}").json) == (400, before)


def test_a_models_own_metrics_and_tags_are_exported_with_the_chosen_quantiles(server):
    for x in (1, 3, 2):
        server.infer("meter", {"X": floats([x])})
    eventually(lambda: server.metric("x_latest") == 2 and server.metric("nv_inference_count", _team_name="search") == 3)
    assert server.metric("x_sum_so_far", model="meter") == server.metric("x_spread_sum") == 6
    assert [server.metric("x_spread_bucket", le=bound) for bound in ("1", "2.5", "+Inf")] == [1, 2, 3]
    assert server.metric("nv_inference_request_summary_us_count", model="meter") == 3
    quantiles = [server.metric("nv_inference_request_summary_us", model="meter", quantile=q) for q in ("0.75", "0.9")]
    assert quantiles[0] > 0 and quantiles[1] is None


def test_a_metric_that_is_not_a_number_does_not_break_the_page(server):
    server.infer("meter", {"X": floats([math.nan])})
    eventually(lambda: math.isnan(server.metric("x_latest")))
    assert server.metric("nv_inference_count", model="meter") > 0


def test_log_settings_reach_a_running_model(server, protocol):
    def is_logged(x):
        server.infer("meter", {"X": floats([x])})
        return f"saw {x}" in server.log

    numbers = iter(range(1000 if protocol == "http" else 500_000, 10**6))
    with server.client(protocol) as client:
        for level in (1, 0):
            client.update_log_settings({"log_verbose_level": level})
            assert server.get("/v2/logging").json["log_verbose_level"] == level
            eventually(lambda level=level: is_logged(next(numbers)) == level)
