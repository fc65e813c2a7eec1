"""Runs a broker's message through Celery's own `Request` and tracer.

Celery's code sends what follows, and writes the result unless that can go with the outcome. The message is
acknowledged only after both.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from signal import SIGKILL
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import kombu.message
from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery import exceptions as errors
from celery import signals
from celery.app import trace
from celery.app.task import Context
from celery.utils.imports import symbol_by_name
from celery.worker import state as worker_state
from celery.worker import strategy
from celery.worker.request import create_request_cls
from kombu.serialization import prepare_accept_content

from chervil import states
from chervil.app.execution import AttemptResult, Call, Seal, TaskExecutor
from chervil.app.outcomes import Outcomes
from chervil.app.request import Request, current_request, running
from chervil.broker.dead_letters import dead_letter
from chervil.broker.follow_ups import Effects, pack
from chervil.broker.headers import UNLABELLED, Label
from chervil.broker.protocol import Message, TaskMessage
from chervil.broker.protocol.control import shown
from chervil.broker.protocol.tasks import OWN_PREFIX, is_past
from chervil.client.endings import ENDING
from chervil.client.options import JobOptions
from chervil.contrib.celery import chords, outages, payloads, reruns, results, retries
from chervil.contrib.celery.outages import is_outage
from chervil.exceptions import (
    DecodeError,
    ImproperlyConfigured,
    NotRegistered,
    OperationalError,
    TimeLimitExceeded,
)
from chervil.store.records import ClaimedJob, Outcome, OutcomeKind, SourceKind
from chervil.telemetry import hooks
from chervil.worker.catalog import time_limits
from chervil.worker.message_adapter import REQUEUED_HEADER, MessageAdapter, ended, with_effects
from chervil.worker.time_limits import broken_limit

if TYPE_CHECKING:
    from chervil.app.task import Task
    from chervil.contrib.celery.app import CeleryHost

log = logging.getLogger("chervil.worker")
_celery_log = logging.getLogger(strategy.__name__)

_TRACEBACK_LENGTH = 8_192
_NOTHING_FOLLOWS = pack(Effects())

_per_thread = threading.local()


class _Submission:
    """What a `Request` hands to its pool: the tracer, its arguments, and the callbacks."""

    def __init__(self, tracer: Callable[..., Any], args: tuple[Any, ...], **given: Any) -> None:
        self.tracer = tracer
        self.args = args
        self.given = given


class _Answers:
    """Notes what a `Request` tells the broker."""

    is_requeued = False

    def ack(self, *_: Any) -> None:
        pass

    def reject(self, logger: object, errors: object, requeue: bool) -> None:
        self.is_requeued = requeue


_POOL = SimpleNamespace(apply_async=_Submission)


class _Received(NamedTuple):
    message: Any  # kombu's
    headers: dict[str, Any]
    payload: Any  # the arguments, the keyword arguments, and what follows the task
    is_utc: bool


class TracerAdapter(MessageAdapter):
    def __init__(
        self, host: CeleryHost, hostname: str, executor: Callable[[str], TaskExecutor], outcomes: Outcomes
    ) -> None:
        self._hostname = hostname
        self._outcomes = outcomes
        self._host = host
        self._guest = host.guest
        self._described = executor
        self._accept = prepare_accept_content(host.guest.conf.accept_content)
        self._is_utc = host.guest.uses_utc_timezone()
        self._request_classes: dict[str, Any] = {}

    def decode(self, job: ClaimedJob) -> Call | Outcome:
        if job.name == ENDING:
            return self._ended_by_supervisor(job)
        answers = _Answers()
        try:
            received = self._receive(job)
            request = self._open(received, answers)
            if job.name == UNLABELLED:  # protocol 1 has its name, its time limit and its ETA in the body
                task = TaskMessage(request.type, id=request.id, eta=request.eta)
                task.time_limit = request.time_limits[0]
                return with_effects(job, OutcomeKind.RELEASE, Effects(label=Label.of(task)))
        except Exception as error:
            return self._unrunnable(job, error)
        try:
            if received.payload[2] and received.payload[2].get("chord"):
                self._check_chord(job, request)
            if received.payload[2] and request.delivery_info["redelivered"]:
                _count_once(request)
            submission = self._submit(request)
        except errors.TaskRevokedError:
            why = "expired" if request.expires and is_past(request.expires) else "revoked"
            return Outcome(
                job.id, job.token, OutcomeKind.CANCEL, effects=_NOTHING_FOLLOWS, account=(why, None)
            )
        except Exception as error:
            return self._after_trouble(job, error)
        attempt = Attempt(self._described(job.name), request, submission, answers)
        if job.source == SourceKind.BROKER:
            attempt.held = results.hold_result(request.task, job.id, not self._host.tasks[job.name].acks_late)
            attempt.holds_retry = True
        options = JobOptions(soft_time_limit=request.time_limits[1] or None)
        ours = Request(job.name, job.id, options=options)
        ours.job = job
        return attempt, ours, None

    def finish(self, job: ClaimedJob, task: Task, request: Request, result: AttemptResult) -> Outcome:
        attempt: Attempt = result.value
        if attempt.trouble:
            return self._after_trouble(job, attempt.trouble)
        if attempt.answers.is_requeued:
            return reruns.redelivered(job)
        error = attempt.error
        if attempt.held and attempt.held.results:
            outcome = with_effects(job, OutcomeKind.COMPLETE, Effects(attempt.held.results))
        elif error is None or isinstance(error, errors.Ignore):
            outcome = Outcome(job.id, job.token, OutcomeKind.COMPLETE)
        elif isinstance(error, errors.Retry):
            outcome = Outcome(job.id, job.token, OutcomeKind.RETRY, effects=_NOTHING_FOLLOWS)
        else:
            outcome = with_effects(job, OutcomeKind.FAIL, self._dead_letter(job, error))
        if hooks.observers:  # as there are while events are on
            outcome.account = attempt.account()
        return outcome

    def peek(self, job: ClaimedJob) -> Request:
        try:
            args, kwargs = self._receive(job).payload[:2]
        except Exception as error:
            raise DecodeError(f"The message has no arguments to show: {error!r}") from error
        return Request(job.name, job.id, args, kwargs)

    def announce_signal(self, job: ClaimedJob, signal: int) -> None:
        """Shows the task as revoked until it has an ending of its own, which alone counts for its chord."""
        request = self._open(self._receive(job), _Answers())
        if request.body[2]:
            request.body[2]["chord"] = None
        if results.stored_state(request.task.backend, job.id) not in states.READY_STATES:
            request._announce_revoked("terminated", True, signal, False)

    def _message(self, job: ClaimedJob) -> Message:
        return Message.from_envelope(job.payload)

    def _receive(self, job: ClaimedJob) -> _Received:
        ours = self._message(job)
        headers = ours.headers
        if OWN_PREFIX in "".join(headers):  # ours must stay out of the request, or a retry would carry them
            headers = {key: value for key, value in headers.items() if not key.startswith(OWN_PREFIX)}
        delivery = ours.properties.get("delivery_info") or {"exchange": "", "routing_key": job.queue}
        if job.losses or ours.headers.get(REQUEUED_HEADER):
            delivery["redelivered"] = True
        message = kombu.message.Message(
            ours.body,
            content_type=ours.content_type,
            content_encoding=ours.content_encoding,
            delivery_info=delivery,
            properties=ours.properties,
            headers=headers,
            accept=self._accept,
        )
        try:
            payload, is_utc = payloads.decode(message), self._is_utc
            if "task" not in headers:
                payload, headers, _, is_utc = strategy.proto1_to_proto2(message, payload)
            elif isinstance(payload, dict):
                payload, headers, _, is_utc = strategy.hybrid_to_proto2(message, payload)
            if not all(isinstance(headers.get(key), str) for key in ("task", "id")):
                raise errors.InvalidTaskError("It names no task, or has no id.")
        except Exception as error:
            raise DecodeError(f"Celery cannot read the message: {error!r}") from error
        return _Received(message, headers, payload, is_utc)

    def _open(self, received: _Received, answers: _Answers) -> Any:
        """Returns the `Request`, of the task's own class."""
        name = received.headers["task"]
        kind = self._request_classes.get(name) or self._prepare_task(name)
        try:
            return kind(
                received.message,
                on_ack=answers.ack,
                on_reject=answers.reject,
                app=self._guest,
                hostname=self._hostname,
                task=self._guest.tasks[name],
                body=received.payload,
                headers=received.headers,
                decoded=True,
                utc=received.is_utc,
            )
        except Exception as error:
            raise DecodeError(f"Celery cannot make a request of the message: {error!r}") from error

    def _prepare_task(self, name: str) -> Any:
        guest, hostname = self._guest, self._hostname
        if name not in guest.tasks or name not in self._host.tasks:
            raise NotRegistered(name)
        task = guest.tasks[name]
        # Looked up only now, since add-ons replace `build_tracer` as late as `worker_process_init`.
        task.__trace__ = trace.build_tracer(name, task, guest.loader, hostname, app=guest)
        kind = create_request_cls(symbol_by_name(task.Request), task, _POOL, hostname, None, app=guest)
        retries.guard(task.app)
        self._request_classes[name] = kind
        return kind

    def _check_chord(self, job: ClaimedJob, request: Any) -> None:
        backend = request.task.backend
        if job.source == SourceKind.BROKER and backend.as_uri() == "chervil://":
            raise ImproperlyConfigured(
                "This member of a chord comes from the old broker, so the old result backend has its count. "
                "Keep result_backend as it was until that broker is empty, and replay the dead letter."
            )
        chords.guard(backend)  # a member that was revoked reports before it has an attempt

    def _submit(self, request: Any) -> _Submission:
        """Raises Celery's `TaskRevokedError`, once the backend and the chord have been told."""
        if _celery_log.isEnabledFor(logging.INFO):
            about = {"id": request.id, "name": request.name, "eta": request.eta}
            about |= {"args": request.argsrepr, "kwargs": request.kwargsrepr}
            _celery_log.info(trace.LOG_RECEIVED, about, extra={"data": about})
        # A delay can outlast the workers that remember a revoke, but the result backend still shows it.
        if request.eta and self._shows_revoked(request):
            worker_state.revoked.add(request.id)
        try:
            if signals.task_received.receivers and not request.revoked():
                signals.task_received.send(sender=self._host.worker, request=request)
            submission: _Submission = request.execute_using_pool(_POOL)
        except BaseException:
            worker_state.revoked.discard(request.id)  # remembering revokes is the supervisor's job
            raise
        return submission

    def _shows_revoked(self, request: Any) -> bool:
        with suppress(Exception):
            return results.stored_state(request.task.backend, request.id) == states.REVOKED
        return False

    def _after_trouble(self, job: ClaimedJob, error: Exception) -> Outcome:
        """For an error that came from around the task: mostly from the backend."""
        if is_outage(error) and self._host.tasks[job.name].acks_late:
            return reruns.interrupted(job, self._after_outage(job, error).delay)
        return self._outcomes.failed(job, error)

    def _after_outage(self, job: ClaimedJob, error: Exception) -> Outcome:
        return self._outcomes.postponed(job, OperationalError(repr(error)))

    def _end(
        self,
        job: ClaimedJob,
        state: str,
        error: BaseException,
        traceback: str | None = None,
        message: TaskMessage | None = None,
    ) -> Outcome:
        """Tells the app of a task that ended without its tracer."""
        try:
            self._announce(job, state, error)
        except Exception as trouble:
            if is_outage(trouble):
                time.sleep(1)  # an ending is delivered again at once
                return self._after_outage(job, trouble)
            log.exception("Not all that follows the task %s could be told of its end", job.id)
        return ended(job, state, self._dead_letter(job, error) if state == states.FAILURE else Effects())

    def _announce(self, job: ClaimedJob, state: str, error: BaseException) -> None:
        try:
            request = self._open(self._receive(job), _Answers())
        except Exception:
            self._announce_unopened(job, state, error)
            return
        chords.guard(request.task.backend)
        if request.body[2]:
            _count_once(request)  # its process may have ended after its report
        if state == states.REVOKED:
            is_killed = str(error) == "terminated"
            request._announce_revoked(str(error), is_killed, SIGKILL if is_killed else None, False)
        elif isinstance(error, TimeLimitExceeded):
            # A command may have changed the limit, and in another worker than this one.
            hard = request.time_limits[0] or broken_limit(error)
            soft = request.time_limits[1] or time_limits(self._host.tasks[request.type])[1]
            if soft and hard and soft < hard:
                request.on_timeout(True, soft)
            # With `return_ok`, only `on_timeout` writes the failure, so a chord counts it once.
            request.on_failure(_raised(errors.TimeLimitExceeded(hard)), return_ok=True)
            request.on_timeout(False, hard)
        else:
            if self._host.tasks[request.type].acks_late:  # it has had its reruns
                request.task.reject_on_worker_lost = request.task.retry_on_worker_lost = False
            try:  # with `retry_on_worker_lost`, this sends a retry
                retries.send_after(request, request.on_failure, _raised(results.as_loss(error)))
            except errors.Reject:
                request.on_failure(ExceptionInfo())
            except retries.Unsent as unsent:
                request.on_failure(_raised(cast(Exception, unsent.__cause__)))
            except outages.Outage as outage:
                raise cast(Exception, outage.__cause__) from None

    def _announce_unopened(self, job: ClaimedJob, state: str, error: BaseException) -> None:
        """The steps of a message that cannot be read are not followed, but its id is answered."""
        try:
            ours = self._message(job)
        except DecodeError:
            ours = Message(b"")
        message = kombu.message.Message(ours.body, headers=ours.headers, properties=ours.properties)
        if isinstance(error, NotRegistered):
            name = ours.headers.get("task", job.name)
            error = errors.NotRegistered(name)
            signals.task_unknown.send(self._host.worker, message=message, exc=error, name=name, id=job.id)
        elif state == states.FAILURE:
            error = error.__cause__ or error
            signals.task_rejected.send(self._host.worker, message=message, exc=error)
        if job.id != "unknown":
            answer = {key: ours.properties.get(key) for key in ("reply_to", "correlation_id")}
            self._guest.backend.store_result(job.id, error, state, request=Context(id=job.id, **answer))

    def _dead_letter(self, job: ClaimedJob, error: BaseException) -> Effects:
        return Effects([], [dead_letter(self._host.conf, job.queue, job.payload, error)])


class Attempt(TaskExecutor):
    """Does for one `Request` what Celery's pool does."""

    error: BaseException | None = None  # that the task raised
    trouble: Exception | None = None  # that came out of the tracer or the request
    enter: Callable[[], object] | None = None  # called first, in the task's context
    held: results.Held | None = None
    holds_retry = False

    def __init__(self, described: TaskExecutor, request: Any, call: _Submission, answers: _Answers) -> None:
        vars(self).update(vars(described))
        self.answers = answers
        self._request = request
        self._submission = call
        self._returned: Any = None

    def run(
        self, request: Request, seal: Seal | None = None, limit: AbstractContextManager[Any] | None = None
    ) -> AttemptResult:
        # Under Celery, context variables outlive a task, and Django keeps its caches' clients in them.
        if not hasattr(_per_thread, "context"):
            _per_thread.context = copy_context()
        result: AttemptResult = _per_thread.context.run(self._run, request, limit)
        return result

    def _run(self, request: Request, limit: AbstractContextManager[Any] | None) -> AttemptResult:
        if self.enter:
            self.enter()
        results.held.set(self.held)
        outages.guard(backend := self._request.task.backend)
        chords.guard(backend)
        current_request.set(request)  # so that a revoke's signal finds a task to interrupt
        running[request.id] = request
        try:
            self._trace(limit or nullcontext(), request.options.soft_time_limit or self.soft_limit)
        except outages.Outage as outage:
            self.trouble = cast(Exception, outage.__cause__)
        except Exception as error:
            self.trouble = error
        finally:
            running.pop(request.id, None)
            results.held.set(None)
            if request.id in worker_state.requests:  # the `Request` mostly sees to this
                worker_state.task_ready(self._request)
        return AttemptResult(states.IGNORED, self)  # which the runner does not log: the tracer has

    @property
    def traceback(self) -> str | None:
        return None if self.error is None else str(self._returned.traceback)

    def account(self) -> tuple[str, str | None]:
        """Puts the ending into words, for events."""
        if self.error is None:
            return shown(str(self._returned)), None
        error = self.error.exc or self.error if isinstance(self.error, errors.Retry) else self.error
        return shown(repr(error)), shown(self._returned.traceback[-_TRACEBACK_LENGTH:], _TRACEBACK_LENGTH)

    def _trace(self, limit: AbstractContextManager[Any], soft_limit: float | None) -> None:
        call, started = self._submission, time.monotonic()
        call.given["accept_callback"](os.getpid(), started)
        is_unsent = False
        try:
            ending = (
                retries.send_after(self._request, self._call_tracer, limit)
                if self.holds_retry
                else self._call_tracer(limit)
            )
        except errors.Reject:  # from a hook, outside the task's body
            ending = 1, ExceptionInfo(), None
        except retries.Unsent as unsent:
            ending, is_unsent = (1, _raised(cast(Exception, unsent.__cause__)), None), True
        if soft_limit and time.monotonic() - started >= soft_limit:
            call.given["timeout_callback"](True, soft_limit)
        has_failed, self._returned, _ = ending
        if has_failed:
            error = self._returned.exception
            self.error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        if isinstance(self.error, errors.Reject) and outages.is_unsent_retry(self._request.id, self.error):
            raise outages.Outage from self.error.reason
        try:
            if is_unsent:  # only this callback stores a failure that the tracer has not seen
                call.given["error_callback"](self._returned)
            else:
                call.given["callback"](ending)
        except Exception as error:
            if is_outage(error) and (is_unsent or isinstance(self.error, errors.Reject)):
                raise  # its state is still unwritten
            log.exception("The Request of %s raised %r", self._request.id, error)

    def _call_tracer(self, limit: AbstractContextManager[Any]) -> Any:
        ending = None
        try:
            with limit:
                ending = self._submission.tracer(*self._submission.args)
        except errors.SoftTimeLimitExceeded:  # it may arrive just as the tracer has returned
            if ending is None:
                raise
        return ending


def _count_once(request: Any) -> None:
    backend, following = request.task.backend, request.body[2]
    chords.prepare_chain(backend, following.get("chain"))
    body = following.get("chord")
    if body and not chords.prepare_recount(backend, request.id, request.group, body):
        following["chord"] = None


def _raised(error: Exception) -> Any:
    try:
        raise error
    except Exception:
        return ExceptionInfo()
