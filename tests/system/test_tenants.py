"""What one tenant can and cannot do to another, on one server with a keys file."""

import json
import os
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from inferbus_gateway.access.key_file import editing
from kit.keys import add_key, bearer
from kit.processes import eventually
from kit.repository import BATCHED, DECOUPLED, add_ensemble, add_model, add_python, parameter, step
from kit.sequences import OLDEST
from kit.server import floats, json_request, serving

FORBIDDEN = r"\[(403|StatusCode.PERMISSION_DENIED)\]"
OVER_LIMIT = r"\[(429|StatusCode.RESOURCE_EXHAUSTED)\]"
SLOW = 1e-3  # a rate at which nothing refills within a test
TICKER = """
import time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            while not sender.is_cancelled():
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", request.inputs()[0].as_numpy())]))
                time.sleep(0.02)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
QUOTER = """
class TritonPythonModel:
    def execute(self, requests):
        raise ValueError([request.inputs()[0].as_numpy().item() for request in requests])
"""
CATCHER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        error = pb_utils.TritonError(str([request.inputs()[0].as_numpy().item() for request in requests]))
        for request in requests:
            request.get_response_sender().send(pb_utils.InferenceResponse(error=error), 1)
"""
QUOTERS = {"raises": QUOTER, "awaits": QUOTER.replace("def ", "async def "), "catches": CATCHER}
IN_PAIRS = "preferred_batch_size: 2 max_queue_delay_microseconds: 60000000"
UNREPEATABLE = {
    "once": f"{BATCHED} dynamic_batching {{ {IN_PAIRS} }} {parameter('inferbus.at_most_once', 'true')}",
    "streaming": f"{BATCHED} dynamic_batching {{ {IN_PAIRS} }} {DECOUPLED}",
    "stateful": f"{BATCHED} sequence_batching {{ oldest {{ max_candidate_sequences: 8 {IN_PAIRS} }} }}",
}


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    add_key(path := tmp_path_factory.mktemp("tenants") / "keys.json", "first")
    return path


@pytest.fixture(scope="module")
def server(keys_file):
    repository = keys_file.parent / "models"
    ranked = "dynamic_batching { priority_levels: 3 default_priority_level: 3 max_queue_delay_microseconds: 0 }"
    add_python(repository, "echo", config=f"{BATCHED} response_cache {{ enable: true }}")
    add_python(repository, "ranked", config=BATCHED.replace("8", "1") + ranked)
    add_python(repository, "tally", "tally", OLDEST)
    add_python(repository, "narrow", "tally", OLDEST.replace("TYPE_UINT64", "TYPE_INT32"))
    add_model(repository, "ticker", f'backend: "python" {BATCHED} {DECOUPLED}', {"model.py": TICKER})
    add_python(repository, "router", "delegate", "")
    for name, config in UNREPEATABLE.items():
        for way, source in QUOTERS.items():
            add_model(repository, f"{name}_{way}", f'backend: "python" {config}', {"model.py": source})
    literal = CATCHER.replace("str([request.inputs()[0].as_numpy().item() for request in requests])", '"too long"')
    add_model(repository, "literal", f'backend: "python" {UNREPEATABLE["streaming"]}', {"model.py": literal})
    repeatable = f'backend: "python" {BATCHED} dynamic_batching {{ {IN_PAIRS} }}'
    add_model(repository, "repeatable", repeatable, {"model.py": CATCHER})
    add_ensemble(repository, "chain", step("echo", {"X": "X"}, {"Y": "Y"}))
    flags = ["--cache-config=local,size=1000000", "--model-control-mode=explicit", "--load-model=*"]
    flags += [f"--{protocol}-header-forward-pattern=^(authorization|do|inferbus.*)$" for protocol in ("http", "grpc")]
    with serving("serve", repository, f"--keys-file={keys_file}", *flags) as running:
        yield running


@pytest.fixture
def key(server, keys_file, request):
    """Makes a key of a tenant that no other test has, and gives it once the server knows it."""

    def make(label="a", *arguments, **options):
        secret = add_key(keys_file, f"{request.node.name}-{label}", *arguments, **options)
        eventually(lambda: server.send("GET", "/v2", headers=bearer(secret)).status == 200)
        return secret

    return make


def call(server, secret, model="echo", protocol="http", x=((1,),), **options):
    return server.infer(model, {"X": floats(*x)}, protocol, headers=bearer(secret), **options)["Y"].flat[0]


def test_a_key_for_an_ensemble_runs_its_steps_but_neither_calls_nor_sees_them(server, key, protocol):
    secret = key("a", "deploy", ["ch*"])
    assert call(server, secret, "chain", protocol) == 1
    for model in ("echo", "absent"):
        with pytest.raises(InferenceServerException, match=f"{FORBIDDEN}.* may not use model '{model}'"):
            call(server, secret, model, protocol)
    with pytest.raises(InferenceServerException, match=r"this server has \['chain'\]"):
        call(server, secret, "chin", protocol)
    with server.stream(**bearer(secret)) as stream:
        for model in ("echo", "chin", "chain"):
            stream.send(model, floats([1]))
        assert re.fullmatch(r".*may not use.*has \['chain'\]1.0", "".join(map(str, stream.take(3))))
    with server.client(protocol) as client:
        seen = client.get_model_repository_index(headers=bearer(secret))
        seen = f"{seen} {client.get_inference_statistics(headers=bearer(secret))}"
        assert seen.count("chain") == 2 and "echo" not in seen
        with pytest.raises(InferenceServerException, match=FORBIDDEN):
            client.unload_model("chain", headers=bearer(secret), unload_dependents=True)


def test_a_model_that_calls_an_unknown_one_does_not_pass_on_the_names_of_the_rest(server, key):
    with pytest.raises(InferenceServerException, match=r"unknown model 'absent'$"):
        call(server, key("a", "infer", ["router"]), "router", parameters={"target": "absent"})


def test_an_error_that_stands_in_the_models_code_reaches_every_tenant(server, key):
    with server.stream(**bearer(key("a"))) as first, server.stream(**bearer(key("b"))) as second:
        for stream in (first, second):
            stream.send("literal", floats([1]))
        assert all("too long" in str(stream.next()) for stream in (first, second))


def test_requests_of_two_tenants_that_a_model_fails_together_run_again_and_get_their_own_errors(server, key):
    with server.stream(**bearer(key("a"))) as first, server.stream(**bearer(key("b"))) as second:
        first.send("repeatable", floats([4141]))
        second.send("repeatable", floats([4142]))
        assert [re.findall(r"414\d", str(stream.next())) for stream in (first, second)] == [["4141"], ["4142"]]


@pytest.mark.parametrize("way", QUOTERS)
@pytest.mark.parametrize("model", UNREPEATABLE)
def test_an_error_that_quotes_a_batch_is_shown_only_if_the_batch_is_one_tenants(server, key, model, way):
    def errors(*secrets):
        with server.stream(**bearer(secrets[0])) as first, server.stream(**bearer(secrets[1])) as second:
            for x, stream in enumerate((first, second), 4141):
                alone = {"sequence_id": x, "sequence_start": True, "sequence_end": True} if model == "stateful" else {}
                stream.send(f"{model}_{way}", floats([x]), **alone)
            return [str(stream.next()) for stream in (first, second)]

    one, other = key("a"), key("b")
    assert all("4141" in error and "4142" in error for error in errors(one, one))
    assert all("other tenants" in error and "414" not in error for error in errors(one, other))


def test_the_pages_of_the_fleet_and_its_rollouts_show_a_tenant_only_its_own_models(server, key):
    owner, stranger = bearer(key("a", "deploy")), bearer(key("b", "deploy", ["tick*"]))
    assert server.post("/v2/repository/models/narrow/rollout", {"action": "hold"}, owner).status == 200
    for path in ("/v2/fleet", "/v2/rollouts", "/v2/models/stats"):
        seen = [server.send("GET", path, headers=each).body.decode() for each in (owner, stranger)]
        assert "narrow" in seen[0] and not re.search("narrow|echo|chain|host", seen[1])


@pytest.mark.parametrize("model", ["tally", "narrow"])
def test_two_tenants_with_one_sequence_id_have_two_sequences(server, key, protocol, model):
    one, other = key("a"), key("b")

    def advance(secret, x, **flags):
        return call(server, secret, model, protocol, [[x]], sequence_id=7, **flags)

    assert advance(one, 1, sequence_start=True) == 1
    with pytest.raises(InferenceServerException, match=r"sequence 7 of model .* is not open"):
        advance(other, 100, sequence_end=True)
    assert advance(other, 100, sequence_start=True) == 100
    assert (advance(one, 1, sequence_end=True), advance(other, 1, sequence_end=True)) == (2, 101)


def test_a_tenant_never_gets_anothers_cached_answer_even_by_claiming_its_name(server, key, request):
    one, other = key("a"), key("b")
    orders = {"do": "count runs", "inferbus.tenant": f"{request.node.name}-a"}
    runs = [call(server, secret, model, parameters=orders) for secret in (one, other) for model in ("echo", "chain")]
    assert runs[0] == runs[1] != runs[2] == runs[3]


def test_a_model_is_shown_neither_the_key_nor_the_tenant(server, key):
    headers = bearer(key()) | {"do": "return parameters"}
    assert server.post("/v2/models/echo/infer", json_request(1), headers).json["parameters"] == {"do": headers["do"]}


def test_a_region_belongs_to_the_tenant_whose_admin_registered_it(server, key, request):
    admin, stranger = bearer(key("a", "admin")), bearer(key("b", "admin"))
    user = bearer(key("c", tenant=f"{request.node.name}-a")) | {"X-Forwarded-For": "192.0.2.1"}
    base, body = "/v2/systemsharedmemory", json_request(1)
    body["inputs"][0] |= {"parameters": {"shared_memory_region": "r", "shared_memory_byte_size": 4}}
    del body["inputs"][0]["data"]
    floats([5]).tofile(memory := Path(f"/dev/shm/inferbus-tenants-{os.getpid()}"))
    try:
        assert server.post(f"{base}/region/r/register", {"key": memory.name, "byte_size": 4}, admin).status == 200
    finally:
        memory.unlink()
    assert server.send("GET", f"{base}/status", headers=stranger).json == []
    assert server.post("/v2/models/echo/infer", body, stranger).status == 404
    assert server.post(f"{base}/unregister", None, stranger).status == 200
    assert server.post("/v2/models/echo/infer", body, user).json["outputs"][0]["data"] == [5]


def test_only_an_admin_loads_with_an_override_and_both_outcomes_are_recorded(server, key, request):
    load, override = "/v2/repository/models/chain/load", {"parameters": {"config": "{}"}}
    deployer = bearer(key("a", "deploy"))
    statuses = [server.post(load, *each).status for each in [(None, deployer), (override, deployer), (None, {})]]
    assert statuses == [200, 403, 401]
    for who, outcome in [(request.node.name, "done"), (request.node.name, "refused"), ("anonymous", "refused")]:
        server.wait_for_log(rf"{who}.*model\.load.*chain.*{outcome}")


def test_a_rate_refuses_with_the_time_to_wait_and_is_counted(server, key, protocol, request):
    secret, tenant = key(limits={"rate": SLOW, "burst": 5, "unit": "rows"}), f"{request.node.name}-a"
    call(server, secret, "echo", protocol, [[1]] * 3)
    with pytest.raises(InferenceServerException, match=f"{OVER_LIMIT}.*rows a second for tenant"):
        call(server, secret, "chain", protocol, [[1]] * 3)
    call(server, secret, "chain", protocol, [[1]] * 2)
    refusal = server.post("/v2/models/echo/infer", json_request(1), bearer(secret))
    assert refusal.status == 429 and 900 < int(refusal.headers["Retry-After"]) <= 1000
    used = [server.metric(f"inferbus_tenant_{name}", tenant=tenant) for name in ("requests", "rows", "refusals")]
    assert used == [2, 5, 2]


def test_a_flood_is_refused_before_it_is_decoded_and_let_in_again_when_the_limit_allows(server, key, keys_file):
    headers = bearer(key(limits={"rate": SLOW}))

    def status(body):
        return server.post("/v2/models/echo/infer", body, headers).status

    assert list(map(status, [json_request(1), {"inputs": 7}] * 2)) == [200, 400, 429, 429]
    with editing(keys_file) as book:
        del book.limits[book.keys[-1].tenant]
    eventually(lambda: status(json_request(1)) == 200)


def test_a_request_holds_its_slot_until_it_is_answered_fails_or_is_cancelled(server, key, threads, gate, request):
    secret = key(limits={"max_in_flight": 1})
    held = threads.submit(call, server, secret, "ranked", parameters=gate.parameters)
    gate.wait_until("entered")
    with pytest.raises(InferenceServerException, match=f"{OVER_LIMIT}.*1 requests in flight"):
        call(server, secret)
    assert call(server, key("b")) == 1
    gate.open()
    assert held.result() == 1
    with pytest.raises(InferenceServerException, match="told to raise"):
        call(server, secret, parameters={"do": "raise"})
    with server.stream(**bearer(secret)) as stream:
        stream.send("ticker", floats([1]))
        assert stream.take(1) == [1]
    eventually(lambda: server.metric("inferbus_tenant_requests_in_flight", tenant=f"{request.node.name}-a") == 0)


def test_a_tenant_cannot_claim_a_better_priority_than_its_cap(server, key, threads, gate):
    capped, free = key("a", limits={"best_priority": 9}), key("b")
    threads.submit(call, server, free, "ranked", parameters=gate.parameters)
    gate.wait_until("entered")
    turns = []
    for secret, priority in ((capped, 1), (free, 2)):
        turns.append(threads.submit(call, server, secret, "ranked", priority=priority, parameters={"do": "count runs"}))
        server.wait_for_pending("ranked", len(turns))
    gate.open()
    assert turns[0].result() == turns[1].result() + 1


def test_revoking_ends_open_streams_and_a_broken_file_changes_nothing(server, key, keys_file):
    secret, other = key("a"), key("b")
    with server.stream(**bearer(secret)) as idle, server.stream(**bearer(secret)) as running:
        idle.send("echo", floats([1]))
        running.send("ticker", floats([1]))
        assert idle.take(1) == running.take(1) == [1]
        with editing(keys_file) as book:
            book.keys[-2].revoked = datetime.now(UTC)
        eventually(lambda: "revoked" in str(running.next()))
        idle.send("echo", floats([1]))
        assert "UNAUTHENTICATED" in str(idle.next())
    good = keys_file.read_text()
    try:
        keys_file.write_text(json.dumps({"keys": "none"}))
        server.wait_for_log("using the last keys")
        assert [server.send("GET", "/v2", headers=bearer(each)).status for each in (other, secret, "")] == [
            200,
            401,
            401,
        ]
    finally:
        keys_file.write_text(good)
