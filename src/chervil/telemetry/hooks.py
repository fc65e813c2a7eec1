"""Where tracers and error reporters watch jobs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from chervil.signals import Signal
from chervil.store.records import ClaimedJob, attempt_number, owner_key

if TYPE_CHECKING:
    from chervil.client.plan import BasePlan

log = logging.getLogger("chervil")
# Its lines repeat what observers are told, so an error reporter can ignore it.
failure_log = logging.getLogger("chervil.worker.failures")

JOB_FIELDS = "chervil_job"  # the attribute of a log record that `about` sets

_UNOBSERVED = nullcontext()


class Observer:
    """Watches jobs, for a tracer or error reporter. Its exceptions are logged, and never fail a job."""

    def running(self, job: ClaimedJob) -> AbstractContextManager[object]:
        """Entered around each attempt, on its thread or in its coroutine."""
        return nullcontext()

    def failed(self, job: ClaimedJob, error: BaseException, will_retry: bool) -> None:
        """Called outside `running` too: by the supervisor, for a time limit or a lost child."""


observers: list[Observer] = []

# Sent before and after each call of a queue's handler, on its thread, with `call` and `is_start`.
handler_edge = Signal("handler_edge")

# Gives the stored options of a job that is about to be built, with a trace's context added.
stamp: Callable[[BasePlan[Any], str], bytes] | None = None


def about(job: ClaimedJob) -> dict[str, dict[str, object]]:
    """The `extra` of a line about this job, for JSON logs. Any handler can see it, so it has no payload."""
    fields: dict[str, object] = {"queue": job.queue, "attempt": attempt_number(job)}
    if links := job.links:
        key = owner_key(links.group_key) if links.group_key else links.unique and links.unique.key
        fields |= {name: value for name, value in (("key", key), ("workflow", links.workflow)) if value}
    return {JOB_FIELDS: fields}


def tell_failure(job: ClaimedJob, error: BaseException, will_retry: bool) -> None:
    for observer in observers:
        with _logging_errors(observer):
            observer.failed(job, error, will_retry)


def running(jobs: Sequence[ClaimedJob]) -> AbstractContextManager[object]:
    """Enters each observer for each job of one attempt, until the returned context is left."""
    if not observers:
        return _UNOBSERVED
    stack = ExitStack()
    for job in (job for job in jobs if not job.is_internal):
        for observer in observers:
            with _logging_errors(observer):
                manager = observer.running(job)
                manager.__enter__()
                stack.callback(_leave, observer, manager)
    return stack


def _leave(observer: Observer, manager: AbstractContextManager[object]) -> None:
    with _logging_errors(observer):
        manager.__exit__(None, None, None)


@contextmanager
def _logging_errors(observer: Observer) -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("%s raised an exception", type(observer).__name__)
