"""Tools for testing code that sends or defines tasks: a sandbox, and a worker in the test's own process."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from contextvars import copy_context
from datetime import datetime
from typing import Any, Self, TypeVar, cast

from chervil import coroutines, signals
from chervil.app import Chervil, current
from chervil.app.job import Job
from chervil.app.task import Task
from chervil.beat.scheduler import Scheduler
from chervil.client.options import JobOptions
from chervil.client.plan import brokers_priority_order
from chervil.client.worker_registry import set_task_limits
from chervil.codec.typed import simplify
from chervil.exceptions import InvalidOption
from chervil.store.records import ENDED, FOREVER, ClaimedJob, Outcome, OutcomeKind, Query, Scope, State
from chervil.store.sql.sqlite import SqliteStore
from chervil.utils import units
from chervil.worker import time_limits
from chervil.worker.catalog import Catalog
from chervil.worker.executors.coroutines import EventLoopThread
from chervil.worker.runner import Runner

T = TypeVar("T")

POLL_SECONDS = 0.01


@contextmanager
def in_memory(app: Chervil) -> Iterator[Chervil]:
    """Gives `app` an empty store of its own, and cuts it off from its servers, until the block ends."""
    conf, before = app.conf, dict(app.conf.overrides)
    app.close()
    conf.overrides.update(
        store_url="sqlite:///:memory:",
        priority_order=conf.priority_order or brokers_priority_order(conf),
        broker_url=None,
        result_backend=None,
        result_needs_backend=False,
    )
    conf.touch()
    limits = dict(app.own_limits)
    try:
        for name, each in limits.items():
            app.client.store.set_limits(Scope("named", name), each)
        yield app
    finally:
        app.own_limits = limits
        app.close()
        conf.overrides.clear()
        conf.override(before)


class InlineWorker:
    """Sync tasks run on the caller's thread, inside its mocks and transaction, and coroutines on a loop."""

    def __init__(self, app: Chervil, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._app = app
        self._coroutines: dict[Future[Outcome], ClaimedJob] = {}
        self.retry_in: float | None = None  # seconds until time alone makes a job runnable
        with ExitStack() as stack:
            self.loop = loop or stack.enter_context(closing(EventLoopThread())).loop
            stack.callback(setattr, coroutines, "run", coroutines.run)
            coroutines.run = self._wait_for if loop else lambda each: coroutines.Portal(self.loop).call(each)
            self.reload()
            signals.worker_process_init.send_or_raise(None)
            stack.callback(signals.worker_process_shutdown.send, None)
            stack.enter_context(app._lifespan.entered(lambda: self.loop))
            self._stack = stack.pop_all()

    def reload(self) -> None:
        """Tests define and patch tasks as they go."""
        self._catalog = Catalog(self._app)
        self._runner = Runner(self._app, "chervil@test")
        set_task_limits(self._app.client.store, self._catalog.limits)

    def step(self, queues: Sequence[str] | None) -> list[tuple[ClaimedJob, Outcome]] | None:
        """Starts one job, and returns the attempts that have ended. None if there is nothing to do."""
        store = self._app.client.store
        while store.tick(FOREVER):
            pass
        served = self._served() if queues is None else queues
        claim = store.claim(served, 1, FOREVER) if served else None
        self.retry_in = claim.retry_in if claim else None
        ended = []
        if claim and claim.jobs:
            [job] = claim.jobs
            if job.name not in self._catalog.limits:
                self.reload()
            if self._catalog.is_coroutine(job):
                self._coroutines[asyncio.run_coroutine_threadsafe(self._arun(job), self.loop)] = job
            else:
                ended.append((job, self._runner.run(job, time_limits.on_any_thread)))
        elif self._coroutines:
            wait(self._coroutines, POLL_SECONDS, FIRST_COMPLETED)
        elif self.retry_in != 0:
            return None
        ended += [(self._coroutines.pop(each), each.result()) for each in [*self._coroutines] if each.done()]
        if ended:
            store.settle([outcome for _, outcome in ended])
        return ended

    def close(self) -> None:
        for future in self._coroutines:
            future.cancel()
        self._stack.close()

    def _wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """The test's own loop stops with the test, before its fixtures end."""
        run = coroutines.Portal(self.loop).call if self.loop.is_running() else coroutines.on_new_loop
        return run(coroutine)

    async def _arun(self, job: ClaimedJob) -> Outcome:
        try:
            return await self._runner.arun(job)
        except BaseException as error:
            return self._runner.outcomes.failed(job, error)

    def _served(self) -> list[str]:
        """Every queue but those whose jobs are for the application to pull."""
        return [
            queue for queue in self._app.counts() if queue in self._app.handlers or self._has_calls(queue)
        ]

    def _has_calls(self, queue: str) -> bool:
        client = self._app.client
        for state in (State.WAITING, State.DELAYED):
            for record in client.store.find(Query(queue=queue, state=state), 1).jobs:
                return JobOptions.decode(record.options).is_task_call
        return False


@contextmanager
def start_worker(app: Chervil, queues: Sequence[str] | None = None, **_: Any) -> Iterator[InlineWorker]:
    """Runs the jobs in the app's store on a thread, until the block ends. Celery's options are ignored."""
    stop = threading.Event()

    def serve() -> None:
        while not stop.is_set():
            if worker.step(queues) is None:
                stop.wait(POLL_SECONDS)

    app.import_tasks()
    with closing(InlineWorker(app)) as worker, ThreadPoolExecutor(1, "chervil-worker") as thread:
        serving = thread.submit(serve)
        try:
            yield worker
        finally:
            stop.set()
            serving.result()


MAX_ATTEMPTS = 10_000
_NUDGE = 1e-3  # keeps a rounding error from leaving the clock just short of a due time


class Sandbox:
    """Runs an app's jobs inside a test, on an empty store and a clock that the test moves.

        with Sandbox(app) as sandbox:
            welcome.delay("ada")
            sandbox.run_until_idle()

    Inside the block the app is current, is not eager, and reaches none of its servers. With `async with`, or
    once `arun_for` is awaited, coroutines and the lifespan run on the test's own loop.
    """

    def __init__(self, app: Chervil) -> None:
        self.app = app
        self._stack = ExitStack()
        self._worker: InlineWorker | None = None
        self._scheduler: Scheduler | None = None
        self._loop: asyncio.AbstractEventLoop | None = None  # the test's own
        self._thread: ThreadPoolExecutor  # for sync code, while that loop runs

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(setattr, current, "_app", current._app)
            stack.callback(setattr, units, "clock_offset", units.clock_offset)
            self.app.set_current()
            self.app.import_tasks()
            stack.enter_context(in_memory(self.app))
            self.app.conf.override({"task_always_eager": False})
            cast("SqliteStore", self.app.client.store).clock = units.now
            self._thread = stack.enter_context(ThreadPoolExecutor(1, "chervil-sandbox"))
            stack.callback(setattr, self.app._lifespan, "on_demand", None)
            self.app._lifespan.on_demand = self._start_for_resources
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        worker, self._worker = self._worker, None
        with self._stack:
            if worker and self._loop and not coroutines.running_loop():
                self._thread.submit(worker.close).result()  # where a sync lifespan was entered
            elif worker:
                worker.close()

    async def __aenter__(self) -> Self:
        self.__enter__()
        try:
            await self._beside_loop(self._started)
        except BaseException:
            self._stack.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        with self._stack:
            await self._beside_loop(self._started().close)
        self._worker = None

    def _started(self) -> InlineWorker:
        if self._worker is None:
            self.app._lifespan.on_demand = None
            self._worker = InlineWorker(self.app, self._loop)
        return self._worker

    def _start_for_resources(self) -> None:
        if not coroutines.running_loop():  # an async test has yet to say which loop it wants
            self._started()

    async def _beside_loop(self, call: Callable[..., T], *arguments: Any) -> T:
        loop = asyncio.get_running_loop()
        if self._worker and self._worker.loop is not loop:
            raise InvalidOption("This sandbox has started on another event loop. Await every run, or none.")
        self._loop = loop
        return await loop.run_in_executor(self._thread, copy_context().run, call, *arguments)

    # What was sent

    def enqueued(self, task: Task | str | None = None, queue: str | None = None) -> list[Job]:
        """The jobs that have not ended, oldest first."""
        jobs = self.app.jobs(queue=queue, name=task if isinstance(task, str | None) else task.name)
        live = [job for job in jobs if job.state not in ENDED]
        return sorted(live, key=lambda job: (job.record.created_at, job.id))

    def assert_enqueued(self, task: Task | str, /, *args: Any, **kwargs: Any) -> Job:
        """Returns the one such job. Arguments, if any are given, must be those of the call."""
        __tracebackhide__ = True
        matches = self._matching(task, args, kwargs)
        if len(matches) != 1:
            raise AssertionError(self._mismatch("one", task, args, kwargs, len(matches)))
        return matches[0]

    def assert_not_enqueued(self, task: Task | str, /, *args: Any, **kwargs: Any) -> None:
        """Fails if the task has an unfinished job: with these arguments, if any are given."""
        __tracebackhide__ = True
        if matches := self._matching(task, args, kwargs):
            raise AssertionError(self._mismatch("no", task, args, kwargs, len(matches)))

    def _matching(self, task: Task | str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Job]:
        jobs = self.enqueued(task)
        if not (args or kwargs):
            return jobs
        known = self.app.tasks.find(task) if isinstance(task, str) else task
        calls = [[list(args), kwargs], *([simplify([args, kwargs])] if known and known._types else ())]
        return [job for job in jobs if [job.args, job.kwargs] in calls]

    def _mismatch(self, wanted: str, task: Task | str, args: Any, kwargs: Any, found: int) -> str:
        listed = "".join(
            f"\n  {units.call_text(job.name, job.args or (), job.kwargs or {})}" for job in self.enqueued()
        )
        call = units.call_text(getattr(task, "name", task), args, kwargs)
        return f"Expected {wanted} {call}, but found {found}. Enqueued:{listed or ' nothing'}"

    # Running

    def run_until_idle(self, queues: Sequence[str] | None = None, propagate: bool = True) -> int:
        """Runs all that is due, and what that sends, and returns the number of attempts.

        The error of the first job that fails for good is raised at the end, unless `propagate` is off.
        """
        return self.run_for(0, queues, propagate)

    def run_for(
        self, duration: units.Duration, queues: Sequence[str] | None = None, propagate: bool = True
    ) -> int:
        """As `run_until_idle`, while the clock leaps from each due job or tick to the next."""
        __tracebackhide__ = True
        left, attempts, errors = _forwards(duration), 0, []
        if self._loop and (self._loop is coroutines.running_loop() or not self._loop.is_running()):
            raise InvalidOption(
                "This sandbox runs on the test's event loop. Await arun_until_idle or arun_for."
            )
        worker = self._started()
        worker.reload()
        while True:
            until_tick = self._fire_schedules()
            while (ended := worker.step(queues)) is not None:
                attempts += len(ended)
                failed = [self.app.job(job.id) for job, outcome in ended if outcome.kind is OutcomeKind.FAIL]
                errors += [job.error for job in failed if job and job.error]
                if attempts > MAX_ATTEMPTS:
                    raise AssertionError(f"Not idle after {MAX_ATTEMPTS:,} attempts. Does a task loop?")
            if left <= 0:
                break
            leap = min(left, until_tick + _NUDGE, (worker.retry_in or left) + _NUDGE)
            self.advance(leap)
            left -= leap
        if errors and propagate:
            raise errors[0]
        return attempts

    async def arun_until_idle(self, queues: Sequence[str] | None = None, propagate: bool = True) -> int:
        """As `run_until_idle`, with coroutines on the caller's loop, and sync tasks on a thread."""
        return await self.arun_for(0, queues, propagate)

    async def arun_for(
        self, duration: units.Duration, queues: Sequence[str] | None = None, propagate: bool = True
    ) -> int:
        """As `run_for`, with coroutines on the caller's loop, and sync tasks on a thread."""
        return await self._beside_loop(self.run_for, duration, queues, propagate)

    def start_schedules(self) -> None:
        """From now on running jobs fires schedules too. Intervals count from this moment."""
        self._scheduler = Scheduler(self.app)
        self._fire_schedules()

    def _fire_schedules(self) -> float:
        """Returns the seconds until the next tick."""
        while self._scheduler is not None and self._scheduler.step() == 0:
            pass
        entries = self.app.list_crons() if self._scheduler else []
        ticks = [each.next_tick.timestamp() for each in entries if each.next_tick and not each.error]
        return max(min(ticks, default=float("inf")) - units.now(), 0.0)

    # The clock

    @property
    def now(self) -> datetime:
        """The time on the sandbox's clock."""
        return datetime.fromtimestamp(units.now(), self.app.conf.zone)

    def advance(self, duration: units.Duration) -> None:
        """Moves the clock of delays, retries, expiry, rates and schedules. It runs nothing."""
        units.clock_offset += _forwards(duration)


def _forwards(duration: units.Duration) -> float:
    if (seconds := units.seconds("duration", duration)) < 0:
        raise InvalidOption("The clock only moves forwards.")
    return seconds
