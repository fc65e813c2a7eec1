"""The outcome for each way in which a message's task does not simply succeed."""

from __future__ import annotations

import inspect
import logging
import time
from base64 import b64decode
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from chervil import states
from chervil.broker.dead_letters import dead_letter
from chervil.broker.endings import Aftermath, result_of
from chervil.broker.hub import Broker
from chervil.broker.labels import (
    ENDING,
    ENDING_HEADER,
    NOT_BEFORE_HEADER,
    REFUSAL_HEADER,
    UNLABELLED,
    with_headers,
)
from chervil.broker.routing import Route
from chervil.broker.source import pack
from chervil.broker.transports.protocol import LOSSES_HEADER, Parcel
from chervil.canvas.inputs import takes_details
from chervil.canvas.messages import completer, wire_form
from chervil.canvas.shapes import signature
from chervil.client.plan import read_job_options
from chervil.common import units
from chervil.exceptions import (
    ChervilError,
    MessageRefused,
    NotRegistered,
    OperationalError,
    Replaced,
    ResultRefused,
    Retry,
    TaskRevokedError,
    UnknownEncoding,
    WorkerLostError,
)
from chervil.protocol import Message, TaskMessage
from chervil.protocol.message import for_resending
from chervil.running import retrying
from chervil.running.attempt import Ending, ExceptionInfo
from chervil.running.request import Request
from chervil.running.retrying import PlannedRetry
from chervil.store.records import FOREVER, ClaimedJob, Outcome, Rewrite, Verdict
from chervil.telemetry import hooks
from chervil.worker.messages.request import MessageRequest
from chervil.worker.verdicts import Verdicts, patience_for_newer, released

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.task import Task

log = logging.getLogger("chervil.worker")

_UNKNOWN_SINCE_HEADER = "chervil_unknown_since"
_OUTAGE_PAUSE_SECONDS = 1.0
_REQUEUE_SECONDS = 0.01  # with no delay at all, it might never leave this worker


def with_effects(job: ClaimedJob, after: Aftermath, verdict: Verdict = Verdict.COMPLETE) -> Outcome:
    """The verdict is for those who count endings, and the supervisor's own were counted when it made them."""
    verdict = Verdict.RELEASE if job.name == ENDING else verdict
    return Outcome(job.id, job.token, verdict, rewrite=Rewrite(payload=pack(after.effects)))


def postponed(job: ClaimedJob, outage: OperationalError) -> Outcome:
    log.warning("Job %s[%s] goes back to its queue. %s", job.name, job.id, outage)
    return released(job, _OUTAGE_PAUSE_SECONDS)


class MessageVerdicts(Verdicts):
    def __init__(self, app: Chervil, broker: Broker, hostname: str) -> None:
        super().__init__(app)
        self._app = app
        self._broker = broker
        self._hostname = hostname
        self._complete = completer(app)

    def aftermath(self, task: TaskMessage) -> Aftermath:
        return Aftermath(self._broker, self._complete, self._call_errback, task, self._hostname)

    def unrunnable(self, job: ClaimedJob, error: Exception) -> Outcome:
        if isinstance(error, NotRegistered | UnknownEncoding) and (later := self._offer_again(job, error)):
            return later
        self.on_mishap(job, error)
        is_revoked = isinstance(error, TaskRevokedError)
        if not is_revoked:
            hooks.tell_failure(job, error, will_retry=False)
        hooks.failure_log.log(
            logging.WARNING if is_revoked else logging.ERROR,
            "Task %s[%s] is not run: %s",
            job.name,
            job.id,
            error,
        )
        return self._unopened(job, states.REVOKED if is_revoked else states.FAILURE, error, None)

    def ended_elsewhere(self, job: ClaimedJob) -> Outcome:
        """For a job that the supervisor ended: by a limit or a refusal, for its losses, or on request."""
        headers = Message.from_envelope(job.payload).headers
        match headers.get(REFUSAL_HEADER):
            case [str() as kind, str() as text, str() as queue]:
                refusal = ResultRefused(text) if kind == ResultRefused.__name__ else MessageRefused(text)
                log.error("Task %s failed: %s", job.id, refusal)
                return self._unopened(replace(job, queue=queue), states.FAILURE, refusal, None)
        verdict, _, sealed = str(headers[ENDING_HEADER]).partition(":")
        state = states.REVOKED if verdict == Verdict.CANCEL.name else states.FAILURE
        try:
            status = self._client.statuses.open_error(job.id, b64decode(sealed))
        except ValueError:
            return self._unopened(
                job, state, WorkerLostError("The job was ended, and why cannot be read."), None
            )
        return self._unopened(job, state, status.value, status.traceback)

    def unsuccessful(self, job: ClaimedJob, task: Task, request: Request, ending: Ending) -> Outcome:
        message, error = request.message, ending.value
        assert message is not None
        if ending.state == states.REJECTED and error.requeue:
            return released(job, _REQUEUE_SECONDS)
        after = self.aftermath(message)
        try:
            if isinstance(error, Replaced):
                after.replaced(wire_form(error.signature))
            elif ending.state == states.RETRY:
                self._retry(job, task, request, ending, after)
            elif ending.state != states.IGNORED:
                return self.raised(job, task, message, error, ending.traceback)
        except OperationalError as outage:
            return postponed(job, outage)
        except ChervilError as mistake:
            return self.raised(job, task, message, mistake, ExceptionInfo(mistake).traceback)
        return with_effects(job, after, Verdict.RETRY if ending.state == states.RETRY else Verdict.COMPLETE)

    def raised(
        self, job: ClaimedJob, task: Task, message: TaskMessage, error: BaseException, traceback: str | None
    ) -> Outcome:
        if issubclass(type(error), tuple(task.throws)):
            log.info("Task %s[%s] raised the expected %r", job.name, job.id, error)
        else:
            hooks.tell_failure(job, error, will_retry=False)
            hooks.failure_log.error("Task %s[%s] failed:\n%s", job.name, job.id, (traceback or "").rstrip())
        return self._ended(job, message, states.FAILURE, error, traceback)

    def _unopened(self, job: ClaimedJob, state: str, error: BaseException, traceback: str | None) -> Outcome:
        """If a message cannot be read or trusted, its steps are not followed, but its id is answered."""
        try:
            message = self._broker.tasks.parse(Message.from_envelope(job.payload))
        except ChervilError:
            message = TaskMessage(job.name, id=job.id)
            with suppress(ChervilError):
                reply_to = Message.from_envelope(job.payload).properties.get("reply_to")
                message.reply_to = reply_to if isinstance(reply_to, str) else None
        return self._ended(job, message, state, error, traceback)

    def _ended(
        self, job: ClaimedJob, message: TaskMessage, state: str, error: BaseException, traceback: str | None
    ) -> Outcome:
        after = self.aftermath(message)
        task = self._app.tasks.get(message.task)
        always = task.store_errors_even_if_ignored if task else self._conf.task_store_errors_even_if_ignored
        is_kept = always or self._is_kept(message)
        try:
            after.failed(
                state, error, traceback, is_kept and (message.task, message.id) != (UNLABELLED, "unknown")
            )
        except OperationalError as outage:
            return postponed(job, outage)
        if state == states.FAILURE:
            after.effects.parcels.append(dead_letter(self._conf, job.queue, job.payload, error))
        return with_effects(job, after, Verdict.FAIL if state == states.FAILURE else Verdict.CANCEL)

    def _is_kept(self, message: TaskMessage) -> bool:
        task = self._app.tasks.get(message.task)
        return is_kept(message, task.ignore_result if task else message.task == "celery.chord_unlock")

    def _retry(self, job: ClaimedJob, task: Task, request: Request, ending: Ending, after: Aftermath) -> None:
        message, retry = request.message, ending.value
        assert message is not None
        delay = min(retrying.seconds_until(retry), FOREVER)
        eta = units.moment(time.time() + delay) if delay else None
        again, queue = replace(message, retries=message.retries + 1, eta=eta), job.queue
        if isinstance(retry, PlannedRetry):
            again, queue = self._as_planned(again, retry), retry.options.get("queue", queue)
        again.properties = for_resending(again.properties)
        received = Message.from_envelope(job.payload)
        if getattr(retry, "new_args", None) is None and getattr(retry, "new_kwargs", None) is None:
            shown = received.headers.keys() & {"argsrepr", "kwargsrepr"}  # which may be hiding secrets
            again.headers = again.headers | {header: received.headers[header] for header in shown}
        built = self._broker.tasks.build(again, received.content_type, received.headers.get("compression"))
        after.effects.parcels.append(Parcel.of(built, Route.to(units.name("queue", queue))))
        if is_kept(message, task.ignore_result):
            reason = retry.exc or Retry(retry.message, when=retry.when)  # without the next arguments
            after.record(message, result_of(message, states.RETRY, reason, ending.traceback))
        hooks.tell_failure(job, retry.exc or retry, will_retry=True)
        log.info("Task %s[%s]: %s", job.name, job.id, retry)

    def _as_planned(self, message: TaskMessage, retry: PlannedRetry) -> TaskMessage:
        read = read_job_options(self._conf, retry.options)
        changes: dict[str, Any] = {
            option: getattr(read, option) for option in retry.options.keys() - {"queue"}
        }
        if "expires" in changes:
            changes["expires"] = units.moment(read.expires)
        if "headers" in changes:
            changes["headers"] = message.headers | (read.headers or {})
        arguments = {"args": retry.new_args, "kwargs": retry.new_kwargs}
        return replace(message, **changes, **{key: new for key, new in arguments.items() if new is not None})

    def _offer_again(self, job: ClaimedJob, error: Exception) -> Outcome | None:
        """During a deploy, a newer worker, or one of Celery's, may know this task or key."""
        now = time.time()
        try:
            message = with_headers(job.payload, **{LOSSES_HEADER: job.losses})
        except ChervilError:
            return None
        since = message.headers.get(_UNKNOWN_SINCE_HEADER)
        since = since if isinstance(since, float) and since <= now else now
        if job.name == ENDING or not (delay := patience_for_newer(self._conf, job, error, now - since)):
            return None
        message.headers |= {_UNKNOWN_SINCE_HEADER: since, NOT_BEFORE_HEADER: now + delay}
        after = self.aftermath(TaskMessage(job.name, id=job.id))
        after.effects.parcels.append(Parcel.of(message, Route.to(job.queue)))
        return with_effects(job, after, Verdict.RELEASE)

    def _call_errback(
        self, errback: dict[str, Any], failed: TaskMessage, error: BaseException, traceback: str | None
    ) -> bool:
        sig = signature(errback, app=self._app)
        task = self._app.tasks.get(sig.task)
        if (
            task is None
            or sig.immutable
            or not takes_details(task, Request(sig.task, None, sig.args, sig.kwargs))
        ):
            return False
        returned = sig(MessageRequest(failed, None, self._hostname), error, traceback)
        if inspect.iscoroutine(returned):
            import asyncio

            asyncio.run(returned)
        return True


def is_kept(message: TaskMessage, ignores_by_default: bool) -> bool:
    """A chord may read its members' results, whatever they say."""
    is_ignored = ignores_by_default if message.ignore_result is None else message.ignore_result
    return not is_ignored or message.chord is not None
