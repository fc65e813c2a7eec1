"""The store in a SQLite file."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import parse_qsl, unquote

from chervil.exceptions import ImproperlyConfigured, StoreFull
from chervil.store.calls import new_token
from chervil.store.protocol import StoreOptions
from chervil.store.records import Cancel, Change, Delete, NewJob, SavedJob, Swap
from chervil.store.sql import inserts
from chervil.store.sql.session import prefix_from
from chervil.store.sql.sqlite import transaction
from chervil.store.sql.sqlite.connection import MEMORY, require_version
from chervil.store.sql.sqlite.database import SqliteDatabase
from chervil.store.sql.store import SqlStore
from chervil.store.sql.unit_of_work import UnitOfWork

_ROW_BYTES = 300


class SqliteStore(SqlStore[SqliteDatabase]):
    def __init__(self, database: SqliteDatabase) -> None:
        super().__init__(database)
        self._commit_watcher = transaction.CommitWatcher(database)

    @property
    def clock(self) -> Callable[[], float]:
        """Gives Unix seconds. Replace it to move time in a test."""
        return self._database.clock

    @clock.setter
    def clock(self, clock: Callable[[], float]) -> None:
        self._database.clock = clock

    def add(
        self, jobs: Sequence[NewJob], swaps: Sequence[Swap] = (), connection: object = None
    ) -> dict[int, str] | None:
        database = self._database
        if not jobs or connection is not None or (reserve := database.reserve) is None:
            return super().add(jobs, swaps, connection)
        size = len(jobs[0].payload) if len(jobs) == 1 else sum([len(job.payload) for job in jobs])
        size += _ROW_BYTES * len(jobs)
        intent = database.intent
        before, intent.kind = intent.kind, "add"
        try:
            reserve.allowance -= size
            if reserve.allowance < 0 or time.monotonic() >= reserve.check_at:
                database.require_room(size)
            return SqlStore.add(self, jobs, swaps)
        finally:
            intent.kind = before

    def tick(self, lease: float, saw_outage: bool = False) -> bool:
        with suppress(StoreFull):  # this refills the reserve, which an add with `connection` cannot do
            self._database.require_room(0)
        return super().tick(lease, saw_outage)

    def restore(self, jobs: Sequence[SavedJob]) -> list[str]:
        sizes = (len(it.record.payload or b"") + len(it.record.result or b"") + _ROW_BYTES for it in jobs)
        self._database.require_room(sum(sizes))
        return super().restore(jobs)

    def change(self, ids: Sequence[str], change: Change) -> list[str]:
        intent = self._database.intent
        before, intent.kind = intent.kind, "remove" if isinstance(change, Cancel | Delete) else None
        try:
            return super().change(ids, change)
        finally:
            intent.kind = before

    def _add_on(
        self, connection: object, jobs: Sequence[NewJob], swaps: Sequence[Swap]
    ) -> dict[int, str] | None:
        def add(work: UnitOfWork) -> dict[int, str] | None:
            return inserts.add(work, jobs, swaps, new_token())

        refused, announcements = transaction.run_within(
            self._database, connection, lambda session: self._apply(session, add, inserts.ids_around(jobs))
        )
        self._commit_watcher.announce_later(announcements)
        return refused


def open_url(url: str, options: StoreOptions) -> SqliteStore:
    require_version()
    address, _, query = url.partition("://")[2].partition("?")
    if not address.startswith("/") or address == "/":
        raise ImproperlyConfigured(
            "A SQLite URL needs a path after three slashes: sqlite:///relative.db, "
            "sqlite:////absolute/path.db or sqlite:///:memory:."
        )
    parameters = dict(parse_qsl(query, keep_blank_values=True))
    if unknown := sorted(parameters.keys() - {"prefix"}):
        raise ImproperlyConfigured(
            f"The SQLite URL has the unknown parameter {unknown[0]!r}. The only one is prefix."
        )
    path = unquote(address[1:])
    path = path if path == MEMORY else os.path.abspath(path)
    return SqliteStore(SqliteDatabase(path, prefix_from(parameters), options))
