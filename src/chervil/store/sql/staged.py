"""Admitting the jobs that callers' transactions have left staged."""

from __future__ import annotations

from msgspec.structs import replace

from chervil.store.records import MAX_BATCH_BYTES, JobRecord, NewJob
from chervil.store.sql import inserts, moves, reads
from chervil.store.sql.rows import CANCELLED, STAGED, Job, first_in
from chervil.store.sql.unit_of_work import UnitOfWork


def admit_staged(work: UnitOfWork) -> None:
    """Admits a batch of them, in order, each as if it were added now but for its delay."""
    staged, room = [], MAX_BATCH_BYTES
    for job in work.adopt(work.session.read(first_in(STAGED))):
        if room > 0:
            staged.append(job)
            room -= job.size
    records = reads.get(work.session, [job.id for job in staged])
    work.load([job.ties.replaces for job in staged if job.ties.replaces])
    work.load([edge.parent for job in staged for edge in job.links.parents])
    inserts.load_holders(work)
    for job, record in zip(staged, records, strict=True):
        assert record is not None
        _admit(work, job, record)
    moves.fire_edges(work)
    work.save()


def _admit(work: UnitOfWork, staged: Job, record: JobRecord) -> None:
    ties = staged.ties
    job_id, ties.replaces = ties.replaces or staged.id, None
    new = NewJob(job_id, staged.queue, staged.name, record.payload or b"", record.options, staged.priority)
    new.keep, new.keep_dead, new.links, new.watched = (
        staged.keep,
        staged.keep_dead,
        ties.links,
        staged.watched,
    )
    if ties.delay and not staged.links.parents:  # it counts from the enqueue
        ties.delay, ties.eta = 0.0, max(record.created_at + ties.delay, ties.eta or 0.0)
    work.drop_contents(staged)
    work.delete(staged)
    in_the_way = inserts.admit(work, new, ties, staged.stamp, record.created_at)
    if in_the_way in (None, job_id):
        return
    # Its caller was given its id, so a job that has lost its unique key leaves a record.
    new.links = ties.links = replace(staged.links, unique=None, parents=())
    inserts.admit(work, new, ties, staged.stamp, record.created_at)
    if job := work.find(job_id):
        job.cause = in_the_way
        moves.end(work, job, CANCELLED, None)
