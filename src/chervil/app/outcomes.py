"""The outcome, and the line in the log, for each way in which a job does not simply succeed."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from chervil import states
from chervil.app.execution import AttemptResult, ExceptionInfo
from chervil.app.request import Request
from chervil.app.retry import CARRIED_OPTIONS, PlannedRetry, backoff, seconds_until
from chervil.canvas.replace import replace_job
from chervil.client.options import NO_OPTIONS, payload_context, shared_options
from chervil.client.plan import read_job_options, store_priority
from chervil.client.settings import Settings
from chervil.client.status import IGNORED
from chervil.exceptions import (
    ChervilError,
    NotRegistered,
    OperationalError,
    Replaced,
    StoreUnavailable,
    TaskRevokedError,
    UnknownEncoding,
)
from chervil.store.records import FOREVER, ClaimedJob, Outcome, Rewrite, Verdict
from chervil.telemetry import hooks
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.task import Task

log = logging.getLogger("chervil.worker")

_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 60.0
_SHORTEST_WAIT, _LONGEST_WAIT = 0.5, 30.0  # between offers of a job that this worker cannot read


def released(job: ClaimedJob, delay: float = 0.0) -> Outcome:
    return Outcome(job.id, job.token, Verdict.RELEASE, None, delay)


def lost(job: ClaimedJob) -> Outcome:
    return Outcome(job.id, job.token, Verdict.LOSE)


def left_for_another(job: ClaimedJob) -> Outcome:
    """Hands back a sound job that is not this worker's kind, for longer the older it is."""
    return released(job, min(max((units.now() - job.created_at) / 2, _SHORTEST_WAIT), _LONGEST_WAIT))


def patience_for_newer(conf: Settings, job: ClaimedJob, error: Exception, waited: float) -> float | None:
    """How long until a job that this worker cannot read is offered again, if at all."""
    left = units.seconds("unknown_task_grace", conf.unknown_task_grace) - waited
    if left <= 0:
        return None
    if not waited:
        log.warning("Job %s[%s] waits up to %.0f s for a newer worker. %s", job.name, job.id, left, error)
    return min(max(waited / 2, _SHORTEST_WAIT), _LONGEST_WAIT, left)


class Outcomes:
    def __init__(self, app: Chervil) -> None:
        self._conf = app.conf
        self._client = app.client
        self._seal_error = app.client.statuses.seal_error
        # Told of each ending that the task's own attempt has not announced.
        self.on_mishap: Callable[[ClaimedJob, BaseException], None] = lambda job, error: None

    def failed(self, job: ClaimedJob, error: BaseException, traceback: str | None = None) -> Outcome:
        if traceback is None:
            traceback = ExceptionInfo(error).traceback
            self.on_mishap(job, error)
        hooks.tell_failure(job, error, will_retry=False)
        hooks.failure_log.error("Task %s[%s] failed:\n%s", job.name, job.id, traceback.rstrip())
        return Outcome(job.id, job.token, Verdict.FAIL, self._seal_error(job.id, error, traceback))

    def attempt_failed(self, job: ClaimedJob, error: BaseException) -> Outcome:
        """A queue's job is retried while it has attempts left. A task's is retried only if it asks."""
        options = NO_OPTIONS
        with suppress(ChervilError):
            options = shared_options(job.options)
        if job.retries + 1 >= (options.max_attempts or 1):
            return self.failed(job, error)
        first = _FIRST_BACKOFF if options.backoff is None else min(options.backoff, FOREVER)
        # Half is jitter, so that a retry never comes at once.
        longest = max(first, _LONGEST_BACKOFF)
        delay = sum(backoff(job.retries, first, longest, jitter) for jitter in (False, True)) / 2
        hooks.tell_failure(job, error, will_retry=True)
        log.info("Job %s[%s] is retried in %.1f s: %r", job.name, job.id, delay, error)
        sealed = self._seal_error(job.id, error, ExceptionInfo(error).traceback)
        return Outcome(job.id, job.token, Verdict.RETRY, sealed, delay)

    def cancelled(self, job: ClaimedJob, why: str = "terminated") -> Outcome:
        log.warning("Task %s[%s] %s", job.name, job.id, why)
        self.on_mishap(job, TaskRevokedError(why))
        sealed = self._seal_error(job.id, TaskRevokedError(why))
        return Outcome(job.id, job.token, Verdict.CANCEL, sealed, account=(why, None))

    def unrunnable(self, job: ClaimedJob, error: Exception) -> Outcome:
        if isinstance(error, TaskRevokedError):
            return self.cancelled(job, str(error))
        if isinstance(error, StoreUnavailable):
            log.warning("Job %s[%s] goes back to its queue. %s", job.name, job.id, error)
            return released(job, _SHORTEST_WAIT)
        if isinstance(error, NotRegistered | UnknownEncoding) and (delay := self._wait_for_newer(job, error)):
            return released(job, delay)
        return self.failed(job, error.with_traceback(None))

    def unsuccessful(self, job: ClaimedJob, task: Task, request: Request, ending: AttemptResult) -> Outcome:
        error, traceback = ending.value, ending.traceback
        if isinstance(error, Replaced):
            return self._replaced(job, task, request, error)
        if ending.state == states.IGNORED:
            return Outcome(job.id, job.token, Verdict.COMPLETE, IGNORED)
        if ending.state == states.REJECTED and error.requeue:
            return released(job)
        if ending.state == states.RETRY:
            return self._retried(job, task, request, ending)
        if issubclass(type(error), tuple(task.throws)):
            log.info("Task %s[%s] raised the expected %r", job.name, job.id, error)
            return Outcome(job.id, job.token, Verdict.FAIL, self._seal_error(job.id, error, traceback))
        return self.failed(job, error, traceback)

    def _replaced(self, job: ClaimedJob, task: Task, request: Request, replaced: Replaced) -> Outcome:
        try:
            rewrite = replace_job(task, request, job, replaced.signature)
        except Exception as error:
            return self.unrunnable(job, error)
        log.info("Task %s[%s] was replaced", job.name, job.id)
        return Outcome(job.id, job.token, Verdict.RELEASE, None, 0.0, rewrite)

    def _retried(self, job: ClaimedJob, task: Task, request: Request, ending: AttemptResult) -> Outcome:
        retry = ending.value
        try:
            rewrite = self._rewrite(job, task, request, retry) if isinstance(retry, PlannedRetry) else None
        except ChervilError as error:
            return self.failed(job, error)
        hooks.tell_failure(job, retry.exc or retry, will_retry=True)
        log.info("Task %s[%s]: %s", job.name, job.id, retry)
        sealed = self._seal_error(job.id, retry.exc or retry, ending.traceback)
        delay = min(seconds_until(retry), FOREVER)
        return Outcome(job.id, job.token, Verdict.RETRY, sealed, delay, rewrite)

    def _rewrite(self, job: ClaimedJob, task: Task, request: Request, retry: PlannedRetry) -> Rewrite | None:
        changes = retry.options
        if retry.new_args is None and retry.new_kwargs is None and not changes:
            return None
        read = read_job_options(self._conf, changes)
        carried: dict[str, Any] = {
            option: getattr(read, option) for option in CARRIED_OPTIONS if option in changes
        }
        if "expires" in changes:  # seconds count from now, on the store's clock
            carried["lifetime"] = None
            carried["expires"] += 0.0 if read.lifetime is None else job.clock_skew
        args = request.args if request.own_args is None else request.own_args
        if retry.new_args is not None:  # these stand for a step's input too
            args, carried["input"] = retry.new_args, None
        options = replace(request.options, **carried).encode()
        kwargs = request.kwargs if retry.new_kwargs is None else retry.new_kwargs
        context = payload_context(job.name, job.id, options, job.links)
        return Rewrite(
            payload=self._client.codec.seal((args, kwargs), context, task.serializer, task.compression),
            options=options,
            queue=units.name("queue", changes["queue"]) if "queue" in changes else None,
            priority=store_priority(self._conf, changes["priority"]) if "priority" in changes else None,
        )

    def _wait_for_newer(self, job: ClaimedJob, error: Exception) -> float | None:
        """During a deploy, a newer worker may know this task or key. None once it has had its chance."""
        try:
            waited = self._time_unknown(job)
        except OperationalError:
            return _LONGEST_WAIT
        return patience_for_newer(self._conf, job, error, waited)

    def _time_unknown(self, job: ClaimedJob) -> float:
        store, statuses = self._client.store, self._client.statuses
        [record] = store.get([job.id])
        if record is None or record.started_at is None:
            return 0.0
        with suppress(ChervilError, KeyError):
            return record.started_at - float(statuses.open_meta(record)["unknown_since"])
        store.report(
            job.id,
            job.token,
            statuses.seal_meta(job.id, states.PENDING, None, unknown_since=record.started_at),
        )
        return 0.0
