"""A process's connections to one database."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable

from chervil.store.sql.postgres.wire import Fault, Wire


class Pool:
    def __init__(self, size: int, connect: Callable[[float], Wire]) -> None:
        self._size, self._connect = size, connect
        self._start_afresh()
        _pools.add(self)

    def _start_afresh(self) -> None:
        # In a forked child, psycopg drops the parent's connections without a word to the server.
        self._idle: list[Wire] = []
        self._lent = 0
        self._lock = threading.RLock()  # a signal handler may send a job
        self._returned = threading.Condition(self._lock)

    @property
    def has_idle(self) -> bool:
        return bool(self._idle)

    def take(self, deadline: float) -> Wire:
        with self._lock:
            while self._lent >= self._size:
                if not self._returned.wait(deadline - time.monotonic()):
                    raise Fault(f"all {self._size} connections of this process are busy")
            self._lent += 1
            if self._idle:
                return self._idle.pop()
        try:
            return self._connect(deadline)
        except BaseException:
            self.give_back(None)
            raise

    def take_idle(self) -> Wire | None:
        with self._lock:
            if not self._idle or self._lent >= self._size:
                return None
            self._lent += 1
            return self._idle.pop()

    def give_back(self, connection: Wire | None) -> None:
        """None stands for one that has been closed."""
        with self._lock:
            self._lent -= 1
            if connection is not None:
                self._idle.append(connection)
            self._returned.notify()

    def close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _forget_inherited() -> None:
    for pool in _pools:
        pool._start_afresh()


os.register_at_fork(after_in_child=_forget_inherited)
