"""Calls on PostgreSQL: their locks, deadlines and retries, and the server's health.

Locks are taken in this order:

1. The app's advisory lock. Adds, claims and settles on the general path share it. Rarer calls, such as
   changes from outside and upkeep, take it for themselves, and so need none of the care below.
2. For a claim, its turn in its queues if it is on the general path, and then their order locks, shared.
3. The jobs that the call names, by id. If it ends them all, then their dependants and their edges.
4. The lines, unique keys and workflows of those jobs, each by id.
5. The logs of their queues.

What a call finds out later, such as the next job in a line, is locked out of order. That wait is brief, so a
deadlock is too. After any conflict the call rolls back and runs again with the app's lock to itself.
The fast path skips locked rows, and takes the app's lock only for a unique key.

Marking a job as watched locks its row, and a claim that skipped it would break the queue's order. So a mark
on a waiting job takes that queue's order lock for itself.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from itertools import chain

from chervil.exceptions import ChervilError, OperationalError, UnknownParent
from chervil.store.common import Sender, Senders, new_token, tries, without_effect
from chervil.store.protocol import Listener, Risk, StoreOptions, Topic
from chervil.store.records import NewJob, Outcome
from chervil.store.replies import reply_channel
from chervil.store.sql import inserts, schema
from chervil.store.sql.postgres import fastpath
from chervil.store.sql.postgres.connection import (
    LOCK_TIMEOUT,
    UNIQUE_VIOLATION,
    Connection,
    Connector,
    Fault,
    Loan,
    Pool,
    Statement,
    ends_connection,
    explain,
    may_pass,
)
from chervil.store.sql.postgres.listener import Subscriber
from chervil.store.sql.postgres.session import (
    PREFER_LZ4,
    ROLLBACK,
    STALL_SECONDS,
    PostgresSession,
    configure,
    lock_each,
    lock_number,
    with_receipt,
    worth_sending_ahead,
)
from chervil.store.sql.reads import IS_HEARD
from chervil.store.sql.schema import WAITING
from chervil.store.sql.session import Declined, Mode, Result

_VACUUM_OFTEN = (
    "WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0, vacuum_truncate = off)"
)
_WORDS = {
    "SERIAL": "bigint GENERATED ALWAYS AS IDENTITY",
    "KEY": "PRIMARY KEY",
    "TEXT": 'text COLLATE "C"',
    "BYTES": "bytea",
    "THEN_SEQ": ", seq",
    "WATCHED": "false",
    "BUSY": _VACUUM_OFTEN,
    "NARROW": _VACUUM_OFTEN,
}
# Unlike to_regclass, this sees a table that was made while we waited for the lock.
_EXISTS = """
    SELECT 1 FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE relname = '{status}' AND nspname = ANY(current_schemas(false))"""
_UNWATCHED = f"SELECT id FROM {{jobs}} WHERE id AMONG :ids AND ended_at IS NULL AND NOT {IS_HEARD}"
# A stamp above 0 is its add's own, by which a producer of 0.1.0 knows a resend.
_WATCH = f"""
    UPDATE {{jobs}}
    SET watched = true, stamp = CASE WHEN stamp > 0 THEN stamp WHEN watched THEN 0 ELSE 0 - :reply END
    WHERE id AMONG [{_UNWATCHED} FOR UPDATE"""
_KEEP_CLAIMS_OUT = lock_each(
    "order", f"SELECT queue FROM {{jobs}} WHERE id AMONG :ids AND state = {WAITING} AND NOT {IS_HEARD}", False
)
_NO_FLUSH = "SELECT set_config('synchronous_commit', 'off', true)"
_NOT_RENEWED = "SELECT id, token FROM {jobs} WHERE id AMONG :ids AND at < :now + :lease * 0.75"
_RENEW_ONE = "UPDATE {jobs} SET at = :now + :lease WHERE id = :id AND token = :token"
# The server's own timeout misses a client that froze halfway through sending.
_END_STALLED_HOLDER = f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND objsubid = 1
        AND (classid::bigint << 32 | objid::bigint) = :lock
        AND datname = current_database() AND usename = current_user AND wait_event = 'ClientRead'
        AND state_change < clock_timestamp() - interval '{STALL_SECONDS} seconds'"""

logger = logging.getLogger(__name__)

# A NOTIFY within the commit is cheapest, but its server-wide lock makes commits wait for the disk one by one.
# So the fast path does that only while its last commit took less than this.
_QUICK_COMMIT_SECONDS = 0.001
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


class PostgresDatabase:
    def __init__(
        self,
        connector: Connector,
        direct: Connector | None,
        location: str,
        prefix: str,
        options: StoreOptions,
    ) -> None:
        """`direct` is for listeners, where `connector` leads through a transaction pooler."""
        self.location, self.prefix = location, prefix
        self._connector, self._options = connector, options
        self._senders = Senders(options)
        self._commits_quickly = False
        self._pool = Pool(options.pool_size, self._connect)
        # Renewals have a connection of their own, which no wait for the lock can tie up.
        self._renewals = Pool(1, self._connect)
        self._subscriber = Subscriber(connector, direct, self._notify, self._pool, location, options.timeout)
        self.sweeper = Sweeper(prefix, self._connect)

    def _connect(self, deadline: float) -> Connection:
        """Each of its many trips may wait as long as `deadline` is away now."""
        patience = deadline - time.monotonic()
        connection = self._connector.connect(deadline)
        try:
            self._set_up(connection, lambda: time.monotonic() + patience)
        except BaseException:
            connection.close()
            raise
        return connection

    def _set_up(self, connection: Connection, deadline: Callable[[], float]) -> None:
        if connection.is_direct:
            connection.exchange([configure(is_local=False), PREFER_LZ4], deadline())
        session = PostgresSession(connection, self.prefix, Mode.SINGLE, deadline)
        if schema.stored_format(session, _EXISTS, self.location) == len(schema.MIGRATIONS):
            return
        if not self._options.create:
            [(may_create,)] = session.read("SELECT has_schema_privilege(current_schema(), 'CREATE')")
            obstacle = None if may_create else "this user has no schema in which it may create tables"
            raise schema.not_set_up(self.location, obstacle, risks(session))
        session = PostgresSession(connection, self.prefix, Mode.GENERAL, deadline)
        session.take_lock(is_shared=False)
        schema.migrate(session, schema.stored_format(session, _EXISTS, self.location), _WORDS)
        session.commit()

    def _retrying(self, attempt: Callable[[Callable[[], float]], Result], started: float = 0.0) -> Result:
        """Gives `attempt` a function for the deadline of each wait."""
        started, timeout = started or time.monotonic(), self._options.timeout
        end = started + timeout

        def deadline() -> float:
            # Half the time at most, so that a silent connection leaves time for a new one. A try that
            # keeps getting answers may go on past the end.
            return time.monotonic() + min(left, timeout / 2)

        last = None
        for left in chain([end - time.monotonic()], tries(self._options, started)):  # noqa: B007
            try:
                return attempt(deadline)
            except Fault as fault:
                # A try that the deadline cut short says less about the cause than the one before it.
                last = last if last and time.monotonic() >= end else fault
                if not may_pass(fault):
                    break
        assert last is not None
        raise explain(last, self.location, timeout) from last

    def run(
        self,
        mode: Mode,
        call: Callable[[PostgresSession], Result],
        values: Iterable[bytes | None] = (),
        started: float = 0.0,
    ) -> Result:
        """`values` are those that a transaction may write. If they are long, they go ahead of its locks."""
        ahead = worth_sending_ahead(values) if values else []

        def attempt(deadline: Callable[[], float]) -> Result:
            nonlocal mode
            try:
                return self._try(self._pool_for(mode), mode, call, deadline, ahead)
            # A parent looks missing while another call replaces its row.
            except (Fault, Declined, UnknownParent) as error:
                if mode is not Mode.SHARED or (isinstance(error, Fault) and ends_connection(error)):
                    raise
            mode = Mode.GENERAL
            return attempt(deadline)

        return self._retrying(attempt, started)

    def _pool_for(self, mode: Mode) -> Pool | Loan:
        if (loan := self._pool.loans.get(threading.get_ident())) and loan.connection:
            return loan
        # A renewal takes any connection that is idle, since a full server would give it no new one.
        return self._renewals if mode is Mode.RENEWAL and not self._pool.has_idle else self._pool

    def _try(
        self,
        pool: Pool | Loan,
        mode: Mode,
        call: Callable[[PostgresSession], Result],
        deadline: Callable[[], float],
        ahead: Sequence[bytes],
    ) -> Result:
        connection, is_sound = pool.take(deadline), False
        try:
            if isinstance(pool, Loan) and not pool.is_prepared:
                self._set_up(connection, deadline)
                pool.is_prepared = True
            session = PostgresSession(connection, self.prefix, mode, deadline)
            if ahead:
                session.send_ahead(ahead)
            if mode in (Mode.GENERAL, Mode.SHARED):
                session.take_lock(session.is_shared)
                session.look_around()
            result = call(session)
            session.commit()
            is_sound = True
            return result
        except (Fault, Declined, ChervilError) as error:
            if isinstance(error, Fault) and ends_connection(error):
                self.close()  # the idle ones are probably broken too
            else:
                is_sound = self._recover(connection, error, deadline)
            raise
        finally:
            if not is_sound:
                connection.close()
            pool.give_back(connection if is_sound else None)

    def _recover(self, connection: Connection, error: Exception, deadline: Callable[[], float]) -> bool:
        with suppress(Fault):
            connection.exchange([ROLLBACK], deadline())
            if isinstance(error, Fault) and error.code == LOCK_TIMEOUT:
                session = PostgresSession(connection, self.prefix, Mode.SINGLE, deadline)
                session.read(_END_STALLED_HOLDER, lock=lock_number(self.prefix))
            return True
        return False

    def run_general(
        self,
        call: Callable[[PostgresSession], Result],
        values: Iterable[bytes | None],
        once: bool,
        is_shared: bool,
    ) -> Result:
        mode = Mode.SHARED if is_shared else Mode.GENERAL
        if not once:
            return self.run(mode, call, values)
        sender = self._senders.take(new_token())
        return self._run_for(sender, mode, with_receipt(sender, self._senders.keep, call), values)

    def _run_for(
        self,
        sender: Sender,
        mode: Mode,
        call: Callable[[PostgresSession], Result],
        values: Iterable[bytes | None] = (),
        started: float = 0.0,
    ) -> Result:
        def attempt(session: PostgresSession) -> Result:
            sender.tries += 1
            try:
                return call(session)
            except Declined:
                sender.tries -= 1  # this try can never commit
                raise

        try:
            answer = self.run(mode, attempt, values, started)
        except OperationalError as error:
            if not sender.tries:
                without_effect(error)
            raise
        self._senders.give_back(sender)
        return answer

    def add_fast(self, jobs: Sequence[NewJob]) -> bool:
        if not inserts.fit_fastpath(jobs):
            return False
        sender, started = self._senders.take(new_token()), time.monotonic()
        keep, rows = self._senders.keep, None
        if self._commits_quickly:
            rows = self._try_directly(fastpath.insertion(self.prefix, jobs, sender, keep, True), sender)
        if rows is None:
            statement = fastpath.insertion(self.prefix, jobs, sender, keep, False)
            answer = self._run_for(
                sender, Mode.FAST, lambda session: fastpath.add(session, statement, jobs, sender), (), started
            )
            rows = answer is not None
        else:
            self._senders.give_back(sender)
        self._commits_quickly = time.monotonic() - started < _QUICK_COMMIT_SECONDS
        return rows > 0

    def add_keyed(self, jobs: Sequence[NewJob]) -> dict[int, str] | None:
        """Adds jobs that have at most a key, or returns None if they need the general path after all."""
        sender = self._senders.take(new_token())
        statement = fastpath.keyed_insertion(self.prefix, jobs, sender, self._senders.keep)

        def add(session: PostgresSession) -> dict[int, str] | None:
            session.take_lock(is_shared=True)
            return fastpath.add(session, statement, jobs, sender)

        return self._run_for(sender, Mode.FAST, add)

    def _try_directly(self, statement: Statement, sender: Sender) -> int | None:
        """Tries an insert with no session, which saves a lone job a tenth. None means: use `run`."""
        if (connection := self._pool.take_idle()) is None:
            return None
        is_sound = not connection.is_direct
        try:
            if connection.is_direct:
                sender.tries += 1
                rows = connection.count_rows(statement, self._options.timeout / 2)
                is_sound = True
                return rows
        except Fault as fault:
            if not (is_sound := not ends_connection(fault)):
                self.close()  # the idle ones are probably broken too
            elif fault.code == UNIQUE_VIOLATION:
                return 0
        finally:
            if not is_sound:
                connection.close()
            self._pool.give_back(connection if is_sound else None)
        return None

    def complete_fast(self, outcomes: Sequence[Outcome]) -> list[str]:
        def complete(session: PostgresSession) -> list[str]:
            started = time.monotonic()
            done = fastpath.complete(session, self.prefix, outcomes, self._commits_quickly)
            self._commits_quickly = time.monotonic() - started < _QUICK_COMMIT_SECONDS
            return done

        return self.run(Mode.SINGLE, complete)

    def watch(self, ids: Sequence[str]) -> None:
        def mark(session: PostgresSession) -> None:
            session.write(_NO_FLUSH)  # a mark is only for notifications
            session.write(_KEEP_CLAIMS_OUT, ids=ids, reply=reply)
            session.write(f"{_WATCH} SKIP LOCKED]", ids=ids, reply=reply)
            # To wait for one row, while holding no other, cannot deadlock.
            for (job_id,) in session.read(_UNWATCHED, ids=ids, reply=reply):
                session.write(_NO_FLUSH)
                session.read(f"{_WATCH}]", ids=[job_id], reply=reply)

        reply = reply_channel()
        self.run(Mode.SINGLE, mark)

    def renew_skipped(self, tokens: Mapping[str, int], lease: float) -> None:
        """Waits for each row that a renewal has skipped. A job that keeps reporting is mostly locked."""

        def renew(session: PostgresSession) -> None:
            session.commit()  # so that each statement stands alone
            for job_id, token in session.read(_NOT_RENEWED, ids=list(tokens), lease=float(lease)):
                if token == tokens[job_id]:
                    session.write(f"{_NO_FLUSH}, set_config('lock_timeout', '50ms', true)")
                    try:
                        session.read(_RENEW_ONE, id=job_id, token=token, lease=float(lease))
                    except Fault as fault:
                        if fault.code != LOCK_TIMEOUT:
                            raise
                        return  # the next renewal must not be late

        self.run(Mode.RENEWAL, renew)

    def listen(self, topic: Topic, *more: Topic) -> Listener:
        channels = [f"{self.prefix}_{each}" for each in (topic, *more)]
        if "jobs" in (topic, *more):
            channels.append(f"{self.prefix}_jobs{reply_channel()}")
        return self._retrying(lambda deadline: self._subscriber.subscribe(channels, deadline))

    def _notify(self, channel: str) -> None:
        self.run(Mode.SINGLE, lambda session: session.read("SELECT pg_notify(:channel, '')", channel=channel))

    def check(self) -> list[Risk]:
        return self.run(Mode.READ, risks)

    def close(self) -> None:
        self._pool.close_idle()
        self._renewals.close_idle()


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

    def __init__(self, prefix: str, connect: Callable[[float], Connection]) -> None:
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
