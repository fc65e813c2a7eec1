"""The chores that every worker does for its store. There is no leader."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from chervil.client import roster
from chervil.client.roster import WorkerInfo
from chervil.exceptions import OperationalError
from chervil.store.protocol import Store
from chervil.store.records import Limits, Scope
from chervil.threads import Repeater

_BREATH_SECONDS = 0.002  # between calls that work off a backlog, so that others get their turn


class Upkeep:
    def __init__(self, store: Store, lease: float, describe: Callable[[], WorkerInfo]) -> None:
        self._store = store
        self._lease = lease
        self._describe = describe
        self._announce_at = 0.0
        # Well under half a lease: after that much silence, a store suspects that it was away itself.
        self._interval = min(1.0, lease / 5)
        self._repeater = Repeater("upkeep", self._do_chores, self._interval)

    def close(self, is_store_up: bool) -> None:
        self._repeater.close()
        if is_store_up:
            with suppress(OperationalError):  # the entry expires by itself
                roster.withdraw(self._store, self._describe())

    def _do_chores(self) -> float:
        if time.monotonic() >= self._announce_at:
            roster.announce(self._store, self._describe(), ttl=self._lease)
            self._announce_at = time.monotonic() + self._lease / 4
        return _BREATH_SECONDS if self._store.tick(self._lease) else self._interval


def publish_task_limits(store: Store, limits: Mapping[str, Limits | None]) -> None:
    """Limits hold across the fleet, so they live in the store. The worker that started last has the say."""
    stored = store.limits("task")
    for name, wanted in limits.items():
        if stored.get(scope := Scope("task", name)) != wanted:
            store.set_limits(scope, wanted)
