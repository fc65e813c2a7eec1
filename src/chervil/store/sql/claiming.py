"""Looking at the heads of queues, and leasing the jobs there if no limit or line concerns them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest
from typing import TypeVar

from msgspec import Struct

from chervil.store.records import MAX_BATCH_BYTES, PARENT_BYTES, Claim, ClaimedJob, Links, owner_key
from chervil.store.sql.rows import (
    ACTIVE,
    DELAYED,
    STAGED,
    WAITING,
    anyone_in,
    decode_ties,
    group_id,
    task_id,
)
from chervil.store.sql.session import Declined, Row, Session

Item = TypeVar("Item")

# Jobs that another transaction has locked may be left where they are, and no hint would say so.
AFTER_A_SKIP = 0.005

HEAD = f"FROM {{jobs}} AS job WHERE queue = :queue AND state = {WAITING} ORDER BY rank, at, seq"
_ANY_LINE_LIMITS = """
    EXISTS (SELECT 1 FROM {limits} WHERE id >= 'group:' AND id < 'group;')
    OR EXISTS (SELECT 1 FROM {limits} WHERE id >= 'task:')"""
SURVEY = f"""
    SELECT queues.value,
        (SELECT coalesce(ties, :no_ties) {HEAD.replace(":queue", "queues.value")} LIMIT 1),
        (SELECT at FROM {{jobs}} WHERE queue = queues.value AND state = {DELAYED} AND rank = 0
            ORDER BY at LIMIT 1) - :now,
        (SELECT paused FROM {{limits}} WHERE id = 'queue:' || queues.value),
        {anyone_in(STAGED)}, {_ANY_LINE_LIMITS}
    FROM EACH(:queues) AS queues"""
_PLAIN_HEADS = f"""
    SELECT id, name, payload, options, priority, retries, losses, created_at, ties, size, HANDLE
    {HEAD} LIMIT :count FOR UPDATE SKIP LOCKED"""
LEASE = f"""
    UPDATE {{jobs}}
    SET state = {ACTIVE}, rank = 0, place = at, at = :now + :lease, started_at = :now, token = :token"""
_LEASE_HEADS = f"{LEASE} WHERE HANDLE AMONG :handles"
_LONG_PAYLOADS = """
    SELECT id, payload FROM {payloads}
    WHERE id AMONG [SELECT id FROM {jobs} WHERE id AMONG :ids AND token = :token]"""
_LIMITED = "SELECT 1 FROM {limits} WHERE id AMONG :scopes AND (rate > 0 OR substr(id, 1, 5) = 'task:')"


class Request(Struct):
    queues: list[str]
    limit: int
    lease: float
    token: int
    free_slots: int
    unbuffered: Collection[str]
    likely_weight: int  # that of the last job seen

    def worth_reading(self, found: int, room: int) -> int:
        """How many more heads to ask for. To read and lock those that will not fit is wasted work."""
        return min(self.limit - found, max(room, 0) // (self.likely_weight + 1) + 1)


class Survey(Struct):
    """What one read says about some queues, leaving out those that are paused."""

    ready: list[str]
    due: list[str]
    next_due: float | None  # in seconds
    has_limits: bool
    has_lines: bool  # whether a line holds the head of a queue
    has_staged: bool
    has_line_limits: bool = False  # whether any task or group has limits


def survey(session: Session, queues: Sequence[str]) -> Survey:
    return summarize(session.read(SURVEY, queues=queues, no_ties=b""))


def summarize(rows: Iterable[Row]) -> Survey:
    found = Survey([], [], None, False, False, False)
    for queue, ties, due_in, paused, staged, line_limits in rows:
        found.has_staged, found.has_line_limits = bool(staged), bool(line_limits)
        if paused:
            continue
        if ties is not None:
            found.ready.append(queue)
            found.has_limits |= paused is not None
            found.has_lines |= bool(ties) and decode_ties(ties).concerns_lines
        if due_in is not None:
            if due_in <= 0:
                found.due.append(queue)
            found.next_due = sooner(found.next_due, max(due_in, 0.0))
    return found


def sooner(first: float | None, second: float) -> float:
    return second if first is None else min(first, second)


def in_turn(heads: Sequence[list[Item]]) -> Iterable[Item]:
    if len(heads) == 1:
        return heads[0]
    return [item for turn in zip_longest(*heads) for item in turn if item is not None]


def share(wanted: int, queues: Collection[str]) -> int:
    return -(-wanted // len(queues))


def weight(payload_size: int, options: bytes, links: Links | None) -> int:
    return payload_size + len(options) + (PARENT_BYTES * len(links.parents) if links else 0)


def load_long_payloads(session: Session, jobs: Sequence[ClaimedJob]) -> set[str]:
    """Fills in the payloads of one claim's jobs. Returns the ids of those that are no longer leased."""
    by_id = {job.id: job for job in jobs}
    for job_id, payload in session.read(_LONG_PAYLOADS, ids=list(by_id), token=jobs[0].token):
        by_id.pop(job_id).payload = payload
    return set(by_id)


def claim_plain(session: Session, request: Request, found: Survey) -> Claim:
    """Leases jobs with one statement. Declines if one concerns a line, or may not wait in a buffer."""
    jobs: list[ClaimedJob] = []
    queues, room, retry_in = found.ready, MAX_BATCH_BYTES, found.next_due
    while queues and len(jobs) < request.limit:
        count = share(request.worth_reading(len(jobs), room), queues)
        heads = session.read_all([(_PLAIN_HEADS, {"queue": queue, "count": count}) for queue in queues])
        if not jobs and not all(heads):
            retry_in = sooner(retry_in, AFTER_A_SKIP)
        turns = list(
            in_turn([[(queue, row) for row in rows] for queue, rows in zip(queues, heads, strict=True)])
        )
        queues = [queue for queue, rows in zip(queues, heads, strict=True) if len(rows) == count]
        handles = []
        for queue, row in turns[: request.limit - len(jobs)]:
            job_id, name, payload, options, priority, retries, losses, created_at, ties, size, handle = row
            links = None if ties is None else _links_outside_lines(ties)
            request.likely_weight = weight(size, options, links)
            room -= request.likely_weight
            if room < 0 and jobs:
                queues, retry_in = [], 0.0
                break
            jobs.append(
                ClaimedJob(
                    job_id, request.token, queue, name, payload, options,
                    priority, retries, losses, created_at, links,
                )
            )  # fmt: skip
            handles.append(handle)
        if handles:
            session.write(_LEASE_HEADS, handles=handles, lease=float(request.lease), token=request.token)
    if any(job.losses or job.name in request.unbuffered for job in jobs[request.free_slots :]):
        raise Declined
    if jobs and found.has_line_limits and _are_limited(session, jobs):
        raise Declined
    return Claim(jobs, retry_in if len(jobs) < request.limit else None)


def _links_outside_lines(encoded: bytes) -> Links | None:
    ties = decode_ties(encoded)
    if ties.concerns_lines:
        raise Declined
    return ties.links


def _are_limited(session: Session, jobs: Sequence[ClaimedJob]) -> bool:
    """Whether one of these jobs has a task with limits, or a group that has gained a rate."""
    scopes = [task_id(name) for name in {job.name for job in jobs}]
    groups = {(job.queue, job.links.group_key) for job in jobs if job.links}
    if groups := {(queue, owner_key(key)) for queue, key in groups if key is not None}:
        scopes += [group_id(*group) for group in groups | {(queue, None) for queue, _ in groups}]
    return bool(session.read(_LIMITED, scopes=scopes))


def is_leased(session: Session, job: ClaimedJob) -> bool:
    return session.read("SELECT token FROM {jobs} WHERE id = :id", id=job.id) == [(job.token,)]
