"""Closing connections before a fork.

A child that inherits an open connection believes that it holds its parent's file locks, and then even a
new connection of its own can corrupt the file.
"""

from __future__ import annotations

import os
import threading
import weakref
from typing import Protocol


class Connected(Protocol):
    lock: threading.RLock

    def disconnect(self) -> None: ...


_registry: weakref.WeakSet[Connected] = weakref.WeakSet()
_registry_lock = threading.RLock()  # a signal handler may open a store
_paused: list[Connected] = []


def disconnect_before_each(database: Connected) -> None:
    with _registry_lock:
        _registry.add(database)


def _before_fork() -> None:
    _registry_lock.acquire()
    for database in list(_registry):
        database.lock.acquire()
        _paused.append(database)
        database.disconnect()


def _after_fork() -> None:
    while _paused:
        _paused.pop().lock.release()
    _registry_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
