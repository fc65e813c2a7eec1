"""Lines: who is let out of a group or a limited task, and when a rate allows a start."""

from __future__ import annotations

import math

from chervil.store.records import is_turn_key, owner_key
from chervil.store.sql.rows import (
    BLOCKED,
    IN_LINE,
    LET_OUT,
    OUTSIDE,
    PASSED,
    Job,
    Limit,
    Line,
    group_id,
    scope_of,
    task_id,
)
from chervil.store.sql.work import Work

WINDOW = 4  # jobs out and unclaimed, in a line with no concurrency limit
_ONE_AT_A_TIME = Limit("", concurrency=1)


def group_limit(work: Work, queue: str, key: str) -> Limit:
    if is_turn_key(key) and (owner := owner_key(key)) != key:
        limit = group_limit(work, queue, owner)
        return Limit(limit.id, limit.concurrency and 1, limit.rate)
    return work.limits.get(group_id(queue, key)) or work.limits.get(group_id(queue, None)) or _ONE_AT_A_TIME


def pacer(work: Work, line_id: str) -> Line:
    """The line that is charged for this one's starts."""
    scope = scope_of(line_id)
    if scope.key and (owner := owner_key(scope.key)) != scope.key:
        work.stirred.add(line_id := group_id(scope.name, owner))  # so that it is dropped once it is empty
    return work.lines.edit(line_id)


def limit_of(work: Work, line_id: str) -> Limit | None:
    """None for a task whose limits have been removed."""
    scope = scope_of(line_id)
    return work.limits.get(line_id) if scope.key is None else group_limit(work, scope.name, scope.key)


def room(line: Line, limit: Limit | None) -> int:
    """How many more jobs the line may let out."""
    if limit is None:
        return line.blocked
    return WINDOW - line.unclaimed if limit.concurrency is None else limit.concurrency - line.let_out


def let_one_out(line: Line, limit: Limit | None) -> int:
    """Returns where that job stands. A line that only limits concurrency need not hear of its claim."""
    line.let_out += 1
    if limit and limit.concurrency is not None and not limit.rate:
        return PASSED
    line.unclaimed += 1
    return LET_OUT


def join(work: Work, job: Job, line_id: str, limit: Limit) -> int:
    """Puts a job at the back of a line, which may let it straight out. Returns where it stands."""
    line = work.lines.edit(line_id)
    if not line.blocked and room(line, limit) > 0:
        return let_one_out(line, limit)
    line.blocked += 1
    job.line = line_id
    work.enter(job, BLOCKED, work.places.in_line(line_id, work.now))
    return IN_LINE


def start(work: Work, line_id: str, standing: int, limit: Limit | None) -> int:
    """Counts the claim of a job that the line has let out, and charges the rate for it."""
    line = work.lines.edit(line_id)
    if standing == LET_OUT:
        line.unclaimed -= 1
        if limit is None or limit.concurrency is None:
            work.stirred.add(line_id)
    if limit and limit.rate:
        charge(pacer(work, line_id), limit.rate, work.now, 1)
    return PASSED


def leave_group(work: Work, job: Job) -> None:
    if job.ties.in_group:
        job.ties.in_group = _leave(work, job, group_id(job.queue, job.links.group_key), job.ties.in_group)


def leave_task(work: Work, job: Job) -> None:
    if job.ties.in_task:
        job.ties.in_task = _leave(work, job, task_id(job.name), job.ties.in_task)


def _leave(work: Work, job: Job, line_id: str, standing: int) -> int:
    line = work.lines.edit(line_id)
    if standing == IN_LINE:
        line.blocked -= 1
        job.line = None
    else:
        line.let_out -= 1
        line.unclaimed -= standing == LET_OUT
    work.stirred.add(line_id)
    return OUTSIDE


def allowance(line: Line, rate: float, now: float) -> tuple[int, float]:
    """How many starts the rate allows now and, if none, in how many seconds it allows one."""
    burst = max(1.0, rate / 10)
    # A debt run up under a lower rate must not outlast that rate.
    line.paid_until = min(line.paid_until, now + burst / rate)
    credit = burst - max(0.0, line.paid_until - now) * rate
    # Times are only exact to a quarter of a microsecond.
    return math.floor(credit + min(0.5, rate * 1e-6)), max(0.0, (1 - credit) / rate)


def charge(line: Line, rate: float, now: float, starts: int) -> None:
    line.paid_until = max(line.paid_until, now) + starts / rate
