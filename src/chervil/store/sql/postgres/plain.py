"""The statements for plain jobs. Each is a whole call, and none waits for a locked row."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter

from chervil.store.receipts import Sender
from chervil.store.records import MAX_KEPT_PAYLOAD, NewJob, Outcome
from chervil.store.sql import hints
from chervil.store.sql.places import last_place, waiting_in
from chervil.store.sql.postgres import faults, receipts, wire
from chervil.store.sql.postgres.session import (
    NOTIFY_SIZE,
    PostgresSession,
    arrays_of,
    columns_of,
    given,
    rewrite,
)
from chervil.store.sql.postgres.wire import Fault, Parameter, Statement
from chervil.store.sql.rows import COMPLETED, DELAYED, WAITING, queue_id
from chervil.store.sql.session import Row

NEW = (
    "id",
    "queue",
    "name",
    "payload",
    "options",
    "priority",
    "keep",
    "keep_dead",
    "delay",
    "eta",
    "watched",
)
_LEVEL = ("queue", "priority")
_OUTCOME = ("id", "token", "result")
_FLAGS = {flag: wire.scalar(flag) for flag in (False, True)}
_seconds = lru_cache(maxsize=16)(wire.scalar)

_NOW = "(SELECT :now)"  # read once, and not for each row
_IS_DELAYED = f"greatest({_NOW} + delay, eta) > {_NOW}"
# It looks once at each queue and priority, and all rows share the latest place that it finds.
LAST_PLACE = f"""(
    SELECT max({last_place(waiting_in("level.queue", "-level.priority"), _NOW)})
    FROM (SELECT DISTINCT queue, priority FROM <LEVELS>) AS level)"""
# These and `created_at` follow from a row of `given`, for a job with no ties.
PLACING = f"""
    CASE WHEN {_IS_DELAYED} THEN {DELAYED} ELSE {WAITING} END,
    CASE WHEN {_IS_DELAYED} THEN 0 ELSE -priority END,
    CASE WHEN {_IS_DELAYED} THEN greatest({_NOW} + delay, eta) ELSE {LAST_PLACE} END"""
INSERT = """INSERT INTO {jobs} (
    id, queue, name, options, priority, keep, keep_dead, created_at, size, payload, watched, stamp,
    state, rank, at"""
COPIED = f"""id, queue, name, options, priority, keep, keep_dead, {_NOW}, length(payload),
    CASE WHEN length(payload) <= {MAX_KEPT_PAYLOAD} THEN payload END, watched"""


_LOGS_EVENTS = "EXISTS (SELECT FROM {limits} WHERE id = ANY($13) AND events)"
_PLACING_MANY = PLACING.replace("<LEVELS>", "unnest($18, $19) AS given(queue, priority)")
_ADD_MANY = f"""
    WITH way AS (
        SELECT NOT EXISTS (SELECT FROM {{jobs}} WHERE id = ANY($1)) AND NOT {_LOGS_EVENTS} AS is_clear),
    added AS (
        {INSERT}) SELECT {COPIED}, $12, {_PLACING_MANY} FROM {given(NEW, False)}
        WHERE (SELECT is_clear FROM way)),
    long AS (
        INSERT INTO {{payloads}} SELECT id, payload FROM {given(NEW, False)}
        WHERE length(payload) > {MAX_KEPT_PAYLOAD} AND $15 AND (SELECT is_clear FROM way)),
    receipt AS ({receipts.upsert("$16", "$12", "$17", receipts.NONE_REFUSED, "FROM way WHERE is_clear")})
    SELECT pg_notify('{{work}}', message) IS NULL FROM unnest($14) AS message
    WHERE (SELECT is_clear FROM way)"""
# Setting a statement up costs more than one row does, so a lone job that is due now has smaller ones.
_INSERT_ONE = f"""
    {INSERT}) SELECT $1, $2, $3, $4, $5, $6, $7, :now, length($8), <PAYLOAD>, $11, $9, {WAITING}, -$5,
        {last_place(waiting_in("$2", "-$5"))}
    WHERE NOT EXISTS (SELECT FROM {{limits}} WHERE id = 'queue:' || $2 AND events)
    ON CONFLICT (id) DO NOTHING RETURNING id"""
_RECEIPT_AND_WAKE = receipts.upsert(
    "$12", "$9", "$13", receipts.NONE_REFUSED, "FROM added WHERE pg_notify('{work}', $10) IS NOT NULL"
)
_ADD_SHORT = f"WITH added AS ({_INSERT_ONE.replace('<PAYLOAD>', '$8')}) {_RECEIPT_AND_WAKE}"
_ADD_LONG = f"""
    WITH added AS ({_INSERT_ONE.replace("<PAYLOAD>", "NULL")}),
    long AS (INSERT INTO {{payloads}} SELECT id, $8 FROM added) {_RECEIPT_AND_WAKE}"""


@lru_cache(maxsize=256)
def _encoded(sql: str, prefix: str) -> bytes:
    return rewrite(sql, prefix).encode()


@lru_cache(maxsize=1024)
def _shared(queue: str, name: str, priority: int, keep: float, keep_dead: float) -> tuple[Parameter, ...]:
    """The parameters that one task's jobs have in common, and then their hint."""
    [hint] = hints.pack([queue], (), False, NOTIFY_SIZE)
    return tuple(map(wire.scalar, (queue, name, int(priority), float(keep), float(keep_dead), hint.decode())))


def new_rows(jobs: Sequence[NewJob]) -> list[Row]:
    return list(map(attrgetter(*NEW), jobs))


def insertion(prefix: str, jobs: Sequence[NewJob], sender: Sender, kept: float) -> Statement:
    """Inserts these and a receipt, `kept` for so long. It counts no rows if anything is in the way."""
    job, stamp = jobs[0], sender.stamp
    receipt = (wire.TEXT, sender.name), _seconds(kept)
    if len(jobs) == 1 and not (job.delay or job.eta):
        sql = _ADD_SHORT if len(job.payload) <= MAX_KEPT_PAYLOAD else _ADD_LONG
        queue, name, priority, keep, keep_dead, hint = _shared(
            job.queue, job.name, job.priority, job.keep, job.keep_dead
        )
        parameters = [
            (wire.TEXT, job.id.encode()), queue, name, (wire.BYTEA, job.options), priority, keep, keep_dead,
            (wire.BYTEA, job.payload), wire.scalar(stamp), hint, _FLAGS[job.watched], *receipt,
        ]  # fmt: skip
    else:
        levels = list(set(map(attrgetter(*_LEVEL), jobs)))
        sql, queues = _ADD_MANY, {queue for queue, _ in levels}
        parameters = [
            *arrays_of(NEW, new_rows(jobs)),
            wire.scalar(stamp),
            wire.scalar(list(map(queue_id, queues))),
            wire.scalar([message.decode() for message in hints.pack(queues, (), False, NOTIFY_SIZE)]),
            wire.scalar(max([len(job.payload) for job in jobs]) > MAX_KEPT_PAYLOAD),
            *receipt,
            *arrays_of(_LEVEL, levels),
        ]
    return _encoded(sql, prefix), parameters


def add(session: PostgresSession, statement: Statement, sender: Sender) -> bool:
    """Runs an `insertion`, and says whether this try or an earlier one has added the jobs."""
    try:
        if session.count_rows(statement):
            return True
    except Fault as fault:
        if fault.code not in (faults.UNIQUE_VIOLATION, faults.RECEIPT_EXISTS):
            raise
    return receipts.has_committed(session, sender)


@lru_cache(maxsize=256)
def _complete(prefix: str, is_one_row: bool) -> bytes:
    """Gives the ids of the jobs that it completed, and whether their watchers have yet to be told."""
    # A lone job's hint goes with this commit, which saves it a trip. A batch's hints are packed afterwards.
    is_untold = "CASE WHEN watched THEN pg_notify('{jobs}', $4) IS NULL END" if is_one_row else "watched"
    # A row that changed after this statement began is locked here but not seen, and so is declined.
    sql = f"""
        WITH held AS MATERIALIZED (
            SELECT job.*, given.result, given.result IS NOT NULL AND job.keep > 0 AS is_kept
            FROM {given(_OUTCOME, is_one_row)}, LATERAL (
                SELECT ctid AS address, keep FROM {{jobs}}
                WHERE id = given.id AND token = given.token AND ties IS NULL AND queue <> ALL(ARRAY(
                    SELECT substr(id, 7) FROM {{limits}} WHERE id >= 'queue:' AND id < 'queue;'))
                FOR UPDATE SKIP LOCKED) AS job),
        kept AS (
            UPDATE {{jobs}} AS target
            SET state = {COMPLETED}, result = held.result, ended_at = :now, at = :now + held.keep,
                token = NULL, place = NULL
            FROM held WHERE is_kept AND target.ctid = address RETURNING id, size, watched),
        dropped AS (
            DELETE FROM {{jobs}} WHERE ctid = ANY(ARRAY(SELECT address FROM held WHERE NOT is_kept))
            RETURNING id, size, watched),
        done AS (SELECT * FROM kept UNION ALL SELECT * FROM dropped),
        shortened AS (
            DELETE FROM {{payloads}} WHERE id AMONG [SELECT id FROM done WHERE size > {MAX_KEPT_PAYLOAD}])
        SELECT id, {is_untold} FROM done"""
    return rewrite(sql, prefix).encode()


def complete(session: PostgresSession, prefix: str, outcomes: Sequence[Outcome]) -> list[str]:
    rows = [(outcome.id, outcome.token, outcome.result) for outcome in outcomes]
    parameters = columns_of(_OUTCOME, rows)
    if len(rows) == 1:
        parameters.append((wire.TEXT, next(hints.pack((), [outcomes[0].id], False, NOTIFY_SIZE))))
    [done] = session.exchange([(_complete(prefix, len(rows) == 1), parameters)])
    session.announce("jobs", (), [job_id for job_id, is_untold in done if is_untold], False)
    return [job_id for job_id, _ in done]
