import json
import secrets
import subprocess
import sys

import numpy as np
import pytest

from inferbus import Client
from inferbus.system.errors import SetupError
from inferbus.tracing.exporter import Exporter
from inferbus.tracing.settings import TraceOptions
from kit.collector import Collector
from kit.fleet import Fleet
from kit.processes import eventually
from kit.repository import BATCHED, DECOUPLED, add_ensemble, add_python, step
from kit.server import floats, json_request, serving

CALLER = "00f067aa0ba902b7"
INFER = "/v2/models/{}/infer"
COMPUTE = ["COMPUTE_START", "COMPUTE_INPUT_END", "COMPUTE_OUTPUT_START", "COMPUTE_END"]
PAIRS = "dynamic_batching { preferred_batch_size: 2 max_queue_delay_microseconds: 60000000 }"


def new_trace(flags="01"):
    return (trace_id := secrets.token_hex(16)), {"traceparent": f"00-{trace_id}-{CALLER}-{flags}"}


def with_stages(*paths):
    return {f"{path}{stage}" for path in paths for stage in ("", "/queue", "/compute")}


def add_pipeline(repository):
    add_python(repository, "echo")
    add_python(repository, "calls", "traced")
    add_ensemble(repository, "both", step("echo", {"X": "X"}, {"Y": "half"}), step("calls", {"X": "half"}, {"Y": "Y"}))


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(command, collector, tmp_path_factory):
    add_pipeline(repository := tmp_path_factory.mktemp("traced") / "models")
    add_python(repository, "pairs", "traced", BATCHED + PAIRS)
    add_python(repository, "delegate", "delegate", "")
    add_python(
        repository,
        "countdown",
        "countdown",
        BATCHED + DECOUPLED + "sequence_batching { iterative_sequence: true oldest { } }",
    )
    flags = [f"--trace-config={each}" for each in ("level=TIMESTAMPS", "rate=0", "opentelemetry,resource=team=a=b")]
    with serving(command, repository, *collector.flags, *flags) as server:
        server.is_cluster = command == "up"
        yield server


def test_a_callers_trace_goes_on_through_an_ensemble_and_the_calls_of_its_steps(server, collector, protocol):
    trace_id, headers = new_trace()
    server.infer("both", {"X": floats([1])}, protocol, request_id="r1", headers=headers | {"tracestate": "a=b"})
    top = "InferRequest/both"
    expected = {"InferRequest", top, f"{top}/queue"} | with_stages(f"{top}/echo", f"{top}/calls", f"{top}/calls/echo")
    spans = collector.trace(trace_id, len(expected))
    assert spans.keys() == expected
    root, model = spans["InferRequest"], spans[f"{top}/calls"]
    assert (root.parent, model.state, model.resource["team"]) == (CALLER, "a=b", "a=b")
    assert f"{protocol.upper()}_SEND_END" in root.events and spans[f"{top}/calls/compute"].events == COMPUTE
    named = [model.attributes[f"triton.{key}"] for key in ("model_name", "model_version", "request_id")]
    assert named == ["calls", 1, "r1"]
    assert root.start <= spans[f"{top}/echo"].end <= model.end <= root.end


def test_requests_that_share_a_batch_keep_their_own_traces_and_models_can_read_them(server, collector, threads):
    traces = [new_trace(), new_trace()]
    answers = threads.map(lambda trace: server.post(INFER.format("pairs"), json_request(1), trace[1]).json, traces)
    for (trace_id, _), answer in zip(traces, answers, strict=True):
        spans = collector.trace(trace_id, 7)
        assert spans.keys() == {"InferRequest"} | with_stages("InferRequest/pairs", "InferRequest/pairs/echo")
        assert (model := spans["InferRequest/pairs"]).attributes["inferbus.batch_requests"] == 2
        assert json.loads(answer["parameters"]["context"]) == {"traceparent": f"00-{trace_id}-{model.id}-01"}
        assert answer["parameters"]["parameters"] == "{}"


def test_a_call_from_a_batch_of_one_is_traced_without_being_asked(server, collector):
    trace_id, headers = new_trace()
    server.infer("delegate", {"X": floats([1])}, parameters={"target": "echo"}, headers=headers)
    assert "InferRequest/delegate/echo/compute" in collector.trace(trace_id, 7)


def test_a_stream_is_one_span(server, collector):
    trace_id, headers = new_trace()
    with server.stream(**headers) as stream:
        stream.send("countdown", floats([3]))
        assert len(stream.finish()) > 1
    spans = collector.trace(trace_id, 4)
    assert spans.keys() == {"InferRequest"} | with_stages("InferRequest/countdown")
    assert not any(span.error for span in spans.values())


@pytest.mark.parametrize(("model", "count", "code"), [("missing", 1, "NOT_FOUND"), ("echo", 3, "INVALID_ARGUMENT")])
def test_a_failure_is_marked_by_its_code_alone(server, collector, model, count, code):
    trace_id, headers = new_trace()
    with pytest.raises(Exception, match=r"missing|private"):
        server.infer(model, {"private": floats([1])}, "grpc", headers=headers)
    assert {span.error for span in collector.trace(trace_id, count).values() if span.name != "queue"} == {code}
    assert not any(b"private" in body for body in collector.bodies)


def test_a_caller_that_leaves_still_has_its_trace(server, collector, gate):
    trace_id, headers = new_trace()
    with server.stream(**headers) as stream:
        stream.send("echo", floats([1]), parameters=gate.parameters)
        gate.wait_until("entered")
    spans = collector.trace(trace_id, 4)  # the gateway's and the worker's come in either order
    assert spans["InferRequest"].error == "CANCELLED"
    assert "InferRequest/echo/compute" in spans


def test_only_a_good_and_sampled_context_is_continued_while_tracing_is_on(server, collector):
    def context_seen(headers):
        return server.post(INFER.format("calls"), json_request(1), headers).json["parameters"]["context"]

    bad = [{"traceparent": text} for text in ("é", f"00-{'0' * 32}-{CALLER}-01")]
    assert not any(map(context_seen, [{}, new_trace("00")[1], *bad]))
    for settings, with_header, without in [({"trace_level": ["OFF"]}, False, False), ({"trace_rate": 1}, True, True)]:
        server.post("/v2/models/calls/trace/setting", settings)
        assert (bool(context_seen(new_trace()[1])), bool(context_seen({}))) == (with_header, without)
        server.post("/v2/models/calls/trace/setting", dict.fromkeys(settings))


def test_a_producer_continues_its_trace_without_a_gateway(server, collector):
    if not server.is_cluster:
        pytest.skip("only a cluster has producers")
    trace_id, headers = new_trace()
    with Client(server.nats_url) as client:
        client.infer("calls", {"X": floats([1])}, **headers)
    spans = collector.trace(trace_id, 6)
    assert (spans.keys(), spans["calls"].parent) == (with_stages("calls", "calls/echo"), CALLER)


@pytest.mark.parametrize("way", ["map", "job", "job over HTTP"])
def test_the_rows_of_a_map_or_a_job_continue_their_callers_trace(server, collector, way):
    if not server.is_cluster:
        pytest.skip("only a cluster has producers and jobs")
    trace_id, headers = new_trace()
    with Client(server.nats_url) as client:
        if way == "map":
            list(client.map("calls", [1], **headers))
        elif way == "job":
            client.jobs.submit("calls", [1], **headers)
        else:
            server.post("/v2/models/calls/jobs", {"rows": [1]}, headers)
    spans = collector.trace(trace_id, 6)
    assert (spans.keys(), spans["calls"].parent) == (with_stages("calls", "calls/echo"), CALLER)


def test_a_worker_without_trace_flags_sends_its_spans_back_through_the_gateway(collector, repository, tmp_path):
    add_python(repository, "echo")
    add_ensemble(repository, "around", step("echo", {"X": "X"}, {"Y": "Y"}))
    trace_id, headers = new_trace()
    with (
        Fleet(tmp_path) as fleet,
        fleet.worker(f"--model-repository={repository}"),
        fleet.gateway(*collector.flags, "--trace-level=TIMESTAMPS") as gateway,
    ):
        eventually(lambda: gateway.get("/v2/models/around/ready").status == 200)
        gateway.infer("around", {"X": floats([1])}, headers=headers)
        spans, top = collector.trace(trace_id, 6), "InferRequest/around"
    assert spans.keys() == {"InferRequest", top, f"{top}/queue"} | with_stages(f"{top}/echo")
    assert {span.resource["process.pid"] for span in spans.values()} == {gateway.child.pid}


def test_exporting_without_the_sdk_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk", None)
    with pytest.raises(SetupError, match=r"needs its SDK; run .*inferbus\[tracing\]"):
        Exporter(TraceOptions(exports=True))


def test_a_collector_that_hangs_and_then_goes_holds_up_neither_requests_nor_shutdown(repository):
    add_python(repository, "echo")
    flags = "--trace-level=TIMESTAMPS", "--trace-rate=1", "--trace-config=opentelemetry,bsp_max_queue_size=512"
    collector = Collector()
    # An export that a request waited for would outlast the test.
    with serving("serve", repository, *collector.flags, *flags, OTEL_EXPORTER_OTLP_TIMEOUT="1000") as server:
        with collector:
            collector.answering.clear()
            server.infer("echo", {"X": floats([0])})
            eventually(lambda: collector.spans)
            assert [server.post(INFER.format("echo"), json_request(n)).status for n in range(250)] == [200] * 250
        assert server.infer("echo", {"X": floats([2])})["Y"] == 2
        assert server.stop() == 0


def test_servers_import_the_sdk_only_to_export():
    code = "import sys, inferbus_cli.commands.serve; sys.exit('opentelemetry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def read_traces(path):
    """As Triton's trace_summary.py joins them: by id."""
    eventually(lambda: path.exists() and path.read_bytes().endswith(b"]"))
    traces = {}
    for entry in json.loads(path.read_text()):
        trace = traces.setdefault(entry.pop("id"), {"times": {}, "tensors": {}})
        trace["times"] |= {each["name"]: each["ns"] for each in entry.pop("timestamps", ())}
        trace["tensors"] |= {entry.pop("activity"): entry.pop("tensor")} if "tensor" in entry else {}
        trace |= entry
    return traces


def test_trace_files_follow_tritons_layout_and_settings(command, repository, tmp_path):
    def send(ids, model="echo", protocol="http", x=(1.5, 2)):
        for request_id in ids:
            server.infer(model, {"X": floats(x)}, protocol, request_id=request_id)

    def ids_in(index):
        return [trace["request_id"] for trace in read_traces(tmp_path / f"t.json.{index}").values()]

    add_pipeline(repository)
    flags = f"triton,file={tmp_path / 't.json'}", "level=TIMESTAMPS", "rate=2", "count=3", "triton,log-frequency=2"
    with serving(command, repository, *(f"--trace-config={each}" for each in flags)) as server:
        send("abcd")
        assert (ids_in(0), server.get("/v2/trace/setting").json["trace_count"]) == (["b", "d"], "1")
        trace = read_traces(tmp_path / "t.json.0")[1]
        order = ["HTTP_RECV_START", "HTTP_RECV_END", "REQUEST_START", "QUEUE_START", *COMPUTE, "REQUEST_END"]
        order += ["INFER_RESPONSE_COMPLETE", "HTTP_SEND_START", "HTTP_SEND_END"]
        assert sorted(trace["times"], key=lambda name: (trace["times"][name], order.index(name))) == order
        assert (trace["model_name"], trace["model_version"], trace["tensors"]) == ("echo", 1, {})
        send("efgh")
        assert ids_in(1) == ["f"]  # the count is used up

        own = {"trace_level": ["TIMESTAMPS", "TENSORS"], "trace_rate": 1, "trace_count": 2, "log_frequency": 1}
        assert server.post("/v2/models/both/trace/setting", own, {"X-Forwarded-For": "a proxy"}).status == 403
        assert server.post("/v2/models/both/trace/setting", own).status == 200
        server.post("/v2/repository/models/echo/rollout", {"action": "hold"})  # returns once the worker has caught up
        send("ij")
        send("k", "both", "grpc")
        traces = read_traces(tmp_path / "t.json.2")
        family = [
            (each["model_name"], traces.get(each.get("parent_id"), {}).get("model_name")) for each in traces.values()
        ]
        assert family == [("both", None), ("echo", "both"), ("calls", "both"), ("echo", "calls")]
        root, *_, last = traces.values()
        assert {"GRPC_WAITREAD_END", "REQUEST_END", "GRPC_SEND_END"} <= root["times"].keys()
        assert last["tensors"]["TENSOR_QUEUE_INPUT"] == {"name": "X", "data": "1.5,2", "shape": "1,2", "dtype": "FP32"}
        send("l", "both", x=np.full(30_000, np.pi))
        assert all(
            t["truncated"] for each in read_traces(tmp_path / "t.json.3").values() for t in each["tensors"].values()
        )

        server.post("/v2/trace/setting", {"trace_count": 3, "trace_rate": 1, "log_frequency": 0})
        send("mn")
    assert [trace["request_id"] for trace in read_traces(tmp_path / "t.json").values()] == ["m", "n"]
