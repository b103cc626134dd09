"""Writes the routes out as OpenAPI 3.1. The schemas come from the types that their handlers take and return."""

import re
from collections.abc import Mapping, Sequence

import msgspec
from pydantic import BaseModel

from inferbus_gateway.core.descriptions import Json
from inferbus_gateway.http.codec import InferRequest
from inferbus_gateway.http.exchange import Error, Route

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


def document(routes_by_tag: Mapping[str, Sequence[Route]]) -> Json:
    schemas: Json = {}
    paths: dict[str, Json] = {}
    for tag, routes in routes_by_tag.items():
        for route in routes:
            method, _, template = route.line.partition(" ")
            forms = _forms_of(template)
            for path in forms:
                optional = [part for part in _parts_of(path) if part not in _parts_of(forms[0])]
                name = route.name + "".join(f"By{part.title()}" for part in optional[-1:])
                described = {"operationId": name, "tags": [tag], **_describe(route, path, schemas)}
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


def _describe(route: Route, path: str, schemas: Json) -> Json:
    parameters = [_parameter(name, "path", _PATH_PARTS[name]) for name in _parts_of(path)]
    parameters += [_parameter(name, "query", meaning) for name, meaning in route.query.items()]
    responses = {status: {"$ref": f"#/components/responses/{status}"} for status in _ERRORS if route.permission.role}
    responses = dict(sorted((responses | _answers(route, schemas)).items()))
    described: Json = {"summary": route.summary, "parameters": parameters, "responses": responses}
    described |= (
        {"security": [{"key": []}, {}], "x-role": str(route.permission.role)}
        if route.permission.role
        else {"security": []}
    )
    if route.takes is not None:
        content = _as_json(route.takes, schemas)
        name = content["application/json"]["schema"].get("$ref", "").rpartition("/")[2]
        described["requestBody"] = {"required": bool(schemas.get(name, {}).get("required")), "content": content}
    if route.takes is InferRequest:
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


def _answers(route: Route, schemas: Json) -> Json:
    gives, sends = route.returns()
    if gives is bool:
        return {"200": {"description": "Yes"}, "400": {"description": "No"}}
    if sends and sends.as_events:
        events = {"text/event-stream": {"schema": {"type": "string"}}}
        return {"200": {"description": "Each event's data is a JSON object, or an error", "content": events}}
    gives = sends.kind if sends else gives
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
