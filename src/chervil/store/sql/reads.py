"""Reads, none of which takes a lock."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from msgspec import DecodeError, json

from chervil.exceptions import InvalidOption
from chervil.store.records import (
    MAX_BATCH_BYTES,
    MAX_BATCH_JOBS,
    MAX_WATCHED_PRIORITIES,
    STATES,
    Entry,
    JobRecord,
    Limits,
    Page,
    Query,
    Scope,
    Span,
    State,
)
from chervil.store.replies import reply_channel
from chervil.store.sql.schema import (
    COMPLETED,
    DELAYED,
    FAILED,
    GONE,
    LIMITS,
    NO_RELATIONS,
    STAGED,
    WAITING,
    anyone_in,
    decode_relations,
    id_of,
    scope_of,
)
from chervil.store.sql.session import Row, Session

# The queues that have jobs, found with one step through the index for each.
QUEUES = """
    WITH RECURSIVE queues(name) AS (
        SELECT (SELECT queue FROM {jobs} ORDER BY queue LIMIT 1)
        UNION ALL
        SELECT (SELECT queue FROM {jobs} WHERE queue > queues.name ORDER BY queue LIMIT 1)
        FROM queues WHERE name IS NOT NULL)
"""
_RECORDS = """
    SELECT id, queue, name, state,
        coalesce(payload, (SELECT payload FROM {payloads} AS long WHERE long.id = job.id)),
        options, priority, retries, losses, created_at, at, started_at, ended_at, result, meta, cause, ties,
        watched
    FROM {jobs} AS job WHERE id AMONG :ids"""
# Whether the process whose reply channel is :reply will be told when the job ends.
IS_HEARD = "(watched AND (stamp >= 0 OR stamp + :reply = 0))"
_RECORDS_AND_IS_HEARD = _RECORDS.replace("watched", IS_HEARD)
# A staged job that reuses an id waits under that id, a tilde and some hexadecimal digits.
_RECORDS_AND_SUCCESSORS = _RECORDS.replace(
    "watched",
    f"""{IS_HEARD}, CASE WHEN state >= {COMPLETED} AND {anyone_in(STAGED)} THEN (
        SELECT id FROM {{jobs}} AS later WHERE line = '{STAGED}' AND later.id ~ '~[0-9a-f]+$'
            AND later.id > job.id || '~' AND later.id < job.id || '~g' LIMIT 1) END""",
)
_WEIGHT = f"""
    CASE WHEN state = {COMPLETED} THEN coalesce(length(payload), 0) ELSE size END
    + length(options) + coalesce(length(result), 0) + coalesce(length(meta), 0)"""
_SMALL_RECORDS = f"""{_RECORDS}
    AND state = {COMPLETED} AND meta IS NULL AND {_WEIGHT} + coalesce(length(ties), 0) <= :most"""


def states_table(states: Iterable[int]) -> str:
    return f"({' UNION ALL '.join(f'SELECT {state} AS state' for state in states)}) AS states"


def get(session: Session, ids: Sequence[str], if_watched: bool = False) -> list[JobRecord | None]:
    """With `if_watched`, the list is empty if one of them could end without this process being told."""
    rows = session.read(_RECORDS_AND_IS_HEARD, ids=ids, reply=reply_channel())
    return [] if if_watched and not _are_heard(rows) else _in_order(ids, rows)


def _are_heard(rows: Iterable[Row]) -> bool:
    return all(row[17] or row[3] >= COMPLETED for row in rows)


def get_small(session: Session, ids: Sequence[str], most_bytes: int) -> list[JobRecord]:
    return list(map(_record, session.read(_SMALL_RECORDS, ids=ids, most=most_bytes)))


def get_latest(session: Session, ids: Sequence[str], if_watched: bool = False) -> list[JobRecord | None]:
    """As `get`, but a staged job stands in for the ended one whose id it will take."""
    rows = session.read(_RECORDS_AND_SUCCESSORS, ids=ids, reply=reply_channel())
    if if_watched and not _are_heard(rows):
        return []
    if replaced := {row[18]: row[0] for row in rows if row[18]}:
        staged = session.read(_RECORDS, ids=list(replaced))
        if len(staged) < len(replaced):  # one has been admitted since
            return get_latest(session, ids, if_watched)
        rows += [(replaced[row[0]], *row[1:]) for row in staged]
    return _in_order(ids, rows)


def _in_order(ids: Sequence[str], rows: Iterable[Row]) -> list[JobRecord | None]:
    records = {row[0]: _record(row) for row in rows if row[3] != GONE}
    return list(map(records.get, ids))


def _record(row: Row) -> JobRecord:
    relations = NO_RELATIONS if row[16] is None else decode_relations(row[16])
    return JobRecord(
        id=row[0],
        queue=row[1],
        name=row[2],
        state=STATES[row[3]],
        payload=row[4],
        options=row[5],
        priority=row[6],
        retries=row[7],
        losses=row[8],
        created_at=row[9],
        due_at=row[10] if row[3] == DELAYED else None,
        started_at=row[11],
        ended_at=row[12],
        result=row[13],
        meta=row[14],
        cause=row[15],
        pending=relations.pending,
        links=relations.links,
        awaits=relations.awaits if row[3] == DELAYED else (),
    )


def _scan(query: Query) -> tuple[str, str, tuple[str, ...], bool]:
    """The narrowest index for a query: its tables, condition and order, and whether to go backwards."""
    jobs = "{jobs} AS job"
    if query.tag is not None:
        return f"{{tags}} AS tags CROSS JOIN {jobs}", "tag = :tag AND job.id = tags.id", ("tags.id",), False
    if query.cause is not None:
        return jobs, "cause = :cause", ("seq",), False
    if query.workflow is not None:
        return jobs, "workflow = :workflow", ("seq",), False
    if query.queue is None:
        return jobs, "true", ("id",), False
    if query.state is None:
        return jobs, "queue = :queue", ("state", "rank", "at", "seq"), False
    has_ended = STATES.index(query.state) >= COMPLETED
    return jobs, "queue = :queue AND state = :state", ("rank", "at", "seq"), has_ended


def find(session: Session, query: Query, limit: int, cursor: str | None) -> Page:
    """The cursor is a position in an index, so it outlives the job that was there."""
    tables, condition, order, backwards = _scan(query)
    state = None if query.state is None else STATES.index(query.state)
    wanted = {"queue": query.queue, "state": state, "name": query.name, "workflow": query.workflow}
    params: dict[str, Any] = {**wanted, "cause": query.cause, "tag": query.tag}
    filters = [f"{column} = :{column}" for column in (*wanted, "cause") if params[column] is not None]
    if query.short_name is not None:
        params |= {"ending": f".{query.short_name}", "size": len(query.short_name)}
        filters.append("substr('.' || name, length(name) + 1 - CAST(:size AS integer)) = :ending")
    if cursor is not None:
        after = {f"after{index}": value for index, value in enumerate(_position(cursor, len(order)))}
        params |= after
        condition += f" AND ({', '.join(order)}) {'<' if backwards else '>'} (:{', :'.join(after)})"
    # Where the index alone decides, there is no need to look further than one page.
    is_exact = all(test in condition for test in filters)
    scanned = min(limit + 1, MAX_BATCH_JOBS) if is_exact else MAX_BATCH_JOBS
    rows = session.read(
        f"""SELECT job.id, {" AND ".join([f"state <> {GONE}", *filters])}, {_WEIGHT}, {", ".join(order)}
        FROM {tables} WHERE {condition}
        ORDER BY {", ".join(f"{column} DESC" if backwards else column for column in order)} LIMIT :count""",
        count=scanned,
        **params,
    )
    ids: list[str] = []
    room, seen = MAX_BATCH_BYTES, 0
    for job_id, matches, weight, *_ in rows:
        if matches:
            room -= weight
            if ids and (room < 0 or len(ids) == limit):
                break
            ids.append(job_id)
        seen += 1
    is_last = seen == len(rows) < scanned
    # A job may have moved on between the two reads.
    jobs = [job for job in get(session, ids) if job and query.state in (None, job.state)]
    return Page(jobs, None if is_last else json.encode(rows[seen - 1][3:]).decode())


def dead_span(session: Session, queue: str, after: str | None, until: str | None) -> Span:
    params: dict[str, Any] = {"queue": queue}
    jobs = f"FROM {{jobs}} WHERE queue = :queue AND state = {FAILED}"
    for name, test, cursor in (("after", "<", after), ("until", ">=", until)):
        if cursor is not None:
            bound = {f"{name}{index}": value for index, value in enumerate(_position(cursor, 3))}
            params |= bound
            jobs += f" AND (rank, at, seq) {test} (:{', :'.join(bound)})"
    rows = f"SELECT rank, at, seq {jobs} ORDER BY rank DESC, at DESC, seq DESC"
    # A job that is retried and fails again keeps its `seq`, but expires later.
    [(number, *sums)] = session.read(
        f"""SELECT count(*), sum(CAST(seq AS float8)), sum(at - CAST(at AS bigint)), sum(at)
        FROM ({rows} LIMIT {MAX_BATCH_JOBS + 1}) AS span""",
        **params,
    )
    if number <= MAX_BATCH_JOBS:
        return Span(number, repr([number, *sums]), None)
    last = session.read(f"{rows} LIMIT 1 OFFSET {MAX_BATCH_JOBS - 1}", **params)
    cut = json.encode(last[0]).decode() if last else until
    span = dead_span(session, queue, after, cut)
    return Span(span.count, span.digest, span.cursor or (cut if last else None))


def _position(cursor: str, length: int) -> list[int | float | str]:
    try:
        position = json.decode(cursor, type=list[int | float | str])
    except DecodeError:
        position = []
    if len(position) != length:
        raise InvalidOption("This cursor is not from a page of the same search. Start again without one.")
    return position


def in_use(session: Session, column: str, names: Sequence[str]) -> set[str]:
    rows = session.read(
        f"""SELECT named.value FROM EACH(:names) AS named
        WHERE (SELECT 1 FROM {{jobs}} WHERE {column} = named.value AND state <> {GONE} LIMIT 1) = 1""",
        names=names,
    )
    return {name for (name,) in rows}


def count(session: Session, queue: str | None, cap: int | None) -> dict[str, dict[State, int]]:
    jobs = "{jobs} WHERE queue = queues.name AND state = states.state"
    counted = jobs if cap is None else f"(SELECT 1 FROM {jobs} LIMIT :cap) AS found"
    rows = session.read(
        f"""{QUEUES if queue is None else "WITH queues(name) AS (SELECT :queue)"}
        SELECT name, state, (SELECT count(*) FROM {counted})
        FROM queues CROSS JOIN {states_table(range(len(STATES)))}""",
        queue=queue,
        cap=cap,
    )
    counts: dict[str, dict[State, int]] = {}
    for name, state, number in rows:
        if number:
            counts.setdefault(name, {})[STATES[state]] = number
    return counts


def longest_waits(session: Session, queues: Sequence[str]) -> dict[str, float]:
    """A waiting job's place is when it was made ready, negated if it went to the front."""
    waiting = f"FROM {{jobs}} WHERE state = {WAITING} AND queue"
    level = f"{waiting} = levels.name AND rank = levels.rank"
    rows = session.read(
        f"""WITH RECURSIVE levels(name, rank, depth) AS (
            SELECT named.value, (SELECT rank {waiting} = named.value ORDER BY rank DESC LIMIT 1), 1
            FROM EACH(:queues) AS named
            UNION ALL
            SELECT levels.name,
                (SELECT rank {waiting} = levels.name AND rank < levels.rank ORDER BY rank DESC LIMIT 1),
                depth + 1
            FROM levels WHERE rank IS NOT NULL AND depth < {MAX_WATCHED_PRIORITIES})
        SELECT levels.name,
            max((SELECT :now - at {level} AND at >= 0 ORDER BY at LIMIT 1)),
            max((SELECT :now + at {level} AND at < 0 ORDER BY at DESC LIMIT 1))
        FROM levels WHERE rank IS NOT NULL GROUP BY levels.name""",
        queues=queues,
    )
    return {name: max(in_turn or 0.0, at_front or 0.0, 0.0) for name, in_turn, at_front in rows}


def read_log(session: Session, log: str, after: int, limit: int) -> list[Entry]:
    page = "FROM {logs} WHERE log = :log AND number > :after ORDER BY number LIMIT :count"
    sizes = session.read(f"SELECT length(data) {page}", log=log, after=after, count=limit)
    if not sizes:
        return []
    fitting = sum(total <= MAX_BATCH_BYTES for total in accumulate(size for (size,) in sizes))
    rows = session.read(
        f"SELECT kind, data, job_id, attempt, number, at {page}", log=log, after=after, count=max(1, fitting)
    )
    return [Entry(*row) for row in rows]


def limits(session: Session, kind: str, name: str | None) -> dict[Scope, Limits]:
    first = f"{kind}:" if name is None else id_of(Scope(kind, name))
    rows = session.read(
        f"{LIMITS} WHERE id >= :first AND id < :past",
        first=first,
        past=f"{kind};" if name is None else f"{first};",
    )
    return {
        scope: Limits(concurrency, rate, bool(paused), bool(events), burst, bool(is_quota))
        for scope_id, concurrency, rate, paused, events, burst, is_quota in rows
        if name in (None, (scope := scope_of(scope_id)).name)
    }


def entries(session: Session, space: str, keys: Sequence[str] | None) -> dict[str, bytes]:
    sql = "SELECT key, value FROM {entries} WHERE space = :space AND (visit_at IS NULL OR visit_at > :now)"
    if keys is None:
        return dict(session.read(sql, space=space))
    return dict(session.read(f"{sql} AND key AMONG :keys", space=space, keys=list(keys)))
