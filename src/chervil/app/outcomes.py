"""Makes the outcome of a job that does not succeed, logs it, and tells the observers."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from chervil import states
from chervil.app.execution import AttemptResult, ExceptionInfo
from chervil.app.retry import backoff
from chervil.client.options import NO_OPTIONS, shared_options
from chervil.exceptions import (
    ChervilError,
    NotRegistered,
    OperationalError,
    Parked,
    Replaced,
    Snooze,
    StoreUnavailable,
    TaskRevokedError,
    UnknownEncoding,
)
from chervil.store.records import FOREVER, ClaimedJob, Outcome, OutcomeKind, Rewrite
from chervil.telemetry import hooks
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.task import Task

log = logging.getLogger("chervil.worker")

_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 60.0
_SHORTEST_WAIT, _LONGEST_WAIT = 0.5, 30.0  # between offers of a job that this worker cannot read
_OUTAGE_PAUSE = 1.0


def released(job: ClaimedJob, delay: float = 0.0) -> Outcome:
    """Hands a job back, and counts nothing against it."""
    return Outcome(job.id, job.token, OutcomeKind.RELEASE, None, delay)


def parked(job: ClaimedJob, why: Parked) -> Outcome:
    """Hands back a job that has asked to wait."""
    outcome = released(job, why.delay)
    if isinstance(why, Snooze):
        outcome.pauses = why.pauses
    if why.awaits:
        outcome.rewrite = Rewrite(awaits=why.awaits, seen=why.seen, deadline=why.deadline)
    return outcome


def lost(job: ClaimedJob) -> Outcome:
    """Hands back a job whose process died, and counts the loss."""
    return Outcome(job.id, job.token, OutcomeKind.LOSE)


def left_for_another(job: ClaimedJob) -> Outcome:
    """Hands back a sound job that is not this worker's kind, for longer the older it is."""
    return released(job, min(max((units.now() - job.created_at) / 2, _SHORTEST_WAIT), _LONGEST_WAIT))


def tell_observers(job: ClaimedJob, task: Task, result: AttemptResult) -> bool:
    """Tells of an attempt that failed or asked for a retry, and returns whether it failed unexpectedly."""
    state, error = result.state, result.value
    if state == states.RETRY:
        hooks.tell_failure(job, error.exc or error, will_retry=True)
    has_failed = state == states.FAILURE or (state == states.REJECTED and not error.requeue)
    if is_unexpected := has_failed and not issubclass(type(error), tuple(task.throws)):
        hooks.tell_failure(job, error, will_retry=False)
    return is_unexpected


def log_attempt(job: ClaimedJob, task: Task, result: AttemptResult) -> None:
    """Logs an attempt in which the task raised, and tells the observers."""
    if tell_observers(job, task, result):
        _log_failure(job, result.traceback or "")
    elif result.state in (states.RETRY, states.PENDING):
        log.info("Task %s[%s]: %s", job.name, job.id, result.value)
    elif result.state == states.FAILURE:
        log.info("Task %s[%s] raised the expected %r", job.name, job.id, result.value)
    elif isinstance(result.value, Replaced):
        log.info("Task %s[%s] was replaced", job.name, job.id)


def _log_failure(job: ClaimedJob, traceback: str) -> None:
    hooks.failure_log.error(
        "Task %s[%s] failed:\n%s", job.name, job.id, traceback.rstrip(), extra=hooks.about(job)
    )


class Outcomes:
    """Makes the outcomes that do not come from a task's own attempt."""

    def __init__(self, app: Chervil) -> None:
        self.statuses = app.client.statuses
        # Called for each ending, so that the task's hooks and signals hear of it.
        self.on_aborted: Callable[[ClaimedJob, BaseException], None] = lambda job, error: None
        # Hands back a job that has started, and is not to blame for its end.
        self.interrupted: Callable[[ClaimedJob], Outcome] = released
        self._conf = app.conf
        self._client = app.client
        self._seal_error = self.statuses.seal_error

    def failed(self, job: ClaimedJob, error: BaseException) -> Outcome:
        """Makes the job a dead letter."""
        traceback = ExceptionInfo(error).traceback
        self.on_aborted(job, error)
        hooks.tell_failure(job, error, will_retry=False)
        _log_failure(job, traceback)
        return Outcome(job.id, job.token, OutcomeKind.FAIL, self._seal_error(job.id, error, traceback))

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
        log.info(
            "Job %s[%s] is retried in %.1f s: %r", job.name, job.id, delay, error, extra=hooks.about(job)
        )
        sealed = self._seal_error(job.id, error, ExceptionInfo(error).traceback)
        return Outcome(job.id, job.token, OutcomeKind.RETRY, sealed, delay)

    def cancelled(self, job: ClaimedJob, why: str = "terminated") -> Outcome:
        log.warning("Task %s[%s] %s", job.name, job.id, why, extra=hooks.about(job))
        self.on_aborted(job, TaskRevokedError(why))
        sealed = self._seal_error(job.id, TaskRevokedError(why))
        return Outcome(job.id, job.token, OutcomeKind.CANCEL, sealed, account=(why, None))

    def postponed(self, job: ClaimedJob, outage: OperationalError) -> Outcome:
        log.warning("Job %s[%s] goes back to its queue. %s", job.name, job.id, outage)
        return released(job, _OUTAGE_PAUSE)

    def aborted(self, job: ClaimedJob, error: Exception) -> Outcome:
        """For an error in decoding or finishing a job: a revoke, an outage, or else a failure."""
        if isinstance(error, TaskRevokedError):
            return self.cancelled(job, str(error))
        return self.postponed(job, error) if isinstance(error, StoreUnavailable) else self.failed(job, error)

    def unrunnable(self, job: ClaimedJob, error: Exception) -> Outcome:
        """For a record that cannot be decoded. During a deploy, a newer worker may know its task or key."""
        if isinstance(error, NotRegistered | UnknownEncoding):
            try:
                delay = self.patience(job, error, self._time_unknown(job, error))
            except OperationalError:
                delay = _LONGEST_WAIT
            if delay:
                return released(job, delay)
        return self.aborted(job, error.with_traceback(None))

    def patience(self, job: ClaimedJob, error: Exception, waited: float) -> float | None:
        """Returns how long until a job that this worker cannot read is offered again, if at all."""
        left = units.seconds("unknown_task_grace", self._conf.unknown_task_grace) - waited
        if left <= 0:
            return None
        if not waited:
            log.warning("Job %s[%s] waits up to %.0f s for a newer worker. %s", job.name, job.id, left, error)
        return min(max(waited / 2, _SHORTEST_WAIT), _LONGEST_WAIT, left)

    def _time_unknown(self, job: ClaimedJob, error: Exception) -> float:
        store, statuses = self._client.store, self.statuses
        [record] = store.get([job.id])
        if record is None or record.started_at is None:
            return 0.0
        with suppress(ChervilError, KeyError):
            return record.started_at - float(statuses.open_meta(record)["unknown_since"])
        notes = {"unreadable": str(error)} if isinstance(error, UnknownEncoding) else {}
        meta = statuses.seal_meta(job.id, states.PENDING, None, unknown_since=record.started_at, **notes)
        store.report(job.id, job.token, meta)
        return 0.0
