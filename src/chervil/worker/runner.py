"""Turns a claimed job into its outcome in three steps: decode, execute, finish.

The job's source chooses the `Adapter`, which does the first and the last. This is where payloads are
opened and user code runs, in every pool and in the sandbox. Each job gets a copy of the caller's context
variables, so that what it sets reaches no other job.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from chervil import signals, states
from chervil.app import failure_signals
from chervil.app.execution import ENDS_AN_ATTEMPT, AttemptResult, Call, TaskExecutor
from chervil.app.host import HostApp
from chervil.app.outcomes import Outcomes, log_attempt
from chervil.app.request import ReceivedRequest, Reports, Request
from chervil.canvas.builtin import find_task
from chervil.coroutines import in_context
from chervil.store.records import ClaimedJob, Outcome, SourceKind
from chervil.telemetry import hooks
from chervil.worker.catalog import calls_task
from chervil.worker.record_adapter import RecordAdapter, Upcoming
from chervil.worker.stacks import runs_jobs
from chervil.worker.time_limits import in_coroutine, on_any_thread

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.task import Task
    from chervil.queues.handlers import Handler, HandlerCall
    from chervil.queues.held import BaseHeldJob

log = logging.getLogger("chervil.worker")

SoftLimit = Callable[[float], AbstractContextManager[None]]
T = TypeVar("T")


class Adapter(Reports, Protocol):
    """The two ends of running a task, for one kind of source."""

    def decode(self, job: ClaimedJob) -> Call | Outcome:
        """Returns the call to execute, or the outcome of a job that must not start."""

    def finish(self, job: ClaimedJob, task: Task, request: Request, result: AttemptResult) -> Outcome:
        """Returns the outcome of an attempt. If this raises, the job fails with that error."""

    def decode_blocks(self, job: ClaimedJob) -> bool:
        """Whether `decode` would call a server, and so must stay off an event loop."""

    def finish_blocks(self, request: Request, result: AttemptResult) -> bool:
        """The same for `finish`."""

    def peek(self, job: ClaimedJob) -> Request:
        """Reads the request with no side effect, for the signals of a job that ended without its task."""

    def headers(self, job: ClaimedJob) -> dict[str, Any]:
        """Describes the call as Celery's headers do, without opening its payload."""


class Interruption(BaseException):
    """Thrown into a green thread to stop its job. Whoever threw it makes the outcome."""


class Runner:
    """Runs tasks and queue handlers. Safe across threads.

    With `handlers`, it runs only those, and hands tasks' calls back. `on_start` is given each job just before
    its handler is. `upcoming` lists the jobs that this runner gets next, so that it can read ahead.
    """

    def __init__(
        self,
        app: Chervil,
        hostname: str,
        *,
        handlers: Mapping[str, Handler] | None = None,
        on_start: Callable[[BaseHeldJob], None] | None = None,
        upcoming: Upcoming | None = None,
    ) -> None:
        self._app = app
        self._node = failure_signals.Node(app, hostname, os.getpid())
        self._runs_tasks = handlers is None
        self._handlers = app.handlers if handlers is None else handlers
        self._on_start = on_start
        self._upcoming = upcoming
        self._executor = cache(lambda name: TaskExecutor(find_task(app, name)))
        self._adapters: dict[SourceKind, Adapter] = {}
        self.outcomes = Outcomes(app)
        if self._runs_tasks:
            self.outcomes.on_aborted = self.announce

    def run(self, job: ClaimedJob, soft_limit: SoftLimit = on_any_thread) -> Outcome:
        """Raises only `Interruption`, and the exit of a process that the job forked."""
        if self._handlers and self.handler_for(job):
            return self.run_batch([job])[0]
        if not hooks.observers:
            return copy_context().run(self._run_task, job, soft_limit)
        with hooks.running([job]):
            return copy_context().run(self._run_task, job, soft_limit)

    async def arun(self, job: ClaimedJob) -> Outcome:
        """Needs an asyncio task of its own, and raises only if that is cancelled."""
        if self._handlers and self.handler_for(job):
            return (await self.arun_batch([job]))[0]
        if not hooks.observers:
            return await self._arun_task(job)
        with hooks.running([job]):
            return await self._arun_task(job)

    def run_batch(self, jobs: Sequence[ClaimedJob]) -> list[Outcome]:
        """Makes one call of a queue's handler, and returns an outcome for each job, in order."""
        if not hooks.observers:
            return copy_context().run(self._run_handler, jobs)
        with hooks.running(jobs):
            return copy_context().run(self._run_handler, jobs)

    @runs_jobs
    async def arun_batch(self, jobs: Sequence[ClaimedJob]) -> list[Outcome]:
        """As `run_batch`. A handler that is not `async def` is called on a thread."""
        if not self._handlers[jobs[0].queue].is_async:
            return await _off_the_loop(self.run_batch, jobs)
        with hooks.running(jobs):
            call = self._decode_batch(jobs)
            try:
                return call.finish(await in_context(copy_context(), call.aexecute()))
            except BaseException as error:
                return call.failed(_unless_cancelled(error))

    def handler_for(self, job: ClaimedJob) -> Handler | None:
        """Returns the handler that gets this job, or None if it is for a task."""
        handler = self._handlers.get(job.queue)
        return None if handler and self._runs_tasks and calls_task(job, self._app.tasks) else handler

    def adapter_for(self, job: ClaimedJob) -> Adapter:
        if (adapter := self._adapters.get(job.source)) is None:
            adapter = self._adapters[job.source] = self._open_adapter(job.source)
        return adapter

    def announce(self, job: ClaimedJob, error: BaseException) -> None:
        """Sends the signals of a job that ended without its task having returned or raised."""
        if not self.handler_for(job):
            failure_signals.announce(self._node, job, error, partial(self.adapter_for(job).peek, job))

    def forget_options(self) -> None:
        """Has every task's options read anew."""
        self._executor.cache_clear()

    @runs_jobs
    def _run_task(self, job: ClaimedJob, soft_limit: SoftLimit) -> Outcome:
        adapter = self._adapters.get(job.source) or self.adapter_for(job)
        try:
            if not isinstance(call := adapter.decode(job), tuple):
                return call
            executor, request, seal = call
            request.hostname, request.started = self._node.hostname, time.monotonic()
            request.task = executor.task.name  # the job may have an alias
            if signals.task_received.receivers:
                signals.task_received.send(self._node, request=ReceivedRequest(request, executor.task))
            seconds = request.options.soft_time_limit or executor.soft_limit
            result = executor.run(request, seal, soft_limit(seconds) if seconds else None)
            outcome = self._finish(adapter, job, executor.task, request, result)
            if result.einfo or signals.task_postrun.receivers:
                executor.end(request, result)
            return outcome
        except BaseException as error:  # such as a call of sys.exit
            return self.outcomes.failed(job, self._unless_stopped(error))

    @runs_jobs
    async def _arun_task(self, job: ClaimedJob) -> Outcome:
        adapter = self._adapters.get(job.source) or self.adapter_for(job)
        try:
            call = (
                await _off_the_loop(adapter.decode, job)
                if adapter.decode_blocks(job)
                else adapter.decode(job)
            )
            if not isinstance(call, tuple):
                return call
            executor, request, seal = call
            request.hostname, request.started = self._node.hostname, time.monotonic()
            request.task = executor.task.name  # the job may have an alias
            if signals.task_received.receivers:
                await signals.task_received.asend(self._node, request=ReceivedRequest(request, executor.task))
            seconds = request.options.soft_time_limit or executor.soft_limit
            result = await executor.arun(request, seal, in_coroutine(seconds) if seconds else None)
            if adapter.finish_blocks(request, result):
                outcome = await _off_the_loop(self._finish, adapter, job, executor.task, request, result)
            else:
                outcome = self._finish(adapter, job, executor.task, request, result)
            if result.einfo or signals.task_postrun.receivers:
                await executor.aend(request, result)
            return outcome
        except BaseException as error:
            return self.outcomes.failed(job, _unless_cancelled(error))

    def _finish(
        self, adapter: Adapter, job: ClaimedJob, task: Task, request: Request, result: AttemptResult
    ) -> Outcome:
        try:
            outcome = adapter.finish(job, task, request, result)
        except Exception as error:  # its retry, its replacement or its next step cannot be sent
            return self.outcomes.aborted(job, error)
        if result.state != states.SUCCESS:
            log_attempt(job, task, result)
        elif log.isEnabledFor(logging.INFO):
            # Not the value: logs travel further than results do.
            log.info("Task %s[%s] succeeded in %.3f s", job.name, job.id, time.monotonic() - request.started)
        return outcome

    @runs_jobs
    def _run_handler(self, jobs: Sequence[ClaimedJob]) -> list[Outcome]:
        call = self._decode_batch(jobs)
        try:
            return call.finish(call.execute())
        except BaseException as error:
            return call.failed(self._unless_stopped(error))

    def _decode_batch(self, jobs: Sequence[ClaimedJob]) -> HandlerCall:
        call = self._handlers[jobs[0].queue].decode(self._app, self.outcomes, jobs)
        if self._on_start:
            for job in call.jobs:
                self._on_start(job)
        return call

    def _open_adapter(self, source: SourceKind) -> Adapter:
        shared = self._app, self._node.hostname, self._executor, self.outcomes
        if isinstance(self._app, HostApp):
            return self._app.open_adapter(source, *shared[1:])
        if source == SourceKind.STORE:
            return RecordAdapter(*shared, self._upcoming)
        from chervil.worker.message_adapter import MessageAdapter  # most workers never need it

        return MessageAdapter(*shared)

    def _unless_stopped(self, error: BaseException) -> BaseException:
        """Returns an error that fails the job, and raises one that is not the job's."""
        if isinstance(error, Interruption) or os.getpid() != self._node.pid:  # then the job's fork is ending
            raise error
        return error


def _unless_cancelled(error: BaseException) -> BaseException:
    """A `CancelledError` that nobody asked of this task, as from a subtask, fails the job like any error."""
    import asyncio

    if isinstance(error, ENDS_AN_ATTEMPT):  # a `TaskGroup` that raises may leave its task `cancelling`
        return error
    if isinstance(error, GeneratorExit) or ((task := asyncio.current_task()) and task.cancelling()):
        raise error
    return error


async def _off_the_loop(call: Callable[..., T], *arguments: Any) -> T:
    import asyncio  # slow to import, and most children never need it

    return await asyncio.to_thread(call, *arguments)
