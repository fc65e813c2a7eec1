"""Hints over LISTEN."""

from __future__ import annotations

import time

import psycopg

from chervil.exceptions import StoreUnavailable
from chervil.store.records import Hints
from chervil.store.sql import hints
from chervil.store.sql.postgres.wire import Fault, Wire

_PING_EVERY = 2.0


class PostgresListener:
    def __init__(self, connection: Wire, location: str, timeout: float) -> None:
        self._connection, self._location, self._timeout = connection, location, timeout
        self._socket = connection.libpq.socket
        self._pinged_at = time.monotonic()
        self._awaits_answer = False

    def fileno(self) -> int:
        return self._socket

    def read(self) -> Hints:
        libpq = self._connection.libpq
        try:
            libpq.consume_input()
            self._keep_alive()
        except (Fault, psycopg.OperationalError) as error:
            raise StoreUnavailable(f"Stopped hearing from {self._location}: {error}") from error
        return hints.unpack(notification.extra for notification in iter(libpq.notifies, None))

    def _keep_alive(self) -> None:
        waited = time.monotonic() - self._pinged_at
        if self._awaits_answer:
            self._awaits_answer = not self._connection.collect([])
            if self._awaits_answer and waited > self._timeout:
                raise Fault("the connection has gone silent")
        elif waited > min(_PING_EVERY, self._timeout):
            self._connection.send([(b"SELECT", ())])
            self._pinged_at, self._awaits_answer = time.monotonic(), True

    def close(self) -> None:
        self._connection.close()
