"""Works out what a step is given from how its parents ended. Workers and eager runs share this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from chervil import states
from chervil.app.request import Request
from chervil.canvas.compiler import COLLECT, JOIN, PAGE, Input
from chervil.client.backend import Backend
from chervil.client.options import JobOptions, payload_context
from chervil.client.status import Status
from chervil.exceptions import DecodeError, DependencyFailed, TaskRevokedError
from chervil.store.records import Edge, JobRecord, When
from chervil.utils.imports import signature_of

if TYPE_CHECKING:
    from chervil.app.task import Task


class Ended(Struct, gc=False):
    id: str
    task: str
    parents: Sequence[Edge]
    status: Status
    cause: str | None
    describe: Callable[[], Request]


Fetch = Callable[[Sequence[str]], Sequence[JobRecord | None]]
Read = Callable[[Sequence[str]], list[Ended]]


def arguments(task: Task, request: Request, parents: Sequence[Edge], read: Read) -> list[Any]:
    """The step's own arguments, after its input."""
    options = request.options
    edges = parents[options.input_from or 0 :]
    if options.input == Input.ALL:
        return [_values(edges, read), *request.args]
    if not edges:
        raise DecodeError("The job takes its input from a parent, and has none.")
    if options.input == Input.ONE:
        return [*_values(edges[:1], read), *request.args]
    [parent] = read([edges[0].parent])
    # A replaced step fails through its replacement, and that is still its own failure.
    if options.needs_own_failure and parent.cause and parent.task != COLLECT:
        raise TaskRevokedError("is not needed: the step that it guards never started")
    if options.input is None:
        return list(request.args)
    failed = read([parent.cause])[0] if parent.cause else parent
    if not takes_details(task, request):
        return [failed.id, *request.args]
    return [failed.describe(), failed.status.value, failed.status.traceback, *request.args]


def read_from(client: Backend, fetch: Fetch) -> Read:
    def read(ids: Sequence[str]) -> list[Ended]:
        records = zip(ids, fetch(ids), strict=True)
        return [_stored(client, record) if record else _removed(job_id) for job_id, record in records]

    return read


def _stored(client: Backend, record: JobRecord) -> Ended:
    parents, describe = record.links.parents if record.links else (), partial(_request_of, client, record)
    return Ended(record.id, record.name, parents, client.status(record), record.cause, describe)


def _removed(job_id: str) -> Ended:
    error = DependencyFailed(f"Job {job_id} was removed, and a later step needs its result.")
    return Ended(job_id, "", (), Status(states.FAILURE, error), None, partial(Request, "", job_id))


def _request_of(client: Backend, record: JobRecord) -> Request:
    request = Request(record.name, record.id, retries=record.retries)
    with suppress(DecodeError, TypeError, ValueError):  # which may be the very reason that the job failed
        request.options = JobOptions.decode(record.options)
        context = payload_context(record.name, record.id, record.options, record.links)
        request.args, request.kwargs = client.codec.open(record.payload or b"", context)
    return request


def _values(edges: Sequence[Edge], read: Read) -> list[Any]:
    """A parent that did not succeed gives its exception. Only a step that asked to run anyway sees one."""
    values: list[Any] = []
    for edge, parent in zip(edges, read([edge.parent for edge in edges]), strict=True):
        if edge.when is When.SUCCESS:
            parent.status.throw_if_failed()
        if parent.task in (JOIN, PAGE):
            inner = _values(parent.parents, read)
            values += inner if parent.task == PAGE else [inner]
        else:
            values.append(parent.status.value)
    return values


def takes_details(task: Task, request: Request) -> bool:
    """Celery's two kinds of errback: (request, exc, traceback), or only the id of the failed job."""
    try:
        signature_of(task.run).bind(None, None, None, *request.args, **request.kwargs)
    except TypeError:
        return False
    return True
