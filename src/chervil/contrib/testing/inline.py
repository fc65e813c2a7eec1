"""A worker inside the test's own process. It runs jobs with the code that a real worker's children use."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from typing import Any

from chervil import signals
from chervil.app import Chervil
from chervil.client.options import JobOptions
from chervil.client.task_limits import set_task_limits
from chervil.store.records import FOREVER, ClaimedJob, Outcome, Query, State
from chervil.worker.catalog import Catalog
from chervil.worker.child import soft_limits
from chervil.worker.child.handling import HandlingRunner

POLL_SECONDS = 0.01


@contextmanager
def in_memory(app: Chervil) -> Iterator[Chervil]:
    """Gives `app` an empty store of its own, and cuts it off from its servers, until the block ends."""
    conf, before = app.conf, dict(app.conf.overrides)
    is_lower_first = str(conf.broker_url).startswith(("redis", "sentinel"))
    app.close()
    conf.overrides.update(
        store_url="sqlite:///:memory:",
        priority_order=conf.priority_order or ("lower_first" if is_lower_first else "higher_first"),
        broker_url=None,
        result_backend=None,
        result_needs_backend=False,
    )
    conf.touch()
    try:
        yield app
    finally:
        app.close()
        conf.overrides.clear()
        conf.override(before)


class InlineWorker:
    """Sync tasks run on the caller's thread, inside its mocks and transaction, and coroutines on a loop."""

    def __init__(self, app: Chervil) -> None:
        self._app = app
        self._coroutines: dict[Future[Outcome], ClaimedJob] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="chervil-loop", daemon=True)
        self._thread.start()
        self.retry_in: float | None = None  # seconds until time alone makes a job runnable
        try:
            self.reload()
            self._await(signals.worker_process_init.send_or_raise(None))
        except BaseException:
            self._close_loop()
            raise

    def reload(self) -> None:
        """Tests define and patch tasks as they go."""
        self._catalog = Catalog(self._app)
        self._runner = HandlingRunner(self._app, "chervil@test", self._catalog)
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
                self._coroutines[asyncio.run_coroutine_threadsafe(self._arun(job), self._loop)] = job
            else:
                ended.append((job, self._runner.run(job, soft_limits.on_any_thread)))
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
        self._await(signals.worker_process_shutdown.send(None))
        self._close_loop()

    def _close_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _arun(self, job: ClaimedJob) -> Outcome:
        try:
            return await self._runner.arun(job)
        except BaseException as error:
            return self._runner.verdicts.failed(job, error)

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

    def _await(self, responses: list[tuple[Any, Any]]) -> None:
        for _, response in responses:
            if inspect.isawaitable(response):
                asyncio.run_coroutine_threadsafe(asyncio.wait_for(response, None), self._loop).result()


@contextmanager
def start_worker(app: Chervil, queues: Sequence[str] | None = None, **_: Any) -> Iterator[InlineWorker]:
    """Runs the jobs in the app's store on a thread, until the block ends. Celery's other options are moot."""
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
