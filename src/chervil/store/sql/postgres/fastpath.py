"""The fast path: calls that one statement can do, for jobs with few or no relations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import astuple

from chervil.store.common import Sender
from chervil.store.records import MAX_KEPT_PAYLOAD, USES, ClaimedJob, Links, NewJob, Outcome, Report
from chervil.store.replies import reply_channel
from chervil.store.sql import inserts
from chervil.store.sql.claims import LEASE, SURVEY, Request, Survey, summarize, survey
from chervil.store.sql.places import last_place, waiting_in
from chervil.store.sql.postgres.connection import (
    BYTEA,
    FLOAT8,
    INT8,
    RECEIPT_EXISTS,
    TEXT,
    UNIQUE_VIOLATION,
    Fault,
    Parameter,
    Statement,
    array,
    scalar,
)
from chervil.store.sql.postgres.session import (
    NONE_REFUSED,
    PostgresSession,
    arrays_of,
    columns_of,
    decode_answer,
    given,
    notify_payloads,
    rewrite,
    stored_answer,
    upsert_receipt,
)
from chervil.store.sql.schema import (
    ACTIVE,
    COMPLETED,
    DELAYED,
    NO_RELATIONS,
    STAGED,
    WAITING,
    Relations,
    UniqueLock,
    anyone_in,
    decode_relations,
    encode,
    has_only_a_log,
    queue_id,
)
from chervil.store.sql.session import Row, Session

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
_OUTCOME_WITH_ENTRY = (*_OUTCOME, "kind", "data")
_WITH_ONE_ENTRY = rf"'\x{encode(Relations(logged=1)).hex()}'::bytea"
_HAS_ONLY_A_LOG = has_only_a_log(r"'\x{}'::bytea")
_cached_scalar = lru_cache(maxsize=16, typed=True)(scalar)

_REPLY = "greatest(-stamp, 0)"  # a job's reply channel, or 0 for the common one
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


class _Add(NamedTuple):
    """An add that ends by writing its receipt."""

    notifying: str  # within its own transaction
    quiet: str  # returns its answer


def _add(steps: str, receipt: str, notify: str) -> _Add:
    sql = f"{steps} {receipt}"
    return _Add(sql.replace("<AND>", f"AND {notify}"), f"{sql.replace('<AND>', '')} RETURNING value")


def logs_events(queue: str) -> str:
    return f"EXISTS (SELECT FROM {{limits}} WHERE id = 'queue:' || {queue} AND events)"


_LOGS_EVENTS = "EXISTS (SELECT FROM {limits} WHERE id = ANY($13) AND events)"
_PLACING_MANY = PLACING.replace("<LEVELS>", "unnest($18, $19) AS given(queue, priority)")
_REPLY_OF_MANY = "CASE WHEN watched THEN -$20 ELSE 0 END"
_IS_CLEAR = f"NOT EXISTS (SELECT FROM {{jobs}} WHERE id = ANY($1)) AND NOT {_LOGS_EVENTS}"
_INSERT_MANY = f"""
    WITH way AS (SELECT {_IS_CLEAR} AS is_clear),
    added AS (
        {INSERT}) SELECT {COPIED}, {_REPLY_OF_MANY}, {_PLACING_MANY} FROM {given(NEW, False)}
        WHERE (SELECT is_clear FROM way)),
    long AS (
        INSERT INTO {{payloads}} SELECT id, payload FROM {given(NEW, False)}
        WHERE length(payload) > {MAX_KEPT_PAYLOAD} AND $15 AND (SELECT is_clear FROM way))"""
_RECEIPT_OF_MANY = upsert_receipt("$16", "$12", "$17", NONE_REFUSED, "FROM way WHERE is_clear <AND>")
_NOTIFY_MANY = "(SELECT count(pg_notify('{work}', message)) FROM unnest($14) AS message) > 0"
_ADD_MANY = _add(_INSERT_MANY, _RECEIPT_OF_MANY, _NOTIFY_MANY)
# This inserts nothing unless every key is free, and fails if another call takes one first.
_INSERT_MANY_KEYED = f"""
    WITH way AS (
        SELECT {_IS_CLEAR} AND NOT EXISTS (SELECT FROM {{holds}} WHERE id = ANY($21))
            AND NOT {anyone_in(STAGED)} AS is_clear),
    taken AS (
        INSERT INTO {{holds}} SELECT id, holder, :now + seconds
        FROM unnest($21, $22, $23) AS keys(id, holder, seconds) WHERE (SELECT is_clear FROM way)),
    added AS (
        {INSERT}, ties) SELECT {COPIED}, {_REPLY_OF_MANY}, {_PLACING_MANY}, ties
        FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $24) AS given({", ".join(NEW)}, ties)
        WHERE (SELECT is_clear FROM way))"""
_ADD_MANY_KEYED = _add(_INSERT_MANY_KEYED, _RECEIPT_OF_MANY, _NOTIFY_MANY).quiet
# Setting a statement up costs more than one row does, so a lone job that is due now has smaller ones.
_ROW_OF_ONE = f"""
    $1, $2, $3, $4, $5, $6, $7, :now, length($8), <PAYLOAD>, $11 > 0, -$11, {WAITING}, -$5,
    {last_place(waiting_in("$2", "-$5"))}"""


def _add_one(payload: str, on_conflict: str = "ON CONFLICT (id) DO NOTHING", more: str = "") -> _Add:
    insert = f"{INSERT}) SELECT {_ROW_OF_ONE.replace('<PAYLOAD>', payload)} WHERE NOT {logs_events('$2')}"
    return _add(
        f"WITH added AS ({insert} {on_conflict} RETURNING id){more}",
        upsert_receipt("$12", "$9", "$13", NONE_REFUSED, "FROM added WHERE true <AND>"),
        "pg_notify('{work}', $10) IS NOT NULL",
    )


_ADD_SHORT = _add_one("$8")
# ON CONFLICT takes a tenth of the server's time for a lone job, and a generated id is next to never taken.
# If it is, this statement fails, and the general path decides as it would have.
_ADD_GENERATED = _add_one("$8", on_conflict="")
_ADD_LONG = _add_one("NULL", more=", long AS (INSERT INTO {payloads} SELECT id, $8 FROM added)")
# A repeat locks nothing. If another call takes the key first, nothing is written and nothing returned.
_REFUSAL = r"(SELECT '\x8100db'::bytea || int4send(length(id)) || id FROM held)"  # {0: id} as MessagePack
_ADD_KEYED = f"""
    WITH way AS (
        SELECT WHERE NOT (EXISTS (SELECT FROM {{jobs}} WHERE id = $1) OR {logs_events("$2")}
            OR {anyone_in(STAGED)})),
    held AS (
        SELECT convert_to(holder, 'UTF8') AS id FROM way, {{holds}}
        WHERE id = $14 AND (visit_at IS NULL OR visit_at > :now)),
    taken AS (
        INSERT INTO {{holds}} AS old SELECT $14, $1, :now + $15 FROM way WHERE NOT EXISTS (SELECT FROM held)
        ON CONFLICT (id) DO UPDATE SET holder = $1, visit_at = excluded.visit_at WHERE old.visit_at <= :now
        RETURNING id),
    added AS ({INSERT}, ties) SELECT {_ROW_OF_ONE.replace("<PAYLOAD>", "$8")}, $16 FROM taken)
    {upsert_receipt("$12", "$9", "$13", f"coalesce({_REFUSAL}, {NONE_REFUSED})", "<IF>")} RETURNING value
    """.replace("<IF>", "WHERE EXISTS (SELECT FROM taken) OR EXISTS (SELECT FROM held)")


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


def _parameters_of_one(job: NewJob, sender: Sender, kept: float) -> list[Parameter]:
    queue, name, priority, keep, keep_dead, notification = _shared(
        job.queue, job.name, job.priority, job.keep, job.keep_dead
    )
    return [
        (TEXT, job.id.encode()), queue, name, (BYTEA, job.options), priority, keep, keep_dead,
        (BYTEA, job.payload), (INT8, sender.stamp.to_bytes(8)), notification,
        _cached_scalar(reply_channel() if job.watched else 0), (TEXT, sender.name), _cached_scalar(kept),
    ]  # fmt: skip


def _parameters_of_many(jobs: Sequence[NewJob], sender: Sender, kept: float) -> list[Parameter]:
    levels = list(set(map(attrgetter(*_LEVEL), jobs)))
    queues = {queue for queue, _ in levels}
    return [
        *arrays_of(NEW, new_rows(jobs)),
        scalar(sender.stamp),
        scalar(list(map(queue_id, queues))),
        scalar(notify_payloads(queues)),
        scalar(max([len(job.payload) for job in jobs]) > MAX_KEPT_PAYLOAD),
        (TEXT, sender.name),
        _cached_scalar(kept),
        *arrays_of(_LEVEL, levels),
        _cached_scalar(reply_channel()),
    ]


def insertion(prefix: str, jobs: Sequence[NewJob], sender: Sender, kept: float, notifies: bool) -> Statement:
    """Inserts jobs, with a receipt for `kept` seconds. It inserts nothing if they need the general path."""
    job = jobs[0]
    if len(jobs) == 1 and not (job.delay or job.eta):
        is_uuid7 = len(job.id) == 36 and job.id[13:15] == "-7"
        sql = _ADD_LONG if len(job.payload) > MAX_KEPT_PAYLOAD else _ADD_GENERATED if is_uuid7 else _ADD_SHORT
        parameters = _parameters_of_one(job, sender, kept)
    else:
        sql, parameters = _ADD_MANY, _parameters_of_many(jobs, sender, kept)
    return _encoded(sql.notifying if notifies else sql.quiet, prefix), parameters


def needs_at_most_a_key(job: NewJob) -> bool:
    if job.lifo or len(job.payload) > MAX_KEPT_PAYLOAD:
        return False
    if (links := job.links) is None:
        return True
    turns_away = links.unique and inserts.turns_away(links.unique)
    return bool(turns_away) and links == Links(unique=links.unique) and not (job.delay or job.eta)


def keyed_insertion(prefix: str, jobs: Sequence[NewJob], sender: Sender, kept: float) -> Statement:
    """As a quiet `insertion`, for jobs that each `needs_at_most_a_key`. It must share the app's lock."""
    locks = inserts.new_locks(jobs, now=0.0)
    ties = [job.links and encode(Relations(job.links)) for job in jobs]
    if len(jobs) == 1:
        more = scalar(locks[0].id), scalar(locks[0].visit_at, FLOAT8), scalar(ties[0])
        return _encoded(_ADD_KEYED, prefix), [*_parameters_of_one(jobs[0], sender, kept), *more]
    keys = arrays_of(UniqueLock.__struct_fields__, list(map(astuple, sorted(locks, key=attrgetter("id")))))
    parameters = [*_parameters_of_many(jobs, sender, kept), *keys, array(ties, BYTEA)]
    return _encoded(_ADD_MANY_KEYED, prefix), parameters


def add(
    session: PostgresSession, statement: Statement, jobs: Sequence[NewJob], sender: Sender
) -> dict[int, str] | None:
    """Commits a quiet insertion. Returns this try's answer or an earlier one's, or None if there is none."""
    session.announce("work", {job.queue for job in jobs}, (), False)
    try:
        [rows] = session.commit(statement)
    except Fault as fault:
        if fault.code not in (UNIQUE_VIOLATION, RECEIPT_EXISTS):
            raise
        session.roll_back()
        rows = []
    answer = rows[0][0] if rows else stored_answer(session, sender)
    return None if answer is None else dict(decode_answer(answer))


@lru_cache(maxsize=256)
def _complete(prefix: str, is_one_row: bool, notifies: bool, logs: bool) -> bytes:
    """Returns the ids of the jobs that it completed, each with its reply channel if it is yet to be told.

    With `logs`, an outcome may have an entry, which must be its job's first.
    """
    log = """logged AS (
        INSERT INTO {logs} SELECT 'job:' || id, 1, :now, attempt, kind, id, data
        FROM kept WHERE kind IS NOT NULL),"""
    count_entry = f", ties = CASE WHEN kind IS NULL THEN ties ELSE {_WITH_ONE_ENTRY} END"
    # A notification's value is void, and never NULL.
    notify = f"CASE WHEN pg_notify(concat('{{jobs}}', nullif({_REPLY}, 0)), $4) IS NULL THEN 0 END"
    # A row that changed after this statement began is locked here but not seen, and so is declined.
    sql = f"""
        WITH held AS MATERIALIZED (
            SELECT job.*, given.result, given.result IS NOT NULL AND job.keep > 0 AS is_kept
                {", given.kind, given.data" * logs}
            FROM {given(_OUTCOME_WITH_ENTRY if logs else _OUTCOME, is_one_row)}, LATERAL (
                SELECT ctid AS address, keep FROM {{jobs}}
                WHERE id = given.id AND token = given.token
                    AND (ties IS NULL OR given.result IS NOT NULL AND keep > 0 AND {_HAS_ONLY_A_LOG})
                    {"AND (ties IS NULL OR kind IS NULL)" * logs}
                    AND queue <> ALL(ARRAY(
                        SELECT substr(id, 7) FROM {{limits}} WHERE id >= 'queue:' AND id < 'queue;'))
                FOR UPDATE SKIP LOCKED) AS job),
        kept AS (
            UPDATE {{jobs}} AS target
            SET state = {COMPLETED}, result = held.result, ended_at = :now, at = :now + held.keep,
                token = NULL, place = NULL {count_entry * logs}
            FROM held WHERE is_kept AND target.ctid = address
            RETURNING id, size, watched, stamp {", retries + losses + 1 AS attempt, kind, data" * logs}),
        {log * logs}
        dropped AS (
            DELETE FROM {{jobs}} WHERE ctid = ANY(ARRAY(SELECT address FROM held WHERE NOT is_kept))
            RETURNING id, size, watched, stamp),
        done AS (SELECT id, size, watched, stamp FROM kept UNION ALL SELECT * FROM dropped),
        shortened AS (
            DELETE FROM {{payloads}} WHERE id AMONG [SELECT id FROM done WHERE size > {MAX_KEPT_PAYLOAD}])
        SELECT id, CASE WHEN watched THEN {notify if notifies else _REPLY} END FROM done"""
    return _encoded(sql, prefix)


def complete(
    session: PostgresSession, prefix: str, outcomes: Sequence[Outcome], may_notify: bool
) -> list[str]:
    """If it `may_notify`, a lone job does so with its commit, which saves a trip."""
    rows: list[Row] = [(outcome.id, outcome.token, outcome.result) for outcome in outcomes]
    if logs := any(map(attrgetter("entry"), outcomes)):
        entries = [(it.entry.kind, it.entry.data) if it.entry else (None, None) for it in outcomes]
        rows = [row + entry for row, entry in zip(rows, entries, strict=True)]
    parameters = columns_of(_OUTCOME_WITH_ENTRY if logs else _OUTCOME, rows)
    if notifies := may_notify and len(rows) == 1 and not logs:
        parameters.append(scalar(notify_payloads((), [outcomes[0].id])[0]))
    [done] = session.exchange([(_complete(prefix, len(rows) == 1, notifies, logs), parameters)])
    session.tell_watchers(done)
    return [job_id for job_id, _ in done]


_REMEMBERED_JOBS = 4_096
_REPORT = ("id", "token", "meta", "seen", "ties")
_ENTRY = ("job_id", "number", "attempt", "kind", "data")
_WRITE_REPORTS = f"""
    WITH held AS MATERIALIZED (
        SELECT given.*, address FROM {given(_REPORT, False)}, LATERAL (
            SELECT ctid AS address FROM {{jobs}} AS job
            WHERE id = given.id AND token = given.token AND ties IS NOT DISTINCT FROM seen
                AND NOT {logs_events("job.queue")}
            FOR UPDATE SKIP LOCKED) AS job),
    written AS (
        UPDATE {{jobs}} AS target SET meta = coalesce(held.meta, target.meta), ties = held.ties
        FROM held WHERE target.ctid = address
        RETURNING target.id, watched, stamp, retries + losses + 1 AS attempt),
    logged AS (
        INSERT INTO {{logs}}
        SELECT 'job:' || id, number, :now, coalesce(nullif(entry.attempt, 0), written.attempt), kind, id, data
        FROM unnest($6, $7, $8, $9, $10) AS entry({", ".join(_ENTRY)}) JOIN written ON id = job_id)
    SELECT id, CASE WHEN watched THEN {_REPLY} END, true, NULL FROM written
    UNION ALL SELECT id, NULL, false, (SELECT ties FROM {{jobs}} WHERE id = given.id AND token = given.token)
    FROM {given(_REPORT, False)} WHERE id NOT IN (SELECT id FROM written)"""


class _Seen:
    relations: bytes | None = None


class Reports:
    """Writes reports with one statement, which locks only their jobs.

    A job's relations count its log, and SQL cannot edit them. So a report replaces the relations that this
    process last saw, if they are still there. If not, the statement returns them for a second try.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._seen = lru_cache(_REMEMBERED_JOBS)(lambda job_id, token: _Seen())

    def write(self, session: PostgresSession, reports: Sequence[Report], stamp: int) -> list[Report]:
        """Returns those that are left for the general path. `stamp` is as in `leases.report`."""
        left: list[Report] = []
        for _ in range(2):
            if reports:
                reports = self._try(session, reports, stamp, left)
        return [*left, *reports]

    def _try(
        self, session: PostgresSession, reports: Sequence[Report], stamp: int, left: list[Report]
    ) -> list[Report]:
        """Returns those whose relations were not as expected, and adds other failures to `left`."""
        rows, entries = {}, []
        for each in reports:
            seen = ties = self._seen(each.id, each.token).relations
            if each.entries:
                relations = Relations() if seen is None else decode_relations(seen)
                if relations.report_stamp == stamp:  # only its reply was lost
                    continue
                for entry in each.entries:
                    relations.logged += 1
                    entries.append((each.id, relations.logged, entry.attempt, entry.kind, entry.data))
                relations.report_stamp = stamp
                ties = encode(relations)
            rows[each.id] = (each.id, each.token, each.meta, seen, ties)
        parameters = [*arrays_of(_REPORT, list(rows.values())), *arrays_of(_ENTRY, entries)]
        [found] = session.exchange([(_encoded(_WRITE_REPORTS, self._prefix), parameters)])
        by_id = {each.id: each for each in reports}
        again: list[Report] = []
        for job_id, _, is_written, stored in found:
            _, token, _, seen, ties = rows[job_id]
            self._seen(job_id, token).relations = ties if is_written else stored
            if not is_written:
                (left if stored == seen else again).append(by_id[job_id])
        session.tell_watchers(found)
        return again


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
                AND (ties IS NULL OR (
                    (SELECT id FROM {{lines}} ORDER BY id LIMIT 1) IS NULL
                    AND position('{USES}' IN ties) = 0))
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
    relations = NO_RELATIONS if row[-1] is None else decode_relations(row[-1])
    job.links, job.has_log = relations.links, relations.logged > 0
    return job
