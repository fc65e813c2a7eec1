"""Turns an annotated function into a route: JSON or MessagePack in, checked, and the same out."""

from __future__ import annotations

import codecs
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, get_type_hints
from urllib.parse import unquote

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from chervil.admin.web.api.schemas import Problem
from chervil.admin.web.site import Refusal, read_body, site_of
from chervil.exceptions import ChervilError, DecodeError, InvalidOption

Function = TypeVar("Function", bound=Callable[..., Any])

JSON, MESSAGEPACK = "application/json", "application/msgpack"


class Format(NamedTuple):
    media_type: str
    encoder: Callable[[Any], bytes]
    decode: Callable[..., Any]

    def encode(self, value: object) -> bytes:
        try:
            return self.encoder(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise DecodeError(f"The value cannot be sent as {self.media_type}: {error}") from error


AS_JSON = Format(JSON, msgspec.json.encode, msgspec.json.decode)
AS_MESSAGEPACK = Format(MESSAGEPACK, msgspec.msgpack.encode, msgspec.msgpack.decode)


class Endpoint:
    """The function takes the request, then by name the path's parameters, a `query` and a `body`."""

    def __init__(self, method: str, path: str, function: Callable[..., Any], only_reads: bool) -> None:
        self.method = method
        self.path = f"/api{path}"
        self.function = function
        self.only_reads = only_reads
        self.types = get_type_hints(function)

    def route(self) -> Route:
        return Route(self.path, self._answer, methods=[self.method])

    async def _answer(self, request: Request) -> Response:
        site = site_of(request)
        if not self.only_reads:
            site.check_writable()
        body = await read_body(request, site.max_request_bytes) if "body" in self.types else b""
        if inspect.iscoroutinefunction(self.function):
            return _reply(request, await self.function(request, **self._arguments(request, body)))
        return await run_in_threadpool(
            lambda: _reply(request, self.function(request, **self._arguments(request, body)))
        )

    def _arguments(self, request: Request, body: bytes) -> dict[str, Any]:
        types = self.types
        try:
            arguments = {
                name: msgspec.convert(unquote(value), types[name])
                for name, value in request.path_params.items()
            }
            if "query" in types:
                arguments["query"] = msgspec.convert(dict(request.query_params), types["query"], strict=False)
            if "body" in types:
                decode = (_format_of_body(request) if body else AS_JSON).decode
                body = body.removeprefix(codecs.BOM_UTF8)  # as in a file from Windows; no map starts so
                arguments["body"] = decode(body or b"{}", type=types["body"])
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise InvalidOption(f"The request is not as /api/openapi.json describes it: {error}") from error
        return arguments


class Api:
    def __init__(self) -> None:
        self.endpoints: list[Endpoint] = []

    def __call__(self, method: str, path: str, only_reads: bool = False) -> Callable[[Function], Function]:
        """A read-only server has only what `only_reads`, none of which shows a secret."""

        def register(function: Function) -> Function:
            self.endpoints.append(Endpoint(method, path, function, only_reads))
            return function

        return register


def format_of_reply(request: Request) -> Format:
    accept = request.headers.get("accept", "")
    asked = accept if "json" in accept or "msgpack" in accept else request.headers.get("content-type", "")
    return AS_MESSAGEPACK if "msgpack" in asked else AS_JSON


def problem(request: Request, status: int, error: ChervilError, message: str) -> Response:
    body = Problem(type(error).__name__, message, error.is_retryable)
    if hasattr(error, "uncertain"):
        body.stored = {str(position): job_id for position, job_id in error.stored.items()}
        body.uncertain = {str(position): job_id for position, job_id in error.uncertain.items()}
    response = _reply(request, body, status)
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


def _format_of_body(request: Request) -> Format:
    """Only the token lets a request in, so a careless type such as curl's default may pass for JSON."""
    kind = request.headers.get("content-type", "")
    if request.headers.get("content-encoding", "identity") != "identity":
        raise Refusal(415, "A request's body cannot be compressed. Send it as it is.")
    return AS_MESSAGEPACK if "msgpack" in kind else AS_JSON


def _reply(request: Request, value: object, status: int = 200) -> Response:
    if isinstance(value, Response):
        return value
    if value is None:
        return Response(status_code=204)
    chosen = format_of_reply(request)
    return Response(chosen.encode(value), status, media_type=chosen.media_type)
