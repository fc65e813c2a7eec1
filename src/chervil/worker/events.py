"""Celery's worker and task events. The loop only notes whole batches, and a thread sends their events."""

from __future__ import annotations

import os
import platform
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from chervil import __version__, signals
from chervil.app.execution import ExceptionInfo
from chervil.broker.control import EventChannel
from chervil.broker.headers import UNLABELLED
from chervil.broker.protocol.control import TEXT_LENGTH, Event, event, shown
from chervil.client.endings import ENDING
from chervil.exceptions import OperationalError
from chervil.store.records import ClaimedJob, Outcome, OutcomeKind, SourceKind
from chervil.telemetry import hooks
from chervil.utils.redaction import ShortRepr, brief
from chervil.utils.threads import PeriodicThread
from chervil.worker.config import HEARTBEAT_SECONDS
from chervil.worker.executors import Lease

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.task import Task
    from chervil.worker.control import WorkerContext

_BATCH_SECONDS = 0.2
_IDLE_SECONDS = 3_600.0
_FAILURES = {OutcomeKind.FAIL: "task-failed", OutcomeKind.RETRY: "task-retried"}
_UNEXPLAINED = "Exception('The task could not be run. See the log of its worker.')", None
_TRACEBACK_LENGTH = 8 * TEXT_LENGTH
_ENCRYPTED = "(encrypted)"
_short = ShortRepr()


class EventSender:
    def __init__(self, parts: WorkerContext, channel: EventChannel, beats_unasked: bool) -> None:
        """Without `beats_unasked`, heartbeats start with the task events, and until then cost nothing."""
        self._parts = parts
        self._channel = channel
        self._task_texts = TaskEvents(parts.app)  # of the endings that the supervisor brings about
        self._is_on = False
        self._batches: deque[tuple[float, list[ClaimedJob], Sequence[Outcome], list[str]]] = deque()
        self._has_started: dict[Lease, bool | None] = {}  # of each job received; None if it sends no events
        self._interval = parts.config.heartbeat_interval
        self._beat_at: float | None = 0.0 if self._interval and beats_unasked else None
        self._next_beat = "worker-online"
        self._sending = threading.Lock()
        self._periodic = PeriodicThread("events", self._report, 1.0)

    def switch(self, is_on: bool) -> bool:
        """Turns task events on or off, and says if that is a change. Only on the loop."""
        if is_on == self._is_on:
            return False
        self._is_on = is_on
        self._parts.catalog.amend_orders(wants_accounts=is_on)
        self._task_texts.observe(is_on)
        for fetcher in self._parts.loop.fetchers:
            if is_on:
                fetcher.on_claimed.insert(0, self._claimed)  # before revoked jobs are taken out
                fetcher.on_settled.append(self._settled)
            else:
                fetcher.on_claimed.remove(self._claimed)
                fetcher.on_settled.remove(self._settled)
        if is_on:
            self._claimed(list(self._parts.held()))
            if self._interval and self._beat_at is None:
                self._beat_at = 0.0
        self._periodic.hurry()
        return True

    def beat_now(self) -> None:
        self._beat_at = 0.0
        self._periodic.hurry()

    def close(self) -> None:
        self._periodic.close()
        self._task_texts.observe(False)
        # A broker that is away must not hold up the exit.
        last_words = threading.Thread(target=self._say_goodbye, name="chervil-events", daemon=True)
        last_words.start()
        last_words.join(2.0)

    def _claimed(self, jobs: list[ClaimedJob]) -> None:
        if jobs:
            self._batches.append((time.time(), jobs.copy(), (), []))

    def _settled(self, outcomes: Sequence[Outcome], stale: list[str]) -> None:
        self._batches.append((time.time(), [], outcomes, stale))

    def _say_goodbye(self) -> None:
        self._next_beat, self._beat_at = "worker-offline", None if self._beat_at is None else 0.0
        with suppress(OperationalError):
            self._report()

    def _report(self) -> float:
        """Events that cannot be sent are dropped: they must not pile up while the broker is away."""
        with self._sending:
            self._channel.send(self._task_events())
            if self._beat_at is not None and time.monotonic() >= self._beat_at:
                self._channel.send([self._worker_event(self._next_beat)])
                self._next_beat = "worker-heartbeat"
                self._beat_at = time.monotonic() + self._interval if self._interval else None
            until_beat = _IDLE_SECONDS if self._beat_at is None else self._beat_at - time.monotonic()
            return min(until_beat, _BATCH_SECONDS) if self._is_on else until_beat

    def _worker_event(self, kind: str) -> Event:
        parts = self._parts
        dispatched = sum(
            count
            for name, count in parts.catalog.dispatched.copy().items()
            if name not in (ENDING, UNLABELLED)
        )
        return self._event(
            kind,
            freq=self._interval or HEARTBEAT_SECONDS,
            active=len(self._running()),
            processed=dispatched,
            loadavg=[round(load, 2) for load in os.getloadavg()],
            sw_ident="py-chervil",
            sw_ver=__version__,
            sw_sys=platform.system(),
        )

    def _running(self) -> dict[Lease, float]:
        children = self._parts.pool.children.copy().values()
        return {lease: since for child in children for lease, since in child.running_since.copy().items()}

    def _task_events(self) -> list[Event]:
        running = self._running() if self._is_on else {}  # first, so that the news of their receipt is in
        events: list[Event] = []
        for _ in range(len(self._batches)):
            at, jobs, outcomes, stale = self._batches.popleft()
            for job in jobs:
                task = self._parts.app.tasks.get(job.name)
                if job.name == ENDING or not getattr(task, "send_events", True):
                    self._has_started[job.id, job.token] = None
                elif not job.is_internal:
                    self._has_started[job.id, job.token] = False
                    events.append(self._event("task-received", at, **self._parts.call_of(job)))
            for outcome in outcomes:
                events += self._endings(outcome, at, outcome.id in stale)
        for lease, since in running.items():
            if self._has_started.get(lease) is False:
                self._has_started[lease] = True
                events.append(self._event("task-started", since, uuid=lease[0]))
        if not self._is_on and not self._batches:
            self._has_started.clear()
        return events

    def _endings(self, outcome: Outcome, at: float, is_stale: bool) -> list[Event]:
        """A quick job's start is reported only now, since nobody was watching it then."""
        has_started = self._has_started.pop((outcome.id, outcome.token), True)
        account = outcome.account or self._task_texts.accounts.pop(outcome.id, None)
        kind, uuid = outcome.kind, outcome.id
        if is_stale or has_started is None or kind in (OutcomeKind.RELEASE, OutcomeKind.LOSE):
            return []
        if kind is OutcomeKind.CANCEL:
            why = account[0] if account else "expired"
            flags = {"terminated": why == "terminated", "expired": why == "expired", "signum": None}
            return [self._event("task-revoked", at, uuid=uuid, **flags)]
        events = [] if has_started else [self._event("task-started", at - outcome.seconds, uuid=uuid)]
        if kind is OutcomeKind.COMPLETE:
            result = account and account[0]
            return [
                *events,
                self._event("task-succeeded", at, uuid=uuid, result=result, runtime=outcome.seconds),
            ]
        exception, traceback = account or _UNEXPLAINED
        return [
            *events,
            self._event(_FAILURES[kind], at, uuid=uuid, exception=exception, traceback=traceback),
        ]

    def _event(self, kind: str, at: float | None = None, **fields: Any) -> Event:
        return event(kind, self._parts.config.name, self._channel.clock.tick(), at, **fields)


vars(_short).update(
    maxlevel=4, maxlist=50, maxtuple=50, maxdict=50, maxset=50, maxstring=TEXT_LENGTH, maxother=200
)


class TaskEvents(hooks.Observer):
    """While events are on, puts each ending into words: the value or the error, and a traceback."""

    def __init__(self, app: Chervil) -> None:
        self.accounts: dict[str, tuple[str, str | None]] = {}  # by job id, until they are taken
        self._is_secret = bool(app.conf.encryption_keys)

    def observe(self, is_on: bool) -> None:
        """Only the failures that no task raised, which are all that a supervisor has."""
        if is_on != (self in hooks.observers):
            (hooks.observers.append if is_on else hooks.observers.remove)(self)

    def switch(self, is_on: bool) -> None:
        self.observe(is_on)
        for each, receiver in (
            (signals.task_success, self._succeeded),
            (signals.task_failure, self._raised),
            (signals.task_retry, self._retried),
        ):
            (each.connect if is_on else each.disconnect)(receiver)

    def failed(self, job: ClaimedJob, error: BaseException, will_retry: bool) -> None:
        if job.id not in self.accounts and job.source != SourceKind.EAGER:
            self._note_error(job.id, error, ExceptionInfo(error).traceback)

    def _succeeded(self, sender: Task, result: Any, **_: Any) -> None:
        if (job := sender.request.job) is not None:  # and not a task that this one ran with `apply`
            text = _ENCRYPTED if self._is_secret else shown(brief(result, _short.repr, 4 * TEXT_LENGTH))
            self.accounts[job.id] = text, None

    def _raised(self, sender: Task, exception: BaseException, einfo: Any, **_: Any) -> None:
        if (job := sender.request.job) is not None:
            self._note_error(job.id, exception, einfo and einfo.traceback)

    def _retried(self, sender: Task, reason: Any, einfo: Any, **_: Any) -> None:
        self._raised(sender, reason.exc or reason, einfo)

    def _note_error(self, job_id: str, error: BaseException, traceback: str | None) -> None:
        if self._is_secret:
            self.accounts[job_id] = f"{type(error).__name__}({_ENCRYPTED!r})", None
        else:
            ending = traceback and shown(traceback[-4 * _TRACEBACK_LENGTH :], 4 * _TRACEBACK_LENGTH)
            self.accounts[job_id] = (
                shown(brief(error, repr, 4 * TEXT_LENGTH)),
                ending and ending[-_TRACEBACK_LENGTH:],
            )
