"""Calls on SQLite. A process's threads share one connection, which is never carried across a fork."""

from __future__ import annotations

import os
import random
import shutil
import sqlite3
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from chervil.exceptions import ChervilError
from chervil.store.protocol import Listener, Risk, StoreOptions, Topic
from chervil.store.records import MAX_KEPT_PAYLOAD, NewJob, Outcome
from chervil.store.sql import adding, schema
from chervil.store.sql.session import Declined, Mode, Places, Result
from chervil.store.sql.sqlite import faults, fifo, forks, plain
from chervil.store.sql.sqlite.connection import MEMORY, Connection
from chervil.store.sql.sqlite.session import Announcement, SqliteSession

_WORDS = {
    "SERIAL": "INTEGER PRIMARY KEY",
    "KEY": "UNIQUE",
    "TEXT": "TEXT",
    "BYTES": "BLOB",
    "THEN_SEQ": "",  # every index ends with the row's number anyway
    "WATCHED": "true",  # a hint costs less than the commit that would mark a job
    "BUSY": "",
    "NARROW": "WITHOUT ROWID",
}
_EXISTS = "SELECT 1 FROM sqlite_master WHERE name = '{status}'"
# SQLite's own busy handler sleeps for 1 ms at least, which is longer than most of our transactions.
_FIRST_PAUSE, _LONGEST_PAUSE = 50e-6, 0.004


class SqliteDatabase:
    def __init__(self, path: str, prefix: str, options: StoreOptions) -> None:
        self.path, self.prefix, self._options = path, prefix, options
        self.location = f"sqlite:///{path}" + ("" if prefix == "chervil" else f"?prefix={prefix}")
        self.clock: Callable[[], float] = time.time
        self.next_place = Places().next
        self.lock = threading.Lock()
        self._connection: Connection | None = None
        self._has_listened = False
        forks.disconnect_before_each(self)

    def run(self, mode: Mode, call: Callable[[SqliteSession], Result], timeout: float = 0.0) -> Result:
        deadline, pause = time.monotonic() + (timeout or self._options.timeout), _FIRST_PAUSE
        while True:
            try:
                with self.lock:
                    result, announcements = self._try(self._connection or self._connect(), mode, call)
            except sqlite3.IntegrityError as error:
                if mode is Mode.GENERAL:
                    raise self.explain(error) from error
                raise Declined from error
            except sqlite3.Error as error:
                if not faults.is_contention(error) or time.monotonic() >= deadline:
                    raise self.explain(error) from error
                time.sleep(pause * random.uniform(0.5, 1.0))
                pause = min(pause * 1.25, _LONGEST_PAUSE)
            else:
                if announcements:
                    self.publish(announcements)
                return result

    def _try(
        self, connection: Connection, mode: Mode, call: Callable[[SqliteSession], Result]
    ) -> tuple[Result, list[Announcement]]:
        cursor = connection.cursor
        if mode is Mode.READ:
            return call(SqliteSession(cursor, self.prefix, self.clock())), []
        try:
            connection.take_turn()
            if mode is not Mode.SINGLE:
                cursor.execute("BEGIN IMMEDIATE")
            session = SqliteSession(cursor, self.prefix, self.clock())
            result = call(session)
            if mode is not Mode.SINGLE:
                cursor.execute("COMMIT")
        except BaseException:
            cursor.connection.rollback()
            raise
        finally:
            connection.end_turn()
        return result, session.announcements

    def _connect(self) -> Connection:
        create = self._options.create or self.path == MEMORY
        if not create and not os.path.exists(self.path):
            raise schema.not_set_up(self.location)
        connection = Connection(self.path, create)
        try:
            is_current = self._try(connection, Mode.READ, self.format_of)[0] == len(schema.MIGRATIONS)
            if not is_current and not create:
                raise schema.not_set_up(self.location)
            connection.configure(may_change_file=create)
            if not is_current:
                self._try(connection, Mode.GENERAL, self.set_up)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def format_of(self, session: SqliteSession) -> int:
        return schema.stored_format(session, _EXISTS, self.location)

    def set_up(self, session: SqliteSession) -> None:
        schema.migrate(session, self.format_of(session), _WORDS)

    def explain(self, error: sqlite3.Error) -> ChervilError:
        return faults.explain(error, self.path, self.prefix, self._options.timeout)

    def add_plain(self, jobs: Sequence[NewJob], stamp: int) -> bool:
        try:
            if not adding.are_plain(jobs):
                if not all(map(plain.needs_at_most_a_key, jobs)):
                    return False
                self.run(Mode.PLAIN, lambda it: plain.add_with_keys(it, jobs, stamp, self.next_place(it.now)))
            elif len(jobs) == 1 and len(jobs[0].payload) <= MAX_KEPT_PAYLOAD:
                self.run(Mode.SINGLE, lambda it: plain.add_alone(it, jobs[0], stamp, self.next_place(it.now)))
            else:
                self.run(Mode.PLAIN, lambda it: plain.add(it, jobs, stamp, self.next_place(it.now)))
        except Declined:
            return False
        return True

    def complete_plain(self, outcomes: Sequence[Outcome]) -> list[str]:
        try:
            return self.run(Mode.PLAIN, lambda session: plain.complete(session, outcomes))
        except Declined:
            return self.run(Mode.PLAIN, lambda session: plain.complete_some(session, outcomes))

    @cached_property
    def _hints_folder(self) -> str:
        if self.path != MEMORY:
            return f"{os.path.realpath(self.path)}-hints"
        folder = tempfile.mkdtemp(prefix="chervil-")
        weakref.finalize(self, _remove_own_folder, folder, os.getpid())
        return folder

    def publish(self, announcements: Iterable[Announcement]) -> None:
        if self.path != MEMORY or self._has_listened:
            for topic, queues, jobs, notices in announcements:
                fifo.send(f"{self._hints_folder}/{self.prefix}-{topic}", queues, jobs, notices)

    def listen(self, topic: Topic) -> Listener:
        folder = self.run(Mode.READ, lambda _: self._hints_folder)
        self._has_listened = True
        mode = 0o600 if self.path == MEMORY else os.stat(self.path).st_mode
        return fifo.FifoListener(f"{folder}/{self.prefix}-{topic}", mode)

    def check(self) -> list[Risk]:
        ((journal,),) = self.run(Mode.READ, lambda session: session.read("PRAGMA journal_mode"))
        if journal == "wal" or self.path == MEMORY:
            return []
        return [Risk(f"{self.path} is not in WAL mode, so readers stall writers. Move it to a local disk.")]

    def close(self) -> None:
        with self.lock:
            self.disconnect()

    def disconnect(self) -> None:
        """Needs `lock`. A database in memory stays open, since its connection is all there is of it."""
        if self._connection is not None and self.path != MEMORY:
            self._connection.close()
            self._connection = None


def _remove_own_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
