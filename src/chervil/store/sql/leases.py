"""What the holder of a lease can do: renew it, report on the job, and settle it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from chervil.store.records import (
    MAX_HISTORY,
    MAX_OVERSLEEP,
    MAX_SIGNALS,
    SIGNAL,
    Append,
    Entry,
    Notice,
    Outcome,
    OutcomeKind,
    Report,
    Rewrite,
)
from chervil.store.sql import moves, named_limits
from chervil.store.sql.schema import (
    ACTIVE,
    CANCELLED,
    COMPLETED,
    DELAYED,
    FAILED,
    Job,
    decode_relations,
)
from chervil.store.sql.session import Session
from chervil.store.sql.unit_of_work import UnitOfWork

_ENDINGS = {OutcomeKind.COMPLETE: COMPLETED, OutcomeKind.FAIL: FAILED, OutcomeKind.CANCEL: CANCELLED}
_EXTEND = """
    UPDATE {jobs} SET at = :now + :lease WHERE HANDLE AMONG [
        SELECT HANDLE FROM {jobs} WHERE id AMONG :ids AND token = :token FOR UPDATE SKIP LOCKED]"""


def renew(session: Session, tokens: Mapping[str, int], lease: float) -> dict[str, Notice]:
    """Extends leases. It skips a locked row, which is being settled or can wait for the next renewal."""
    by_token: dict[int, list[str]] = {}
    for job_id, token in tokens.items():
        by_token.setdefault(token, []).append(job_id)
    for token, ids in by_token.items():
        session.write(_EXTEND, ids=ids, token=token, lease=float(lease))
    notices = dict.fromkeys(tokens, Notice.LOST)
    for job_id, token, relations in session.read(
        "SELECT id, token, ties FROM {jobs} WHERE id AMONG :ids", ids=list(tokens)
    ):
        if token == tokens[job_id]:
            if relations is not None and (notice := decode_relations(relations).notice):
                notices[job_id] = Notice(notice)
            else:
                del notices[job_id]
    return notices


def _held(work: UnitOfWork, job_id: str, token: int) -> Job | None:
    job = work.find(job_id)
    return job if job and job.state == ACTIVE and job.token == token else None


def settle(work: UnitOfWork, outcomes: Sequence[Outcome]) -> list[str]:
    work.load([edge.parent for each in outcomes if each.rewrite for edge in each.rewrite.parents or ()])
    stale = []
    for outcome in outcomes:
        if (job := _held(work, outcome.id, outcome.token)) is None:
            stale.append(outcome.id)
        elif outcome.kind in _ENDINGS:
            if outcome.stops:
                moves.stop(work, job, outcome.stops)
            if entry := outcome.entry:
                work.log(job, entry.kind, entry.data, job.attempt)
            moves.end(work, job, _ENDINGS[outcome.kind], outcome.result)
        else:
            requeue(work, job, outcome)
    return stale


def requeue(work: UnitOfWork, job: Job, outcome: Outcome) -> None:
    """Takes back an active job that has not ended."""
    for name in outcome.pauses:
        named_limits.pause(work, name, outcome.delay)
    attempt = job.attempt
    if outcome.kind != OutcomeKind.RELEASE and attempt <= MAX_HISTORY:
        work.log(
            job, "retry" if outcome.kind == OutcomeKind.RETRY else "lost", outcome.result or b"", attempt
        )
    job.retries += outcome.kind == OutcomeKind.RETRY
    job.losses += outcome.kind == OutcomeKind.LOSE
    if job.relations.notice:
        moves.end(work, job, CANCELLED, job.relations.cancel_result)
        return
    moves.free_slots(work, job)
    if outcome.delay > 0:
        moves.yield_place(work, job)
    if outcome.kind == OutcomeKind.RETRY:
        work.set_column(job, "result", outcome.result)
        work.set_column(job, "meta", None)
    if outcome.kind == OutcomeKind.RETRY or outcome.delay > 0:
        job.place = None
    job.relations.delay = outcome.delay
    job.relations.awaits = None
    rewrite = outcome.rewrite
    if rewrite:
        _rewrite(work, job, rewrite)
    moves.await_parents(work, job, (rewrite and rewrite.parents) or ())


def _rewrite(work: UnitOfWork, job: Job, rewrite: Rewrite) -> None:
    if rewrite.name is not None and rewrite.name != job.name:
        if job.links.unique and job.relations.key_name is None:
            job.relations.key_name = job.name
        job.name = rewrite.name
    if rewrite.queue is not None:
        job.queue = rewrite.queue
    if rewrite.priority is not None:
        job.priority = rewrite.priority
    if rewrite.payload is not None:
        work.set_payload(job, rewrite.payload)
    if rewrite.options is not None:
        work.set_column(job, "options", rewrite.options)
    if rewrite.uses is not None:
        named_limits.set_uses(work, job, rewrite.uses)
    if rewrite.leaves_group:
        moves.leave_group(work, job)
    if rewrite.awaits:
        _park(work, job, rewrite)
    if rewrite.parents is not None:
        job.relations.links = replace(job.links, parents=rewrite.parents)
        if rewrite.parents:
            job.place = None


def _park(work: UnitOfWork, job: Job, rewrite: Rewrite) -> None:
    relations = job.relations
    moves.leave_group(work, job)
    job.place, relations.awaits = None, rewrite.awaits
    if job.links.unique:
        relations.key_name = relations.key_name or job.name
    if rewrite.deadline is not None:
        relations.delay = min(relations.delay, max(rewrite.deadline - work.now, 0.0) + MAX_OVERSLEEP)
    if rewrite.seen is not None and relations.last_signal > rewrite.seen:
        relations.delay = 0.0


def append(work: UnitOfWork, ids: Sequence[str], entry: Append) -> list[str]:
    reached = []
    for job in filter(None, map(work.find, ids)):
        if 0 < entry.number <= job.relations.passed_on or _append_to(work, job, entry):
            reached.append(job.id)
            if entry.is_exclusive:
                break
    return reached


def _append_to(work: UnitOfWork, job: Job, entry: Append) -> bool:
    is_signal, relations = entry.kind.startswith(SIGNAL), job.relations
    if job.state not in (FAILED, CANCELLED) if entry.is_for_dead else job.state >= COMPLETED:
        return False
    if is_signal and relations.signals >= (1 if entry.is_exclusive else MAX_SIGNALS):
        return False
    work.log(job, entry.kind, entry.data, entry.attempt or job.attempt)
    if is_signal:
        relations.signals, relations.last_signal = relations.signals + 1, relations.logged
        relations.passed_on = entry.number or relations.passed_on
    if job.state == DELAYED and entry.kind in relations.awaits:
        moves.make_ready(work, job)
    return True


def report(work: UnitOfWork, given: Report, stamp: int) -> bool:
    meta, entries = given.meta, given.entries
    if (job := _held(work, given.id, given.token)) is None:
        return False
    if entries:
        if job.relations.report_stamp == stamp:
            return True
        job.relations.report_stamp = stamp
    if meta is not None:
        work.set_column(job, "meta", meta)
        work.announce(job)
    for entry in entries:
        attempt = entry.attempt or job.attempt
        work.log(job, entry.kind, entry.data, attempt)
        if entry.kind == "progress":
            work.logs.add_event(job.queue, Entry(entry.kind, entry.data, job.id, attempt))
    return True
