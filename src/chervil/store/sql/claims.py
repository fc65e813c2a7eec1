"""Claims: the fast path for queues with no limits, and the general path where limits and lines apply."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import TypeVar

from msgspec import Struct

from chervil.store.records import (
    MAX_BATCH_BYTES,
    MAX_BATCH_JOBS,
    PARENT_BYTES,
    Claim,
    ClaimedJob,
    Links,
    owner_key,
    uses_in,
)
from chervil.store.sql import maintenance, moves, named_limits
from chervil.store.sql.moves import allowance, charge, join, leave_task, limit_of_group, rate_line, start
from chervil.store.sql.schema import (
    ACTIVE,
    ANY_STAGED,
    DELAYED,
    IN_LINE,
    JOB_COLUMNS,
    WAITING,
    Job,
    Limit,
    any_limits_of,
    decode_relations,
    group_id,
    queue_id,
    task_id,
)
from chervil.store.sql.session import Declined, Row, Session
from chervil.store.sql.unit_of_work import UnitOfWork

Item = TypeVar("Item")

# Seconds until the next claim after one skipped locked jobs. Their holder may roll back, and notify nobody.
AFTER_A_SKIP = 0.005

HEAD = f"FROM {{jobs}} AS job WHERE queue = :queue AND state = {WAITING} ORDER BY rank, at, seq"
_ANY_LINE_LIMITS = f"{any_limits_of('group')} OR EXISTS (SELECT 1 FROM {{limits}} WHERE id >= 'task:')"
SURVEY = f"""
    SELECT queues.value,
        (SELECT coalesce(ties, :no_relations) {HEAD.replace(":queue", "queues.value")} LIMIT 1),
        (SELECT at FROM {{jobs}} WHERE queue = queues.value AND state = {DELAYED} AND rank = 0
            ORDER BY at LIMIT 1) - :now,
        (SELECT paused FROM {{limits}} WHERE id = 'queue:' || queues.value),
        {ANY_STAGED}, {_ANY_LINE_LIMITS}
    FROM EACH(:queues) AS queues"""
_FAST_HEADS = f"""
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

MAX_ROUNDS = 32

_HEADS = f"SELECT {JOB_COLUMNS}, payload, options, created_at {HEAD} LIMIT :count FOR UPDATE SKIP LOCKED"
_COUNT_ACTIVE = f"SELECT count(*) FROM {{jobs}} WHERE queue = :queue AND state = {ACTIVE}"


class Request(Struct):
    """The arguments of one claim."""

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

    @property
    def fits_fastpath(self) -> bool:
        return not (self.due or self.has_limits or self.has_lines or self.has_staged)


def survey(session: Session, queues: Sequence[str]) -> Survey:
    return summarize(session.read(SURVEY, queues=queues, no_relations=b""))


def summarize(rows: Iterable[Row]) -> Survey:
    found = Survey([], [], None, False, False, False)
    for queue, relations, due_in, paused, staged, line_limits in rows:
        found.has_staged, found.has_line_limits = bool(staged), bool(line_limits)
        if paused:
            continue
        if relations is not None:
            found.ready.append(queue)
            found.has_limits |= paused is not None
            found.has_lines |= bool(relations) and decode_relations(relations).concerns_lines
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


def claim_fast(session: Session, request: Request, found: Survey) -> Claim:
    """Leases jobs with one statement. Declines if one concerns a line, or may not wait in a buffer."""
    jobs: list[ClaimedJob] = []
    queues, room, retry_in = found.ready, MAX_BATCH_BYTES, found.next_due
    while queues and len(jobs) < request.limit:
        count = share(request.worth_reading(len(jobs), room), queues)
        heads = session.read_all([(_FAST_HEADS, {"queue": queue, "count": count}) for queue in queues])
        if not jobs and not all(heads):
            retry_in = sooner(retry_in, AFTER_A_SKIP)
        turns = list(
            in_turn([[(queue, row) for row in rows] for queue, rows in zip(queues, heads, strict=True)])
        )
        queues = [queue for queue, rows in zip(queues, heads, strict=True) if len(rows) == count]
        handles = []
        for queue, row in turns[: request.limit - len(jobs)]:
            job_id, name, payload, options, priority, retries, losses, created_at, ties, size, handle = row
            links, has_log = (None, False) if ties is None else _outside_lines(ties)
            request.likely_weight = weight(size, options, links)
            room -= request.likely_weight
            if room < 0 and jobs:
                queues, retry_in = [], 0.0
                break
            jobs.append(
                ClaimedJob(
                    job_id, request.token, queue, name, payload, options,
                    priority, retries, losses, created_at, links, has_log,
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


def _outside_lines(encoded: bytes) -> tuple[Links | None, bool]:
    """A job's links, and whether it has a log."""
    relations = decode_relations(encoded)
    if relations.concerns_lines:
        raise Declined
    return relations.links, relations.logged > 0


def _are_limited(session: Session, jobs: Sequence[ClaimedJob]) -> bool:
    """Whether one of these jobs has a task with limits, or a group that has gained a rate."""
    scopes = [task_id(name) for name in {job.name for job in jobs}]
    groups = {(job.queue, job.links.group_key) for job in jobs if job.links}
    if groups := {(queue, owner_key(key)) for queue, key in groups if key is not None}:
        scopes += [group_id(*group) for group in groups | {(queue, None) for queue, _ in groups}]
    return bool(session.read(_LIMITED, scopes=scopes))


def is_leased(session: Session, job: ClaimedJob) -> bool:
    return session.read("SELECT token FROM {jobs} WHERE id = :id", id=job.id) == [(job.token,)]


class GeneralClaim:
    """A claim under limits. It reads in rounds, since each job that it meets can enter or advance a line."""

    def __init__(self, work: UnitOfWork, request: Request) -> None:
        self._work, self._request, self._queues = work, request, request.queues
        self._jobs: list[ClaimedJob] = []
        self._budgets: dict[str, int] = {}
        self._dry: set[str] = set()
        self._room = MAX_BATCH_BYTES
        self._set_aside = 0
        self._retry_in: float | None = None

    def run(self, due: Sequence[str]) -> Claim:
        work = self._work
        maintenance.move_on(work, DELAYED, due)
        work.limits.wanted.update(map(queue_id, self._queues))
        work.limits.wanted.update(group_id(queue, None) for queue in self._queues)
        self._budgets = {queue: self._budget(queue) for queue in self._queues}
        woken = set(work.woken)
        for queues in self._rounds():
            woken |= work.woken
            work.woken.clear()
            self._take_heads(queues)
        work.woken |= woken
        self._charge_queues()
        moves.finish(work)
        if len(self._jobs) == self._request.limit:
            return Claim(self._jobs)
        after = survey(work.session, self._queues)
        if any(self._budgets[queue] > 0 for queue in after.ready):
            self._retry_in = sooner(self._retry_in, AFTER_A_SKIP)
        if after.has_staged:
            self._retry_in = 0.0
        if after.next_due is not None:
            self._retry_in = sooner(self._retry_in, after.next_due)
        return Claim(self._jobs, self._retry_in)

    def _rounds(self) -> Iterator[list[str]]:
        work = self._work
        for _ in range(MAX_ROUNDS):
            if len(self._jobs) == self._request.limit:
                return
            if self._room < 0 or self._set_aside >= MAX_BATCH_JOBS:
                break
            moves.let_out(work)
            self._dry -= work.woken
            queues = [queue for queue in self._queues if self._budgets[queue] > 0 and queue not in self._dry]
            if not queues:
                return
            work.save()
            yield queues
        self._retry_in = 0.0

    def _budget(self, queue: str) -> int:
        work, budget = self._work, self._request.limit
        if (limit := work.limits.get(queue_id(queue))) is None:
            return budget
        if limit.paused:
            return 0
        if limit.concurrency is not None:
            budget = min(budget, limit.concurrency - work.session.read(_COUNT_ACTIVE, queue=queue)[0][0])
        if limit.rate:
            budget = min(budget, allowance(rate_line(work, limit.id, limit), limit, work.now)[0])
        return budget

    def _charge_queues(self) -> None:
        work = self._work
        for queue in self._queues:
            if (limit := work.limits.get(queue_id(queue))) and limit.rate and not limit.paused:
                line = rate_line(work, limit.id, limit)
                charge(line, limit.rate, work.now, sum(job.queue == queue for job in self._jobs))
                starts, wait = allowance(line, limit, work.now)
                if starts < 1 and queue not in self._dry:
                    self._retry_in = sooner(self._retry_in, wait)

    def _take_heads(self, queues: list[str]) -> None:
        work, request = self._work, self._request
        # Looking further each time that heads are set aside gets past a long run of them.
        wanted = request.worth_reading(len(self._jobs), self._room) + self._set_aside
        count = share(min(wanted, MAX_BATCH_JOBS), queues)
        heads = work.session.read_all([(_HEADS, {"queue": queue, "count": count}) for queue in queues])
        rows = list(in_turn(heads))
        jobs = work.adopt([row[:-3] for row in rows])
        tasks = {name: task_id(name) for name in {job.name for job in jobs}}
        work.limits.wanted.update(tasks.values())
        if work.session.is_shared:  # which saves a trip for those that have limits
            work.lines.wanted.update(tasks.values())
        task_limits = {name: work.limits.get(line_id) for name, line_id in tasks.items()}
        work.lines.wanted.update(limit.id for limit in task_limits.values() if limit)
        self._dry.update(queue for queue, head in zip(queues, heads, strict=True) if len(head) < count)
        for job, row in zip(jobs, rows, strict=True):
            if len(self._jobs) == request.limit:
                return
            request.likely_weight = weight(job.size, row[-2], job.relations.links)
            if self._budgets[job.queue] <= 0:
                self._dry.discard(job.queue)
            elif len(self._jobs) >= request.free_slots and (job.losses or job.name in request.unbuffered):
                self._budgets[job.queue] = 0
            elif self._jobs and self._room < request.likely_weight:
                self._room = -1
                return
            elif self._passes_lines(job, task_limits[job.name]):
                self._lease(job, row)
                self._room -= request.likely_weight
            else:
                self._set_aside += 1

    def _passes_lines(self, job: Job, task_limit: Limit | None) -> bool:
        """Counts the job as started in its lines, or else blocks or delays it."""
        work, relations = self._work, job.relations
        group, group_limit = "", None
        if relations.in_group and (key := job.links.group_key) is not None:
            group, group_limit = group_id(job.queue, key), limit_of_group(work, job.queue, key)
            if self._must_wait(job, group, group_limit):
                moves.free_slots(work, job)
                return False
        if task_limit:
            if relations.in_task and moves.room(work.lines.edit(task_limit.id), task_limit) < 0:
                leave_task(work, job)  # it may have been let out under a wider limit
            relations.in_task = relations.in_task or join(work, job, task_limit.id, task_limit)
            if relations.in_task == IN_LINE or self._must_wait(job, task_limit.id, task_limit):
                named_limits.release(work, job)
                return False
        if (uses := uses_in(job.links.tags)) and not named_limits.acquire(work, job, uses):
            leave_task(work, job)
            return False
        if relations.in_group:
            relations.in_group = start(work, group, relations.in_group, group_limit)
        if relations.in_task:
            relations.in_task = start(work, task_id(job.name), relations.in_task, task_limit)
        return True

    def _must_wait(self, job: Job, line_id: str, limit: Limit) -> bool:
        if not limit.rate:
            return False
        work = self._work
        starts, wait = allowance(rate_line(work, line_id, limit), limit, work.now)
        if starts < 1:
            moves.make_ready(work, job, work.now + max(wait, 1e-6))
        return starts < 1

    def _lease(self, job: Job, row: Row) -> None:
        work, token = self._work, self._request.token
        payload, options, created_at = row[-3:]
        job.token, job.started_at = token, work.now
        work.enter(job, ACTIVE, work.now + self._request.lease)
        self._budgets[job.queue] -= 1
        self._jobs.append(
            ClaimedJob(
                job.id, token, job.queue, job.name, payload, options,
                job.priority, job.retries, job.losses, created_at, job.relations.links,
                job.relations.logged > 0,
            )
        )  # fmt: skip
        if job.links.tags:
            self._jobs[-1].misfit = named_limits.misfit(work, uses_in(job.links.tags))
