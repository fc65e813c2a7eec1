"""Server-sent events. A stream costs a coroutine, and no thread."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from starlette.requests import Request
from starlette.responses import StreamingResponse

from chervil.admin.web.api.endpoints import AS_JSON
from chervil.admin.web.api.schemas import Event, Following, Problem
from chervil.admin.web.site import site_of
from chervil.client import streams
from chervil.exceptions import ChervilError, InvalidOption
from chervil.operations.display import failure_from, plain_text

_KEEP_ALIVE_SECONDS = 15.0  # proxies close a silent connection

Events = AsyncGenerator[streams.Event, None]


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(self, request: Request, events: Events) -> None:
        super().__init__(_frames(events, site_of(request).stopping()), headers={"x-accel-buffering": "no"})


def resume_point(request: Request, query: Following) -> int | None:
    """A browser that reconnects repeats its first address, so the header is the later of the two."""
    if (last := request.headers.get("last-event-id")) is None:
        return query.after
    if not last.isdecimal() or len(last) > 18:
        raise InvalidOption("Last-Event-ID takes the id of an event, which is a whole number.")
    return int(last)


async def _frames(events: Events, stop: asyncio.Future[Any]) -> AsyncGenerator[bytes, None]:
    step: asyncio.Future[streams.Event | None] = asyncio.ensure_future(anext(events, None))
    try:
        yield b": ready\n\n"
        while not stop.done():
            await asyncio.wait([stop, step], timeout=_KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not step.done():
                yield b": still here\n\n"
            elif event := step.result():
                yield _frame(event)
                step = asyncio.ensure_future(anext(events, None))
            else:
                return
    except ChervilError as error:
        problem = Problem(type(error).__name__, plain_text(str(error)), error.is_retryable)
        yield b"event: problem\ndata: %b\n\n" % AS_JSON.encode(problem)
    finally:
        step.cancel()


def _frame(event: streams.Event) -> bytes:
    data = failure_from(event.data) if isinstance(event.data, BaseException) else event.data
    at = event.at.timestamp() if event.at else None
    sent = Event(event.id, event.kind, event.job_id, event.attempt, at, data)
    return b"id: %d\ndata: %b\n\n" % (event.id, AS_JSON.encode(sent))
