"""Every HTTP route and gRPC method, taken from the routers, is called with every kind of key."""

import re
import socket
from http.client import HTTPResponse
from typing import get_args
from unittest.mock import MagicMock

import grpc
import pytest

from inferbus.protocol.protos import service_pb2
from inferbus_gateway.access.identity import Api
from inferbus_gateway.grpc.methods import GrpcMethods
from kit.keys import add_key, bearer
from kit.repository import add_python
from kit.routes import every_route
from kit.server import serving

ROLES = ["read", "infer", "deploy", "admin"]
LONG_AGO = "2020-01-01T00:00:00Z"

# The least role and Triton's API of each path, by the first entry that matches. A new route fails until it is here.
EXPECTED = {
    r"/v2/health/(live|ready)|.*/(ServerLive|ServerReady|Check)": (None, "health"),
    r"/ui(/1?)?|/openapi.json": (None, "metadata"),
    r"/v2/?|/v2/models/echo(/versions/1)?|.*/(Server|Model)Metadata": ("read", "metadata"),
    r"/v2/models/.*/ready|.*/ModelReady": ("read", "health"),
    r"/v2/models/.*/config|.*/ModelConfig": ("read", "model-config"),
    r"/v2/models.*/stats|/v2/(activity|drift)|.*/ModelStatistics": ("read", "statistics"),
    r"/v2/(repository/index|fleet|rollouts)|.*/RepositoryIndex": ("read", "model-repository"),
    r"/v2/models/.*/(infer|generate|generate_stream|jobs)|.*/Model(Stream)?Infer": ("infer", "inference"),
    r"/v2/jobs(/1(/rows|/results|/cancel)?)?": ("infer", "inference"),
    r".*sharedmemory.*/status|.*SharedMemoryStatus": ("infer", "shared-memory"),
    r"/v2/repository/.*/(load|unload|rollout|baseline)|.*/RepositoryModel(Load|Unload)": ("deploy", "model-repository"),
    r".*sharedmemory.*/(un)?register|.*SharedMemory(Register|Unregister)": ("admin", "shared-memory"),
    r".*/trace/setting|.*/TraceSetting": ("admin", "trace"),
    r"/v2/logging|.*/LogSettings": ("admin", "logging"),
}
SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
GRPC_STATUS = {grpc.StatusCode.UNAUTHENTICATED: 401, grpc.StatusCode.PERMISSION_DENIED: 403}


def every_call():
    for method, path, _ in every_route():
        methods = [method, "HEAD"] if method == "GET" else [method]
        yield from ((each, path.replace("/models/1", "/models/echo")) for each in methods)
    yield from (("gRPC", path.decode()) for path in GrpcMethods(MagicMock(), MagicMock()).methods)


CALLS = list(every_call())


def expected_of(path):
    found = [needs for pattern, needs in EXPECTED.items() if re.fullmatch(pattern, path)]
    assert found, f"say in EXPECTED who may call {path}"
    return found[0]


def grpc_request(path):
    """Gives a request, and whether it names a model."""
    if (method := SERVICE.methods_by_name.get(path.rpartition("/")[2])) is None:
        return b"", False
    request = getattr(service_pb2, method.input_type.name)()
    field = "model_name" if hasattr(request, "model_name") else "name" if method.name.startswith("Model") else ""
    if field:
        setattr(request, field, "echo")
    return request.SerializeToString(), bool(field)


def refusal_of(server, channel, method, path, headers):
    """401, 403, "restricted", or None if the call was let in, however it then ended."""
    if method != "gRPC":
        answer = server.send(method, path, headers=headers)
        assert answer.status != 405 and b"there is nothing at" not in answer.body
        return (
            "restricted" if b"is restricted" in answer.body else answer.status if answer.status in (401, 403) else None
        )
    try:
        answers = list(channel.stream_stream(path)(iter([grpc_request(path)[0]]), metadata=list(headers.items())))
    except grpc.RpcError as error:
        assert "has no method" not in error.details()
        restricted = error.code() is grpc.StatusCode.UNAVAILABLE and "is restricted" in error.details()
        return "restricted" if restricted else GRPC_STATUS.get(error.code())
    return 403 if b"may not use model" in answers[0] else None


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return add_python(tmp_path_factory.mktemp("access") / "models", "echo").parent


@pytest.fixture(scope="module")
def keys(repository):
    path = repository.parent / "keys.json"
    return {role: add_key(path, role, role) for role in ROLES} | {
        "none": "",
        "wrong": "ibk1_" + "0" * 64,
        "expired": add_key(path, "expired", "admin", expires=LONG_AGO),
        "revoked": add_key(path, "revoked", "admin", revoked=LONG_AGO),
        "stranger": add_key(path, "stranger", "admin", ["other-*", "ech", "ECHO"]),
    }


@pytest.fixture(scope="module")
def server(repository, keys):
    flags = f"--keys-file={repository.parent / 'keys.json'}", "--metrics-require-key"
    with serving("serve", repository, *flags) as running:
        yield running


def refusals(server, headers):
    with grpc.insecure_channel(server.grpc) as channel:
        return {call: refusal_of(server, channel, *call, headers) for call in CALLS}


def test_the_walk_has_every_method_of_the_protocol_and_every_form_of_a_route():
    assert {f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods} <= {path for _, path in CALLS}
    assert {("POST", "/v2/models/echo/versions/1/infer"), ("HEAD", "/v2/cudasharedmemory/status")} <= set(CALLS)


@pytest.mark.parametrize("kind", ["none", "wrong", "expired", "revoked"])
def test_without_a_good_key_only_the_probes_and_the_consoles_files_answer(server, keys, kind):
    assert refusals(server, bearer(keys[kind])) == {call: expected_of(call[1])[0] and 401 for call in CALLS}


@pytest.mark.parametrize("role", ROLES)
def test_a_role_opens_its_own_routes_and_no_more(server, keys, role):
    allowed = [None, *ROLES[: ROLES.index(role) + 1]]
    expected = {call: None if expected_of(call[1])[0] in allowed else 403 for call in CALLS}
    assert refusals(server, bearer(keys[role])) == expected


def test_no_route_that_names_a_model_is_open_to_a_key_for_other_models(server, keys):
    names_one = {call: grpc_request(call[1])[1] if call[0] == "gRPC" else "/echo" in call[1] for call in CALLS}
    assert refusals(server, bearer(keys["stranger"])) == {call: 403 if names_one[call] else None for call in CALLS}


def test_tritons_restricted_apis_each_need_their_own_header(repository):
    flags = ("--http-restricted-api", "--grpc-restricted-protocol")
    restrictions = [f"{flag}={api}:{api.title()}-Key=open=sesame" for api in get_args(Api) for flag in flags]
    with serving("serve", repository, *restrictions) as server:
        for api, value in [*((api, "open=sesame") for api in get_args(Api)), ("health", "open")]:
            found = refusals(server, {f"{api}-key": value, f"triton-grpc-protocol-{api}-key": value})
            let_in = {call for call, refusal in found.items() if refusal is None}
            assert let_in == {call for call in CALLS if expected_of(call[1])[1] == api and value != "open"}
            assert set(found.values()) <= {None, "restricted", 403}


def test_metrics_can_be_kept_for_admins(server, keys):
    asks = (server.send("GET", "/metrics", None, bearer(keys[kind]), server.metrics) for kind in ("none", *ROLES))
    assert [answer.status for answer in asks] == [401, 403, 403, 403, 200]


@pytest.mark.parametrize("framing", ["Content-Length: 1000000000", "Transfer-Encoding: chunked"])
@pytest.mark.parametrize(("path", "status"), [("/v2/models/echo/infer", 401), ("/v2/health/live", 400)])
def test_a_large_body_without_a_key_is_refused_before_it_is_read(server, framing, path, status):
    host, port = server.http.split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\n{framing}\r\n\r\n".encode())
        (response := HTTPResponse(connection)).begin()
        assert response.status == status


@pytest.mark.parametrize(
    "header", ["Bearer", "Basic {}", "{}", "Bearer {} more", "Bearer {}x", "Bearer \xe9", "Bearer a.b.c"]
)
def test_a_malformed_header_is_refused_and_not_repeated(server, keys, header):
    answer = server.send("GET", "/v2", headers={"Authorization": header.format(keys["admin"])})
    assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert keys["admin"] not in answer.body.decode() + server.log
    assert server.send("GET", "/v2", headers={"AUTHORIZATION": f"bearer  {keys['read']}"}).status == 200
