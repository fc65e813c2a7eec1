"""A claim on the general path, where limits and lines have their say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from chervil.store.records import MAX_BATCH_BYTES, MAX_BATCH_JOBS, Claim, ClaimedJob
from chervil.store.sql import lines, moves, upkeep
from chervil.store.sql.claiming import (
    AFTER_A_SKIP,
    HEAD,
    Request,
    in_turn,
    share,
    sooner,
    survey,
    weight,
)
from chervil.store.sql.rows import (
    ACTIVE,
    DELAYED,
    IN_LINE,
    JOB_COLUMNS,
    Job,
    Limit,
    group_id,
    queue_id,
    task_id,
)
from chervil.store.sql.session import Row
from chervil.store.sql.work import Work

MAX_ROUNDS = 32

_HEADS = f"SELECT {JOB_COLUMNS}, payload, options, created_at {HEAD} LIMIT :count FOR UPDATE SKIP LOCKED"
_COUNT_ACTIVE = f"SELECT count(*) FROM {{jobs}} WHERE queue = :queue AND state = {ACTIVE}"


class GeneralClaim:
    """Takes heads in rounds, since a claim can let more out of a line, or send a head into one."""

    def __init__(self, work: Work, request: Request) -> None:
        self._work, self._request, self._queues = work, request, request.queues
        self._jobs: list[ClaimedJob] = []
        self._budgets: dict[str, int] = {}
        self._dry: set[str] = set()
        self._room = MAX_BATCH_BYTES
        self._set_aside = 0
        self._retry_in: float | None = None

    def run(self, due: Sequence[str]) -> Claim:
        work = self._work
        upkeep.move_on(work, DELAYED, due)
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
            budget = min(budget, lines.allowance(work.lines.edit(limit.id), limit.rate, work.now)[0])
        return budget

    def _charge_queues(self) -> None:
        work = self._work
        for queue in self._queues:
            if (limit := work.limits.get(queue_id(queue))) and limit.rate and not limit.paused:
                line = work.lines.edit(limit.id)
                lines.charge(line, limit.rate, work.now, sum(job.queue == queue for job in self._jobs))
                work.stirred.add(limit.id)
                starts, wait = lines.allowance(line, limit.rate, work.now)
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
        task_limits = {name: work.limits.get(line_id) for name, line_id in tasks.items()}
        work.lines.wanted.update(limit.id for limit in task_limits.values() if limit)
        self._dry.update(queue for queue, head in zip(queues, heads, strict=True) if len(head) < count)
        for job, row in zip(jobs, rows, strict=True):
            if len(self._jobs) == request.limit:
                return
            request.likely_weight = weight(job.size, row[-2], job.ties.links)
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
        work, ties = self._work, job.ties
        group, group_limit = "", None
        if ties.in_group and (key := job.links.group_key) is not None:
            group, group_limit = group_id(job.queue, key), lines.group_limit(work, job.queue, key)
            if self._must_wait(job, group, group_limit):
                lines.leave_task(work, job)
                return False
        if task_limit:
            ties.in_task = ties.in_task or lines.join(work, job, task_limit.id, task_limit)
            if ties.in_task == IN_LINE or self._must_wait(job, task_limit.id, task_limit):
                return False
        if ties.in_group:
            ties.in_group = lines.start(work, group, ties.in_group, group_limit)
        if ties.in_task:
            ties.in_task = lines.start(work, task_id(job.name), ties.in_task, task_limit)
        return True

    def _must_wait(self, job: Job, line_id: str, limit: Limit) -> bool:
        if not limit.rate:
            return False
        work = self._work
        starts, wait = lines.allowance(lines.pacer(work, line_id), limit.rate, work.now)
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
                job.priority, job.retries, job.losses, created_at, job.ties.links,
            )
        )  # fmt: skip
