"""Reading jobs out whole, and putting them back."""

from __future__ import annotations

from collections.abc import Sequence

from chervil.store.records import Edge, State, UniqueMode, When
from chervil.store.saved import SavedJob, Terms
from chervil.store.sql import adding, moves
from chervil.store.sql.rows import (
    AVERTED,
    FAILED,
    GONE,
    IN_LINE,
    JOB_COLUMNS,
    STATES,
    WAITING,
    Job,
    Ties,
    hold_id,
)
from chervil.store.sql.work import Work


def terms(work: Work, ids: Sequence[str]) -> list[Terms | None]:
    """Only reads."""
    rows = work.session.read(f"SELECT {JOB_COLUMNS} FROM {{jobs}} AS job WHERE id AMONG :ids", ids=ids)
    found = {job.id: _terms(work, job) for job in work.adopt(rows) if job.state != GONE}
    return list(map(found.get, ids))


def _terms(work: Work, job: Job) -> Terms:
    ties, unique = job.ties, job.links.unique
    hold = holder = None
    if unique and (holder := adding.holder_of(work, key := hold_id(job, ties, unique.key))) == job.id:
        hold = work.holds.get(key)
    return Terms(
        keep=job.keep,
        keep_dead=job.keep_dead,
        delay=ties.delay,
        eta=ties.eta,
        lifo=ties.lifo,
        is_let_out=ties.in_group > IN_LINE,
        line_place=job.at if ties.in_group == IN_LINE else None,
        holds_key=hold is not None,
        is_key_taken=holder not in (None, job.id),
        key_until=hold.visit_at if hold else None,
        key_name=ties.key_name,
        is_averted=ties.ending == AVERTED,
        is_cancelling=bool(ties.notice),
        has_log=ties.logged > 0,
    )


def restore(work: Work, jobs: Sequence[SavedJob]) -> list[str]:
    work.load(adding.ids_around([saved.record for saved in jobs]))
    made = [_job(saved) for saved in jobs]
    for job in made:
        work.expect(job, job.ties)
    restored = []
    for job, saved in zip(made, jobs, strict=True):
        if work.jobs[job.id] is None:
            _insert(work, job, saved)
            (_resume if saved.record.ended_at is None else _lay_to_rest)(work, job, saved)
            restored.append(job.id)
    return restored


def _job(saved: SavedJob) -> Job:
    record, terms = saved.record, saved.terms
    ties = Ties(record.links, key_name=terms.key_name)
    job = Job(ties, record.id, record.queue, record.name, GONE, 0, 0.0, record.priority, 0)
    job.keep, job.keep_dead, job.watched = terms.keep, terms.keep_dead, False
    job.retries, job.losses, job.started_at = record.retries, record.losses, record.started_at
    return job


def _insert(work: Work, job: Job, saved: SavedJob) -> None:
    record, links = saved.record, job.links
    work.insert(job, record.payload, record.options, record.created_at)
    for column, value in (("result", record.result), ("meta", record.meta)):
        if value is not None:
            work.set_column(job, column, value)
    for entry in saved.log:
        work.log(job, entry.kind, entry.data, entry.attempt, entry.at)
    if links.workflow is not None:
        moves.count_member(work, job, members=1, live=1)


def _take_key(work: Work, job: Job, saved: SavedJob) -> None:
    """If the key is held, a live job takes it over, and waits for the holder or for the throttle's window."""
    terms, ties, unique = saved.terms, job.ties, job.links.unique
    is_live = saved.record.ended_at is None
    # Under RERUN, a job that was running has passed its key to the one that follows it.
    if not (unique and (terms.holds_key or (is_live and unique.mode == UniqueMode.RERUN))):
        return
    key, until = hold_id(job, ties, unique.key), terms.key_until
    holder = adding.holder_of(work, key)
    if holder is not None and (not is_live or (until is not None and until <= work.now)):
        return
    hold = work.holds.edit(key)
    if holder is not None and unique.mode == UniqueMode.THROTTLE:
        ties.eta = max(ties.eta or 0.0, hold.visit_at or 0.0)
        until = ties.eta + (unique.window or 0.0)
    elif holder not in (None, job.id):
        ties.follows = holder
    hold.holder, hold.visit_at = job.id, until


def _resume(work: Work, job: Job, saved: SavedJob) -> None:
    terms, ties, due_at = saved.terms, job.ties, saved.record.due_at
    ties.delay, ties.lifo = terms.delay, terms.lifo
    ties.eta = None if terms.is_let_out else due_at or terms.eta
    for parent in filter(None, (work.find(edge.parent) for edge in job.links.parents)):
        moves.note_reader(work, job, parent)
    _take_key(work, job, saved)
    edges = job.links.parents if saved.record.pending else ()
    if ties.follows and all(edge.parent != ties.follows for edge in edges):
        edges += (Edge(ties.follows, When.ALWAYS),)
    moves.await_parents(work, job, edges)
    if terms.is_let_out and due_at and job.state == WAITING:  # it has its place in its group again
        adding.reschedule(work, job, due_at - work.now)


def _lay_to_rest(work: Work, job: Job, saved: SavedJob) -> None:
    record, is_in_workflow = saved.record, job.links.workflow is not None
    state = STATES.index(record.state)
    _take_key(work, job, saved)
    job.ended_at, job.cause = record.ended_at, record.cause
    job.ties.ending = AVERTED if saved.terms.is_averted else None
    keep = job.keep_dead if record.state is State.FAILED else job.keep
    work.enter(job, state, (record.ended_at or 0.0) + keep, int(is_in_workflow))
    if is_in_workflow:
        moves.count_member(work, job, live=-1, dead=int(state == FAILED))
