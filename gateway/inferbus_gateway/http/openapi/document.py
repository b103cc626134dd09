"""Writes the operations out as OpenAPI 3.1."""

import re
from functools import cache

import msgspec
from pydantic import BaseModel

from inferbus_gateway.core.descriptions import Json
from inferbus_gateway.http.codec import InferRequest
from inferbus_gateway.http.openapi.answers import Error
from inferbus_gateway.http.openapi.operations import EVENTS, OPERATIONS, YES_OR_NO, Operation

_INFO = {
    "title": "inferbus",
    "version": "2",
    "description": "The KServe v2 protocol with Triton's extensions, and jobs, rollouts and the fleet. "
    "A server without keys asks for none. `x-role` is the least role that an operation needs.",
}
_PATH_PARTS = {
    "model": "The model's name",
    "version": "The version's number",
    "region": "The region's name",
    "job": "The job's id",
}
_ERRORS = {
    "400": "The request is at fault",
    "401": "The key is missing, unknown, expired or revoked",
    "403": "The key's role or models do not allow this",
    "404": "There is no such model, version, job or region",
    "429": "The tenant is over a limit; see Retry-After",
    "503": "The queue is full, or nothing can answer just now; see Retry-After",
    "default": "Any other error, such as 500 from a model, 501 for jobs under `inferbus serve`, or 504 at the deadline",
}
_JSON_LENGTH = {
    "description": "The bytes of JSON in a body that goes on with binary tensors",
    "schema": {"type": "integer", "minimum": 0},
}
_JSON_LENGTH_NAME = "Inference-Header-Content-Length"


@cache
def document() -> Json:
    schemas: Json = {}
    paths: dict[str, Json] = {}
    for tag, operations in OPERATIONS.items():
        for operation in operations:
            method, _, template = operation.route.partition(" ")
            forms = _forms_of(template)
            for path in forms:
                optional = [part for part in _parts_of(path) if part not in _parts_of(forms[0])]
                name = operation.name + "".join(f"By{part.title()}" for part in optional[-1:])
                described = {"operationId": name, "tags": [tag], **_describe(operation, path, schemas)}
                paths.setdefault(path, {})[method.lower()] = described
    errors = {status: {"description": why, "content": _as_json(Error, schemas)} for status, why in _ERRORS.items()}
    key = {"type": "http", "scheme": "bearer", "description": "An API key, or a JWT"}
    return {
        "openapi": "3.1.0",
        "info": _INFO,
        "servers": [{"url": "."}],
        "paths": paths,
        "components": {"schemas": schemas, "responses": errors, "securitySchemes": {"key": key}},
    }


def _forms_of(template: str) -> list[str]:
    """The shortest first."""
    if match := re.fullmatch(r"([^[]*)\[(.*)\]([^]]*)", template):
        before, optional, after = match.groups()
        return [before + middle + after for middle in ["", *_forms_of(optional)]]
    return [template]


def _parts_of(path: str) -> list[str]:
    return re.findall(r"{(\w+)}", path)


def _describe(operation: Operation, path: str, schemas: Json) -> Json:
    parameters = [_parameter(name, "path", _PATH_PARTS[name]) for name in _parts_of(path)]
    parameters += [_parameter(name, "query", meaning) for name, meaning in operation.query.items()]
    responses = {status: {"$ref": f"#/components/responses/{status}"} for status in _ERRORS if operation.role}
    responses = dict(sorted((responses | _answers(operation.gives, schemas)).items()))
    described: Json = {"summary": operation.summary, "parameters": parameters, "responses": responses}
    described |= {"security": [{"key": []}, {}], "x-role": str(operation.role)} if operation.role else {"security": []}
    if operation.takes is not None:
        content = _as_json(operation.takes, schemas)
        name = content["application/json"]["schema"].get("$ref", "").rpartition("/")[2]
        described["requestBody"] = {"required": bool(schemas.get(name, {}).get("required")), "content": content}
    if operation.takes is InferRequest:
        for message in (described["requestBody"], described["responses"]["200"]):
            message["content"]["application/octet-stream"] = {}
        parameters.append({"name": _JSON_LENGTH_NAME, "in": "header", **_JSON_LENGTH})
        described["responses"]["200"]["headers"] = {_JSON_LENGTH_NAME: _JSON_LENGTH}
    return described


def _parameter(name: str, place: str, meaning: str) -> Json:
    return {
        "name": name,
        "in": place,
        "required": place == "path",
        "description": meaning,
        "schema": {"type": "string"},
    }


def _answers(gives: object, schemas: Json) -> Json:
    if gives == YES_OR_NO:
        return {"200": {"description": "Yes"}, "400": {"description": "No"}}
    if gives == EVENTS:
        events = {"text/event-stream": {"schema": {"type": "string"}}}
        return {"200": {"description": "Each event's data is a JSON object, or an error", "content": events}}
    return {"200": {"description": "Done", **({"content": _as_json(gives, schemas)} if gives else {})}}


def _as_json(kind: object, schemas: Json) -> Json:
    """Adds the types that it names to `schemas`."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        schemas[kind.__name__] = kind.model_json_schema()
        schema = {"$ref": f"#/components/schemas/{kind.__name__}"}
    else:
        (schema,), named = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        schemas.update(named)
    return {"application/json": {"schema": schema}}
