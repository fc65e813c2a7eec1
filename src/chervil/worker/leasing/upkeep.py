"""The chores that every worker does for its store. There is no leader."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from chervil.client import roster
from chervil.client.limits import stop_unwanted_events
from chervil.client.roster import WorkerInfo
from chervil.client.staging import Rescuer
from chervil.common.threads import Repeater
from chervil.exceptions import OperationalError
from chervil.store.protocol import Store
from chervil.store.records import Hints
from chervil.telemetry.meter import Meter
from chervil.telemetry.timeline import Recorder
from chervil.worker.leasing.feed import Feed

_BREATH_SECONDS = 0.002  # between calls that work off a backlog, so that others get their turn


class Upkeep:
    def __init__(self, store: Store, lease: float, describe: Callable[[], WorkerInfo], meter: Meter) -> None:
        self._store = store
        self._lease = lease
        self._describe = describe
        self._announce_at = 0.0
        self._announced_queues: list[str] = []
        self._rescuer = Rescuer(store)
        self._history = Recorder(store, meter)
        # Well under half a lease: after that much silence, a store suspects that it was away itself.
        self._interval = min(1.0, lease / 5)
        self._repeater = Repeater("upkeep", self._do_chores, self._interval)

    def hurry(self) -> None:
        self._repeater.hurry()

    def hear(self, hints: Hints) -> None:
        if hints.notices:
            self.hurry()

    def close(self, is_store_up: bool) -> None:
        self._repeater.close()
        if is_store_up:
            with suppress(OperationalError):  # the entry expires by itself
                roster.withdraw(self._store, self._describe())
                self._history.finish()

    def _do_chores(self) -> float:
        worker = self._describe()
        if time.monotonic() >= self._announce_at or worker.queues != self._announced_queues:
            roster.announce(self._store, worker, ttl=self._lease)
            self._announce_at, self._announced_queues = time.monotonic() + self._lease / 4, worker.queues
            stop_unwanted_events(self._store)
            self._rescuer.look()
        is_more = self._store.tick(self._lease) | self._rescuer.work()
        self._history.record()
        return _BREATH_SECONDS if is_more else self._interval


def describe_this_process(name: str, queues: Sequence[str], concurrency: int) -> WorkerInfo:
    return WorkerInfo(
        name=name,
        host=socket.gethostname(),
        pid=os.getpid(),
        queues=list(queues),
        concurrency=concurrency,
        started_at=time.time(),
    )


def describer(worker: WorkerInfo, feed: Feed) -> Callable[[], WorkerInfo]:
    return lambda: replace(worker, active=len(feed.keeper.held), processed=feed.settled_count)
