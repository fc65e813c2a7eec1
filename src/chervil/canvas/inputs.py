"""Works out what a step is given from how its parents ended. Workers and eager runs share this."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from chervil import states
from chervil.app.request import Request
from chervil.canvas.compiler import COLLECT, JOIN, PAGE, Input, Step
from chervil.canvas.primitives import MAPS, fits, signature
from chervil.client.actions import edges_of
from chervil.client.backend import Backend
from chervil.client.options import JobOptions, context_of
from chervil.client.status import Status
from chervil.exceptions import ChordError, DecodeError, DependencyFailed, TaskRevokedError
from chervil.store.records import Edge, JobRecord, When

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.producer import Arguments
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
    """The step's own arguments, with its input. That goes first, unless an override has moved it."""
    at = request.options.input_at or 0
    return [*request.args[:at], *_input(task, request, parents, read), *request.args[at:]]


def _input(task: Task, request: Request, parents: Sequence[Edge], read: Read) -> list[Any]:
    options = request.options
    edges = parents[options.input_from or 0 :]
    if options.input == Input.ALL:
        return [_values(edges, read)]
    if not edges:
        raise DecodeError("The job takes its input from a parent, and has none.")
    if options.input == Input.ONE:
        return _values(edges[-1:], read)  # an edit of the chain may have added a parent
    [parent] = read([edges[0].parent])
    # A replaced step fails through its replacement, and that is still its own failure.
    is_spared = options.needs_own_failure and parent.cause and parent.task != COLLECT
    if is_spared or not _has_succeeded(options.needs_success_of, read):
        raise TaskRevokedError("is not needed: the step that it guards never started")
    if options.input is None:
        return []
    failed, error, traceback = _failure(task, options, parent, read)
    return [failed, error, traceback] if takes_details(task, request) else [failed.id]


def _failure(task: Task, errback: JobOptions, end: Ended, read: Read) -> tuple[Request, Any, str | None]:
    """What Celery would tell an errback. A failure in a chord's header counts as that of its body."""
    origin = read([end.cause])[0] if end.cause else end
    failed, status = origin.describe(), origin.status
    if failed.options.input in (Input.ONE, Input.ALL) and not failed.is_eager:
        with suppress(Exception):  # which may be the very reason that the job failed
            failed.args = arguments(task, failed, origin.parents, read)
    chord_error = ChordError(f"Dependency {origin.id} raised {status.value!r}")
    chord_error.__cause__ = status.value
    for body_id, before in _chords_around(errback, failed, read):
        [body] = read([body_id])
        # A body that has replaced itself did start, so its header had succeeded.
        if body.cause and body.task != COLLECT and _has_succeeded(before, read):
            request = body.describe()
            if request.options.starts_group_body and end.describe().options.group:
                return end.describe(), status.value, status.traceback
            request.id = request.options.stands_for or request.id
            return request, chord_error, status.traceback
    if (
        end.cause
        and end.task == COLLECT
        and end.id == failed.options.replaces
        and not failed.options.stands_for
    ):
        replaced = end.describe()
        if replaced.options.input == Input.ALL:  # by a group, whose body it then is
            return replaced, chord_error, status.traceback
    failed.id = failed.options.stands_for or failed.id
    return failed, status.value, status.traceback


def _chords_around(errback: JobOptions, failed: Request, read: Read) -> list[tuple[str, str | None]]:
    """The chords that an errback guards, and those of the replacements that failed. Outermost first."""
    inner: list[tuple[str, str | None]] = []
    replaced = failed.options.replaces
    while replaced and replaced != errback.replaces:
        options = read([replaced])[0].describe().options
        inner += options.chords or ()
        replaced = options.replaces
    return [*inner, *(errback.chords or ())][::-1]


def _has_succeeded(step_id: str | None, read: Read) -> bool:
    return step_id is None or read([step_id])[0].status.state == states.SUCCESS


def read_from(client: Backend, fetch: Fetch) -> Read:
    def read(ids: Sequence[str]) -> list[Ended]:
        records = zip(ids, fetch(ids), strict=True)
        return [_stored(client, record) if record else _removed(job_id) for job_id, record in records]

    return read


def _stored(client: Backend, record: JobRecord) -> Ended:
    parents, describe = edges_of(record), partial(request_of, client, record)
    return Ended(record.id, record.name, parents, client.status(record), record.cause, describe)


def _removed(job_id: str) -> Ended:
    error = DependencyFailed(f"Job {job_id} was removed, and a later step needs its result.")
    return Ended(job_id, "", (), Status(states.FAILURE, error), None, partial(Request, "", job_id))


def request_of(client: Backend, record: JobRecord) -> Request:
    """Describes a stored job, as far as it can be read."""
    request = Request(record.name, record.id, retries=record.retries)
    with suppress(DecodeError, TypeError, ValueError):  # which may be the very reason that the job failed
        request.options = JobOptions.decode(record.options)
        request.args, request.kwargs = client.codec.open(record.payload or b"", context_of(record))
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
    if inspect.ismethod(task.run) and fits(task, (None, *request.args), request.kwargs):
        return False  # Celery gives a bound task the id
    return fits(task, (None, None, None, *request.args), request.kwargs)


def input_count(app: Chervil, step: Step) -> int:
    """How many values the step will be given ahead of its own arguments."""
    if step.place.get("input") == Input.FAILURE and (task := app.tasks.get(step.task)):
        return 3 if takes_details(task, Request(step.task, step.id, step.args, step.kwargs)) else 1
    return int("input" in step.place)


def own_arguments(app: Chervil, step: Step) -> Arguments:
    """A step's own arguments, as plain data. Raises `TypeError` if one does not fit its annotation."""
    if step.task in MAPS:
        return step.args, signature(step.kwargs["task"], app=app)._plain(step.kwargs)
    task = app.tasks.find(step.task)
    if task is None or task._types is None or "input_at" in step.place:  # an override has had it converted
        return step.args, step.kwargs
    return task._types.dump(step.args, step.kwargs, step.options.get("serializer"), input_count(app, step))
