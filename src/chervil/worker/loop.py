"""The loop of every worker: it moves jobs from fetchers to an executor, and outcomes back."""

from __future__ import annotations

import logging
import math
import selectors
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import Queue
from typing import TYPE_CHECKING, TypeVar

from chervil.utils.threads import Waker

if TYPE_CHECKING:
    from chervil.worker.executors import Executor
    from chervil.worker.fetcher import Fetcher

log = logging.getLogger("chervil.worker")

T = TypeVar("T")

POLL_SECONDS = 1.0  # notifications can be lost
SHUTDOWN_GRACE_SECONDS = 5.0  # after the last job: for shutdown hooks, and for a store that is away


class WorkerLoop:
    """Calls to a store or broker go through a `Lane`, so a slow one delays no time limit and no job.

    The loop holds `lock` except while it waits. Another thread takes it to touch the executor or a fetcher.
    """

    executor: Executor

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()  # each key's data is the function to call
        self.waker = Waker()
        self.lock = threading.Lock()
        self.fetchers: list[Fetcher] = []
        self.after_turn: list[Callable[[float], None]] = []  # each is given the time
        self._has_begun = False
        self._stop_requests = 0
        self._stop_by = math.inf
        self._is_woken = False
        self.selector.register(self.waker, selectors.EVENT_READ, self.waker.clear)

    @property
    def is_stopping(self) -> bool:
        return self._stop_requests > 0

    def is_serving(self) -> bool:
        return self._has_begun and not self._stop_requests

    @property
    def has_nothing_to_watch(self) -> bool:
        """Whether the loop would only sleep during a call, and so may as well make the call itself."""
        return self.executor.is_idle and len(self.fetchers) == 1 and not self._stop_requests

    def wake(self) -> None:
        """Asks for another turn, from any thread."""
        if not self._is_woken:
            self._is_woken = True
            self.waker.wake()

    def stop(self) -> None:
        """The first call lets running jobs finish, and the second does not. Safe in a signal handler."""
        self._stop_requests += 1
        self.waker.wake()

    def stop_within(self, seconds: float) -> None:
        """Stops, and waits no longer than this for running jobs. Safe in a signal handler."""
        self._stop_by = min(self._stop_by, time.monotonic() + seconds)
        self._stop_requests = max(self._stop_requests, 1)
        self.waker.wake()

    def run(self, on_ready: Callable[[], None], burst: bool = False, timeout: float | None = None) -> None:
        """Runs until stopped, or with `burst` until no job is left. Running jobs then get `timeout`."""
        with self.lock:
            try:
                self._run_until(lambda: self.is_stopping or self.executor.is_ready)
                if not self.is_stopping:
                    self._has_begun = True
                    on_ready()
                self._run_until(lambda: self.is_stopping or (burst and self.is_drained))
                self._shut_down(math.inf if timeout is None else timeout)
            finally:
                self.stop_within(math.inf)
                self._pass_outcomes_on(time.monotonic())
                for fetcher in self.fetchers:
                    fetcher.finish()

    @property
    def is_settled(self) -> bool:
        """Whether the worker holds no job at all."""
        return not any(fetcher.renewer.held for fetcher in self.fetchers)

    @property
    def is_drained(self) -> bool:
        """Whether the worker holds no job, and its last claims found none."""
        return self.is_settled and all(fetcher.is_drained for fetcher in self.fetchers)

    def close(self) -> None:
        self.selector.close()

    def _shut_down(self, timeout: float) -> None:
        self.stop_within(math.inf)
        executor = self.executor
        executor.drain()
        self._run_until(lambda: executor.is_idle or self._must_stop(), timeout)
        if not self._must_stop() and not executor.abort(spare_at_most_once=True):
            log.warning("Still waiting for jobs with acks_late=False, since they cannot run again.")
            self._run_until(lambda: executor.abort(spare_at_most_once=True) or self._must_stop())
        if executor.is_idle:
            self._run_until(lambda: executor.is_closed or self._stop_requests > 1, SHUTDOWN_GRACE_SECONDS)
        executor.abort(spare_at_most_once=False)
        self._run_until(lambda: executor.is_closed, SHUTDOWN_GRACE_SECONDS)
        self._run_until(lambda: self._stop_requests > 1 or not any(each.is_busy for each in self.fetchers))
        self._run_until(lambda: self._stop_requests > 1 or self.is_settled, SHUTDOWN_GRACE_SECONDS)
        if unsettled := sum(len(fetcher.renewer.held) for fetcher in self.fetchers):
            log.error("Outcomes that could not be stored: %d. Their jobs will count as lost.", unsettled)

    def _must_stop(self) -> bool:
        return self._stop_requests > 1 or time.monotonic() >= self._stop_by

    def _run_until(self, is_done: Callable[[], bool], timeout: float = math.inf) -> None:
        deadline = time.monotonic() + timeout
        while not is_done() and time.monotonic() < deadline:
            self._wait(deadline)
            self._turn()

    def _turn(self) -> None:
        self._is_woken = False
        now, fetchers = time.monotonic(), self.fetchers
        for fetcher in fetchers:
            fetcher.update(now)
        self._pass_outcomes_on(now)
        # The source that has waited longest gets the free slots.
        for fetcher in fetchers if len(fetchers) == 1 else sorted(fetchers, key=lambda each: each.asked_at):
            fetcher.start_calls()
        for callback in self.after_turn:
            callback(now)

    def _pass_outcomes_on(self, now: float) -> None:
        outcomes = self.executor.collect(now)
        if len(self.fetchers) == 1:
            self.fetchers[0].unsettled += outcomes
            return
        for fetcher in self.fetchers:
            held = fetcher.renewer.held
            fetcher.unsettled += [each for each in outcomes if (each.id, each.token) in held]

    def _wait(self, deadline: float) -> None:
        now = time.monotonic()
        wake_at = min(deadline, now + POLL_SECONDS, self.executor.wake_at(now))
        for fetcher in self.fetchers:
            wake_at = min(wake_at, fetcher.wake_at(now))
        if self._stop_by > now:
            wake_at = min(wake_at, self._stop_by)
        self.lock.release()
        try:
            events = self.selector.select(wake_at - now)
        finally:
            self.lock.acquire()
        for key, _ in events:
            key.data()


class Lane:
    """Makes one blocking call at a time for the loop, on a thread. The callbacks run on the loop."""

    def __init__(self, loop: WorkerLoop, name: str, on_error: Callable[[Exception], None]) -> None:
        self.is_busy = False
        self._loop = loop
        self._on_error = on_error
        # Not SimpleQueue, which would block every thread of an app that has patched itself for gevent.
        self._calls: Queue[Callable[[], Callable[[], None]] | None] = Queue()
        self._callbacks: Queue[Callable[[], None]] = Queue()
        self._thread = threading.Thread(target=self._serve, name=f"chervil-{name}", daemon=True)

    def start(self, call: Callable[[], T], on_result: Callable[[T], None], in_place: bool = False) -> None:
        """With `in_place` the loop makes the call itself, which saves a lone job two thread switches."""
        self.is_busy = True
        if not in_place:
            if self._thread.ident is None:
                self._thread.start()
            self._calls.put(partial(self._make, call, on_result))
            return
        self._loop.lock.release()
        try:
            callback = self._make(call, on_result)
        finally:
            self._loop.lock.acquire()
            self.is_busy = False
        callback()

    def finish(self, wait: bool = False) -> None:
        """Runs the callback of a call that has ended."""
        if self.is_busy and (wait or not self._callbacks.empty()):
            callback = self._callbacks.get()
            self.is_busy = False
            callback()

    def close(self) -> None:
        self._calls.put(None)

    def _make(self, call: Callable[[], T], on_result: Callable[[T], None]) -> Callable[[], None]:
        try:
            return partial(on_result, call())
        except Exception as error:
            return partial(self._on_error, error)

    def _serve(self) -> None:
        while call := self._calls.get():
            self._callbacks.put(call())
            del call  # so that an idle worker holds no payloads
            self._loop.wake()
