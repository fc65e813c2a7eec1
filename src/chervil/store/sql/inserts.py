"""Adding jobs on the general path: ids, unique keys, parents, swaps, and jobs that a caller has staged."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import msgpack
from msgspec.structs import replace

from chervil.exceptions import UnknownParent
from chervil.store.common import TakenId
from chervil.store.records import (
    MAX_BATCH_BYTES,
    Append,
    Edge,
    JobRecord,
    NewJob,
    Swap,
    Unique,
    UniqueMode,
    When,
)
from chervil.store.sql import leases, moves, reads
from chervil.store.sql.caches import Writes
from chervil.store.sql.moves import leave_group
from chervil.store.sql.schema import (
    ACTIVE,
    CANCELLED,
    COMPLETED,
    GONE,
    IN_LINE,
    NO_RELATIONS,
    STAGED,
    STAGED_ENTRIES,
    Job,
    Relations,
    UniqueLock,
    anyone_in,
    first_in,
    lock_id,
    queue_id,
)
from chervil.store.sql.unit_of_work import UnitOfWork

_ENTRY = """
    SELECT value FROM {entries}
    WHERE space = :space AND key = :key AND (visit_at IS NULL OR visit_at > :now)"""


def add(work: UnitOfWork, jobs: Sequence[NewJob], swaps: Sequence[Swap], stamp: int) -> dict[int, str] | None:
    """Adds jobs whose `ids_around` are loaded. `stamp` marks them, so that none replaces another."""
    all_relations = list(map(relations_of, jobs))
    if swaps and not _swap(work, swaps, stamp):
        return None
    for new, relations in zip(jobs, all_relations, strict=True):
        work.expect(new, relations)
    work.limits.wanted.update(map(queue_id, {new.queue for new in jobs}))
    if any(new.links and new.links.unique and not turns_away(new.links.unique) for new in jobs):
        load_holders(work)

    refused: dict[int, str] = {}
    for position, (new, relations) in enumerate(zip(jobs, all_relations, strict=True)):
        if new.links:
            for edge in new.links.parents:
                check_parent(is_kept(work.find(edge.parent)), edge.parent, new.id)
        if (in_the_way := admit(work, new, relations, stamp, work.now)) is not None:
            refused[position] = in_the_way
    return refused


def fit_fastpath(jobs: Sequence[NewJob]) -> bool:
    return not [job for job in jobs if job.links is not None or job.lifo]


def ids_around(jobs: Sequence[NewJob | JobRecord]) -> list[str]:
    """The ids of these jobs and of their parents."""
    return [job.id for job in jobs] + [edge.parent for job in jobs if job.links for edge in job.links.parents]


def relations_of(new: NewJob) -> Relations:
    return Relations(new.links, delay=new.delay, eta=new.eta, lifo=new.lifo)


def turns_away(unique: Unique) -> bool:
    """Whether the key's holder simply turns a repeat away."""
    return unique.mode in (UniqueMode.UNTIL_ENDED, UniqueMode.THROTTLE)


def load_holders(work: UnitOfWork) -> None:
    """Loads the jobs that hold the unique keys which the work expects."""
    work.load([lock.holder for key in list(work.unique_locks.wanted) if (lock := work.unique_locks.get(key))])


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


def admit(work: UnitOfWork, new: NewJob, relations: Relations, stamp: int, created_at: float) -> str | None:
    """Stores a job and makes it ready, or returns the id of the job in its way."""
    old = work.jobs[new.id]
    is_replaceable = old and COMPLETED <= old.state < GONE and not old.relations.has_dependants
    if old and not (new.rerun and is_replaceable and old.stamp != stamp):
        return TakenId.by(old.queue, new.id)
    edges = new.links.parents if new.links else ()
    if new.links and new.links.unique:
        if (holder := _take_unique_key(work, new, relations, new.links.unique)) is not None:
            return holder
        edges = with_followed(edges, relations)
    if old:
        moves.remove(work, old)
    job = Job(relations, new.id, new.queue, new.name, GONE, 0, 0.0, new.priority, 0)
    job.keep, job.keep_dead, job.stamp, job.watched = new.keep, new.keep_dead, stamp, False
    work.insert(job, new.payload, new.options, created_at)
    if new.watched:
        work.watch(job)
    if job.links.workflow is not None:
        moves.count_member(work, job, members=1, live=1)
    moves.await_parents(work, job, edges)
    return None


def with_followed(edges: tuple[Edge, ...], relations: Relations) -> tuple[Edge, ...]:
    """Adds an edge from the key's holder that the job follows, unless that is a parent already."""
    if relations.follows and all(edge.parent != relations.follows for edge in edges):
        return (*edges, Edge(relations.follows, When.ALWAYS))
    return edges


def holder_of(work: UnitOfWork, key: str) -> str | None:
    lock = work.unique_locks.get(key)
    return lock.holder if lock and (lock.visit_at is None or lock.visit_at > work.now) else None


def new_lock(key: str, job_id: str, unique: Unique, now: float) -> UniqueLock:
    expires = unique.mode == UniqueMode.THROTTLE or (unique.window and unique.mode == UniqueMode.UNTIL_ENDED)
    return UniqueLock(key, job_id, now + (unique.window or 0.0) if expires else None)


def new_locks(jobs: Sequence[NewJob], now: float) -> list[UniqueLock]:
    """One for each of these that has a unique key."""
    return [
        new_lock(lock_id(job, NO_RELATIONS, unique.key), job.id, unique, now)
        for job in jobs
        if job.links and (unique := job.links.unique)
    ]


def _take_unique_key(work: UnitOfWork, new: NewJob, relations: Relations, unique: Unique) -> str | None:
    """Gives the new job its unique key, or returns the holder that keeps it."""
    key = lock_id(new, relations, unique.key)
    if (holder_id := holder_of(work, key)) is not None:
        if turns_away(unique):
            return holder_id
        holder = work.find(holder_id)
        # One that has been replaced is another task by now, and is running through its replacement.
        if holder and holder.state < ACTIVE and holder.relations.key_name is None:
            work.set_payload(holder, new.payload)
            work.set_column(holder, "options", new.options)
            work.set_column(holder, "created_at", work.now)
            if unique.mode == UniqueMode.DEBOUNCE:
                _debounce(work, holder, unique.window or 0.0)
            return holder_id
        if holder and holder.state < COMPLETED and unique.mode == UniqueMode.RERUN:
            relations.follows = holder_id
    if unique.mode == UniqueMode.DEBOUNCE:
        relations.delay = max(relations.delay, unique.window or 0.0)
    work.unique_locks.put(new_lock(key, new.id, unique, work.now))
    return None


def _debounce(work: UnitOfWork, job: Job, delay: float) -> None:
    if job.relations.in_group == IN_LINE:
        leave_group(work, job)
    if job.relations.pending:
        job.relations.eta = work.now + delay
    reschedule(work, job, delay)


def reschedule(work: UnitOfWork, job: Job, delay: float) -> None:
    moves.free_slots(work, job)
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
    work.woken.update(swap.space for swap in swaps if swap.notifies)
    for swap in swaps:
        if swap.value is None:
            writes.drop(swap.space, swap.key)
        else:
            expiry = None if swap.ttl is None else work.now + swap.ttl
            writes.put[swap.space, swap.key] = (swap.space, swap.key, stamp, expiry, swap.value)
    writes.save(work.session)
    return True


def admit_staged(work: UnitOfWork) -> None:
    """Admits a batch of staged jobs in order, as if they were added now. A delay counts from the enqueue."""
    staged, room = [], MAX_BATCH_BYTES
    for job in work.adopt(work.session.read(first_in(STAGED))):
        if room > 0:
            staged.append(job)
            room -= job.size
    records = reads.get(work.session, [job.id for job in staged])
    work.load([job.relations.replaces for job in staged if job.relations.replaces])
    work.load([edge.parent for job in staged for edge in job.links.parents])
    load_holders(work)
    for job, record in zip(staged, records, strict=True):
        assert record is not None
        _admit_staged_job(work, job, record)
    moves.fire_edges(work)
    work.save()
    if not (staged and work.session.read(f"SELECT {anyone_in(STAGED)}")[0][0]):  # an entry may be for those
        _append_staged(work)


def _append_staged(work: UnitOfWork) -> None:
    room = MAX_BATCH_BYTES
    for row in work.adopt(work.session.read(first_in(STAGED_ENTRIES))):
        [(packed,)] = work.session.read("SELECT options FROM {jobs} WHERE id = :id", id=row.id)
        ids, entry = msgpack.decode(packed, type=tuple[list[str], Append])
        work.load(ids)
        leases.append(work, ids, entry)
        work.delete(row)
        if (room := room - len(packed) * len(ids)) <= 0:
            break
    work.save()


def _admit_staged_job(work: UnitOfWork, staged: Job, record: JobRecord) -> None:
    relations = staged.relations
    job_id, relations.replaces = relations.replaces or staged.id, None
    new = NewJob(job_id, staged.queue, staged.name, record.payload or b"", record.options, staged.priority)
    new.keep, new.keep_dead = staged.keep, staged.keep_dead
    new.links, new.watched = relations.links, staged.watched
    if relations.delay and not staged.links.parents:  # it counts from the enqueue
        relations.delay, relations.eta = 0.0, max(record.created_at + relations.delay, relations.eta or 0.0)
    work.drop_contents(staged)
    work.delete(staged)
    in_the_way = admit(work, new, relations, staged.stamp, record.created_at)
    if in_the_way in (None, job_id):
        return
    # Its caller was given its id, so a job that has lost its unique key leaves a record.
    new.links = relations.links = replace(staged.links, unique=None, parents=())
    admit(work, new, relations, staged.stamp, record.created_at)
    if job := work.find(job_id):
        job.cause = in_the_way
        moves.end(work, job, CANCELLED, None)
