"""The signals for a job that ends without its task having returned or raised."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from signal import SIGKILL
from typing import TYPE_CHECKING, NamedTuple

from chervil import signals
from chervil.app.execution import ExceptionInfo, about_failure, call_hook
from chervil.app.request import Request, current_request, read_request
from chervil.exceptions import DecodeError, NotRegistered, TaskRevokedError
from chervil.store.records import ENDED, ClaimedJob, JobRecord, State

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.task import Task


class Node(NamedTuple):
    """The sender of the signals that are about a worker."""

    app: Chervil
    hostname: str
    pid: int
    concurrency: int | None = None
    queues: tuple[str, ...] = ()

    @property
    def controller(self) -> Node:
        """Celery has a consumer and a controller, and each leads to the other."""
        return self

    @property
    def consumer(self) -> Node:
        return self


def is_heard(app: Chervil) -> bool:
    """Whether a job that the supervisor ends could have anything to call."""
    return bool(signals.task_failure.receivers or signals.task_revoked.receivers) or any(
        task.overrides("on_failure") for task in app.tasks.values()
    )


def announce(
    node: Node, job: ClaimedJob | JobRecord, error: BaseException, read: Callable[[], Request]
) -> None:
    """Calls the hooks and signals for a job that ended with `error`. `read` is called only if one listens."""
    task = node.app.tasks.find(job.name)
    if isinstance(error, NotRegistered):
        signals.task_unknown.send(node, name=job.name, id=job.id, message=job, exc=error)
    elif task is None:  # a queue's job
        return
    elif isinstance(error, DecodeError):
        signals.task_rejected.send(node, message=job, exc=error)
    elif isinstance(error, TaskRevokedError):
        if signals.task_revoked.receivers:
            terminated = str(error) == "terminated"
            signals.task_revoked.send(
                task,
                request=_request(node, job, read),
                terminated=terminated,
                signum=SIGKILL if terminated else None,
                expired=str(error) == "expired",
            )
    elif signals.task_failure.receivers or task.overrides("on_failure"):
        _fail(task, _request(node, job, read), error)


@contextmanager
def announcing_revoked(app: Chervil, ids: Sequence[str]) -> Iterator[None]:
    """A job that is revoked while it waits never reaches a worker, so the caller sends the signal."""
    heard = app.client.records(ids) if signals.task_revoked.receivers else []
    waiting = [job for job in heard if job and job.state not in (*ENDED, State.ACTIVE)]
    yield
    for job, after in zip(waiting, app.client.records([job.id for job in waiting]), strict=True):
        if after and after.state is State.CANCELLED:
            node = Node(app, socket.gethostname(), os.getpid())
            announce(node, job, TaskRevokedError("revoked"), partial(read_request, app.client.codec, job))


def _fail(task: Task, request: Request, error: BaseException) -> None:
    einfo, token = ExceptionInfo(error), current_request.set(request)
    try:
        call_hook(task.on_failure, error, request.id, request.args, request.kwargs, einfo)
        signals.task_failure.send(task, **about_failure(request, error, einfo))
    finally:
        current_request.reset(token)


def _request(node: Node, job: ClaimedJob | JobRecord, read: Callable[[], Request]) -> Request:
    """With no arguments if they cannot be read: the ending is still worth telling."""
    request = Request(job.name, job.id, retries=job.retries)
    with suppress(Exception):
        request = read()
    request.hostname = node.hostname
    return request
