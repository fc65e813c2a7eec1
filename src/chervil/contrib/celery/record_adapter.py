"""Runs a store's job through Celery's own `Request` and tracer."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from celery import exceptions as errors
from msgspec.structs import replace

from chervil import states
from chervil.app.execution import AttemptResult, Call, TaskExecutor
from chervil.app.outcomes import Outcomes, left_for_another
from chervil.app.request import Request
from chervil.broker.protocol import Message
from chervil.client.endings import ENDING
from chervil.client.options import JobOptions
from chervil.client.status import IGNORED
from chervil.codec import json
from chervil.codec.errors import rebuild_error
from chervil.contrib.celery import records, reruns
from chervil.contrib.celery.adapter import Attempt, TracerAdapter
from chervil.contrib.celery.backend import stored_error
from chervil.contrib.celery.outages import is_outage
from chervil.contrib.celery.records import TOLD
from chervil.exceptions import DecodeError, TaskRevokedError
from chervil.store.records import DEAD, ClaimedJob, NewJob, Outcome, OutcomeKind, Rewrite, State
from chervil.telemetry import hooks

if TYPE_CHECKING:
    from chervil.app.task import Task
    from chervil.contrib.celery.app import CeleryHost


class RecordTracerAdapter(TracerAdapter):
    writes_result_backend = False

    def __init__(
        self, host: CeleryHost, hostname: str, executor: Callable[[str], TaskExecutor], outcomes: Outcomes
    ) -> None:
        super().__init__(host, hostname, executor, outcomes)
        self._client = records.client_of(host.guest)

    def decode(self, job: ClaimedJob) -> Call | Outcome:
        try:
            if job.name == ENDING:
                return self._tell_ending(job)
            if b'"stands_for"' in job.options and (options := JobOptions.decode(job.options)).stands_for:
                has_id = self._client.take_id(job, options)
                return Outcome(job.id, job.token, OutcomeKind.COMPLETE) if has_id else left_for_another(job)
        except Exception as error:
            if is_outage(error):
                return self._after_outage(job, error)
            return self._outcomes.failed(job, error)
        enter = partial(records.running.set, records.Running(job))
        enter()  # here for `finish`, and again in the context that the task runs in
        call = super().decode(job)
        if isinstance(call, tuple):
            cast(Attempt, call[0]).enter = enter
        elif call.kind is OutcomeKind.CANCEL and call.account and not call.result:
            return replace(call, effects=None, result=self._told(job, TaskRevokedError(call.account[0])))
        return call

    def finish(self, job: ClaimedJob, task: Task, request: Request, result: AttemptResult) -> Outcome:
        attempt, run = result.value, records.running.get()
        assert run is not None
        run.is_over = True
        if attempt.trouble:
            return self._after_trouble(job, attempt.trouble)
        error = attempt.error
        if attempt.answers.is_requeued:
            return reruns.redelivered(job)
        if successor := run.successor:
            outcome = self._going_on(job, successor, error, attempt.traceback, is_shown=run.meta is not None)
        elif error is None or isinstance(error, errors.Ignore | errors.Retry):
            kept = run.value or (IGNORED if run.has_reported else None)
            outcome = Outcome(job.id, job.token, OutcomeKind.COMPLETE, kept)
        else:
            outcome = Outcome(job.id, job.token, OutcomeKind.FAIL, self._told(job, error, attempt.traceback))
        if hooks.observers:
            outcome.account = attempt.account()
        return outcome

    def headers(self, job: ClaimedJob) -> dict[str, Any]:
        return {} if job.name == ENDING else records.message_of(job).headers

    def _message(self, job: ClaimedJob) -> Message:
        return records.message_of(job)

    def _unrunnable(self, job: ClaimedJob, error: Exception) -> Outcome:
        return self._outcomes.unrunnable(job, error)

    def _shows_revoked(self, request: Any) -> bool:
        """A revoke cancels the record itself."""
        return False

    def _going_on(
        self, job: ClaimedJob, to: NewJob, error: Any, traceback: str | None, is_shown: bool
    ) -> Outcome:
        """The record becomes its retry or its replacement, in the step that ends this attempt."""
        rewrite = Rewrite(to.name, to.payload, to.options, None, to.priority)
        rewrite.queue = None if to.queue == job.queue else to.queue
        delay = max(to.eta - time.time(), 0.0) if to.eta else 0.0
        if not isinstance(error, errors.Retry):
            if not job.retries:  # the record counts no retry here, as after `retry(throw=False)`
                rewrite.options = records.keeping_retries(to.options)
            return Outcome(job.id, job.token, OutcomeKind.RELEASE, None, delay, rewrite)
        seal = partial(self._outcomes.statuses.seal_error, job.id) if is_shown else partial(self._told, job)
        reason = seal(error.exc or error, traceback)
        return Outcome(job.id, job.token, OutcomeKind.RETRY, reason, delay, rewrite)

    def _told(self, job: ClaimedJob, error: BaseException, traceback: str | None = None) -> bytes:
        described = json.loads(self._outcomes.statuses.seal_error(job.id, error, traceback))
        return json.dumps(described | {TOLD: True})

    def _tell_ending(self, ending: ClaimedJob) -> Outcome:
        """Tells the backend, the errbacks and the chord of a job that ended without its tracer."""
        if not (ending.links and ending.links.parents):
            raise DecodeError(f"The name {ENDING} is reserved.")
        [record] = self._client.records([ending.links.parents[0].parent])
        if record and record.state in DEAD and not stored_error(record).get(TOLD):
            job = ClaimedJob(record.id, 0, record.queue, record.name, record.payload or b"", record.options)
            job.retries = record.retries
            state = states.FAILURE if record.state is State.FAILED else states.REVOKED
            self._announce(job, state, rebuild_error(stored_error(record)))
            if hooks.observers and not record.result:
                _send_revoked(self._guest, self._hostname, record.id)
        return Outcome(ending.id, ending.token, OutcomeKind.COMPLETE)


def _send_revoked(guest: Any, hostname: str, task_id: str) -> None:
    """For a job that was cancelled while it waited, and so never passed a supervisor."""
    with guest.events.default_dispatcher(hostname=hostname) as dispatcher:
        dispatcher.send("task-revoked", uuid=task_id, terminated=False, signum=None, expired=False)
