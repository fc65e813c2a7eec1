"""The two ends of running a task from a broker: its message to a request, and its result to `Effects`."""

from __future__ import annotations

import inspect
import logging
import os
import time
from base64 import b64decode
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from chervil import states
from chervil.app.execution import TaskExecutor
from chervil.app.outcomes import Outcomes
from chervil.app.registry import make_task
from chervil.app.request import Request
from chervil.app.retry import next_attempt
from chervil.app.task import Task
from chervil.broker.broker import Broker
from chervil.broker.canvas import ACCUMULATE
from chervil.broker.compose import CHORD_UNLOCK
from chervil.broker.dead_letters import dead_letter
from chervil.broker.follow_ups import (
    Effects,
    FollowUps,
    all_ready,
    extended,
    next_ids,
    pack,
    read_tree,
    result_of,
    show_state,
)
from chervil.broker.headers import (
    ENDING_HEADER,
    NOT_BEFORE_HEADER,
    REFUSAL_HEADER,
    TICK_HEADER,
    UNLABELLED,
    Label,
    with_headers,
)
from chervil.broker.protocol import Message, TaskMessage
from chervil.broker.protocol.message import for_resending
from chervil.broker.protocol.tasks import STAMP_HEADERS, is_past
from chervil.broker.results import EncodedResult
from chervil.broker.routing import Route
from chervil.broker.transports import LOSSES_HEADER, OutgoingMessage
from chervil.canvas import messages
from chervil.canvas.inputs import takes_details
from chervil.canvas.primitives import signature
from chervil.client.endings import ENDING
from chervil.client.options import JobOptions
from chervil.client.streams import PROGRESS_STATE, Kind
from chervil.client.sync_async import AWAITED
from chervil.exceptions import (
    ChervilError,
    InvalidOption,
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
from chervil.store.records import ClaimedJob, Outcome, OutcomeKind
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.execution import AttemptResult, Call
    from chervil.app.results import AsyncResult
    from chervil.broker.client import BrokerBackend
    from chervil.canvas.signatures import Signature

log = logging.getLogger("chervil.worker")

_UNKNOWN_SINCE_HEADER = "chervil_unknown_since"
REQUEUED_HEADER = "chervil_requeued"
_CLEANUP = "celery.backend_cleanup"


class MessageAdapter:
    """The runner's `Adapter` for a broker's messages."""

    writes_result_backend = True

    def __init__(
        self, app: Chervil, hostname: str, executor: Callable[[str], TaskExecutor], outcomes: Outcomes
    ) -> None:
        self._app = app
        self._broker = broker = cast("BrokerBackend", app.client).broker  # whose source made the job
        self._backend = broker.backend
        self._hostname = hostname
        self._outcomes = outcomes
        self._sending = messages.Sending(app)
        self._is_extended = broker.conf.result_extended
        built_in = {task.name: TaskExecutor(task) for task in _celery_tasks(app, broker)}
        self._executor: Callable[[str], TaskExecutor] = lambda name: built_in.get(name) or executor(name)

    def decode(self, job: ClaimedJob) -> Call | Outcome:
        if job.name == ENDING:
            return self._ended_by_supervisor(job)
        try:
            received = Message.from_envelope(job.payload)
            message = self._broker.tasks.parse(received)
            if job.name == UNLABELLED:  # protocol 1 has its name, its time limit and its ETA in the body
                if message.task in (UNLABELLED, ENDING):
                    raise TaskRevokedError("its name is reserved")
                return with_effects(job, OutcomeKind.RELEASE, Effects(label=Label.of(message)))
            if message.expires and is_past(message.expires):
                raise TaskRevokedError("expired")
            if message.eta and self._was_revoked(message.id):
                raise TaskRevokedError("revoked")
            executor = self._executor(message.task)
            if (sending := received.headers.get(TICK_HEADER)) and (instead := self._claim_tick(job, sending)):
                return instead
        except Exception as error:
            return self._unrunnable(job, error)
        request = self._request(message, received.headers)
        request.job, request.adapter = job, self
        if not (self._backend and _is_kept(message, executor.ignore_result)):
            return executor, request, None
        if executor.track_started:
            with suppress(ChervilError):  # a state that could not be shown is no reason to fail the job
                where = {"pid": os.getpid(), "hostname": self._hostname}
                self.update_state(request, None, states.STARTED, where)
        return executor, request, partial(self._encode_result, job, request)

    def finish(self, job: ClaimedJob, task: Task, request: Request, result: AttemptResult) -> Outcome:
        message, state, value = _message_of(request), result.state, result.value
        own = None if result.sealed is None else EncodedResult(message.id, result.sealed, message.reply_to)
        if not self.finish_blocks(request, result):
            return with_effects(job, OutcomeKind.COMPLETE, Effects([own]) if own else None)
        if state == states.REJECTED and value.requeue:
            return requeued(job)
        if state == states.PENDING:
            return _sent_again(job, {NOT_BEFORE_HEADER: time.time() + value.delay})
        after = self._follow_ups(message, job)
        try:
            if state == states.SUCCESS:
                value = task._types.dump_result(value) if task._types else value
                after.succeeded(value, own, request.chain, request.callbacks, request.chord)
            elif isinstance(value, Replaced):
                following = request.chain, request.callbacks, request.errbacks
                after.replaced(messages.wire_form(value.signature), *following)
            elif state == states.RETRY:
                self._retry(job, task, request, result, after)
            elif state == states.IGNORED:
                after.ignored()
            else:
                failed = replace(message, errbacks=request.errbacks)
                return self._end(job, states.FAILURE, value, result.traceback, failed)
        except OperationalError as outage:
            return self._outcomes.postponed(job, outage)
        return with_effects(
            job, OutcomeKind.RETRY if state == states.RETRY else OutcomeKind.COMPLETE, after.effects
        )

    def decode_blocks(self, job: ClaimedJob) -> bool:
        return False

    def finish_blocks(self, request: Request, result: AttemptResult) -> bool:
        message = _message_of(request)
        return result.state != states.SUCCESS or any(
            (message.chord, message.chain, message.callbacks, request.chain, request.callbacks)
        )

    def peek(self, job: ClaimedJob) -> Request:
        return self._request(self._parse(job))

    def headers(self, job: ClaimedJob) -> dict[str, Any]:
        return Message.from_envelope(job.payload).headers

    def report(self, request: Request, kind: Kind, value: Any) -> None:
        if kind != "progress":
            raise InvalidOption("log and emit need a job record, and a broker keeps none. Pass store=.")
        self.update_state(request, None, PROGRESS_STATE, value)

    async def areport(self, request: Request, kind: Kind, value: Any) -> None:
        await AWAITED.run(self.report, request, kind, value)

    def update_state(self, request: Request, task_id: str | None, state: str, meta: Any) -> None:
        queue = request.job.queue if request.job else None
        show_state(self._broker, request.message, task_id, state, meta, worker=self._hostname, queue=queue)

    def add_to_chord(self, request: Request, member: Signature) -> AsyncResult[Any]:
        return messages.add_to_chord(self._app, self._broker, _message_of(request), member)

    def finish_chord(self, request: Request, body: dict[str, Any], members: Sequence[Any]) -> None:
        """Sends a chord's body at once, from the task that waited for its members."""
        after = self._follow_ups(_message_of(request), request.job)
        after.finish_chord(body, members)
        after.flush()

    def _parse(self, job: ClaimedJob) -> TaskMessage:
        return self._broker.tasks.parse(Message.from_envelope(job.payload))

    def _request(self, message: TaskMessage, delivery: Mapping[str, Any] = {}) -> Request:
        headers = message.headers
        unstamped = headers and {key: headers[key] for key in headers if key not in STAMP_HEADERS}
        options = JobOptions(
            eta=message.eta.timestamp() if message.eta else None,
            expires=message.expires.timestamp() if message.expires else None,
            priority=message.priority,
            time_limit=message.time_limit,
            soft_time_limit=message.soft_time_limit,
            ignore_result=message.ignore_result,
            root_id=message.root_id,
            parent_id=message.parent_id,
            shadow=message.shadow,
            argsrepr=delivery.get("argsrepr"),
            kwargsrepr=delivery.get("kwargsrepr"),
            redelivered=delivery.get(REQUEUED_HEADER) or delivery.get("redelivered"),
            nesting=headers.get("replaced_task_nesting"),
            headers=unstamped or None,
            properties=message.properties,
            group=message.group_id,
            group_index=message.group_index,
            stamps=headers.get("stamps"),
        )
        request = Request(
            message.task, message.id, message.args, dict(message.kwargs), message.retries, options
        )
        request.message, request.chord, request.hostname = message, message.chord, self._hostname
        if message.chain:  # a copy, so that the steps which a task clears in place can still be cancelled
            request.chain = list(message.chain)
        return request

    def _follow_ups(self, message: TaskMessage, job: ClaimedJob | None) -> FollowUps:
        queue = job.queue if job else None
        return FollowUps(self._broker, self._sending, self._call_errback, message, self._hostname, queue)

    def _call_errback(
        self, errback: dict[str, Any], failed: TaskMessage, error: BaseException, traceback: str | None
    ) -> bool:
        sig = signature(errback, app=self._app)
        task = self._app.tasks.get(sig.task)
        call = Request(sig.task, None, sig.args, sig.kwargs)
        if task is None or sig.immutable or not takes_details(task, call):
            return False
        if inspect.iscoroutine(returned := sig(self._request(failed), error, traceback)):
            import asyncio

            asyncio.run(returned)
        return True

    def _was_revoked(self, task_id: str) -> bool:
        """A delay can outlast the workers that remember a revoke, but the result backend still shows it."""
        if backend := self._broker.readable_backend:
            with suppress(ChervilError):
                [data] = backend.read([task_id])
                return data is not None and backend.decode(task_id, data).status == states.REVOKED
        return False

    def _claim_tick(self, job: ClaimedJob, sending: object) -> Outcome | None:
        """Gives an outcome if the task must not run. A redelivery is of the same sending."""
        if backend := self._broker.readable_backend:
            key = f"chervil-tick-{job.id}"
            try:
                backend.write_note(key, sending, is_final=True)
                first = backend.read_note(key)
            except OperationalError as outage:
                return self._outcomes.postponed(job, outage)
            if first not in (None, sending):
                log.info("Task %s[%s] is a tick that was sent twice, and runs once.", job.name, job.id)
                return with_effects(job, OutcomeKind.COMPLETE, None)
        return None

    def _encode_result(self, job: ClaimedJob, request: Request, _: str, value: Any) -> bytes:
        assert self._backend is not None
        message = _message_of(request)
        result = result_of(message, states.SUCCESS, value)
        if request.children or request.callbacks or request.chain:
            ids = [*(request.children or ()), *next_ids(request.callbacks, request.chain)]
            result.children = [[[each, None], None] for each in ids]
        if self._is_extended:
            extended(self._broker.conf, message, result, worker=self._hostname, queue=job.queue)
        return self._backend.encode(result)

    def _retry(
        self, job: ClaimedJob, task: Task, request: Request, result: AttemptResult, after: FollowUps
    ) -> None:
        message, retry, received = _message_of(request), result.value, Message.from_envelope(job.payload)
        again = next_attempt(self._app.conf, request, retry)
        options = again.options
        headers = {key: value for key, value in message.headers.items() if key in STAMP_HEADERS}
        if not again.has_new_arguments:  # the sender's descriptions may be hiding secrets
            shown = received.headers.keys() & {"argsrepr", "kwargsrepr"}
            headers |= {key: received.headers[key] for key in shown}
        if again.differs:
            shown_now = {"argsrepr": options.argsrepr, "kwargsrepr": options.kwargsrepr}
            headers |= {key: text for key, text in shown_now.items() if text != getattr(request.options, key)}
        copy = replace(
            message,
            chain=request.chain,
            callbacks=request.callbacks,
            errbacks=request.errbacks,
            root_id=options.root_id,
            parent_id=options.parent_id,
            args=again.args,
            kwargs=again.kwargs,
            retries=message.retries + 1,
            eta=units.moment(time.time() + again.delay) if again.delay else None,
            expires=units.moment(options.expires),
            headers=(options.headers or {}) | headers,
            properties=for_resending(options.properties or {}),
            **{key: getattr(options, key) for key in ("priority", "time_limit", "soft_time_limit", "shadow")},
        )
        built = self._broker.tasks.build(
            copy,
            again.serializer or received.content_type,
            again.compression or received.headers.get("compression"),
        )
        after.effects.messages.append(OutgoingMessage.of(built, Route.to(again.queue or job.queue)))
        if _is_kept(message, task.ignore_result):
            reason = retry.exc or Retry(retry.message, when=retry.when)  # without the next arguments
            after.record(message, result_of(message, states.RETRY, reason, result.traceback))

    def _unrunnable(self, job: ClaimedJob, error: Exception) -> Outcome:
        if isinstance(error, NotRegistered | UnknownEncoding) and (later := self._offer_again(job, error)):
            return later
        outcome = self._outcomes.aborted(job, error.with_traceback(None))
        if outcome.kind is OutcomeKind.RELEASE:
            return outcome
        return self._end(job, states.REVOKED if outcome.kind is OutcomeKind.CANCEL else states.FAILURE, error)

    def _offer_again(self, job: ClaimedJob, error: Exception) -> Outcome | None:
        """During a deploy, a newer worker, or one of Celery's, may know this task or key."""
        now = time.time()
        try:
            since = Message.copied_from(job.payload).headers.get(_UNKNOWN_SINCE_HEADER)
        except ChervilError:
            return None
        since = since if isinstance(since, float) and since <= now else now
        if not (delay := self._outcomes.patience(job, error, now - since)):
            return None
        return _sent_again(job, {_UNKNOWN_SINCE_HEADER: since, NOT_BEFORE_HEADER: now + delay})

    def _ended_by_supervisor(self, job: ClaimedJob) -> Outcome:
        """For a job that was ended unopened: by a limit or a refusal, for its losses, or on request."""
        headers = self.headers(job)
        match headers.get(REFUSAL_HEADER):
            case [str() as kind, str() as text, str() as queue]:
                refusal = ResultRefused(text) if kind == ResultRefused.__name__ else MessageRefused(text)
                log.error("Task %s failed: %s", job.id, refusal)
                return self._end(replace(job, queue=queue), states.FAILURE, refusal)
        outcome_kind, _, sealed = str(headers[ENDING_HEADER]).partition(":")
        state = states.REVOKED if outcome_kind == OutcomeKind.CANCEL.name else states.FAILURE
        try:
            status = self._outcomes.statuses.open_error(job.id, b64decode(sealed))
        except ValueError:
            return self._end(job, state, WorkerLostError("The job was ended, and its error cannot be read."))
        return self._end(job, state, status.value, status.traceback)

    def _end(
        self,
        job: ClaimedJob,
        state: str,
        error: BaseException,
        traceback: str | None = None,
        message: TaskMessage | None = None,
    ) -> Outcome:
        """Fails or revokes a task, with all that was to follow it."""
        message = message or self._salvage(job)
        after = self._follow_ups(message, job)
        try:
            after.failed(state, error, traceback, self._keeps_error(message))
        except OperationalError as outage:
            return self._outcomes.postponed(job, outage)
        if state == states.FAILURE:
            after.effects.messages.append(dead_letter(self._broker.conf, job.queue, job.payload, error))
        return ended(job, state, after.effects)

    def _salvage(self, job: ClaimedJob) -> TaskMessage:
        """If a message cannot be read or trusted, its steps are not followed, but its id is answered."""
        with suppress(ChervilError):
            return self._parse(job)
        message = TaskMessage(job.name, id=job.id)
        with suppress(ChervilError):
            reply_to = Message.from_envelope(job.payload).properties.get("reply_to")
            message.reply_to = reply_to if isinstance(reply_to, str) else None
        return message

    def _keeps_error(self, message: TaskMessage) -> bool:
        if (message.task, message.id) == (UNLABELLED, "unknown"):
            return False
        try:
            task = self._executor(message.task).task
        except NotRegistered:
            return self._broker.conf.task_store_errors_even_if_ignored or _is_kept(message, False)
        return task.store_errors_even_if_ignored or _is_kept(message, task.ignore_result)


def requeued(job: ClaimedJob, delay: float = 0.0) -> Outcome:
    """Sends a message to the back of its queue, marked as redelivered."""
    later = {NOT_BEFORE_HEADER: time.time() + delay} if delay else {}
    return _sent_again(job, {REQUEUED_HEADER: True, **later})


def _sent_again(job: ClaimedJob, marks: Mapping[str, object]) -> Outcome:
    """Replaces the job's message with a copy that has these headers, and keeps its count of losses."""
    message = with_headers(job.payload, **{LOSSES_HEADER: job.losses, **marks})
    copy = OutgoingMessage.of(message, Route.to(job.queue))
    return with_effects(job, OutcomeKind.RELEASE, Effects([], [copy]))


def ended(job: ClaimedJob, state: str, effects: Effects) -> Outcome:
    """The outcome of a task that has failed or was revoked."""
    if job.name == ENDING:  # the meter counted the supervisor's own outcome when it was made
        return with_effects(job, OutcomeKind.RELEASE, effects)
    return with_effects(job, OutcomeKind.FAIL if state == states.FAILURE else OutcomeKind.CANCEL, effects)


def with_effects(job: ClaimedJob, outcome_kind: OutcomeKind, effects: Effects | None) -> Outcome:
    return Outcome(job.id, job.token, outcome_kind, effects=None if effects is None else pack(effects))


def _message_of(request: Request) -> TaskMessage:
    assert request.message is not None  # `decode` sets it with the adapter
    return request.message


def _is_kept(message: TaskMessage, ignores_by_default: bool) -> bool:
    """A chord may read its members' results, whatever they say."""
    is_ignored = ignores_by_default if message.ignore_result is None else message.ignore_result
    return not is_ignored or message.chord is not None


def _celery_tasks(app: Chervil, broker: Broker) -> list[Task]:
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
        cast(MessageAdapter, self.request.adapter).finish_chord(self.request, callback, members)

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
    return [
        make_task(app, accumulate, common | {"name": ACCUMULATE, "ignore_result": False}),
        make_task(app, chord_unlock, common | patient | {"name": CHORD_UNLOCK}),
        make_task(app, backend_cleanup, common | {"name": _CLEANUP, "ignore_result": True}),
    ]
