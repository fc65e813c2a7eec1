"""The periodic work that every worker does for its store. There is no leader."""

from __future__ import annotations

import math
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from chervil.client import worker_registry
from chervil.client.staging import Rescuer
from chervil.client.streams import stop_unwanted_events
from chervil.client.worker_registry import WorkerInfo
from chervil.exceptions import OperationalError
from chervil.store.protocol import Store
from chervil.store.records import ClaimedJob, Hints
from chervil.telemetry.meter import HistoryRecorder, Meter
from chervil.utils import units
from chervil.utils.threads import PeriodicThread
from chervil.worker.fetcher import Fetcher

_BACKLOG_PAUSE_SECONDS = 0.002  # between calls that work off a backlog, so that others get their turn
_SKEW_SECONDS = 5.0  # how long a comparison of our clock with the store's is trusted


class Maintenance:
    def __init__(self, store: Store, lease: float, describe: Callable[[], WorkerInfo], meter: Meter) -> None:
        self._store = store
        self._lease = lease
        self._describe = describe
        self._announce_at = 0.0
        self._announced_queues: list[str] = []
        self._outage_at = self._ticked_at = -math.inf
        self._origin, self._compared_at, self._own_epoch = 0.0, -math.inf, 0.0
        self._rescuer = Rescuer(store)
        self._history = HistoryRecorder(store, meter)
        # Well under half a lease: after that much silence, a store suspects that it was away itself.
        self._interval = min(1.0, lease / 5)
        self._periodic = PeriodicThread("maintenance", self._run, self._interval)

    def attach(self, fetcher: Fetcher) -> None:
        """Call it before the fetcher's first claim."""
        fetcher.on_hints.append(self._on_hints)
        fetcher.checks.append(self.note_clock)
        with suppress(OperationalError):  # the fetcher rides out an outage
            self.catch_up()

    def catch_up(self) -> None:
        """Ticks if our thread has not done so lately, as in a process that runs only for moments."""
        if abs(time.time() - self._ticked_at) > self._lease / 2:
            self._tick()

    def note_clock(self, jobs: Sequence[ClaimedJob]) -> None:
        """Tells claimed jobs the time on the store's clock, which decides when they expire."""
        now, before = time.monotonic(), units.now()
        has_stepped = abs(before - now - self._own_epoch) > 0.1  # or the machine was suspended
        if jobs and (has_stepped or now > self._compared_at + _SKEW_SECONDS):
            self._compared_at, self._own_epoch = now, before - now
            with suppress(OperationalError):
                self._origin = self._store.now() - time.monotonic()
        for job in jobs:
            job.clock_origin = self._origin

    def hurry(self) -> None:
        self._periodic.hurry()

    def _on_hints(self, hints: Hints) -> None:
        if hints.notices:
            self.hurry()

    def close(self, is_store_up: bool) -> None:
        self._periodic.close()
        if is_store_up:
            with suppress(OperationalError):  # the entry expires by itself
                worker_registry.withdraw(self._store, self._describe())
                self._history.finish()

    def _tick(self) -> bool:
        is_more = self._store.tick(self._lease, time.monotonic() < self._outage_at + self._lease)
        self._ticked_at = time.time()  # unlike the monotonic clock, this counts a suspended machine's time
        return is_more

    def _run(self) -> float:
        try:
            return self._maintain()
        except OperationalError:
            self._outage_at = time.monotonic()
            raise

    def _maintain(self) -> float:
        worker = self._describe()
        if time.monotonic() >= self._announce_at or worker.queues != self._announced_queues:
            worker_registry.announce(self._store, worker, ttl=self._lease)
            self._announce_at, self._announced_queues = time.monotonic() + self._lease / 4, worker.queues
            stop_unwanted_events(self._store)
            self._rescuer.look()
        is_more = self._tick() | self._rescuer.work()
        self._history.record()
        return _BACKLOG_PAUSE_SECONDS if is_more else self._interval


def describe_this_process(name: str, queues: Sequence[str], concurrency: int) -> WorkerInfo:
    return WorkerInfo(
        name=name,
        host=socket.gethostname(),
        pid=os.getpid(),
        queues=list(queues),
        concurrency=concurrency,
        started_at=time.time(),
    )


def describer(worker: WorkerInfo, fetcher: Fetcher) -> Callable[[], WorkerInfo]:
    return lambda: replace(worker, active=len(fetcher.renewer.held), processed=fetcher.settled_count)
