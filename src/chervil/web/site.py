"""What all requests share, and the errors that they answer with."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakSet

from starlette.requests import Request

from chervil import exceptions
from chervil.app import Chervil

Answer = TypeVar("Answer")


class Refusal(exceptions.ChervilError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


_STATUSES: dict[type[Exception], int] = {
    exceptions.PayloadTooLarge: 413,
    exceptions.ResultExpired: 404,
    exceptions.LeaseLost: 409,
    exceptions.DuplicateJob: 409,
    exceptions.ScheduleError: 409,
    exceptions.DecodeError: 422,
    exceptions.OperationalError: 503,
}


def status_of(error: exceptions.ChervilError) -> int:
    if isinstance(error, Refusal):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 400)


def no_such_job(job_id: str) -> Refusal:
    return Refusal(404, f"There is no job {job_id!r:.100}. It may have expired or been deleted.")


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
        """Is done once `stop_waiting` is called."""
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
