"""Turns one of the broker's messages into its outcome, by the same steps as a store's job."""

from __future__ import annotations

import logging
import os
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from chervil import states
from chervil.broker.backends.base import Chords, Stored
from chervil.broker.endings import extended, result_of, show_state
from chervil.broker.hub import Broker, Effects
from chervil.broker.labels import ENDING, UNLABELLED, Label
from chervil.broker.source import pack
from chervil.exceptions import ChervilError, OperationalError, TaskRevokedError
from chervil.protocol import Message, TaskMessage
from chervil.protocol.tasks import is_past
from chervil.running.attempt import Ending, ExceptionInfo, Seal
from chervil.running.request import Request
from chervil.store.records import ClaimedJob, Outcome, Verdict
from chervil.worker.child.runner import Routine, Runner, SoftLimit
from chervil.worker.messages.celery_tasks import celery_tasks
from chervil.worker.messages.request import MessageRequest
from chervil.worker.messages.verdicts import MessageVerdicts, is_kept, postponed, with_effects

if TYPE_CHECKING:
    from chervil.app import Chervil

log = logging.getLogger("chervil.worker")


class MessageRunner(Runner):
    """Passes a store's jobs on to `for_store`."""

    verdicts: MessageVerdicts

    def __init__(self, app: Chervil, hostname: str, broker: Broker, for_store: Runner) -> None:
        super().__init__(app, hostname)
        self.verdicts = MessageVerdicts(app, broker, hostname)
        self.verdicts.on_mishap = for_store.verdicts.on_mishap
        self._broker = broker
        self._backend = broker.backend
        self._for_store = for_store
        self._is_extended = app.conf.result_extended
        for name, task in celery_tasks(app, broker, self.verdicts.aftermath).items():
            self._routines[name] = Routine(task)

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

    def _open(self, job: ClaimedJob) -> tuple[Routine, Request]:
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

    def _seal(self, job: ClaimedJob, routine: Routine, request: Request) -> Seal | None:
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

    def _closes_slowly(self, request: Request, ending: Ending) -> bool:
        message = request.message
        assert message is not None
        return bool(message.chord or message.chain or message.callbacks) or ending.state != states.SUCCESS

    def _close(self, job: ClaimedJob, routine: Routine, request: Request, ending: Ending) -> Outcome:
        if ending.state != states.SUCCESS:
            return self.verdicts.unsuccessful(job, routine.task, request, ending)
        message = request.message
        assert message is not None
        result = None if ending.sealed is None else Stored(message.id, ending.sealed, message.reply_to)
        if log.isEnabledFor(logging.INFO):
            log.info("Task %s[%s] succeeded in %.3f s", job.name, job.id, time.monotonic() - request.started)
        if not (message.chain or message.callbacks or message.chord):
            return Outcome(job.id, job.token, Verdict.COMPLETE, pack(Effects([result])) if result else None)
        after = self.verdicts.aftermath(message)
        try:
            after.succeeded(ending.value, result)
        except OperationalError as outage:
            return postponed(job, outage)
        except ChervilError as mistake:
            return self.verdicts.raised(job, routine.task, message, mistake, ExceptionInfo(mistake).traceback)
        return with_effects(job, after)
