"""The event loop on which a child runs all of its coroutines, on a thread of its own."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import psutil

from chervil.app import Chervil
from chervil.store.records import ClaimedJob, Outcome
from chervil.worker.catalog import Catalog
from chervil.worker.channel import AUDIT_SECONDS, ChildEnd, Lease
from chervil.worker.executors.batches import Batcher
from chervil.worker.runner import Runner
from chervil.worker.time_limits import TimeLimit

_CLOCK_SLACK_SECONDS = 1.0  # the system gives a process's start only about this exactly


class CoroutineLane:
    def __init__(
        self,
        app: Chervil,
        runner: Runner,
        catalog: Catalog,
        channel: ChildEnd,
        finish: Callable[[Outcome, float], None],
    ) -> None:
        self._runner = runner
        self._batchers = {
            queue: Batcher(app, runner, each) for queue, each in app.handlers.items() if each.takes_batches
        }
        self._catalog = catalog
        self._channel = channel
        self._finish = finish
        self._arrivals: deque[ClaimedJob] = deque()
        self._running: dict[Lease, asyncio.Task[None]] = {}
        self._stopped: dict[Lease, Callable[[ClaimedJob], Outcome]] = {}
        self._timed: dict[Lease, tuple[TimeLimit, asyncio.TimerHandle]] = {}
        self._is_starting = self._is_ringing = False
        self._loop = asyncio.new_event_loop()
        self._loop.add_reader(channel.stop_pipe, self._obey_stops)
        threading.Thread(target=self._run_loop, name="chervil-loop", daemon=True).start()

    def _run_loop(self) -> None:
        """A job can stop the loop, as by `sys.exit` in a subtask, and all the others would then hang."""
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # whoever awaits that subtask gets it too
                self._loop.run_forever()

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(awaitable, None), self._loop).result()

    def start(self, job: ClaimedJob) -> None:
        self._arrivals.append(job)
        if not self._is_starting:
            self._is_starting = True
            self._loop.call_soon_threadsafe(self._start_arrivals)

    def _start_arrivals(self) -> None:
        self._is_starting = False
        while self._arrivals:
            job = self._arrivals.popleft()
            self._running[job.id, job.token] = self._loop.create_task(self._run(job))

    async def _run(self, job: ClaimedJob) -> None:
        lease, started = (job.id, job.token), time.monotonic()
        if allowance := self._catalog.allowance(job, started):
            self._keep_time(lease, allowance)
        try:
            is_batched = job.queue in self._batchers and self._runner.handler_for(job)
            outcome = await (self._batchers[job.queue].run(job) if is_batched else self._runner.arun(job))
        except BaseException as error:
            verdict = self._stopped.get(lease)
            if verdict and _has_subprocess_younger_than(time.monotonic() - started):
                return  # cancelling was not enough, so the supervisor will kill this child and its family
            outcome = verdict(job) if verdict else self._runner.outcomes.failed(job, error)
        finally:
            if allowance:
                self._timed.pop(lease)[1].cancel()
            del self._running[lease]
            self._stopped.pop(lease, None)
        self._finish(outcome, seconds := time.monotonic() - started)
        if seconds > AUDIT_SECONDS / 2:  # the supervisor may have stopped looking, and the loop may block
            self._channel.ring()
        elif not self._is_ringing:
            self._is_ringing = True
            self._loop.call_soon(self._ring)

    def beat(self, job: ClaimedJob) -> None:
        if timed := self._timed.get((job.id, job.token)):
            timed[0].beat(time.monotonic())

    def _keep_time(self, lease: Lease, allowance: TimeLimit) -> None:
        self._timed[lease] = (
            allowance,
            self._loop.call_at(allowance.ends_at, self._check_time, lease, allowance),
        )

    def _check_time(self, lease: Lease, allowance: TimeLimit) -> None:
        if allowance.ends_at > time.monotonic():
            self._keep_time(lease, allowance)
        else:
            error = allowance.error()
            self._stop(lease, lambda job: self._runner.outcomes.attempt_failed(job, error))

    def _ring(self) -> None:
        """Once for all the coroutines that ended in one turn of the loop."""
        self._is_ringing = False
        self._channel.ring()

    def _obey_stops(self) -> None:
        self._start_arrivals()
        for lease in self._channel.read_stops():
            # After the task's first step: one that is cancelled before it never runs, and so never reports.
            self._loop.call_soon(self._stop, lease, self._runner.outcomes.cancelled)

    def _stop(self, lease: Lease, verdict: Callable[[ClaimedJob], Outcome]) -> None:
        if task := self._running.get(lease):
            self._stopped[lease] = verdict
            task.cancel()


def _has_subprocess_younger_than(seconds: float) -> bool:
    since = time.time() - seconds - _CLOCK_SLACK_SECONDS
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.create_time() >= since and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False
