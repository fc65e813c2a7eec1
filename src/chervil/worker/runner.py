"""Turns one claimed job into its outcome. This is where a child opens payloads and runs user code."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from chervil import signals, states
from chervil.app import failure_signals, results
from chervil.app.execution import AttemptResult, Seal, TaskExecutor
from chervil.app.outcomes import Outcomes
from chervil.app.request import Request
from chervil.canvas import inputs
from chervil.canvas.builtin import find_task
from chervil.client.client import Client
from chervil.client.options import JobOptions, payload_context
from chervil.exceptions import ChervilError, DecodeError, Replaced, TaskRevokedError
from chervil.store.records import ClaimedJob, JobRecord, Links, Outcome, Verdict
from chervil.worker.catalog import time_limits
from chervil.worker.channel import Lease
from chervil.worker.time_limits import in_coroutine

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.task import Task

# Reads the parent of one step together with those of the steps that the child has been given after it.
#
# The read counts against that one step's time limit, so it brings only small records.

_MOST_AHEAD = 63
_SMALL_BYTES = 4 * 2**10


class ParentReader:
    """For one thread. A record is held for one claim, so a step that runs again reads its parent anew."""

    def __init__(self, client: Client, upcoming: Callable[[int], Sequence[ClaimedJob]]) -> None:
        self._client = client
        self._upcoming = upcoming
        self._held: dict[Lease, JobRecord | None] = {}  # None if it must be read alone

    def records(self, job: ClaimedJob, ids: Sequence[str]) -> Sequence[JobRecord | None]:
        if list(ids) == [_only_parent(job)]:
            if (job.id, job.token) not in self._held:
                self._read_ahead([job, *self._upcoming(_MOST_AHEAD)])
            if record := self._held.pop((job.id, job.token), None):
                return [record]
        return self._client.records(ids)

    def _read_ahead(self, jobs: Sequence[ClaimedJob]) -> None:
        parents = {(job.id, job.token): parent for job in jobs if (parent := _only_parent(job))}
        if len(parents) > 1:
            small = self._client.store.get_small(list(dict.fromkeys(parents.values())), _SMALL_BYTES)
            by_id = {record.id: record for record in small}
            self._held = {lease: by_id.get(parent) for lease, parent in parents.items()}


def _only_parent(job: ClaimedJob) -> str | None:
    """A step with several parents reads them in one call as it is."""
    links = job.links
    return links.parents[0].parent if links and links.workflow and len(links.parents) == 1 else None


log = logging.getLogger("chervil.worker")

SoftLimit = Callable[[float], AbstractContextManager[None]]


T = TypeVar("T")


async def _off_the_loop(call: Callable[..., T], *arguments: Any) -> T:
    """For calls to the store, which would hold up every other coroutine."""
    import asyncio

    return await asyncio.to_thread(call, *arguments)


class Interruption(BaseException):
    """Thrown into a green thread to stop its job. Whoever threw it gives the verdict."""


class TaskConfig:
    """A task with its options read once, since most come from settings, which are slow."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.executor = TaskExecutor(task)
        self.soft_limit = time_limits(task)[1]
        self.ignore_result = task.ignore_result
        self.track_started = task.track_started


class Runner:
    def __init__(self, app: Chervil, hostname: str) -> None:
        self._app = app
        self._hostname = hostname
        self._client = app.client
        self._routines: dict[str, TaskConfig] = {}
        self._node = failure_signals.Node(app, hostname, os.getpid())
        self.parent_reader: ParentReader | None = None
        self.verdicts = Outcomes(app)
        self.verdicts.on_mishap = partial(failure_signals.announce, self._node)

    def run(self, job: ClaimedJob, soft_limit: SoftLimit) -> Outcome:
        try:
            routine, request = self._open(job)
            if job.links and request.options.reads_parents:
                reader = self.parent_reader
                fetch = partial(reader.records, job) if reader else self._client.records
                self._read_parents(routine, request, job.links, fetch)
        except Exception as error:
            return self.verdicts.unrunnable(job, error)
        seconds = self._receive(routine, request)
        try:
            ending = routine.executor.run(
                request, self._seal(job, routine, request), soft_limit(seconds) if seconds else None
            )
            return self._close(job, routine, request, ending)
        except Interruption:
            raise
        except BaseException as error:  # such as a call of sys.exit
            if os.getpid() != self._node.pid:  # the task forked, and this is how its fork ends
                raise
            return self.verdicts.failed(job, error)

    async def arun(self, job: ClaimedJob) -> Outcome:
        """Lets through whatever is not an `Exception`, since only the caller knows if it cancelled."""
        try:
            routine, request = self._open(job)
            if job.links and request.options.reads_parents:
                await _off_the_loop(self._read_parents, routine, request, job.links, self._client.records)
        except Exception as error:
            return self.verdicts.unrunnable(job, error)
        seconds = self._receive(routine, request)
        ending = await routine.executor.arun(
            request, self._seal(job, routine, request), in_coroutine(seconds) if seconds else None
        )
        if self._closes_slowly(request, ending):
            return await _off_the_loop(self._close, job, routine, request, ending)
        return self._close(job, routine, request, ending)

    def _open(self, job: ClaimedJob) -> tuple[TaskConfig, Request]:
        name = job.name
        routine = self._routines.get(name) or self._learn(name)
        call = self._client.codec.open(job.payload, payload_context(name, job.id, job.options, job.links))
        match call:
            case [list() | tuple() as args, dict() as kwargs]:
                pass
            case _:
                raise DecodeError("The job's payload is not a pair of arguments and keywords.")
        options = JobOptions.decode(job.options)
        if options.expires is not None and options.has_expired(job):
            raise TaskRevokedError("expired")
        request = Request(name, job.id, args, kwargs, job.retries, options, job)
        request.hostname = self._hostname
        if routine.track_started:
            self._say_started(job)
        return routine, request

    def _receive(self, routine: TaskConfig, request: Request) -> float | None:
        """Starts the attempt's clock, and returns its soft limit."""
        if signals.task_received.receivers:
            signals.task_received.send(self._node, request=request)
        request.started = time.monotonic()
        return self._own_soft_limit(request) or routine.soft_limit

    def _own_soft_limit(self, request: Request) -> float | None:
        return request.options.soft_time_limit

    def _closes_slowly(self, request: Request, ending: AttemptResult) -> bool:
        return bool(request.children) or isinstance(ending.value, Replaced)

    def _read_parents(self, routine: TaskConfig, request: Request, links: Links, fetch: inputs.Fetch) -> None:
        read = inputs.read_from(self._client, fetch)
        request.own_args = request.args
        request.args = inputs.arguments(routine.task, request, links.parents, read)

    def forget(self, name: str) -> None:
        """Has the task's options read anew."""
        self._routines.pop(name, None)

    def _learn(self, name: str) -> TaskConfig:
        self._routines[name] = TaskConfig(find_task(self._app, name))
        return self._routines[name]

    def _say_started(self, job: ClaimedJob) -> None:
        meta = self._client.statuses.seal_meta(
            job.id, states.STARTED, {"pid": os.getpid(), "hostname": self._hostname}
        )
        with suppress(ChervilError):  # a state that could not be shown is no reason to fail the job
            self._client.store.report(job.id, job.token, meta)

    def _seal(self, job: ClaimedJob, routine: TaskConfig, request: Request) -> Seal | None:
        """None if nobody will read the result. The later steps of a workflow always may."""
        is_ignored = request.options.ignore_result
        if is_ignored is None:
            is_ignored = routine.ignore_result
        if is_ignored and not (job.links and job.links.workflow):
            return None
        return self._client.statuses.seal_value

    def _close(
        self, job: ClaimedJob, routine: TaskConfig, request: Request, ending: AttemptResult
    ) -> Outcome:
        if ending.state != states.SUCCESS:
            return self.verdicts.unsuccessful(job, routine.task, request, ending)
        if request.children and ending.sealed is not None:
            with suppress(ChervilError):  # the work is done, and this list is no reason to repeat it
                results.write_children(self._client, job, request.children)
        if log.isEnabledFor(logging.INFO):
            # Not the value: logs travel further than results do.
            log.info("Task %s[%s] succeeded in %.3f s", job.name, job.id, time.monotonic() - request.started)
        return Outcome(job.id, job.token, Verdict.COMPLETE, ending.sealed)
