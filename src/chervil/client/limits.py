"""Changes one of a queue's settings in the store, leaving the others as they are."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from chervil.store.calls import new_token
from chervil.store.protocol import Store
from chervil.store.records import Limits, Scope, Swap

_LOCKS, _READERS = "queue-locks", "event-readers"
_LOCK_SECONDS = 10.0  # in case its holder dies
_LOCK_POLL_SECONDS = 0.005


def queue_limits(store: Store, queue: str) -> Limits:
    return store.limits("queue", queue).get(Scope("queue", queue), Limits())


def amend_queue(store: Store, queue: str, **changes: Any) -> None:
    with _locked(store, queue):
        _amend(store, queue, **changes)


def want_events(store: Store, queue: str, seconds: float) -> None:
    """Has the queue keep its log of events for at least this much longer."""
    with _locked(store, queue):
        store.add([], [Swap(_READERS, queue, b"wanted", ttl=seconds)])
        _amend(store, queue, events=True)


def stop_unwanted_events(store: Store) -> None:
    for scope, limits in store.limits("queue").items():
        if limits.events and not store.entries(_READERS, [scope.name]):
            with _locked(store, scope.name):
                _amend(store, scope.name, events=bool(store.entries(_READERS, [scope.name])))


def _amend(store: Store, queue: str, **changes: Any) -> None:
    old = queue_limits(store, queue)
    if (new := replace(old, **changes)) != old:
        store.set_limits(Scope("queue", queue), None if new == Limits() else new)


@contextmanager
def _locked(store: Store, queue: str) -> Iterator[None]:
    """A store replaces limits whole, so without this a change of rate could undo a pause."""
    mine = str(new_token()).encode()
    while store.add([], [Swap(_LOCKS, queue, mine, checked=True, ttl=_LOCK_SECONDS)]) is None:
        time.sleep(_LOCK_POLL_SECONDS)
    try:
        yield
    finally:
        store.add([], [Swap(_LOCKS, queue, None, checked=True, expected=mine)])
