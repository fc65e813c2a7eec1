"""Keeping PostgreSQL fit for a queue: sweeping dead rows, and naming what is in the way."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing

from chervil.exceptions import ChervilError
from chervil.store.protocol import Risk
from chervil.store.sql.postgres.connection import Fault, Wire
from chervil.store.sql.postgres.session import PostgresSession
from chervil.store.sql.session import Mode

logger = logging.getLogger(__name__)

OLD_TRANSACTION_SECONDS = 60.0
SWEEP_AFTER_JOBS = 20_000
_REST_PER_SECOND_SWEPT = 10
_SWEEP_TIMEOUT = 600.0

_OLD_TRANSACTIONS = """
    SELECT pid, application_name, :now - date_part('epoch', xact_start) FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
        AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL) AND query NOT ILIKE 'vacuum%'
        AND date_part('epoch', xact_start) < :now - :age
    ORDER BY xact_start LIMIT 3"""
_IF_OFF = {
    "fsync": "a power cut can lose or corrupt jobs",
    "synchronous_commit": "a crash of the server can lose jobs that it has accepted",
    "autovacuum": "dead rows pile up and slow every call",
}
_DEAD_ROWS = "SELECT pg_stat_get_dead_tuples('{jobs}'::regclass)"


def risks(session: PostgresSession) -> list[Risk]:
    found = [
        Risk(f"PostgreSQL has {setting} = off, so {harm}. Turn it on.")
        for setting, harm in _IF_OFF.items()
        if session.read("SELECT current_setting(:setting)", setting=setting) == [("off",)]
    ]
    return found + [
        Risk(
            f"The transaction of PostgreSQL process {pid} ({application or 'unnamed'}) has been open for "
            f"{age:.0f} s. Until it ends, dead rows cannot be removed and claims slow down. "
            f"End it, or run: SELECT pg_terminate_backend({pid})"
        )
        for pid, application, age in session.read(_OLD_TRANSACTIONS, age=OLD_TRANSACTION_SECONDS)
    ]


class Sweeper:
    """Vacuums the jobs in a thread, as soon as enough have passed.

    Each claimed job leaves a dead index entry at the head of its queue, which later claims step over.
    Autovacuum looks once a minute, and by then a busy queue has millions.
    """

    def __init__(self, prefix: str, connect: Callable[[float], Wire]) -> None:
        self._prefix, self._connect = prefix, connect
        self._claimed = 0
        self._thread: threading.Thread | None = None
        self._rests_until = 0.0

    def note_claimed(self, count: int) -> None:
        self._claimed += count
        if self._claimed < SWEEP_AFTER_JOBS or time.monotonic() < self._rests_until:
            return
        if self._thread is None or not self._thread.is_alive():
            self._claimed = 0
            self._thread = threading.Thread(target=self._sweep, name="chervil-vacuum", daemon=True)
            self._thread.start()

    def _sweep(self) -> None:
        started = time.monotonic()
        deadline = started + _SWEEP_TIMEOUT
        try:
            with closing(self._connect(deadline)) as connection:
                session = PostgresSession(connection, self._prefix, Mode.SINGLE, lambda: deadline)
                # Another worker may just have swept.
                if session.read(_DEAD_ROWS)[0][0] >= SWEEP_AFTER_JOBS:
                    vacuum = f"VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON, PARALLEL 0) {self._prefix}_jobs"
                    connection.exchange([(vacuum.encode(), ())], deadline)
        except (Fault, ChervilError) as error:
            logger.warning("Could not vacuum %s_jobs, and left it to autovacuum: %s", self._prefix, error)
        now = time.monotonic()
        self._rests_until = now + (now - started) * _REST_PER_SECOND_SWEPT
