"""The workers that are alive, as each announces itself in the store's shared map."""

from __future__ import annotations

import os

import msgspec

from chervil.store.protocol import Store
from chervil.store.records import Swap

_SPACE = "workers"
_HISTORY, _SERVED, _GENERATION, _JOINED = "history", "served", "generation", "joined"
_TIGHTENED = "limits-tightened"


class WorkerInfo(msgspec.Struct, kw_only=True):
    name: str
    host: str
    pid: int
    queues: list[str]
    concurrency: int
    started_at: float
    active: int = 0
    processed: int = 0
    obeys: bool = False  # whether it takes commands
    hears_broker: bool = False  # whether it takes those of a broker too

    @property
    def key(self) -> str:
        # Names need not be unique: a restarted worker may overlap with its predecessor.
        return f"{self.name} {self.host} {self.pid}"


def announce(store: Store, worker: WorkerInfo, ttl: float) -> None:
    store.add([], [Swap(_SPACE, worker.key, msgspec.json.encode(worker), ttl=ttl)])


def note_served(store: Store) -> None:
    store.add([], [Swap(_HISTORY, _SERVED, b"yes")])


def was_ever_served(store: Store) -> bool:
    return bool(store.entries(_HISTORY, [_SERVED]))


def generation(store: Store) -> bytes:
    """A random value, which is new once the store has lost its data."""
    while not (found := store.entries(_HISTORY, [_GENERATION])):
        store.add([], [Swap(_HISTORY, _GENERATION, os.urandom(8), checked=True)])
    return found[_GENERATION]


def joining(store: Store) -> Swap:
    """A swap that fails if another worker commits such a swap first."""
    seen = store.entries(_HISTORY, [_JOINED]).get(_JOINED)
    return Swap(_HISTORY, _JOINED, os.urandom(8), checked=True, expected=seen)


def note_tightening(store: Store) -> None:
    """Tells other workers that a task's limits are about to become stricter."""
    store.add([], [Swap(_HISTORY, _TIGHTENED, os.urandom(8))])


def last_tightening(store: Store) -> bytes | None:
    """A random value, which is new after each `note_tightening`."""
    return store.entries(_HISTORY, [_TIGHTENED]).get(_TIGHTENED)


def withdraw(store: Store, worker: WorkerInfo) -> None:
    store.add([], [Swap(_SPACE, worker.key, None)])


def live_workers(store: Store) -> list[WorkerInfo]:
    return [msgspec.json.decode(entry, type=WorkerInfo) for _, entry in sorted(store.entries(_SPACE).items())]
