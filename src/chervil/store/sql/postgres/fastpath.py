"""The fast path, for jobs with no relations. Each is a whole call, and none waits for a locked row."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter

from chervil.store.common import Sender
from chervil.store.records import MAX_KEPT_PAYLOAD, ClaimedJob, NewJob, Outcome
from chervil.store.sql.claims import LEASE, SURVEY, Request, Survey, summarize, survey
from chervil.store.sql.postgres.connection import (
    BYTEA,
    INT8,
    RECEIPT_EXISTS,
    TEXT,
    UNIQUE_VIOLATION,
    Fault,
    Parameter,
    Statement,
    scalar,
)
from chervil.store.sql.postgres.session import (
    NONE_REFUSED,
    PostgresSession,
    arrays_of,
    columns_of,
    given,
    has_committed,
    notify_payloads,
    rewrite,
    upsert_receipt,
)
from chervil.store.sql.schema import (
    ACTIVE,
    COMPLETED,
    DELAYED,
    NO_RELATIONS,
    WAITING,
    decode_relations,
    queue_id,
)
from chervil.store.sql.session import Row, Session
from chervil.store.sql.unit_of_work import last_place, waiting_in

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
_cached_scalar = lru_cache(maxsize=16, typed=True)(scalar)

_NOW = "(SELECT :now)"  # read once, and not for each row
_IS_DELAYED = f"greatest({_NOW} + delay, eta) > {_NOW}"
# It looks once at each queue and priority, and all rows share the latest place that it finds.
LAST_PLACE = f"""(
    SELECT max({last_place(waiting_in("level.queue", "-level.priority"), _NOW)})
    FROM (SELECT DISTINCT queue, priority FROM <LEVELS>) AS level)"""
# These and `created_at` follow from a row of `given`, for a job with no relations.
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
    receipt AS ({upsert_receipt("$16", "$12", "$17", NONE_REFUSED, "FROM way WHERE is_clear")})
    SELECT pg_notify('{{work}}', message) IS NULL FROM unnest($14) AS message
    WHERE (SELECT is_clear FROM way)"""
# Setting a statement up costs more than one row does, so a lone job that is due now has smaller ones.
_INSERT_ONE = f"""
    {INSERT}) SELECT $1, $2, $3, $4, $5, $6, $7, :now, length($8), <PAYLOAD>, $11, $9, {WAITING}, -$5,
        {last_place(waiting_in("$2", "-$5"))}
    WHERE NOT EXISTS (SELECT FROM {{limits}} WHERE id = 'queue:' || $2 AND events)
    ON CONFLICT (id) DO NOTHING RETURNING id"""
_RECEIPT_AND_WAKE = upsert_receipt(
    "$12", "$9", "$13", NONE_REFUSED, "FROM added WHERE pg_notify('{work}', $10) IS NOT NULL"
)
_ADD_SHORT = f"WITH added AS ({_INSERT_ONE.replace('<PAYLOAD>', '$8')}) {_RECEIPT_AND_WAKE}"
# ON CONFLICT takes a tenth of the server's time for a lone job, and a generated id is next to never taken.
# If it is, this statement fails, and the general path decides as it would have.
_ADD_GENERATED = _ADD_SHORT.replace("ON CONFLICT (id) DO NOTHING", "")
_ADD_LONG = f"""
    WITH added AS ({_INSERT_ONE.replace("<PAYLOAD>", "NULL")}),
    long AS (INSERT INTO {{payloads}} SELECT id, $8 FROM added) {_RECEIPT_AND_WAKE}"""


@lru_cache(maxsize=256)
def _encoded(sql: str, prefix: str) -> bytes:
    return rewrite(sql, prefix).encode()


@lru_cache(maxsize=1024)
def _shared(queue: str, name: str, priority: int, keep: float, keep_dead: float) -> tuple[Parameter, ...]:
    """The parameters that one task's jobs have in common, and then their notification."""
    [notification] = notify_payloads([queue])
    return tuple(map(scalar, (queue, name, int(priority), float(keep), float(keep_dead), notification)))


def new_rows(jobs: Sequence[NewJob]) -> list[Row]:
    return list(map(attrgetter(*NEW), jobs))


def insertion(prefix: str, jobs: Sequence[NewJob], sender: Sender, kept: float) -> Statement:
    """Inserts jobs, with a receipt for `kept` seconds. It inserts nothing if they need the general path."""
    job, stamp = jobs[0], sender.stamp
    receipt = (TEXT, sender.name), _cached_scalar(kept)
    if len(jobs) == 1 and not (job.delay or job.eta):
        is_uuid7 = len(job.id) == 36 and job.id[13:15] == "-7"
        sql = _ADD_LONG if len(job.payload) > MAX_KEPT_PAYLOAD else _ADD_GENERATED if is_uuid7 else _ADD_SHORT
        queue, name, priority, keep, keep_dead, notification = _shared(
            job.queue, job.name, job.priority, job.keep, job.keep_dead
        )
        parameters = [
            (TEXT, job.id.encode()), queue, name, (BYTEA, job.options), priority, keep, keep_dead,
            (BYTEA, job.payload), (INT8, stamp.to_bytes(8)), notification, _cached_scalar(job.watched),
            *receipt,
        ]  # fmt: skip
    else:
        levels = list(set(map(attrgetter(*_LEVEL), jobs)))
        sql, queues = _ADD_MANY, {queue for queue, _ in levels}
        parameters = [
            *arrays_of(NEW, new_rows(jobs)),
            scalar(stamp),
            scalar(list(map(queue_id, queues))),
            scalar(notify_payloads(queues)),
            scalar(max([len(job.payload) for job in jobs]) > MAX_KEPT_PAYLOAD),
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
        if fault.code not in (UNIQUE_VIOLATION, RECEIPT_EXISTS):
            raise
    return has_committed(session, sender)


@lru_cache(maxsize=256)
def _complete(prefix: str, is_one_row: bool) -> bytes:
    """Returns the ids of the jobs that it completed, and whether their watchers must still be notified."""
    # A lone job notifies with this commit, which saves a trip. A batch's notifications are packed afterwards.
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
    return _encoded(sql, prefix)


def complete(session: PostgresSession, prefix: str, outcomes: Sequence[Outcome]) -> list[str]:
    rows = [(outcome.id, outcome.token, outcome.result) for outcome in outcomes]
    parameters = columns_of(_OUTCOME, rows)
    if len(rows) == 1:
        parameters.append(scalar(notify_payloads((), [outcomes[0].id])[0]))
    [done] = session.exchange([(_complete(prefix, len(rows) == 1), parameters)])
    session.announce("jobs", (), [job_id for job_id, is_untold in done if is_untold], False)
    return [job_id for job_id, _ in done]


# An idle worker's claim, in one trip instead of three. It takes 7% off a job's round trip, even on loopback.
#
# If just one job waits, there is no order to keep and no batch to bound, so the survey can lease it too.

_LONGEST_PAYLOAD = 2**16  # a longer one is read afterwards, while its lease is being renewed
_CLAIMED = f"""
    id, token, queue, name,
    coalesce(payload, (
        SELECT payload FROM {{payloads}} AS long
        WHERE long.id = {{jobs}}.id AND {{jobs}}.size <= {_LONGEST_PAYLOAD})),
    options, priority, retries, losses, created_at, ties"""
_SURVEY_AND_LEASE = f"""
    WITH survey(queue, head, due_in, paused, has_staged, has_line_limits) AS MATERIALIZED ({SURVEY}),
    lone AS (
        SELECT addresses[1] AS address FROM (
            SELECT ARRAY(
                SELECT ctid FROM {{jobs}} WHERE queue AMONG :queues AND state = {WAITING} LIMIT 2) OFFSET 0
        ) AS waiting(addresses)
        WHERE cardinality(addresses) = 1 AND (
            SELECT count(head) = 1 AND bool_and(
                coalesce(due_in > 0, true) AND NOT (has_staged OR has_line_limits)
                AND (head IS NULL OR paused IS NULL))
            FROM survey)),
    leased AS (
        {LEASE} WHERE ctid = (
            SELECT ctid FROM {{jobs}}
            WHERE ctid = (SELECT address FROM lone) AND state = {WAITING}
                AND losses = 0 AND NOT name AMONG :unbuffered
                AND (ties IS NULL OR (SELECT id FROM {{lines}} ORDER BY id LIMIT 1) IS NULL)
            FOR UPDATE SKIP LOCKED)
        RETURNING {_CLAIMED})
    SELECT * FROM survey LEFT JOIN leased ON leased.queue = survey.queue"""
_LEASED = f"SELECT {_CLAIMED} FROM {{jobs}} WHERE queue AMONG :queues AND state = {ACTIVE} AND token = :token"
_SURVEY_COLUMNS = 6


class LoneClaim:
    """Surveys the queues and, if exactly one job waits, leases it in the same statement."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._is_resend = False

    def attempt(self, session: Session) -> tuple[Survey, list[ClaimedJob]]:
        """Returns the survey, as it was before the lease, and the job if one was leased."""
        request, is_resend, self._is_resend = self._request, self._is_resend, True
        if is_resend and (leased := session.read(_LEASED, queues=request.queues, token=request.token)):
            return survey(session, request.queues), list(map(_job, leased))
        rows = session.read(
            _SURVEY_AND_LEASE,
            queues=request.queues,
            no_relations=b"",
            unbuffered=list(request.unbuffered),
            lease=float(request.lease),
            token=request.token,
        )
        jobs = [_job(row[_SURVEY_COLUMNS:]) for row in rows if row[_SURVEY_COLUMNS] is not None]
        return summarize(row[:_SURVEY_COLUMNS] for row in rows), jobs


def _job(row: Row) -> ClaimedJob:
    job = ClaimedJob(*row[:-1])
    job.links = (NO_RELATIONS if row[-1] is None else decode_relations(row[-1])).links
    return job
