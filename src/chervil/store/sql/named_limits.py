"""Named limits: charging them at the claim, and the jobs that wait for them. `store.protocol` has the rules.

A limit's usage is one row of the shared map, which a call locks only if one of its jobs uses the limit.
It lists jobs by id and counts none, so `audit` can put right what a 0.1.0 worker has moved.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from msgspec import Struct, msgpack
from msgspec.structs import replace

from chervil.store.records import (
    FRONT_SIZE,
    LANE_PRIORITIES,
    LIMIT_AUDIT_SECONDS,
    LIMIT_GRACE_SECONDS,
    LIMIT_PATIENCE_SECONDS,
    NO_LINKS,
    uses_in,
    without_uses,
)
from chervil.store.sql.schema import (
    ACTIVE,
    BLOCKED,
    DELAYED,
    JOB_COLUMNS,
    PUT_ENTRIES,
    WAITING,
    Job,
    Limit,
    encode,
)
from chervil.store.sql.unit_of_work import UnitOfWork

_PREFIX = "named:"
_SPACE = "chervil.usage"
_AWAY = ""  # the lane of a job that keeps its turn here while it waits for another limit
_TICK = 1e-6
_READ = f"SELECT key, value FROM {{entries}} WHERE space = '{_SPACE}' AND key AMONG :names ORDER BY key"
# The stamp is the second of the next audit, or 0 while no job waits.
TO_AUDIT = f"SELECT key FROM {{entries}} WHERE space = '{_SPACE}' AND stamp > 0 AND stamp <= :now"
_HEADS = (
    f"SELECT {JOB_COLUMNS} FROM {{jobs}} AS job WHERE line = :line ORDER BY at, seq LIMIT :count FOR UPDATE"
)
_AUDITS_A_TICK = 16
_QUOTA_SLICES = 100  # what is spent within one such part of a quota's period comes back together


class Waiter(Struct, array_like=True, gc=False):
    """A job at the front of a limit. Its cost is set aside from the jobs behind it."""

    id: str
    lane: str
    priority: int
    ticket: float  # when it first reached the front of any limit
    cost: int = 0
    due: float | None = None  # None while it is blocked

    @property
    def order(self) -> tuple[int, float, str]:
        return -self.priority, self.ticket, self.id

    def is_overdue(self, now: float) -> bool:
        return self.due is not None and self.due + LIMIT_GRACE_SECONDS < now


class Usage(Struct, gc=False):
    spent: float = 0.0  # of the burst, as of `at`
    at: float = 0.0
    paused_until: float = 0.0
    audit_at: float = 0.0
    holders: dict[str, int] = {}  # running jobs, with their costs
    front: list[Waiter] = []
    lanes: list[str] = []  # those with a line behind the front
    returns: list[tuple[float, float]] = []  # of a quota: when how much comes back, in order

    def catch_up(self, limit: Limit, rate: float, now: float) -> None:
        """Gives back what has come due since `at`."""
        self.spent = max(min(self.spent, limit.capacity) - max(now - self.at, 0.0) * rate, 0.0)
        # Up to here it may have had an even rate, or a longer period.
        returns = (self.returns or [(math.inf, self.spent)]) if limit.is_quota else []
        latest = now + limit.capacity / rate
        self.returns = [(min(at, latest), cost) for at, cost in returns if at > now and cost]

    def spend(self, limit: Limit, rate: float, cost: float) -> None:
        self.spent += cost
        if limit.is_quota:
            period = limit.capacity / rate
            at, width = self.at + period, period / _QUOTA_SLICES
            if self.returns and self.returns[-1][0] // width >= at // width:
                cost += self.returns.pop()[1]
            self.returns.append((at, cost))

    def wait(self, limit: Limit | None, need: int, now: float) -> float:
        """Seconds until `need` fits; infinite if only a job's ending can make room."""
        wait = self.paused_until - now
        if limit and limit.concurrency and sum(self.holders.values()) + need > limit.concurrency:
            return math.inf
        if limit and limit.rate and limit.is_quota:
            periods = max(need - 1, 0) // limit.capacity  # which the jobs ahead will fill
            over = sum(cost for _, cost in self.returns) + need - (periods + 1) * limit.capacity
            fits_at = now
            for at, cost in self.returns:
                if over > 0:
                    fits_at, over = at, over - cost
            wait = max(wait, fits_at - now + periods * limit.capacity / limit.rate)
        elif limit and limit.rate:
            wait = max(wait, (self.spent + need - limit.capacity) / limit.rate)
        return wait if wait >= _TICK else 0.0

    def costs_ahead(self, front: Sequence[Waiter], now: float) -> Iterator[tuple[Waiter, int]]:
        """Each in order, with what is set aside before it. A lane that no worker serves holds up no other."""
        stalled = {each.lane for each in self.front if each.is_overdue(now)}
        totals: Counter[str | None] = Counter()
        for each in sorted(front, key=lambda each: each.order):
            yield each, totals[None] + totals[each.lane]
            totals[each.lane if each.lane in stalled else None] += each.cost

    def take_out(self, job_id: str) -> Waiter | None:
        if waiter := next((each for each in self.front if each.id == job_id), None):
            self.front.remove(waiter)
        return waiter

    def size_of(self, lane: str) -> int:
        return sum(each.lane == lane for each in self.front)

    def next_ticket(self, now: float) -> float:
        return max([now, *(each.ticket + _TICK for each in self.front)])


_decode = msgpack.Decoder(Usage).decode


def _limit(work: UnitOfWork, name: str) -> Limit | None:
    if not work.limits.has(_PREFIX + name):
        work.limits.wanted.update(_PREFIX + each for each in _names_in(work))
    return work.limits.get(_PREFIX + name)


def _names_in(work: UnitOfWork) -> set[str]:
    return {name for job in work.jobs.values() if job for name in uses_in(job.links.tags)}


def _edit(work: UnitOfWork, name: str) -> Usage:
    """A limit's usage, marked for `review`. Those of all the call's jobs are locked together, by name."""
    if name not in work.usages:
        names = [each for each in {name, *_names_in(work)} if each not in work.usages]
        stored: dict[str, bytes] = dict(work.session.read(f"{_READ} FOR UPDATE", names=names))
        work.session.wait_for_locks(in_order=False)
        for each in names:
            usage = work.usages[each] = _decode(stored[each]) if each in stored else Usage()
            # A call that waited for the lock has an earlier time. Much earlier, the clock has stepped back.
            now = usage.at if 0 < usage.at - work.now < LIMIT_GRACE_SECONDS else work.now
            if (limit := _limit(work, each)) and limit.rate:
                usage.catch_up(limit, limit.rate, now)
            usage.at = now
    work.usages_to_review.add(name)
    found: Usage = work.usages[name]
    return found


def _line(name: str, lane: str) -> str:
    return f"{_PREFIX}{len(name)}:{name}:{lane}"


def misfit(work: UnitOfWork, uses: Mapping[str, int]) -> tuple[str, int] | None:
    """As `ClaimedJob.misfit`."""
    for name, cost in uses.items():
        if (limit := _limit(work, name)) is None:
            return name, 0
        if (limit.rate or limit.concurrency) and cost > limit.capacity:
            return name, int(limit.capacity)
    return None


def acquire(work: UnitOfWork, job: Job, uses: Mapping[str, int]) -> bool:
    """Charges all of a waiting job's limits; or charges none, sets the job aside, and returns False."""
    job.line = None  # 0.1.0 leaves it set when it moves a job out of a line
    if misfit(work, uses):
        release(work, job)
        return True
    now, usages = work.now, {name: _edit(work, name) for name in uses}
    lane = f"{max(-LANE_PRIORITIES, min(job.priority, LANE_PRIORITIES))}:{job.queue}"
    turns = {name: waiter for name, usage in usages.items() if (waiter := usage.take_out(job.id))}
    if not turns and (crowded := next((name for name in uses if lane in usages[name].lanes), None)):
        _block(work, job, _line(crowded, lane))
        return False
    tickets = [each.ticket for each in turns.values()] or [each.next_ticket(now) for each in usages.values()]
    me = Waiter(job.id, lane, job.priority, max(tickets))
    ahead = {
        name: next(cost for each, cost in usage.costs_ahead([*usage.front, me], now) if each is me)
        for name, usage in usages.items()
    }
    waits = {
        name: usages[name].wait(_limit(work, name), cost + ahead[name], now) for name, cost in uses.items()
    }
    name = max(waits, key=waits.__getitem__)
    if not (wait := waits[name]):
        for name, usage in usages.items():
            if (limit := _limit(work, name)) and limit.concurrency:
                usage.holders[job.id] = uses[name]
            elif limit and limit.rate:
                usage.spend(limit, limit.rate, uses[name])
        return True

    usage = usages[name]
    if usage.size_of(lane) >= FRONT_SIZE * (2 if turns else 1):
        usage.lanes += [lane] * (lane not in usage.lanes)
        _block(work, job, _line(name, lane))
        return False
    usage.front.append(replace(me, cost=uses[name]))
    _block(work, job, None)  # `review` gives it its time
    # Two busy limits might never have room at the same moment, so the first job of one keeps its other turns.
    patience = max(LIMIT_PATIENCE_SECONDS, now - me.ticket)
    for other in turns if not ahead[name] and (wait <= patience or wait == math.inf) else ():
        front = usages[other].front
        if other != name and not any(each.lane == _AWAY and each.order < me.order for each in front):
            front.append(replace(me, lane=_AWAY, cost=uses[other], due=now + min(wait, patience)))
    return False


def _block(work: UnitOfWork, job: Job, line: str | None) -> None:
    job.line = line
    work.enter(job, BLOCKED, job.at)


def release(work: UnitOfWork, job: Job) -> None:
    """Frees what a job holds of its limits, or its place among the jobs that wait for them."""
    if job.line and job.line.startswith(_PREFIX):
        job.line = None
    elif not job.relations.pending:
        for name in uses_in(job.links.tags):
            if job.state != ACTIVE:
                _edit(work, name).take_out(job.id)
            elif (limit := _limit(work, name)) and limit.concurrency:
                _edit(work, name).holders.pop(job.id, None)


def set_uses(work: UnitOfWork, job: Job, uses: tuple[str, ...]) -> None:
    links = replace(job.links, tags=without_uses(job.links.tags) + uses)
    for tag in set(job.links.tags).difference(links.tags):
        work.tags.drop(tag, job.id)
    for tag in set(uses).difference(job.links.tags):
        work.tags.put[tag, job.id] = (tag, job.id)
    job.relations.links = None if links == NO_LINKS else links


def pause(work: UnitOfWork, name: str, seconds: float) -> None:
    if _limit(work, name):
        usage = _edit(work, name)
        usage.paused_until = max(usage.paused_until, work.now + seconds)


def note_change(work: UnitOfWork, name: str) -> None:
    """Also makes the row that later calls lock."""
    usage = _edit(work, name)
    if not ((limit := _limit(work, name)) and limit.concurrency):
        usage.holders.clear()


def review(work: UnitOfWork) -> Iterator[tuple[Job, float]]:
    """Moves lines up to the front, and yields the jobs there that can start sooner, each with its time."""
    now, names, work.usages_to_review = work.now, sorted(work.usages_to_review), set()
    rows = []
    for name in names:
        usage, limit, woken = work.usages[name], _limit(work, name), {}
        for lane in list(usage.lanes):
            _refill(work, name, usage, lane)
        for waiter, ahead in usage.costs_ahead(usage.front, now):
            is_misfit = misfit(work, {name: waiter.cost})  # its limit has shrunk or gone
            due = now if is_misfit else now + usage.wait(limit, waiter.cost + ahead, now)
            if waiter.lane != _AWAY and due + 1e-3 < (waiter.due or math.inf):
                woken[waiter.id] = waiter.due = due
        work.load(woken)
        for job_id, due in woken.items():
            if (job := work.find(job_id)) and (job.state == DELAYED or _is_held(job, None)):
                yield job, due
        if not (usage.front or usage.lanes):
            usage.audit_at = 0.0
        elif not 0 < usage.audit_at <= now + LIMIT_AUDIT_SECONDS:
            usage.audit_at = now + LIMIT_AUDIT_SECONDS
        if limit or usage.audit_at:
            rows.append((_SPACE, name, int(usage.audit_at), encode(usage)))
        else:
            work.session.write(f"DELETE FROM {{entries}} WHERE space = '{_SPACE}' AND key = :key", key=name)
    work.session.write_many(PUT_ENTRIES, rows)


def _is_held(job: Job, line: str | None) -> bool:
    return job.state == BLOCKED and job.line == line and not job.relations.pending


def _refill(work: UnitOfWork, name: str, usage: Usage, lane: str) -> None:
    if (count := FRONT_SIZE - usage.size_of(lane)) < FRONT_SIZE // 2:
        return
    work.save()
    heads = work.adopt(work.session.read(_HEADS, line=_line(name, lane), count=count))
    if len(heads) < count:
        usage.lanes.remove(lane)
    for job in heads:
        job.line, work.changed[job.id] = None, job
        cost = uses_in(job.links.tags).get(name, 0)
        if _is_held(job, None):
            usage.front.append(Waiter(job.id, lane, job.priority, usage.next_ticket(work.now), cost))


def audit(work: UnitOfWork) -> bool:
    """Forgets jobs that no longer hold or await a limit. Says whether more limits may be due for this."""
    names = work.session.read(f"{TO_AUDIT} LIMIT {_AUDITS_A_TICK}")
    for (name,) in names:
        usage = _edit(work, name)
        ids = list(chain(usage.holders, (each.id for each in usage.front)))
        work.load(ids)
        states = {job.id: job.state for job in filter(None, map(work.find, ids))}
        usage.holders = {key: cost for key, cost in usage.holders.items() if states.get(key) == ACTIVE}
        usage.front = [
            each
            for each in usage.front
            if states.get(each.id, ACTIVE) < ACTIVE
            and (not each.is_overdue(work.now) or (each.lane != _AWAY and states[each.id] == WAITING))
        ]
        usage.audit_at = 0.0
    return len(names) == _AUDITS_A_TICK


def holding(work: UnitOfWork, job: Job) -> tuple[str | None, float | None]:
    """As `Terms.held_by` and `Terms.paused_until`. This locks nothing."""
    names = list(uses_in(job.links.tags)) if job.state in (DELAYED, BLOCKED) else []
    for name, stored in work.session.read(_READ, names=names) if names else ():
        usage = _decode(stored)
        is_in_front = any(each.id == job.id and each.lane != _AWAY for each in usage.front)
        if is_in_front or (job.line or "").startswith(_line(name, "")):
            return name, usage.paused_until if usage.paused_until > work.now else None
    return None, None
