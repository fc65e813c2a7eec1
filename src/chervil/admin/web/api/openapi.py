"""The OpenAPI document, made from the very types that check requests."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import NoneType
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from chervil import __version__
from chervil.admin.web.api.endpoints import JSON, MESSAGEPACK, Endpoint
from chervil.admin.web.api.events import EventStream
from chervil.admin.web.api.schemas import Event, Problem

Schema = dict[str, Any]


def route(endpoints: Sequence[Endpoint]) -> Route:
    encoded = cache(lambda: msgspec.json.encode(document(endpoints)))

    def answer(request: Request) -> Response:
        return Response(encoded(), media_type=JSON)

    return Route("/api/openapi.json", answer)


def document(endpoints: Sequence[Endpoint]) -> Schema:
    used = dict.fromkeys([Problem, Event, *(kind for each in endpoints for kind in each.types.values())])
    kinds = [kind for kind in used if kind not in (Request, EventStream, NoneType)]
    found, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(kinds, found, strict=True))
    paths: dict[str, Schema] = {}
    for each in endpoints:
        paths.setdefault(each.path.removeprefix("/api"), {})[each.method.lower()] = _operation(
            each, schemas, components
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Chervil", "version": __version__},
        "servers": [{"url": "."}],  # beside this document, wherever it is mounted
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(endpoint: Endpoint, schemas: dict[Any, Schema], components: Schema) -> Schema:
    types = endpoint.types
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": schemas[kind]}
        for name, kind in types.items()
        if f"{{{name}}}" in endpoint.path
    ]
    if "query" in types:
        fields = components[types["query"].__name__]["properties"]
        parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    operation = {
        "operationId": endpoint.function.__name__,
        "description": endpoint.function.__doc__,
        "parameters": parameters,
        "responses": {
            **_success(types["return"], schemas),
            "default": {"description": "What went wrong.", "content": _content(schemas[Problem])},
        },
    }
    if "body" in types:
        operation["requestBody"] = {"required": True, "content": _content(schemas[types["body"]])}
    return operation


def _success(kind: object, schemas: dict[Any, Schema]) -> Schema:
    if kind is NoneType:
        return {"204": {"description": "Done."}}
    if kind is EventStream:
        content = {EventStream.media_type: {"schema": schemas[Event]}}
        return {"200": {"description": "Events, each with JSON as its data.", "content": content}}
    return {"200": {"description": "Done.", "content": _content(schemas[kind])}}


def _content(schema: Schema) -> Schema:
    return {JSON: {"schema": schema}, MESSAGEPACK: {"schema": schema}}
