"""Adding jobs on the general path: ids, unique keys, parents, and swaps of the shared map."""

from __future__ import annotations

from collections.abc import Sequence

from chervil.exceptions import UnknownParent
from chervil.store.calls import TakenId
from chervil.store.records import Edge, JobRecord, NewJob, Swap, Unique, UniqueMode, When
from chervil.store.sql import moves
from chervil.store.sql.moves import leave_group, leave_task
from chervil.store.sql.rows import ACTIVE, COMPLETED, GONE, IN_LINE, Hold, Job, Ties, hold_id
from chervil.store.sql.tables import Writes
from chervil.store.sql.unit_of_work import UnitOfWork

_ENTRY = """
    SELECT value FROM {entries}
    WHERE space = :space AND key = :key AND (visit_at IS NULL OR visit_at > :now)"""


def add(work: UnitOfWork, jobs: Sequence[NewJob], swaps: Sequence[Swap], stamp: int) -> dict[int, str] | None:
    """Needs `ids_around` loaded. `stamp` marks this call's jobs, which it never replaces."""
    all_ties = list(map(ties_of, jobs))
    if swaps and not _swap(work, swaps, stamp):
        return None
    for new, ties in zip(jobs, all_ties, strict=True):
        work.expect(new, ties)
    load_holders(work)

    refused: dict[int, str] = {}
    for position, (new, ties) in enumerate(zip(jobs, all_ties, strict=True)):
        if new.links:
            for edge in new.links.parents:
                check_parent(is_kept(work.find(edge.parent)), edge.parent, new.id)
        if (in_the_way := admit(work, new, ties, stamp, work.now)) is not None:
            refused[position] = in_the_way
    return refused


def are_plain(jobs: Sequence[NewJob]) -> bool:
    return not [job for job in jobs if job.links is not None or job.lifo]


def ids_around(jobs: Sequence[NewJob | JobRecord]) -> list[str]:
    """Their own, and their parents'."""
    return [job.id for job in jobs] + [edge.parent for job in jobs if job.links for edge in job.links.parents]


def ties_of(new: NewJob) -> Ties:
    return Ties(new.links, delay=new.delay, eta=new.eta, lifo=new.lifo)


def load_holders(work: UnitOfWork) -> None:
    """Loads the jobs that hold the unique keys which the work expects."""
    work.load([hold.holder for key in list(work.holds.wanted) if (hold := work.holds.get(key))])


def is_kept(job: Job | None) -> bool | None:
    return None if job is None else bool(job.keep or job.links.workflow is not None)


def check_parent(is_kept: bool | None, parent_id: str, child_id: str) -> None:
    """`is_kept` says whether the parent's outcome will be kept, and is None if there is no such job."""
    if is_kept is None or parent_id == child_id:
        raise UnknownParent(
            f"Job {child_id!r} depends on {parent_id!r}, which the store does not have. "
            "Add the parent first, and keep its result until its dependants are added."
        )
    if not is_kept:
        raise UnknownParent(
            f"Job {child_id!r} depends on {parent_id!r}, whose outcome is not kept. "
            "Send the parent without ignore_result."
        )


def admit(work: UnitOfWork, new: NewJob, ties: Ties, stamp: int, created_at: float) -> str | None:
    """Stores a job and makes it ready, or returns the id of the job in its way."""
    old = work.jobs[new.id]
    is_replaceable = old and COMPLETED <= old.state < GONE and not old.ties.has_dependants
    if old and not (new.rerun and is_replaceable and old.stamp != stamp):
        return TakenId.by(old.queue, new.id)
    edges = new.links.parents if new.links else ()
    if new.links and new.links.unique:
        if (holder := _contest(work, new, ties, new.links.unique)) is not None:
            return holder
        if ties.follows and all(edge.parent != ties.follows for edge in edges):
            edges += (Edge(ties.follows, When.ALWAYS),)
    if old:
        moves.remove(work, old)
    job = Job(ties, new.id, new.queue, new.name, GONE, 0, 0.0, new.priority, 0)
    job.keep, job.keep_dead, job.stamp, job.watched = new.keep, new.keep_dead, stamp, False
    work.insert(job, new.payload, new.options, created_at)
    if new.watched:
        work.watch(job)
    if job.links.workflow is not None:
        moves.count_member(work, job, members=1, live=1)
    moves.await_parents(work, job, edges)
    return None


def holder_of(work: UnitOfWork, key: str) -> str | None:
    hold = work.holds.get(key)
    return hold.holder if hold and (hold.visit_at is None or hold.visit_at > work.now) else None


def new_hold(key: str, job_id: str, unique: Unique, now: float) -> Hold:
    expires = unique.mode == UniqueMode.THROTTLE or (unique.window and unique.mode == UniqueMode.UNTIL_ENDED)
    return Hold(key, job_id, now + (unique.window or 0.0) if expires else None)


def _contest(work: UnitOfWork, new: NewJob, ties: Ties, unique: Unique) -> str | None:
    """Gives the new job its unique key, or returns the holder that keeps it."""
    key = hold_id(new, ties, unique.key)
    if (holder_id := holder_of(work, key)) is not None:
        if unique.mode in (UniqueMode.UNTIL_ENDED, UniqueMode.THROTTLE):
            return holder_id
        holder = work.find(holder_id)
        # One that has been replaced is another task by now, and is running through its replacement.
        if holder and holder.state < ACTIVE and holder.ties.key_name is None:
            work.set_payload(holder, new.payload)
            work.set_column(holder, "options", new.options)
            work.set_column(holder, "created_at", work.now)
            if unique.mode == UniqueMode.DEBOUNCE:
                _put_off(work, holder, unique.window or 0.0)
            return holder_id
        if holder and holder.state < COMPLETED and unique.mode == UniqueMode.RERUN:
            ties.follows = holder_id
    if unique.mode == UniqueMode.DEBOUNCE:
        ties.delay = max(ties.delay, unique.window or 0.0)
    work.holds.put(new_hold(key, new.id, unique, work.now))
    return None


def _put_off(work: UnitOfWork, job: Job, delay: float) -> None:
    if job.ties.in_group == IN_LINE:
        leave_group(work, job)
    if job.ties.pending:
        job.ties.eta = work.now + delay
    reschedule(work, job, delay)


def reschedule(work: UnitOfWork, job: Job, delay: float) -> None:
    leave_task(work, job)
    job.place = None
    moves.make_ready(work, job, work.now + delay)


def _swap(work: UnitOfWork, swaps: Sequence[Swap], stamp: int) -> bool:
    checked = [swap for swap in swaps if swap.checked]
    found = work.session.read_all([(_ENTRY, {"space": swap.space, "key": swap.key}) for swap in checked])
    if any(
        (rows[0][0] if rows else None) != swap.expected for swap, rows in zip(checked, found, strict=True)
    ):
        return False
    writes = Writes("entries", ("space", "key", "stamp", "visit_at", "value"), ("space", "key"))
    work.woken.update(swap.space for swap in swaps if swap.hints)
    for swap in swaps:
        if swap.value is None:
            writes.drop(swap.space, swap.key)
        else:
            expiry = None if swap.ttl is None else work.now + swap.ttl
            writes.put[swap.space, swap.key] = (swap.space, swap.key, stamp, expiry, swap.value)
    writes.save(work.session)
    return True
