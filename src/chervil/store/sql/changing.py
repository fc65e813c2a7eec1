"""Changes from outside: to jobs, and to limits."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from chervil.store.changes import AddParent, Amend, Cancel, Change, Delete, Reschedule, Revive
from chervil.store.records import Limits, Notice, Scope
from chervil.store.sql import adding, moves, upkeep
from chervil.store.sql.rows import (
    ACTIVE,
    CANCELLED,
    COMPLETED,
    DELAYED,
    FAILED,
    STATES,
    WAITING,
    Job,
    hold_id,
    id_of,
)
from chervil.store.sql.work import Work


def change(work: Work, ids: Sequence[str], change: Change) -> list[str]:
    if isinstance(change, Revive):
        work.load([edge.parent for job in filter(None, map(work.find, ids)) for edge in job.links.parents])
    changed = []
    for job_id in ids:
        if (job := work.find(job_id)) and _apply(work, job, change):
            changed.append(job_id)
            moves.fire_edges(work)  # the next job may be a dependant of this one
    return changed


def _apply(work: Work, job: Job, change: Change) -> bool:
    match change:
        case Cancel() if job.state < ACTIVE:
            moves.end(work, job, CANCELLED, change.result)
        case Cancel() if job.state == ACTIVE:
            notice = Notice.TERMINATE if change.terminate else Notice.CANCEL
            job.ties.notice, job.ties.cancel_result = max(job.ties.notice, int(notice)), change.result
            work.changed[job.id] = job
            work.has_notices = True
        case Delete(spares_parents=True) if job.ties.has_readers and work.job_readers.still_read([job.id]):
            return False
        case Delete() if not change.states or STATES[job.state] in change.states:
            work.has_notices |= job.state == ACTIVE
            if job.state < COMPLETED:
                moves.end(work, job, CANCELLED, None)
            moves.remove(work, job)
        case Revive() if job.state in (FAILED, CANCELLED) and not job.ties.has_dependants:
            return _revive(work, job)
        case Reschedule() if job.state in (WAITING, DELAYED):
            adding.reschedule(work, job, change.delay)
        case Amend() if job.state < ACTIVE or (job.state == ACTIVE and change.priority is None):
            _amend(work, job, change)
        case AddParent() if job.ties.pending:
            _add_parent(work, job, change)
        case _:
            return False
    return True


def _revive(work: Work, job: Job) -> bool:
    ties, links = job.ties, job.links
    if links.unique:
        holder = adding.holder_of(work, key := hold_id(job, ties, links.unique.key))
        if holder not in (None, job.id):
            return False
        work.holds.put(adding.new_hold(key, job.id, links.unique, work.now))
    if links.workflow is not None:
        moves.count_member(work, job, live=1, dead=-(job.state == FAILED))
    job.retries = job.losses = 0
    job.ended_at = job.cause = ties.ending = ties.eta = None
    ties.delay = 0.0
    work.set_column(job, "result", None)
    work.set_column(job, "meta", None)
    moves.await_parents(work, job, links.parents)
    return True


def _amend(work: Work, job: Job, change: Amend) -> None:
    if change.payload is not None:
        work.set_payload(job, change.payload)
    if change.priority is not None:
        job.priority = change.priority
        work.changed[job.id] = job
        if job.state == WAITING:
            moves.make_ready(work, job)


def _add_parent(work: Work, job: Job, change: AddParent) -> None:
    edge = change.edge
    if any(old.parent == edge.parent for old in job.links.parents):
        return
    adding.check_parent(adding.is_kept(work.find(edge.parent)), edge.parent, job.id)
    job.ties.links = replace(job.links, parents=(*job.links.parents, edge))
    moves.await_parents(work, job, [edge] if edge.parent != job.ties.follows else [])


def set_limits(work: Work, scope: Scope, limits: Limits | None) -> None:
    scope_id = id_of(scope)
    if limits is None:
        work.limits.drop(scope_id)
    else:
        row = work.limits.edit(scope_id)
        row.concurrency, row.rate = limits.concurrency, limits.rate
        row.paused, row.events = limits.paused, limits.events
    if scope.kind == "queue":
        work.woken.add(scope.name)
        if not (limits and limits.events):
            work.session.write("DELETE FROM {logs} WHERE log = :log", log=scope_id)
    elif scope.kind == "group" and scope.key is None:
        work.session.write(
            "UPDATE {lines} SET visit_at = 0 WHERE id >= :first AND id < :past AND blocked > 0",
            first=f"{scope_id}:",
            past=f"{scope_id};",
        )
        upkeep.visit_lines(work)
    else:
        work.stirred.add(scope_id)
