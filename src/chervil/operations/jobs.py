"""A job as plain data: in brief for a list, and in full with its attempts, log and what holds it up."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, structs

from chervil.app import Chervil
from chervil.client.actions import expired
from chervil.client.history import (
    SLEEP,
    STEP,
    TIMEOUT,
    WAIT,
    WOKE,
    History,
    awaited_by,
    due_time,
    parts_of,
)
from chervil.client.options import name_of, readable_options
from chervil.client.streams import queue_limits
from chervil.client.worker_registry import live_workers
from chervil.operations.display import CUT, DisplayValue, Failure, RecordDecoder, as_json, plain
from chervil.operations.fleet import Placement, placement_of
from chervil.operations.holders import holders_of, keys_of
from chervil.operations.job_log import LINE_CHARACTERS, MAX_LOG_LINES, Attempt, JobLog, LogLine
from chervil.store.records import (
    NO_LINKS,
    Entry,
    JobRecord,
    Limits,
    Scope,
    State,
    owner_key,
    uses_in,
    without_uses,
)
from chervil.utils import units

MAX_PARENTS = 50

_PREVIEW_CHARACTERS = 160
_PREVIEWED_BYTES = 64 * 2**10
# The options that a caller gives or `request` shows. The others are bookkeeping, mostly of workflows.
_SHOWN_OPTIONS = (
    *("eta", "expires", "priority", "time_limit", "soft_time_limit", "stall_timeout", "ignore_result"),
    *("keep_completed_count", "max_attempts", "backoff", "root_id", "parent_id", "shadow", "origin"),
    *("reply_to", "argsrepr", "kwargsrepr", "headers", "properties", "prior_retries", "redelivered"),
    *("group", "group_index", "stamps"),
)


class JobSummary(Struct, kw_only=True):
    """A job as a list shows it."""

    id: str
    queue: str
    name: str
    state: State
    priority: int
    retries: int
    losses: int
    tags: list[str]
    created_at: float
    due_at: float | None
    started_at: float | None
    ended_at: float | None
    preview: str  # of its arguments
    error: Failure | None
    waits_for: list[tuple[str, str]] = []  # if it is parked: "signal" or "sleep", each with its name

    @property
    def parking(self) -> str | None:
        """What it waits for, in a sentence."""
        return parking_text(self.waits_for)

    @property
    def listed_at(self) -> float:
        """The one time that a list shows: when it ended, is due, started or was added."""
        started_at = self.started_at if self.state is State.ACTIVE else None
        return self.ended_at or self.due_at or started_at or self.created_at


class StoredStep(Struct, frozen=True):
    name: str  # with its number, if it is a repeat
    kind: str  # "step", "sleep" or "wait"
    state: str  # "done", "waiting" or "timed out"
    at: float
    attempt: int
    value: DisplayValue | None  # of a step


class JobDetail(JobSummary, kw_only=True):
    """A job in full, with its data, result, attempts, log and parents."""

    data: DisplayValue
    result: DisplayValue | None
    progress: DisplayValue | None
    percent: float | None  # if the progress is a number from 0 to 100, or has a "current" and a "total"
    options: dict[str, Any]
    attempts: list[Attempt]
    log: list[LogLine]
    is_log_cut: bool
    steps: list[StoredStep]  # the latest
    step_count: int
    held_by: str | None  # why it is not running, in a sentence
    holders: list[JobSummary]  # some of the jobs that have its key, or fill its limit
    is_holder_missed: bool  # none was found, but there were too many jobs to look at all
    keys: list[str]
    runs_on: Placement | None
    parents: list[JobSummary]
    parent_count: int
    workflow: str | None
    cause: str | None  # the job whose ending ended this one
    missing: list[str]  # its cause and those of its first parents that are no longer stored


def summarise(decoder: RecordDecoder, record: JobRecord) -> JobSummary:
    return JobSummary(
        id=record.id,
        queue=record.queue,
        name=name_of(record),
        state=record.state,
        priority=record.priority,
        retries=record.retries,
        losses=record.losses,
        tags=list(without_uses((record.links or NO_LINKS).tags)),
        created_at=record.created_at,
        due_at=due_time(record),
        started_at=record.started_at,
        ended_at=record.ended_at,
        preview=_preview(decoder, record),
        error=decoder.failure(record),
        waits_for=awaited_by(record),
    )


def describe_job(app: Chervil, job_id: str) -> JobDetail | None:
    """Returns all that is known about a job, or None if the store has no such job."""
    [record] = app.client.records([units.name("A job's id", job_id)])
    if record is None:
        return None
    decoder, links = RecordDecoder.of(app), record.links or NO_LINKS
    parents = app.client.records([edge.parent for edge in links.parents[:MAX_PARENTS]])
    log = JobLog(app.client.store, record)
    lines = log.lines(decoder)
    steps, step_count = _read_steps(decoder, record, log.entries)
    stored_options = readable_options(record)
    options = {name: getattr(stored_options, name) for name in _SHOWN_OPTIONS} | {
        "group_key": links.group_key and owner_key(links.group_key),
        "uses": uses_in(links.tags) or None,
        "unique_key": links.unique and links.unique.key,
    }
    summary = summarise(decoder, record)
    summary.error = decoder.failure(record, with_traceback=True)
    progress, stored = decoder.reported(record), {parent.id for parent in parents if parent}
    related = [edge.parent for edge in links.parents[:MAX_PARENTS]]
    if record.cause and record.cause not in related and not app.client.records([record.cause])[0]:
        related.append(record.cause)
    holders = holders_of(app, record)
    return JobDetail(
        **structs.asdict(summary),
        data=decoder.data(record),
        result=decoder.result(record),
        progress=progress,
        percent=_percent(progress.value) if progress else None,
        missing=[job_id for job_id in related if job_id not in stored],
        options=plain({name: value for name, value in options.items() if value is not None}),
        attempts=log.attempts(decoder),
        log=lines,
        is_log_cut=any(line.follows_gap for line in lines),
        steps=steps,
        step_count=step_count,
        held_by=summary.parking or _held_by(app, record),
        holders=[summarise(decoder, each) for each in holders.jobs],
        is_holder_missed=holders.is_missed,
        keys=[plain(key) for key in keys_of(record)],
        runs_on=placement_of(app, record),
        parents=[summarise(decoder, parent) for parent in parents if parent],
        parent_count=len(links.parents),
        workflow=links.workflow,
        cause=record.cause,
    )


def no_such_job(job_id: str) -> str:
    return f"There is no job {job_id!r:.100}. It may have expired or been deleted."


def arguments_text(data: Any) -> str:
    """A job's data as a list shows it, and as a search reads it."""
    match data:
        case {"args": list() as args, "kwargs": dict() as kwargs}:
            return ", ".join([*map(as_json, args), *(f"{key}={as_json(kwargs[key])}" for key in kwargs)])
    return "" if data is None else as_json(data)


def parking_text(waits_for: list[tuple[str, str]]) -> str | None:
    parts = [
        f"the {'signal' if kind == 'signal' else 'end of the sleep'} {name!r}" for kind, name in waits_for
    ]
    return f"It waits for {' or '.join(parts)}." if parts else None


def _percent(progress: Any) -> float | None:
    match progress:
        case {"current": int() | float() as done, "total": int() | float() as total} if (
            0 <= done <= total > 0
        ):
            return 100 * done / total
        case int() | float() if not isinstance(progress, bool) and 0 <= progress <= 100:
            return float(progress)
    return None


def _preview(decoder: RecordDecoder, record: JobRecord) -> str:
    if (size := len(record.payload or b"")) > _PREVIEWED_BYTES:
        return f"({size:,} bytes)"
    shown = decoder.data(record, 2 * _PREVIEW_CHARACTERS)
    if shown.problem:
        return "(cannot be opened here)" if size else ""
    text = arguments_text(shown.value)
    return text if len(text) <= _PREVIEW_CHARACTERS else text[:_PREVIEW_CHARACTERS] + CUT


def _held_by_named_limit(app: Chervil, record: JobRecord) -> str | None:
    uses = uses_in((record.links or NO_LINKS).tags)
    terms = app.client.store.terms([record.id])[0] if uses else None
    if terms is None or terms.held_by is None:
        return None
    reason = f"It waits for the limit {plain(terms.held_by)!r}"
    if terms.paused_until:
        return f"{reason}, which is paused, and resumes {units.relative(terms.paused_until)}."
    return f"{reason}, of which it needs {uses.get(terms.held_by, 0):,}."


def _read_steps(
    decoder: RecordDecoder, record: JobRecord, entries: list[Entry]
) -> tuple[list[StoredStep], int]:
    """The latest, and how many there are."""
    kinds: dict[str, str] = {}
    latest: dict[str, Entry] = {}
    for entry in History(entries).entries.values():
        word, key = parts_of(entry.kind)
        kinds.setdefault(key, word if word in (STEP, SLEEP) else WAIT)
        latest[key] = entry
    steps = []
    for key, entry in list(latest.items())[-MAX_LOG_LINES:]:
        word = parts_of(entry.kind)[0]
        state = "done" if word in (STEP, WOKE) else "timed out" if word == TIMEOUT else "waiting"
        value = decoder.entry(record, entry, LINE_CHARACTERS) if word == STEP else None
        steps.append(StoredStep(key, kinds[key].rstrip(":"), state, entry.at, entry.attempt, value))
    return steps, len(latest)


def _hindrance(app: Chervil, record: JobRecord) -> str | None:
    """Why a job would not run even if its turn had come."""
    if record.state not in (State.WAITING, State.DELAYED):
        return None
    if expired(app.client, [record]):
        return "It has expired, so the worker that takes it will cancel it."
    if "unknown_since" not in (notes := RecordDecoder.of(app).notes(record)):
        return None
    unknown = f"No worker that has taken it knows the task {record.name!r}."
    reason = (
        f"No worker that has taken it can read it. {notes['unreadable']}"
        if notes.get("unreadable")
        else unknown
    )
    return f"{plain(reason)} It is offered again until unknown_task_grace is over, and then it fails."


def _why_delayed(app: Chervil, record: JobRecord) -> str:
    store, links = app.client.store, record.links or NO_LINKS
    limits = list(store.limits("task", record.name).values())
    if links.group_key:
        by_key = {scope.key: each for scope, each in store.limits("group", record.queue).items()}
        limits.append(by_key.get(links.group_key) or by_key.get(None) or Limits())
    rated = ", or a rate limit holds it back." if any(each.rate for each in limits) else "."
    if record.retries:
        return f"It waits for its next retry{rated}"
    if record.started_at:
        return f"It has snoozed, or a worker has released it with a delay{rated}"
    eta = readable_options(record).eta
    if rated != "." and not (eta or links.parents or links.unique):
        return "A rate limit holds it back."
    return f"It is not due yet{rated}"


def _held_by(app: Chervil, record: JobRecord) -> str | None:
    store, key = app.client.store, (record.links or NO_LINKS).group_key
    if limited := _held_by_named_limit(app, record):
        return limited
    if hindrance := _hindrance(app, record):
        return hindrance
    match record.state:
        case State.ACTIVE if (terms := store.terms([record.id])[0]) and terms.is_cancelling:
            return "It was cancelled while running. Unless it is stopped, this attempt may still complete."
        case State.BLOCKED if record.pending:
            return f"It waits for {record.pending:,} of the jobs that it depends on."
        case State.BLOCKED if key is None:
            return f"It waits behind other jobs of {record.name}, which has a limit."
        case State.BLOCKED:
            also = store.limits("task", record.name).get(Scope("task", record.name))
            return f"It waits behind other jobs with the group key {plain(key)!r}" + (
                f", or of {record.name}, which has a limit." if also else "."
            )
        case State.DELAYED if (record.due_at or 0.0) > store.now():
            return _why_delayed(app, record)
        case State.WAITING | State.DELAYED:
            limits = queue_limits(store, record.queue)
            if limits.paused:
                return f"The queue {record.queue!r} is paused."
            workers = live_workers(store)
            if not any(record.queue in worker.queues for worker in workers):
                if any(record.queue in (worker.quiet_queues or ()) for worker in workers):
                    return f"Every worker of the queue {record.queue!r} is quiet."
                return f"No live worker serves the queue {record.queue!r}."
            if limits.concurrency or limits.rate:
                return f"It waits for a free worker, or for the limits of the queue {record.queue!r}."
            return "It waits for a free worker."
    return None
