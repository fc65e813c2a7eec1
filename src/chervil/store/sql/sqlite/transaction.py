"""Adding jobs within a caller's transaction. That holds the write lock, so the whole add runs in it."""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any

from chervil.exceptions import ChervilError
from chervil.store.sql.session import Mode, Result, other_database, sqlalchemy_connection, unfit
from chervil.store.sql.sqlite.connection import MEMORY, code_of
from chervil.store.sql.sqlite.database import SqliteDatabase
from chervil.store.sql.sqlite.session import Announcement, SqliteSession

_PATIENCE = 3_600.0


def run_within(
    database: SqliteDatabase, connection: Any, call: Callable[[SqliteSession], Result]
) -> tuple[Result, list[Announcement]]:
    driver = connection
    if (alchemy := sqlalchemy_connection(connection, "sqlite", database.location)) is not None:
        connection, driver = alchemy.connection, alchemy.connection.driver_connection
    elif not isinstance(connection, sqlite3.Connection):
        raise unfit(connection, database.location, "a sqlite3 connection")
    try:
        with closing(connection.cursor()) as cursor:
            if isinstance(cursor, sqlite3.Cursor):
                cursor.row_factory = None
            session = SqliteSession(cursor, database.prefix, 0.0)
            path = session.read("PRAGMA database_list")[0][2]
            if database.path == MEMORY or os.path.realpath(path) != os.path.realpath(database.path):
                raise other_database(database.location)
            # sqlite3 would open this transaction itself before an INSERT, but not before a SAVEPOINT.
            is_autocommit = driver.isolation_level is None or getattr(driver, "autocommit", None) is True
            if not driver.in_transaction and not is_autocommit:
                session.write("BEGIN IMMEDIATE")
            return _all_or_nothing(database, session, call), session.announcements
    except sqlite3.Error as error:
        raise database.explain(error) from error


def _all_or_nothing(
    database: SqliteDatabase, session: SqliteSession, call: Callable[[SqliteSession], Result]
) -> Result:
    session.write("SAVEPOINT chervil")
    try:
        try:
            # A transaction that starts with a write waits for the lock; one that read first cannot.
            session.write("DELETE FROM {status} WHERE false")
        except sqlite3.OperationalError as error:
            if code_of(error) != sqlite3.SQLITE_ERROR:  # which a missing table gives
                raise
        database.set_up(session)
        session.now = database.clock()
        result = call(session)
    except BaseException:
        with suppress(sqlite3.Error):  # some errors have rolled everything back already
            session.write("ROLLBACK TO chervil")
            session.write("RELEASE chervil")
        raise
    session.write("RELEASE chervil")
    return result


class CommitWatcher:
    """Sends hints once the caller's transaction is over, which it learns by getting the write lock."""

    def __init__(self, database: SqliteDatabase) -> None:
        self._database = database
        self._pending: list[Announcement] = []
        self._thread: threading.Thread | None = None

    def announce_later(self, announcements: Iterable[Announcement]) -> None:
        with self._database.lock:
            self._pending += announcements
            if self._pending and not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._wait, name="chervil-hints", daemon=True)
                self._thread.start()

    def _wait(self) -> None:
        with suppress(ChervilError):
            self._database.run(Mode.PLAIN, self._hand_over, timeout=_PATIENCE)

    def _hand_over(self, session: SqliteSession) -> None:
        session.announcements, self._pending, self._thread = self._pending, [], None
