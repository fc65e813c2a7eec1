"""The worker's main loop: settle what has ended, claim what there is room for, and wait."""

from __future__ import annotations

import logging
import math
import os
import selectors
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from chervil import signals
from chervil.app.outcomes import released
from chervil.client.settings import Settings
from chervil.exceptions import WorkerLostError
from chervil.utils import units
from chervil.utils.threads import Waker
from chervil.worker.catalog import Catalog
from chervil.worker.config import WorkerConfig
from chervil.worker.dispatcher import Dispatcher
from chervil.worker.fetcher import POLL_SECONDS, Fetcher
from chervil.worker.pool import FAREWELL_SECONDS, Pool
from chervil.worker.signal_relay import SignalRelay

log = logging.getLogger("chervil.worker")


class Supervisor:
    def __init__(
        self,
        config: WorkerConfig,
        catalog: Catalog,
        crew: Pool,
        dispatcher: Dispatcher,
        fetchers: Sequence[Fetcher],
        selector: selectors.BaseSelector,
        waker: Waker,
    ) -> None:
        self._config = config
        self._catalog = catalog
        self._crew = crew
        self._dispatcher = dispatcher
        self._fetchers = deque(fetchers)
        self._selector = selector
        self._waker = waker
        self._stop_requests = 0
        self._stop_by = math.inf
        self.chores: list[Callable[[float], None]] = []  # each is given the time, before every claim
        self._has_begun = False
        selector.register(waker, selectors.EVENT_READ, waker.clear)

    @property
    def is_stopping(self) -> bool:
        return self._stop_requests > 0

    def is_serving(self) -> bool:
        return self._has_begun and not self._stop_requests

    def stop(self) -> None:
        """The first call lets running jobs finish, and the second does not. Safe in a signal handler."""
        self._stop_requests += 1
        self._waker.ring()

    def stop_within(self, seconds: float) -> None:
        """Cuts the wait for running jobs short. Safe in a signal handler."""
        self._stop_by = min(self._stop_by, time.monotonic() + seconds)
        self._stop_requests = max(self._stop_requests, 1)
        self._waker.ring()

    def run(self, on_ready: Callable[[], None]) -> None:
        try:
            self._run_until(lambda: self._stop_requests > 0 or self._is_any_child_ready())
            if not self._stop_requests:
                self._has_begun = True
                on_ready()
            self._run_until(lambda: self._stop_requests > 0 or self._is_burst_over())
            self._drain()
        finally:
            self._settle(may_overlap=False)

    def _drain(self) -> None:
        self._stop_requests = max(self._stop_requests, 1)
        crew, timeout = self._crew, self._config.shutdown_timeout
        crew.disband()
        if not crew.is_idle:
            log.warning("Stopping when the running jobs have ended. Signal again to stop at once.")
        self._run_until(lambda: crew.is_idle or self._must_stop(), math.inf if timeout is None else timeout)
        if not self._must_stop() and not crew.kill_repeatable():
            log.warning("Still waiting for jobs with acks_late=False, since they cannot run again.")
            self._run_until(lambda: crew.kill_repeatable() or self._must_stop())
        if crew.is_idle:
            self._run_until(lambda: not crew.children or self._stop_requests > 1, FAREWELL_SECONDS)
        else:
            log.warning("Stopping now. Running jobs go back to their queues, or fail if acks_late=False.")
        crew.kill_all()
        self._run_until(lambda: not crew.children, FAREWELL_SECONDS)
        self._run_until(
            lambda: not any(fetcher.is_sending for fetcher in self._fetchers) or self._stop_requests > 1
        )
        self._run_until(lambda: self._is_settled() or self._stop_requests > 1, FAREWELL_SECONDS)
        if unsettled := sum(len(fetcher.renewer.held) for fetcher in self._fetchers):
            log.error("Outcomes that could not be stored: %d. Their jobs will count as lost.", unsettled)

    def _must_stop(self) -> bool:
        return self._stop_requests > 1 or time.monotonic() >= self._stop_by

    def _run_until(self, is_done: Callable[[], bool], timeout: float = math.inf) -> None:
        deadline = time.monotonic() + timeout
        while True:
            self._turn()
            if is_done() or time.monotonic() >= deadline:
                return
            self._wait(deadline)

    def _turn(self) -> None:
        now = time.monotonic()
        for fetcher in self._fetchers:
            fetcher.tend(now)
            while fetcher.renewer.notices:
                self._crew.handle_notice(*fetcher.renewer.notices.popleft())
        self._crew.tend(now)
        if self._config.burst and self._has_given_up():
            raise WorkerLostError("The worker's children fail to start. The log above has the cause.")
        for chore in self.chores:
            chore(now)
        self._settle(may_overlap=True)
        self._fetchers.rotate()
        for fetcher in self._fetchers:
            if self._may_claim(fetcher) and fetcher.claim_at <= now:
                self._claim(fetcher)

    def _settle(self, may_overlap: bool) -> None:
        outcomes = self._crew.take_outcomes()
        for fetcher in self._fetchers:
            held = fetcher.renewer.held
            is_only = len(self._fetchers) == 1
            fetcher.unsettled += (
                outcomes if is_only else [each for each in outcomes if (each.id, each.token) in held]
            )
            fetcher.flush(may_overlap)

    def _claim(self, fetcher: Fetcher) -> None:
        capacity = self._dispatcher.capacity()
        if not capacity.jobs:
            return
        jobs = fetcher.claim(capacity.jobs, capacity.free_slots, self._catalog.at_most_once)
        if self._stop_requests:
            self._crew.outcomes += map(released, jobs)
        elif jobs:
            self._dispatcher.deal(jobs, fetcher.leased_at + self._config.lease)

    def _may_claim(self, fetcher: Fetcher) -> bool:
        return fetcher.is_up and not self._stop_requests

    def _wait(self, deadline: float) -> None:
        now = time.monotonic()
        wake_at = min(deadline, now + POLL_SECONDS, now if self._crew.outcomes else self._crew.wake_at(now))
        claim_at = min(
            (fetcher.claim_at for fetcher in self._fetchers if self._may_claim(fetcher)), default=math.inf
        )
        if claim_at < wake_at and (claim_at > now or self._dispatcher.capacity().jobs):
            wake_at = claim_at
        for key, _ in self._selector.select(wake_at - now):
            key.data()

    def _is_any_child_ready(self) -> bool:
        return any(child.has_started for child in self._crew.children.values())

    def _has_given_up(self) -> bool:
        crew = self._crew
        has_tried_all = crew.failed_starts >= len(self._config.slots)
        return has_tried_all and crew.cannot_start and crew.is_idle and not self._stop_requests

    def _is_settled(self) -> bool:
        return not any(fetcher.renewer.held for fetcher in self._fetchers)

    def _is_burst_over(self) -> bool:
        return (
            self._config.burst
            and self._is_settled()
            and all(fetcher.is_drained for fetcher in self._fetchers)
        )


@contextmanager
def stopped_by_signals(
    supervisor: Supervisor, waker: Waker, signal_relay: SignalRelay, conf: Settings
) -> Iterator[None]:
    """As in Celery, SIGQUIT is a cold stop, and so is SIGTERM under `REMAP_SIGTERM=SIGQUIT`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    grace = units.seconds("worker_soft_shutdown_timeout", conf.worker_soft_shutdown_timeout or 0)
    cold = {signal.SIGQUIT, *([signal.SIGTERM] if os.environ.get("REMAP_SIGTERM") == "SIGQUIT" else [])}

    def stop(number: int, _: object) -> None:
        if number in cold:
            supervisor.stop_within(grace)
        else:
            supervisor.stop()
        how = "Cold" if number in cold else "Warm"
        signal_relay.tell(signals.worker_shutting_down, sig=signal.Signals(number).name, how=how, exitcode=0)

    previous = {each: signal.signal(each, stop) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)}
    # The signal may reach any thread, and the main one may be asleep.
    previous_descriptor = signal.set_wakeup_fd(waker.ringer, warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        for number, handler in previous.items():
            signal.signal(number, handler)
