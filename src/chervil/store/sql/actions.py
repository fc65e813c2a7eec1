"""Changes from outside: to jobs and to limits, and the export and restore of whole jobs."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from chervil.store.records import (
    STATES,
    AddParent,
    Amend,
    Append,
    Cancel,
    Change,
    Delete,
    Limits,
    Notice,
    Reschedule,
    Revive,
    SavedJob,
    Scope,
    State,
    Terms,
    UniqueMode,
)
from chervil.store.sql import inserts, leases, maintenance, moves, named_limits
from chervil.store.sql.caches import Writes
from chervil.store.sql.schema import (
    ACTIVE,
    AVERTED,
    BURST,
    CANCELLED,
    COMPLETED,
    DELAYED,
    FAILED,
    GONE,
    IN_LINE,
    JOB_COLUMNS,
    WAITING,
    Job,
    Limit,
    Relations,
    id_of,
    lock_id,
)
from chervil.store.sql.unit_of_work import UnitOfWork

_ERRORS = f"SELECT id, result FROM {{jobs}} WHERE id AMONG :ids AND state = {FAILED} AND result IS NOT NULL"


def change(work: UnitOfWork, ids: Sequence[str], change: Change) -> list[str]:
    if isinstance(change, Append):
        return leases.append(work, ids, change)
    errors: dict[str, bytes] = {}
    if isinstance(change, Revive):
        errors = dict(work.session.read(_ERRORS, ids=list(ids)))
        work.load([edge.parent for job in filter(None, map(work.find, ids)) for edge in job.links.parents])
    changed = []
    for job_id in ids:
        if (job := work.find(job_id)) and _apply(work, job, change, errors):
            changed.append(job_id)
            moves.fire_edges(work)  # the next job may be a dependant of this one
    return changed


def _apply(work: UnitOfWork, job: Job, change: Change, errors: dict[str, bytes]) -> bool:
    match change:
        case Cancel() if job.state < ACTIVE:
            moves.end(work, job, CANCELLED, change.result)
        case Cancel() if job.state == ACTIVE:
            notice = Notice.TERMINATE if change.terminate else Notice.CANCEL
            job.relations.notice, job.relations.cancel_result = (
                max(job.relations.notice, int(notice)),
                change.result,
            )
            work.changed[job.id] = job
            work.has_notices = True
        case Delete(spares_parents=True) if job.relations.has_readers and work.job_readers.still_read(
            [job.id]
        ):
            return False
        case Delete() if not change.states or STATES[job.state] in change.states:
            work.has_notices |= job.state == ACTIVE
            if job.state < COMPLETED:
                moves.end(work, job, CANCELLED, None)
            moves.remove(work, job)
        case Revive() if job.state in (FAILED, CANCELLED) and not job.relations.has_dependants:
            return _revive(work, job, change, errors.pop(job.id, None))
        case Reschedule() if job.state in (WAITING, DELAYED) and not job.relations.awaits:
            inserts.reschedule(work, job, change.delay)
        case Amend() if job.state < ACTIVE or (job.state == ACTIVE and change.priority is None):
            _amend(work, job, change)
        case AddParent() if job.relations.pending:
            _add_parent(work, job, change)
        case _:
            return False
    return True


def _revive(work: UnitOfWork, job: Job, change: Revive, error: bytes | None) -> bool:
    relations, links = job.relations, job.links
    if links.unique:
        holder = inserts.holder_of(work, key := lock_id(job, relations, links.unique.key))
        if holder not in (None, job.id):
            return False
        work.unique_locks.put(inserts.new_lock(key, job.id, links.unique, work.now))
    if links.workflow is not None:
        moves.count_member(work, job, live=1, dead=-(job.state == FAILED))
    if error is not None:
        work.log(job, "retry", error, job.attempt, job.ended_at)
    job.retries = job.losses = 0
    job.ended_at = job.cause = relations.ending = relations.eta = relations.stopped_by = None
    relations.delay = 0.0
    if change.payload is not None:
        work.set_payload(job, change.payload)
    work.set_column(job, "result", None)
    work.set_column(job, "meta", None)
    moves.await_parents(work, job, links.parents)
    return True


def _amend(work: UnitOfWork, job: Job, change: Amend) -> None:
    if change.payload is not None:
        work.set_payload(job, change.payload)
    if change.priority is not None:
        job.priority = change.priority
        work.changed[job.id] = job
        if job.state == WAITING:
            moves.make_ready(work, job)


def _add_parent(work: UnitOfWork, job: Job, change: AddParent) -> None:
    edge = change.edge
    if any(old.parent == edge.parent for old in job.links.parents):
        return
    inserts.check_parent(inserts.is_kept(work.find(edge.parent)), edge.parent, job.id)
    job.relations.links = replace(job.links, parents=(*job.links.parents, edge))
    moves.await_parents(work, job, [edge] if edge.parent != job.relations.follows else [])


def set_limits(work: UnitOfWork, scope: Scope, limits: Limits | None) -> None:
    scope_id = id_of(scope)
    rows = Writes(Limit.table, Limit.__struct_fields__[:-2], ("id",))
    rows.drop(scope_id)
    rows.drop(BURST + scope_id)
    if limits is not None:
        rows.put[scope_id,] = (scope_id, limits.concurrency, limits.rate, limits.paused, limits.events)
        if limits.burst:
            rows.put[BURST + scope_id,] = (
                BURST + scope_id,
                limits.burst,
                limits.rate,
                limits.is_quota,
                False,
            )
    rows.save(work.session)
    work.limits.forget(scope_id)
    if scope.kind == "named":
        named_limits.note_change(work, scope.name)
    elif scope.kind == "queue":
        work.woken.add(scope.name)
        if not (limits and limits.events):
            work.session.write("DELETE FROM {logs} WHERE log = :log", log=scope_id)
    elif scope.kind == "group" and scope.key is None:
        work.session.write(
            "UPDATE {lines} SET visit_at = 0 WHERE id >= :first AND id < :past AND blocked > 0",
            first=f"{scope_id}:",
            past=f"{scope_id};",
        )
        maintenance.visit_lines(work)
    else:
        work.lines_to_check.add(scope_id)


def terms(work: UnitOfWork, ids: Sequence[str]) -> list[Terms | None]:
    """What `restore` needs besides each job's record and log. This locks and writes nothing."""
    rows = work.session.read(f"SELECT {JOB_COLUMNS} FROM {{jobs}} AS job WHERE id AMONG :ids", ids=ids)
    found = {job.id: _terms(work, job) for job in work.adopt(rows) if job.state != GONE}
    return list(map(found.get, ids))


def _terms(work: UnitOfWork, job: Job) -> Terms:
    relations, unique = job.relations, job.links.unique
    lock = holder = None
    if unique and (holder := inserts.holder_of(work, key := lock_id(job, relations, unique.key))) == job.id:
        lock = work.unique_locks.get(key)
    held_by, paused_until = named_limits.holding(work, job)
    return Terms(
        keep=job.keep,
        keep_dead=job.keep_dead,
        delay=relations.delay,
        eta=relations.eta,
        lifo=relations.lifo,
        is_let_out=relations.in_group > IN_LINE,
        line_place=job.at if relations.in_group == IN_LINE else None,
        holds_key=lock is not None,
        key_taken_by=None if holder == job.id else holder,
        key_until=lock.visit_at if lock else None,
        key_name=relations.key_name,
        is_averted=relations.ending == AVERTED,
        is_cancelling=bool(relations.notice),
        has_log=relations.logged > 0,
        signals=relations.signals,
        passed_on=relations.passed_on,
        held_by=held_by,
        paused_until=paused_until,
    )


def restore(work: UnitOfWork, jobs: Sequence[SavedJob]) -> list[str]:
    work.load(inserts.ids_around([saved.record for saved in jobs]))
    made = [_job(saved) for saved in jobs]
    for job in made:
        work.expect(job, job.relations)
    restored = []
    for job, saved in zip(made, jobs, strict=True):
        if work.jobs[job.id] is None:
            _insert(work, job, saved)
            (_restore_live if saved.record.ended_at is None else _restore_ended)(work, job, saved)
            restored.append(job.id)
    return restored


def _job(saved: SavedJob) -> Job:
    record, terms = saved.record, saved.terms
    relations = Relations(
        record.links, key_name=terms.key_name, signals=terms.signals, passed_on=terms.passed_on
    )
    relations.awaits = record.awaits
    job = Job(relations, record.id, record.queue, record.name, GONE, 0, 0.0, record.priority, 0)
    job.keep, job.keep_dead, job.watched = terms.keep, terms.keep_dead, False
    job.retries, job.losses, job.started_at = record.retries, record.losses, record.started_at
    return job


def _insert(work: UnitOfWork, job: Job, saved: SavedJob) -> None:
    record, links = saved.record, job.links
    work.insert(job, record.payload, record.options, record.created_at)
    for column, value in (("result", record.result), ("meta", record.meta)):
        if value is not None:
            work.set_column(job, column, value)
    for entry in saved.log:
        work.log(job, entry.kind, entry.data, entry.attempt, entry.at)
    if links.workflow is not None:
        moves.count_member(work, job, members=1, live=1)


def _take_key(work: UnitOfWork, job: Job, saved: SavedJob) -> None:
    """If the key is held, a live job takes it over, and waits for the holder or for the throttle's window."""
    terms, relations, unique = saved.terms, job.relations, job.links.unique
    is_live = saved.record.ended_at is None
    # Under RERUN, a job that was running has passed its key to the one that follows it.
    if not (unique and (terms.holds_key or (is_live and unique.mode == UniqueMode.RERUN))):
        return
    key, until = lock_id(job, relations, unique.key), terms.key_until
    holder = inserts.holder_of(work, key)
    if holder is not None and (not is_live or (until is not None and until <= work.now)):
        return
    lock = work.unique_locks.edit(key)
    if holder is not None and unique.mode == UniqueMode.THROTTLE:
        relations.eta = max(relations.eta or 0.0, lock.visit_at or 0.0)
        until = relations.eta + (unique.window or 0.0)
    elif holder not in (None, job.id):
        relations.follows = holder
    lock.holder, lock.visit_at = job.id, until


def _restore_live(work: UnitOfWork, job: Job, saved: SavedJob) -> None:
    terms, relations, due_at = saved.terms, job.relations, saved.record.due_at
    relations.delay, relations.lifo = terms.delay, terms.lifo
    relations.eta = None if terms.is_let_out else due_at or terms.eta
    for parent in filter(None, (work.find(edge.parent) for edge in job.links.parents)):
        moves.note_reader(work, job, parent)
    _take_key(work, job, saved)
    edges = job.links.parents if saved.record.pending else ()
    moves.await_parents(work, job, inserts.with_followed(edges, relations))
    if terms.is_let_out and due_at and job.state == WAITING:  # it has its place in its group again
        inserts.reschedule(work, job, due_at - work.now)


def _restore_ended(work: UnitOfWork, job: Job, saved: SavedJob) -> None:
    record, is_in_workflow = saved.record, job.links.workflow is not None
    state = STATES.index(record.state)
    _take_key(work, job, saved)
    job.ended_at, job.cause = record.ended_at, record.cause
    job.relations.ending = AVERTED if saved.terms.is_averted else None
    keep = job.keep_dead if record.state is State.FAILED else job.keep
    work.enter(job, state, (record.ended_at or 0.0) + keep, int(is_in_workflow))
    if is_in_workflow:
        moves.count_member(work, job, live=-1, dead=int(state == FAILED))
