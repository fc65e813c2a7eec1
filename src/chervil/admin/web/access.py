"""What all requests share, and the checks of a request's host, origin and token."""

from __future__ import annotations

import asyncio
import hmac
import re
import secrets
import time
from collections.abc import Awaitable, Collection
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from typing import Any, TypeVar
from urllib.parse import urlsplit
from weakref import WeakSet

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from chervil import exceptions
from chervil.app import Chervil
from chervil.operations import jobs
from chervil.store.records import Swap

Answer = TypeVar("Answer")
_STATUSES: dict[type[Exception], int] = {
    exceptions.PayloadTooLarge: 413,
    exceptions.ResultExpired: 404,
    exceptions.LeaseLost: 409,
    exceptions.DuplicateJob: 409,
    exceptions.SignalRefused: 409,
    exceptions.ScheduleError: 409,
    exceptions.WorkerUnreachable: 409,
    exceptions.DecodeError: 422,
    exceptions.OperationalError: 503,
}
SESSION_SECONDS = 7 * 86_400
_LOGOUTS = "logouts"  # the sessions that ended early, in the store so that every dashboard knows
SAFETY_HEADERS = (
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        b"form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
)


class Site:
    def __init__(self, app: Chervil, read_only: bool, max_request_bytes: int) -> None:
        self.app = app
        self.read_only = read_only
        self.max_request_bytes = max_request_bytes
        # A queue remembers the plans of the jobs that it has added.
        self.queue = lru_cache(256)(app.queue)
        self.async_queue = lru_cache(256)(app.async_queue)
        self._waits: WeakSet[asyncio.Future[None]] = WeakSet()

    def stopping(self) -> asyncio.Future[None]:
        """Returns a future that is done once `stop_waiting` is called."""
        wait: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waits.add(wait)
        return wait

    def stop_waiting(self) -> None:
        """Ends long polls and streams, so that a server can stop."""
        for wait in list(self._waits):
            wait.cancel()

    def check_writable(self) -> None:
        if self.read_only:
            raise Refusal(403, "This server is read-only. Use one that was started without --read-only.")

    async def while_connected(self, request: Request, wait: Awaitable[Answer]) -> Answer:
        """Cancels `wait` if the client hangs up, so that no job is claimed for nobody."""
        waiting = asyncio.ensure_future(wait)
        ends: list[asyncio.Future[Any]] = [waiting, asyncio.create_task(_hang_up(request)), self.stopping()]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if waiting.done():
                return waiting.result()
            raise Refusal(503, "The server is stopping. Ask again.")
        finally:
            for each in ends:
                each.cancel()


class Guard:
    """Checks each request's host name, origin, and token or session cookie."""

    def __init__(self, token: str, allowed_hosts: Collection[str]) -> None:
        self._token = _as_bytes(token)
        self._hosts = {"localhost", *(host.lower() for host in allowed_hosts)}

    async def check(self, request: Request, path: str) -> None:
        self._check_host(request)
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        has_token = scheme.lower() == "bearer" and self.accepts(token)
        is_public = path.startswith("/static/") or path == "/login"
        if not (has_token or is_public or await self._is_logged_in(request, path)):
            raise Refusal(401, "This needs the token. Send the header: Authorization: Bearer <token>")
        if _may_write(request) and not _is_from_here(request, if_unknown=has_token):
            raise Refusal(
                403, "A write must come from this site's own pages, or from a program with the token."
            )

    def accepts(self, token: str) -> bool:
        return hmac.compare_digest(_as_bytes(token.strip()), self._token)

    def log_in(self, request: Request, response: Response) -> None:
        """Sets an expiring session cookie. It has no path, so it covers wherever the app is mounted."""
        session = self._signed(f"{int(time.time()) + SESSION_SECONDS}.{secrets.token_hex(12)}")
        is_secure = request.scope["scheme"] == "https"
        response.set_cookie(
            _cookie_name(request), session, SESSION_SECONDS, path=None, secure=is_secure, httponly=True
        )

    def end_session(self, request: Request) -> None:
        """Makes every copy of the request's cookie useless. Raises if the store cannot be told."""
        if session := self._session(request):
            site_of(request).app.client.store.add([], [Swap(_LOGOUTS, session, b"1", ttl=SESSION_SECONDS)])

    def drop_cookie(self, request: Request, response: Response) -> None:
        response.set_cookie(_cookie_name(request), "", max_age=0, path=None, httponly=True)

    def _signed(self, session: str) -> str:
        return f"{session}.{hmac.digest(self._token, _as_bytes(session), 'sha256').hex()}"

    def _session(self, request: Request) -> str | None:
        """The cookie without its signature, if it is ours and has not expired."""
        given = request.cookies.get(_cookie_name(request), "")
        session = given.rpartition(".")[0]
        is_ours = hmac.compare_digest(_as_bytes(given), _as_bytes(self._signed(session)))
        return session if is_ours and int(session.partition(".")[0]) > time.time() else None

    async def _is_logged_in(self, request: Request, path: str) -> bool:
        if (session := self._session(request)) is None:
            return False
        if path == "/logout":
            return True  # also while the store is down
        app = site_of(request).app
        return not await run_in_threadpool(lambda: app.client.store.entries(_LOGOUTS, [session]))

    def _check_host(self, request: Request) -> None:
        """Refuses unknown host names, against DNS rebinding. An IP address cannot be rebound."""
        with suppress(ValueError):
            name = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
            if name in self._hosts or "*" in self._hosts or ip_address(name):
                return
        raise Refusal(400, "This server does not answer to that host name. Allow it with --allow-host.")


class Refusal(exceptions.ChervilError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: exceptions.ChervilError) -> int:
    if isinstance(error, Refusal):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 400)


def no_such_job(job_id: str) -> Refusal:
    return Refusal(404, jobs.no_such_job(job_id))


def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


async def read_body(request: Request, most: int) -> bytes:
    declared, body = request.headers.get("content-length", ""), bytearray()
    if not (declared.isdecimal() and int(declared[:20]) > most):
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                break
        else:
            return bytes(body)
    raise Refusal(413, f"A request takes at most {most:,} bytes. Send less at a time.")


async def _hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _may_write(request: Request) -> bool:
    """Whether a request can change anything. Following a queue can, since it turns its event log on."""
    follows_queue = re.search(r"/api/queues/[^/]+/events\b", request.scope["path"])
    return request.method not in ("GET", "HEAD") or follows_queue is not None


def _is_from_here(request: Request, if_unknown: bool) -> bool:
    """Whether a browser says that the request is same-origin. Sec-Fetch-Site also works behind a proxy."""
    if (fetch_site := request.headers.get("sec-fetch-site")) is not None:
        return fetch_site == "same-origin"
    if (origin := request.headers.get("origin")) is not None:
        return origin.partition("://")[2] == request.headers["host"]
    return if_unknown


def _cookie_name(request: Request) -> str:
    """Names the cookie after the port, so that two dashboards on one host do not log each other out."""
    port = request.headers["host"].rpartition(":")[2]
    return f"chervil_{port}" if port.isdecimal() else "chervil"


def _as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")
