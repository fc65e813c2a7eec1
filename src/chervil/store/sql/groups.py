"""The fast path for groups that run one job at a time: a completed job hands its place to the next in line.

The line's count of jobs out stays at one, so a few narrow statements do what `moves` does with whole rows.
Rows are locked in the general path's order, which can therefore take over in the same transaction.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from chervil.store.records import MAX_KEPT_PAYLOAD, Links, Outcome
from chervil.store.sql.places import Places
from chervil.store.sql.schema import (
    COMPLETED,
    IN_LINE,
    OUTSIDE,
    PASSED,
    WAITING,
    Relations,
    any_limits_of,
    decode_relations,
    encode,
    group_id,
    queue_id,
)
from chervil.store.sql.session import Bulk, Row, Session

_JOBS = """
    SELECT id, token, ties, queue, keep, size, watched, HANDLE FROM {jobs}
    WHERE id AMONG :ids ORDER BY id FOR UPDATE"""
_LIMITS = f"""
    SELECT 1 WHERE {any_limits_of("group")} OR EXISTS (SELECT 1 FROM {{limits}} WHERE id AMONG :queues)"""
_LINES = """
    SELECT id, blocked FROM {lines}
    WHERE id AMONG :ids AND let_out = 1 AND unclaimed = 0 AND paid_until <= :now AND visit_at IS NULL
    ORDER BY id FOR UPDATE"""
_HEADS = """
    SELECT job.at, job.seq, job.id, job.ties, job.queue, job.priority, job.place
    FROM EACH(:lines) AS lines CROSS JOIN {jobs} AS job
    WHERE job.HANDLE = (SELECT HANDLE FROM {jobs} WHERE line = lines.value ORDER BY at, seq LIMIT 1)
    FOR UPDATE OF job"""
_KEEP = Bulk("update", "jobs", ("id", "ties", "result", "at", "ended_at", "state", "token", "place"), ("id",))
_LET_OUT = Bulk("update", "jobs", ("id", "ties", "at", "rank", "state", "line"), ("id",))


def has_only_a_key(links: Links | None) -> bool:
    return links is not None and links.group_key is not None and links == Links(group_key=links.group_key)


def complete(session: Session, outcomes: Sequence[Outcome]) -> bool:
    """Completes all these jobs, whose links are only a group key, or writes nothing and returns False."""
    by_id = {each.id: each for each in outcomes}
    jobs = session.read(_JOBS, ids=list(by_id))
    if len(jobs) < len(outcomes) or session.has_staged:
        return False
    now, line_ids = session.now, []
    kept: list[Row] = []
    dropped = []
    for job_id, token, ties, queue, keep, _, _, handle in jobs:
        outcome = by_id[job_id]
        if token != outcome.token or not (moved := _moved(ties, PASSED, OUTSIDE)):
            return False
        key, ties = moved
        line_ids.append(group_id(queue, key))
        if outcome.result is None or not keep:
            dropped.append(handle)
        else:
            kept.append((job_id, ties, outcome.result, now + keep, now, COMPLETED, None, None))
    queues = list(map(queue_id, {job[3] for job in jobs}))
    limits, lines = session.read_all([(_LIMITS, {"queues": queues}), (_LINES, {"ids": line_ids})])
    if limits or len(lines) < len(jobs):
        return False
    going_on = [line_id for line_id, blocked in lines if blocked]
    if going_on and not _let_heads_out(session, going_on):
        return False

    if len(going_on) < len(lines):
        emptied = [line_id for line_id, blocked in lines if not blocked]
        session.write("DELETE FROM {lines} WHERE id AMONG :ids", ids=emptied)
    if dropped:
        session.write("DELETE FROM {jobs} WHERE HANDLE AMONG :handles", handles=dropped)
    session.write_many(_KEEP, kept)
    if long := [job[0] for job in jobs if job[5] > MAX_KEPT_PAYLOAD]:
        session.write("DELETE FROM {payloads} WHERE id AMONG :ids", ids=long)
    session.announce("jobs", (), [job[0] for job in jobs if job[6]], False)
    return True


def _let_heads_out(session: Session, line_ids: list[str]) -> bool:
    """Makes the first job of each line ready, or writes nothing and returns False."""
    session.wait_for_locks(in_order=False)
    heads = sorted(session.read(_HEADS, lines=line_ids))
    if len(heads) < len(line_ids):
        return False
    now, places = session.now, Places(session, [])
    rows: list[Row] = []
    for _, _, job_id, ties, queue, priority, old_place in heads:
        if old_place is not None or not (moved := _moved(ties, IN_LINE, PASSED)):
            return False
        place = places.at_back(queue, priority, now)
        rows.append((job_id, moved[1], place, -priority, WAITING, None))
    session.write_many(_LET_OUT, rows)
    session.write("UPDATE {lines} SET blocked = blocked - 1 WHERE id AMONG :ids", ids=line_ids)
    session.announce("work", {head[4] for head in heads}, (), False)
    return True


@lru_cache(maxsize=4096)  # a group's jobs mostly have the same relations
def _moved(ties: bytes | None, standing: int, new_standing: int) -> tuple[str | None, bytes] | None:
    """A job's group key and new relations. None if they have more than its links and this `standing`."""
    relations = Relations() if ties is None else decode_relations(ties)
    if (links := relations.links) is None or relations != Relations(links, in_group=standing):
        return None
    return links.group_key, encode(Relations(links, in_group=new_standing))
