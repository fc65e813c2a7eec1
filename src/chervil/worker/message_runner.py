"""Turns one of the broker's messages into its outcome, by the same steps as a store's job."""

from __future__ import annotations

import inspect
import logging
import os
import time
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from chervil import states
from chervil.app.execution import AttemptResult, ExceptionInfo, Seal
from chervil.app.outcomes import Outcomes, patience_for_newer, released
from chervil.app.registry import make_task
from chervil.app.request import Request
from chervil.app.retry import PlannedRetry, seconds_until
from chervil.app.task import Task
from chervil.broker.broker import Broker, Effects
from chervil.broker.canvas import ACCUMULATE
from chervil.broker.compose import CHORD_UNLOCK
from chervil.broker.dead_letters import dead_letter
from chervil.broker.follow_ups import FollowUps, all_ready, extended, read_tree, result_of, show_state
from chervil.broker.labels import (
    ENDING,
    ENDING_HEADER,
    NOT_BEFORE_HEADER,
    REFUSAL_HEADER,
    UNLABELLED,
    Label,
    with_headers,
)
from chervil.broker.protocol import Message, TaskMessage
from chervil.broker.protocol.message import for_resending
from chervil.broker.protocol.tasks import is_past
from chervil.broker.results.base import Chords, Stored
from chervil.broker.routing import Route
from chervil.broker.source import pack
from chervil.broker.transports.base import LOSSES_HEADER, OutgoingMessage
from chervil.canvas.inputs import takes_details
from chervil.canvas.messages import completer, wire_form
from chervil.canvas.primitives import signature
from chervil.client.options import JobOptions
from chervil.client.plan import read_job_options
from chervil.exceptions import (
    ChervilError,
    MessageRefused,
    NotRegistered,
    OperationalError,
    Replaced,
    ResultRefused,
    Retry,
    StoreUnavailable,
    TaskRevokedError,
    UnknownEncoding,
    WorkerLostError,
)
from chervil.store.records import FOREVER, ClaimedJob, Outcome, Rewrite, Verdict
from chervil.telemetry import hooks
from chervil.utils import units
from chervil.worker.runner import Runner, SoftLimit, TaskConfig

if TYPE_CHECKING:
    from chervil.app import Chervil

_STAMPS = ("stamped_headers", "stamps", "replaced_task_nesting")


class MessageRequest(Request):
    message: TaskMessage

    def __init__(self, message: TaskMessage, job: ClaimedJob | None, hostname: str) -> None:
        self.task = message.task
        self.id = message.id
        self.args = message.args
        self.kwargs = message.kwargs  # type: ignore[assignment]
        self.retries = message.retries
        self.job = job
        self.hostname = hostname
        self.message = message

    @cached_property
    def options(self) -> JobOptions:  # type: ignore[override]
        message = self.message
        return JobOptions(
            eta=message.eta.timestamp() if message.eta else None,
            expires=message.expires.timestamp() if message.expires else None,
            priority=message.priority,
            time_limit=message.time_limit,
            soft_time_limit=message.soft_time_limit,
            ignore_result=message.ignore_result,
            root_id=message.root_id,
            parent_id=message.parent_id,
            shadow=message.shadow,
            headers={key: value for key, value in message.headers.items() if key not in _STAMPS} or None,
            properties=message.properties,
            group=message.group_id,
            group_index=message.group_index,
            stamps=message.headers.get("stamps"),
        )

    def __getattr__(self, name: str) -> Any:
        """As in Celery, custom headers are attributes too."""
        message = vars(self).get("message")
        if message is not None and name in message.headers:
            return message.headers[name]
        raise AttributeError(f"A request has no {name!r}.")

    @cached_property
    def chord(self) -> Any:
        return self.message.chord


log = logging.getLogger("chervil.worker")

_UNKNOWN_SINCE_HEADER = "chervil_unknown_since"
_OUTAGE_PAUSE_SECONDS = 1.0
_REQUEUE_SECONDS = 0.01  # with no delay at all, it might never leave this worker


def with_effects(job: ClaimedJob, after: FollowUps, verdict: Verdict = Verdict.COMPLETE) -> Outcome:
    """The verdict is for those who count endings, and the supervisor's own were counted when it made them."""
    verdict = Verdict.RELEASE if job.name == ENDING else verdict
    return Outcome(job.id, job.token, verdict, rewrite=Rewrite(payload=pack(after.effects)))


def postponed(job: ClaimedJob, outage: OperationalError) -> Outcome:
    log.warning("Job %s[%s] goes back to its queue. %s", job.name, job.id, outage)
    return released(job, _OUTAGE_PAUSE_SECONDS)


class MessageOutcomes(Outcomes):
    def __init__(self, app: Chervil, broker: Broker, hostname: str) -> None:
        super().__init__(app)
        self._app = app
        self._broker = broker
        self._hostname = hostname
        self._complete = completer(app)

    def follow_ups(self, task: TaskMessage) -> FollowUps:
        return FollowUps(self._broker, self._complete, self._call_errback, task, self._hostname)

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

    def unsuccessful(self, job: ClaimedJob, task: Task, request: Request, ending: AttemptResult) -> Outcome:
        message, error = request.message, ending.value
        assert message is not None
        if ending.state == states.REJECTED and error.requeue:
            return released(job, _REQUEUE_SECONDS)
        after = self.follow_ups(message)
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
        after = self.follow_ups(message)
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

    def _retry(
        self, job: ClaimedJob, task: Task, request: Request, ending: AttemptResult, after: FollowUps
    ) -> None:
        message, retry = request.message, ending.value
        assert message is not None
        delay = min(seconds_until(retry), FOREVER)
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
        after.effects.parcels.append(OutgoingMessage.of(built, Route.to(units.name("queue", queue))))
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
        after = self.follow_ups(TaskMessage(job.name, id=job.id))
        after.effects.parcels.append(OutgoingMessage.of(message, Route.to(job.queue)))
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


_CLEANUP = "celery.backend_cleanup"


def celery_tasks(
    app: Chervil, broker: Broker, follow_ups: Callable[[TaskMessage], FollowUps]
) -> dict[str, Task]:
    def accumulate(self: Task, *args: Any, index: int | None = None) -> Any:
        return args if index is None else args[index]

    def chord_unlock(
        self: Task,
        group_id: str,
        callback: dict[str, Any],
        interval: float | None = None,
        max_retries: int | None = None,
        result: Any = (),
        **_: Any,
    ) -> None:
        members = read_tree(broker.backend_for("A chord"), result)
        if not all_ready(members):
            raise self.retry(
                countdown=interval or app.conf.result_chord_retry_interval, max_retries=max_retries
            )
        assert self.request.message is not None
        after = follow_ups(self.request.message)
        after.finish_chord(callback, members)
        after.flush()

    def backend_cleanup(self: Task) -> None:
        broker.backend_for("Cleaning up").remove_expired()

    common = {
        "base": Task,
        "bind": True,
        "soft_time_limit": None,
        "track_started": False,
        "max_retries": None,
    }
    patient = {"ignore_result": True, "autoretry_for": (StoreUnavailable,), "retry_backoff": True}
    return {
        ACCUMULATE: make_task(app, accumulate, common | {"name": ACCUMULATE, "ignore_result": False}),
        CHORD_UNLOCK: make_task(app, chord_unlock, common | patient | {"name": CHORD_UNLOCK}),
        _CLEANUP: make_task(app, backend_cleanup, common | {"name": _CLEANUP, "ignore_result": True}),
    }


class MessageRunner(Runner):
    """Passes a store's jobs on to `for_store`."""

    verdicts: MessageOutcomes

    def __init__(self, app: Chervil, hostname: str, broker: Broker, for_store: Runner) -> None:
        super().__init__(app, hostname)
        self.verdicts = MessageOutcomes(app, broker, hostname)
        self.verdicts.on_mishap = for_store.verdicts.on_mishap
        self._broker = broker
        self._backend = broker.backend
        self._for_store = for_store
        self._is_extended = app.conf.result_extended
        for name, task in celery_tasks(app, broker, self.verdicts.follow_ups).items():
            self._routines[name] = TaskConfig(task)

    def run(self, job: ClaimedJob, soft_limit: SoftLimit) -> Outcome:
        if not job.is_message:
            return self._for_store.run(job, soft_limit)
        if job.name == ENDING:
            return self.verdicts.ended_elsewhere(job)
        return self._label(job) if job.name == UNLABELLED else super().run(job, soft_limit)

    async def arun(self, job: ClaimedJob) -> Outcome:
        return await (super().arun(job) if job.is_message else self._for_store.arun(job))

    def forget(self, name: str) -> None:
        super().forget(name)
        self._for_store.forget(name)

    def _label(self, job: ClaimedJob) -> Outcome:
        """Protocol 1 has its name, its time limit and its ETA in the body."""
        try:
            label = Label.of(self._broker.tasks.parse(Message.from_envelope(job.payload)))
        except ChervilError as error:
            return self.verdicts.unrunnable(job, error)
        if label.name in (UNLABELLED, ENDING):
            return self.verdicts.unrunnable(job, TaskRevokedError("its name is reserved"))
        return Outcome(job.id, job.token, Verdict.RELEASE, pack(label))

    def _open(self, job: ClaimedJob) -> tuple[TaskConfig, Request]:
        message = self._broker.tasks.parse(Message.from_envelope(job.payload))
        if message.expires and is_past(message.expires):
            raise TaskRevokedError("expired")
        if message.eta and self._was_revoked(message.id):
            raise TaskRevokedError("revoked")
        routine = self._routines.get(message.task) or self._learn(message.task)
        if routine.track_started and is_kept(message, routine.ignore_result):
            with suppress(ChervilError):  # a state that could not be shown is no reason to fail the job
                show_state(
                    self._broker,
                    message,
                    None,
                    states.STARTED,
                    {"pid": os.getpid(), "hostname": self._hostname},
                )
        return routine, MessageRequest(message, job, self._hostname)

    def _was_revoked(self, task_id: str) -> bool:
        """A delay can outlast the workers that remember a revoke, but the result backend still shows it."""
        if self._backend and self._backend.chords is not Chords.REFUSED:  # rpc:// cannot be read here
            with suppress(ChervilError):
                [data] = self._backend.read([task_id])
                return data is not None and self._backend.decode(task_id, data).status == states.REVOKED
        return False

    def _own_soft_limit(self, request: Request) -> float | None:
        assert request.message is not None
        return request.message.soft_time_limit

    def _seal(self, job: ClaimedJob, routine: TaskConfig, request: Request) -> Seal | None:
        message = request.message
        assert message is not None
        if self._backend and is_kept(message, routine.ignore_result):
            return partial(self._encode, job, message, request)
        return None

    def _encode(self, job: ClaimedJob, message: TaskMessage, request: Request, _: str, value: Any) -> bytes:
        assert self._backend is not None
        result = result_of(message, states.SUCCESS, value)
        if request.children or message.chain:
            options = (step.get("options") for step in (message.chain or ())[-1:])
            following = (each.get("task_id") for each in options if isinstance(each, dict))
            result.children = [
                [[each, None], None] for each in (*(request.children or ()), *following) if each
            ]
        if self._is_extended:
            extended(self._app.conf, message, result, worker=self._hostname, queue=job.queue)
        return self._backend.encode(result)

    def _closes_slowly(self, request: Request, ending: AttemptResult) -> bool:
        message = request.message
        assert message is not None
        return bool(message.chord or message.chain or message.callbacks) or ending.state != states.SUCCESS

    def _close(
        self, job: ClaimedJob, routine: TaskConfig, request: Request, ending: AttemptResult
    ) -> Outcome:
        if ending.state != states.SUCCESS:
            return self.verdicts.unsuccessful(job, routine.task, request, ending)
        message = request.message
        assert message is not None
        result = None if ending.sealed is None else Stored(message.id, ending.sealed, message.reply_to)
        if log.isEnabledFor(logging.INFO):
            log.info("Task %s[%s] succeeded in %.3f s", job.name, job.id, time.monotonic() - request.started)
        if not (message.chain or message.callbacks or message.chord):
            return Outcome(job.id, job.token, Verdict.COMPLETE, pack(Effects([result])) if result else None)
        after = self.verdicts.follow_ups(message)
        try:
            after.succeeded(ending.value, result)
        except OperationalError as outage:
            return postponed(job, outage)
        except ChervilError as mistake:
            return self.verdicts.raised(job, routine.task, message, mistake, ExceptionInfo(mistake).traceback)
        return with_effects(job, after)
