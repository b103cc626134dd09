import json
import re
from collections.abc import Awaitable
from typing import TypedDict

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator

from inferbus_gateway.access.identity import METADATA
from inferbus_gateway.http.exchange import Route
from inferbus_gateway.http.openapi import document
from kit.processes import eventually
from kit.repository import BATCHED, add_ensemble, add_python, parameter, step
from kit.routes import ROUTER, every_route
from kit.server import json_request, serving

DOCUMENT = json.loads(json.dumps(ROUTER.openapi()))


def operations():
    return [(method.upper(), path, it) for path, item in DOCUMENT["paths"].items() for method, it in item.items()]


def test_the_document_is_valid_openapi():
    assert [error.message for error in OpenAPIV31SpecValidator(DOCUMENT).iter_errors()] == []


def test_it_has_every_route_and_no_other_with_the_role_that_each_needs():
    routed = {
        (method, path.rstrip("/"), permission.role and str(permission.role))
        for method, path, permission in every_route()
        if not path.startswith(("/ui", "/openapi"))
    }
    described = {(method, re.sub(r"{\w+}", "1", path), it.get("x-role")) for method, path, it in operations()}
    assert described == routed


def test_a_handlers_return_annotation_is_its_schema():
    class Greeting(TypedDict):
        text: str

    def greet(_exchange) -> Awaitable[list[Greeting]]: ...

    found = document({"New": [Route("greet", "GET /v2/greeting", METADATA, greet, "Say hello")]})
    schema = found["paths"]["/v2/greeting"]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
    assert schema == {"type": "array", "items": {"$ref": "#/components/schemas/Greeting"}}
    assert found["components"]["schemas"]["Greeting"]["properties"] == {"text": {"type": "string"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("openapi") / "models"
    add_python(repository, "echo", config=BATCHED + parameter("inferbus.drift", "true"), versions=(1, 2))
    add_ensemble(repository, "chain", step("echo", {"X": "X"}, {"Y": "Y"}))
    with serving("up", repository, f"--data-dir={repository.parent / 'data'}") as running:
        yield running


def require_fit(content, value):
    schema = content["application/json"]["schema"] | {"components": DOCUMENT["components"]}
    Draft202012Validator(schema).validate(value)


def call(server, name, body=None, **parts):
    [(method, path, operation)] = [each for each in operations() if each[2]["operationId"] == name]
    if body is not None:
        require_fit(operation["requestBody"]["content"], body)
    answer = server.send(method, path.format_map({"model": "echo", "version": 2} | parts), body)
    assert answer.status == 200, answer
    if content := operation["responses"]["200"].get("content"):
        require_fit(content, answer.json)
        return answer.json
    assert not answer.body
    return None


def test_real_requests_and_answers_fit_their_schemas(server):
    assert server.get("/openapi.json").json == DOCUMENT
    call(server, "infer", json_request(1, 2, id="a", parameters={"b": 1}), model="chain")
    call(server, "generate", {"X": [1]})
    call(server, "rollOut", {"action": "start", "version": 2, "stable": 1, "trial": {"percent": 50}})
    assert call(server, "resetBaseline")
    call(server, "index", {"ready": True})
    call(server, "changeLogSettings", {"log_info": True})
    job = call(server, "submitJob", {"rows": [[1]], "more": True})["id"]
    call(server, "addRows", {"rows": ["not a number"], "first": 1}, job=job)
    eventually(lambda: call(server, "jobResults", job=job)["next"] == 2)
    for method, path, operation in operations():
        if method == "GET" and "{region}" not in path:
            call(server, operation["operationId"], job=job)
    call(server, "cancelJob", job=job)
    require_fit(DOCUMENT["components"]["responses"]["404"]["content"], server.get("/v2/models/none").json)
