"""Calls on SQLite. A process's threads share one connection, which is never carried across a fork."""

from __future__ import annotations

import gc
import logging
import os
import random
import shutil
import sqlite3
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Literal

from chervil.exceptions import ChervilError, StoreError
from chervil.store.protocol import Listener, Risk, StoreOptions, Topic
from chervil.store.records import MAX_KEPT_PAYLOAD, NewJob, Outcome
from chervil.store.sql import inserts, schema
from chervil.store.sql.session import Declined, Mode, Result
from chervil.store.sql.sqlite import fastpath, files
from chervil.store.sql.sqlite.connection import (
    MEMORY,
    Announcement,
    Connection,
    SqliteSession,
    disconnect_before_fork,
    explain,
    full,
    is_contention,
    may_be_full,
)
from chervil.store.sql.sqlite.files import Reserve

log = logging.getLogger("chervil")

_WORDS = {
    "SERIAL": "INTEGER PRIMARY KEY",
    "KEY": "UNIQUE",
    "TEXT": "TEXT",
    "BYTES": "BLOB",
    "THEN_SEQ": "",  # every index ends with the row's number anyway
    "WATCHED": "true",  # a notification costs less than the commit that would mark a job
    "BUSY": "",
    "NARROW": "WITHOUT ROWID",
}
_EXISTS = "SELECT 1 FROM sqlite_master WHERE name = '{status}'"
# SQLite's own busy handler sleeps for 1 ms at least, which is longer than most of our transactions.
_FIRST_PAUSE, _LONGEST_PAUSE = 50e-6, 0.004
# The lock has no queue and goes to whoever tries next, so among busy writers a renewal must try more often.
_LONGEST_RENEWAL_PAUSE = 0.0005
_TURN_PATIENCE = 0.25  # after which the write waits for itself, and reports what is wrong
_READ, _SINGLE = Mode.READ, Mode.SINGLE  # an enum's members are slow to look up


class Intent(threading.local):
    """What this thread's call is for, which decides how much of the reserve it may use."""

    kind: Literal["add", "remove"] | None = None


class _Interrupted(Exception):
    """A signal handler's call has rolled this one back."""


class SqliteDatabase:
    def __init__(self, path: str, prefix: str, options: StoreOptions) -> None:
        self.path, self.prefix, self._options = path, prefix, options
        self.location = f"sqlite:///{path}" + ("" if prefix == "chervil" else f"?prefix={prefix}")
        self.clock: Callable[[], float] = time.time
        self.lock = threading.RLock()
        self.intent = Intent()
        self.reserve = None if path == MEMORY else Reserve(os.path.realpath(path))
        self._in_use: Connection | None = None  # by the call that holds the lock
        self._connection: Connection | None = None
        self._has_listened = False
        disconnect_before_fork(self)

    def run(self, mode: Mode, call: Callable[[SqliteSession], Result], timeout: float = 0.0) -> Result:
        deadline, pause = time.monotonic() + (timeout or self._options.timeout), _FIRST_PAUSE
        has_checkpointed = False
        while True:
            try:
                with self.lock:
                    result, announcements = self._try(self._idle_connection(), mode, call)
            except _Interrupted:
                return self._run_in_thread(mode, call, timeout)
            except sqlite3.IntegrityError as error:
                if mode is Mode.GENERAL:
                    raise self.explain(error) from error
                raise Declined from error
            except sqlite3.Error as error:
                if may_be_full(error) and self._make_room(has_checkpointed):
                    has_checkpointed = True
                elif not is_contention(error) or time.monotonic() >= deadline:
                    raise self.explain(error) from error
                pause = _back_off(pause, _LONGEST_RENEWAL_PAUSE if mode is Mode.RENEWAL else _LONGEST_PAUSE)
            else:
                if announcements:
                    self.publish(announcements)
                return result

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Holds the writers' lock until this process's next write has ended, or the block has."""
        give_up_at, pause = time.monotonic() + _TURN_PATIENCE, _FIRST_PAUSE
        while not self._between_calls(Connection.take_turn) and time.monotonic() < give_up_at:
            pause = _back_off(pause)
        try:
            yield
        finally:
            self._between_calls(Connection.end_turn)

    def _between_calls(self, step: Callable[[Connection], None]) -> bool:
        """False if the step failed. It is skipped with no connection, and within an interrupted call."""
        try:
            with self.lock:
                if self._connection is not None and self._in_use is None:
                    step(self._connection)
        except (sqlite3.Error, OSError):
            return False
        return True

    def run_general(
        self, call: Callable[[SqliteSession], Result], values: object, once: bool, is_shared: bool
    ) -> Result:
        return self.run(Mode.GENERAL, call)  # with no server, no value travels and no reply is lost

    def _run_in_thread(self, mode: Mode, call: Callable[[SqliteSession], Result], timeout: float) -> Result:
        """Reruns an interrupted call off the main thread, so that frequent signals cannot starve it."""
        from concurrent.futures import Future

        outcome: Future[Result] = Future()
        kind = self.intent.kind

        def run() -> None:
            self.intent.kind = kind
            try:
                outcome.set_result(self.run(mode, call, timeout))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="chervil-sqlite").start()
        return outcome.result()

    def _idle_connection(self) -> Connection:
        """Returns an idle connection to the file that is now at the path. The caller holds `lock`."""
        if self._in_use is not None:
            # This is a signal handler, and the call that it has interrupted cannot end before it does.
            try:
                self._in_use.interrupt()
            except sqlite3.ProgrammingError as error:
                raise StoreError(f"A call to {self.path} was made from within one of SQLite's.") from error
            self._in_use = None
        connection = self._connection
        if connection is None:
            return self._connect()
        if (lost := connection.lost_file()) is None:
            return connection
        connection.retire()
        self.disconnect()
        log.error("%s was deleted or replaced, and its jobs may be lost. Using the file now there", lost)
        vars(self).pop("_fifo_folder", None)
        self.reserve = Reserve(os.path.realpath(self.path))
        return self._connect()

    def _try(
        self, connection: Connection, mode: Mode, call: Callable[[SqliteSession], Result]
    ) -> tuple[Result, list[Announcement]]:
        # A collection can start within a statement, where a `__del__` that enqueues could not interrupt it.
        was_collecting, cursor = gc.isenabled(), connection.cursor
        try:
            gc.disable()
            self._in_use = connection
            if mode is _READ:
                return call(SqliteSession(cursor, self.prefix, self.clock())), []
            try:
                connection.take_turn()
                if mode is not _SINGLE:
                    cursor.execute("BEGIN IMMEDIATE")
                session = SqliteSession(cursor, self.prefix, self.clock())
                result = call(session)
                if mode is not _SINGLE:
                    cursor.execute("COMMIT")
            except BaseException:
                cursor.connection.rollback()
                raise
            finally:
                connection.end_turn()
            return result, session.announcements
        except sqlite3.ProgrammingError:
            if self._in_use is None:
                raise _Interrupted from None
            raise
        finally:
            self._in_use = None
            if was_collecting:
                gc.enable()

    def require_room(self, incoming: int) -> None:
        """Refuses new jobs that would leave workers no room to drain the store."""
        if self.reserve is not None:
            if self._connection is None:
                self.run(Mode.READ, lambda _: None)  # makes the file
            with suppress(OSError):  # the file is gone, which the add itself deals with
                if not self.reserve.has_room(incoming, self._reusable_bytes):
                    raise full(self.path)

    def _reusable_bytes(self) -> int:
        sql = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        return int(self.run(Mode.READ, lambda session: session.read(sql))[0][0])

    def _make_room(self, has_checkpointed: bool) -> bool:
        """After a write to a full disk, says whether another try may work."""
        if self.reserve is None:
            return False
        kind = self.intent.kind
        if has_checkpointed and (kind == "add" or not self.reserve.release(is_for_removal=kind == "remove")):
            return False
        # A log that is all in the database is written again from its start, and so needs no more space.
        with self.lock, suppress(sqlite3.Error, _Interrupted):
            if self._connection is not None:
                self._try(self._connection, Mode.SINGLE, lambda it: it.read("PRAGMA wal_checkpoint(RESTART)"))
        return True

    def _connect(self) -> Connection:
        create = self._options.create or self.path == MEMORY
        if not create and not os.path.exists(self.path):
            raise schema.not_set_up(self.location, files.obstacle_to_writing(self.path))
        connection = Connection(self.path, create)
        try:
            is_current = self._try(connection, Mode.READ, self.format_of)[0] == len(schema.MIGRATIONS)
            if not is_current and not create:
                raise schema.not_set_up(self.location, files.obstacle_to_writing(self.path))
            connection.configure(may_change_file=create)
            if not is_current:
                self._try(connection, Mode.GENERAL, self.set_up)
        except BaseException:
            connection.close()
            raise
        if create and self.path != MEMORY:
            files.share_companions(os.path.realpath(self.path), self.prefix)
        self._connection = connection
        return connection

    def format_of(self, session: SqliteSession) -> int:
        return schema.stored_format(session, _EXISTS, self.location)

    def set_up(self, session: SqliteSession) -> None:
        schema.migrate(session, self.format_of(session), _WORDS)

    def explain(self, error: sqlite3.Error) -> ChervilError:
        return explain(error, self.path, self.prefix, self._options.timeout)

    def add_fast(self, jobs: Sequence[NewJob]) -> bool:
        try:
            job = jobs[0]
            if len(jobs) == 1 and job.links is None and not job.lifo and len(job.payload) <= MAX_KEPT_PAYLOAD:
                self.run(_SINGLE, lambda session: fastpath.add_alone(session, job))
            elif inserts.fit_fastpath(jobs) or all(map(fastpath.needs_at_most_a_key, jobs)):
                self.run(Mode.FAST, lambda session: fastpath.add(session, jobs))
            else:
                return False
        except Declined:
            return False
        return True

    def complete_fast(self, outcomes: Sequence[Outcome]) -> list[str]:
        try:
            return self.run(Mode.FAST, lambda session: fastpath.complete(session, outcomes))
        except Declined:  # a read needs no turn, and there may be nothing to write
            rest = self.run(_READ, lambda session: fastpath.without_relations(session, outcomes))
            return self.run(Mode.FAST, lambda session: fastpath.complete(session, rest)) if rest else []

    @cached_property
    def _fifo_folder(self) -> str:
        if self.path != MEMORY:
            return f"{os.path.realpath(self.path)}-hints"
        return self._private_folder

    @cached_property
    def _private_folder(self) -> str:
        folder = tempfile.mkdtemp(prefix="chervil-")
        weakref.finalize(self, _remove_own_folder, folder, os.getpid())
        return folder

    def publish(self, announcements: Iterable[Announcement]) -> None:
        if self.path != MEMORY or self._has_listened:
            for topic, queues, jobs, notices, reply in announcements:
                files.notify(f"{self._fifo_folder}/{self.prefix}-{topic}", queues, jobs, notices, reply)

    def listen(self, topic: Topic, *more: Topic) -> Listener:
        folder = self.run(Mode.READ, lambda _: self._fifo_folder)
        self._has_listened = True
        database = None
        with suppress(OSError):
            database = None if self.path == MEMORY else os.stat(self.path)
        try:
            return files.FifoListener([f"{folder}/{self.prefix}-{each}" for each in (topic, *more)], database)
        except StoreError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
        log.warning(
            "This user may not write to %s, so it gets no notifications and polls once a second", folder
        )
        return files.FifoListener([f"{self._private_folder}/{topic}"], None)

    def check(self) -> list[Risk]:
        self.run(Mode.READ, lambda session: session.read("SELECT 1 FROM json_each('[]')"))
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
            self._connection = self._in_use = None


def _back_off(pause: float, longest: float = _LONGEST_PAUSE) -> float:
    """Sleeps, and returns the next pause."""
    time.sleep(pause * random.uniform(0.5, 1.0))
    return min(pause * 1.25, longest)


def _remove_own_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
