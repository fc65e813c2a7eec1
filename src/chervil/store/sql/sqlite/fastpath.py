"""The fast path: reports, jobs with no relations, and adds whose only relation is a free unique key."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter

from msgspec.structs import astuple

from chervil.store.records import MAX_KEPT_PAYLOAD, Entry, Links, NewJob, Outcome, Report, UniqueMode
from chervil.store.replies import reply_channel
from chervil.store.sql.inserts import new_locks
from chervil.store.sql.places import last_place, waiting_in
from chervil.store.sql.schema import (
    COMPLETED,
    DELAYED,
    INSERT_LOGS,
    WAITING,
    Relations,
    UniqueLock,
    any_limits_of,
    decode_relations,
    encode,
    has_only_a_log,
    queue_id,
)
from chervil.store.sql.session import Bulk, Declined, Row
from chervil.store.sql.sqlite.connection import SqliteSession

# A stamp tells a call which jobs it has added itself. These calls add all or nothing, so theirs is free to
# name a reply channel.
_COLUMNS = (
    "id", "queue", "name", "payload", "options", "priority", "keep", "keep_dead",
    "size", "state", "rank", "at", "created_at", "stamp",
)  # fmt: skip
_INSERT_JOBS = Bulk("insert", "jobs", _COLUMNS)
_INSERT_KEYED_JOBS = Bulk("insert", "jobs", (*_COLUMNS, "ties"))
_INSERT_LOCKS = Bulk("insert", UniqueLock.table, UniqueLock.__struct_fields__)
_INSERT_PAYLOADS = Bulk("insert", "payloads", ("id", "payload"))
_LOGS_EVENTS = "SELECT 1 FROM {limits} WHERE id AMONG :queues AND events"
# If the queue logs events, the stamp is NULL, which its column refuses.
_INSERT_ALONE = f"""
    INSERT INTO {{jobs}} ({", ".join(_COLUMNS)}) VALUES ({"?, " * _COLUMNS.index("at")}
        {last_place(f"{waiting_in('?2', '?11')} AND ?10 = {WAITING}", "?12")}, ?13,
        (SELECT ?14 WHERE NOT EXISTS (SELECT 1 FROM {{limits}} WHERE id = 'queue:' || ?2 AND events)))"""
_LAST_PLACE = f"SELECT {last_place(waiting_in(':queue', ':rank'))}"

_BEFORE_COMPLETING = f"""
    SELECT {any_limits_of("queue")},
        EXISTS (SELECT 1 FROM {{payloads}}), (SELECT max(-stamp, 0) FROM {{jobs}} WHERE id = :lone)"""
_KEEP = f"""
    UPDATE {{jobs}} AS job
    SET state = {COMPLETED}, result = given.result, ended_at = given.now, at = given.now + keep,
        token = NULL, place = NULL
    FROM GIVEN WHERE job.id = given.id AND job.token = given.token AND keep > 0
        AND (ties IS NULL OR {has_only_a_log("x'{}'")})"""
_DROP = """
    DELETE FROM {jobs} WHERE ties IS NULL AND (id, token) IN (SELECT given.id, given.token FROM GIVEN)"""
_UNLIMITED = "AND NOT EXISTS (SELECT 1 FROM {limits} WHERE id = 'queue:' || queue)"
_HELD = f"SELECT id, token FROM {{jobs}} WHERE id AMONG :ids AND ties IS NULL {_UNLIMITED}"
_LOGS_SO_FAR = "SELECT id, token, queue, ties, retries + losses + 1 FROM {jobs} WHERE id AMONG :ids"
_SET_LOGGED = Bulk("update", "jobs", ("id", "ties", "meta"), ("id",), optional=("meta",))
_LEASE = ("id", "token")
_DEFAULT_MODE = UniqueMode.UNTIL_ENDED


def _due_time(job: NewJob, now: float) -> float:
    """When a delayed job is due, or 0 if it is due already."""
    due = max(now + job.delay, job.eta or 0.0)
    return due if due > now else 0.0


def add_alone(session: SqliteSession, job: NewJob) -> None:
    """Adds one short job with one statement, which needs no transaction around it."""
    now = session.now
    due = (job.delay or job.eta) and _due_time(job, now)
    # sqlite3 looks for an adapter for bytes, which takes longer than these copies.
    values = (
        job.id, job.queue, job.name, bytearray(job.payload), bytearray(job.options), job.priority, job.keep,
        job.keep_dead, len(job.payload), DELAYED if due else WAITING, 0 if due else -job.priority,
        due or now, now, -reply_channel() if job.watched else 0,
    )  # fmt: skip
    session.execute(_INSERT_ALONE, values)
    session.announcements.append(("work", (job.queue,), (), False, 0))


def add(session: SqliteSession, jobs: Sequence[NewJob]) -> None:
    """Adds a batch. A unique key that is not free fails its insert, and is left to the general path."""
    now, levels = session.now, set(map(attrgetter("queue", "priority"), jobs))
    queues = {queue for queue, _ in levels}
    if session.read(_LOGS_EVENTS, queues=list(map(queue_id, queues))):
        raise Declined
    place = max(session.read(_LAST_PLACE, queue=queue, rank=-priority)[0][0] for queue, priority in levels)
    rows: list[Row] = [
        (
            job.id, job.queue, job.name,
            job.payload if (size := len(job.payload)) <= MAX_KEPT_PAYLOAD else None,
            job.options, job.priority, job.keep, job.keep_dead, size,
            DELAYED if (due := (job.delay or job.eta) and _due_time(job, now)) else WAITING,
            0 if due else -job.priority, due or place, now, -reply_channel() if job.watched else 0,
        )
        for job in jobs
    ]  # fmt: skip
    if locks := new_locks(jobs, now):
        session.write_many(_INSERT_LOCKS, list(map(astuple, locks)))
        rows = [
            (*row, job.links and encode(Relations(job.links))) for row, job in zip(rows, jobs, strict=True)
        ]
    session.write_many(_INSERT_KEYED_JOBS if locks else _INSERT_JOBS, rows)
    long = [(job.id, job.payload) for job in jobs if len(job.payload) > MAX_KEPT_PAYLOAD]
    session.write_many(_INSERT_PAYLOADS, long)
    session.announce("work", queues, (), False)


def needs_at_most_a_key(job: NewJob) -> bool:
    """Only the default mode counts. The others are there for repeats, so their keys are seldom free."""
    if (links := job.links) is None:
        return not job.lifo
    unique = links.unique
    return not job.lifo and bool(unique and unique.mode == _DEFAULT_MODE) and links == Links(unique=unique)


def complete(session: SqliteSession, outcomes: Sequence[Outcome]) -> list[str]:
    """Completes all of these, or declines. To ask which rows a statement changed would cost a fifth more."""
    lone = outcomes[0].id if len(outcomes) == 1 else None  # a batch wakes every waiter, but only once
    [(has_limits, has_long_payloads, reply)] = session.read(_BEFORE_COMPLETING, lone=lone)
    unlimited, now = _UNLIMITED if has_limits else "", session.now
    valued = [(it.id, it.token, it.result, now) for it in outcomes if it.result is not None]
    done = session.write_over(f"{_KEEP} {unlimited}", ("id", "token", "result", "now"), valued)
    if done < len(valued):
        done += session.write_over(f"{_DROP} AND keep = 0 {unlimited}", _LEASE, [row[:2] for row in valued])
    if len(valued) < len(outcomes):
        empty = [(it.id, it.token) for it in outcomes if it.result is None]
        done += session.write_over(f"{_DROP} {unlimited}", _LEASE, empty)
    if done < len(outcomes):
        raise Declined
    ids = [outcome.id for outcome in outcomes]
    if has_long_payloads:
        session.write("DELETE FROM {payloads} WHERE id AMONG :ids", ids=ids)
    if entries := {it.id: [Entry(it.entry.kind, it.entry.data)] for it in outcomes if it.entry}:
        kept = session.read(_LOGS_SO_FAR, ids=list(entries))
        _log(session, [(job, None, entries[job[0]]) for job in kept])
    session.announcements.append(("jobs", (), ids, False, reply or 0))
    return ids


def report(session: SqliteSession, reports: Sequence[Report]) -> list[str]:
    """Returns the stale ids. It declines if a queue keeps a log, or a job has two reports."""
    ids = [each.id for each in reports]
    jobs = {row[0]: row for row in session.read(_LOGS_SO_FAR, ids=ids)}
    queues = [queue_id(queue) for queue in {row[2] for row in jobs.values()}]
    if len(set(ids)) < len(ids) or session.read(_LOGS_EVENTS, queues=queues):
        raise Declined
    held = {it.id: it for it in reports if it.id in jobs and jobs[it.id][1] == it.token}
    _log(session, [(jobs[it.id], it.meta, it.entries) for it in held.values()])
    session.announce("jobs", (), list(held), False)
    return [job_id for job_id in ids if job_id not in held]


def _log(session: SqliteSession, writes: Iterable[tuple[Row, bytes | None, Sequence[Entry]]]) -> None:
    """Gives each job, as a row of `_LOGS_SO_FAR`, its meta and its entries. No index of jobs is touched."""
    jobs, rows = [], []
    for (job_id, _, _, ties, attempt), meta, entries in writes:
        if entries:
            relations = Relations() if ties is None else decode_relations(ties)
            for it in entries:
                relations.logged += 1
                at = (f"job:{job_id}", relations.logged, session.now)
                rows.append((*at, it.attempt or attempt, it.kind, job_id, it.data))
            ties = encode(relations)
        jobs.append((job_id, ties, meta))
    session.write_many(_SET_LOGGED, jobs)
    session.write_many(INSERT_LOGS, rows)


def without_relations(session: SqliteSession, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Those that `complete` would not decline, as things stand."""
    held = set(session.read(_HELD, ids=[outcome.id for outcome in outcomes]))
    return [outcome for outcome in outcomes if (outcome.id, outcome.token) in held]
