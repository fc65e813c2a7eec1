"""Queues, workers and schedules at a glance."""

from __future__ import annotations

from msgspec import Struct, structs

from chervil import units
from chervil.app import Chervil
from chervil.beat.registry import ScheduleInfo
from chervil.client.roster import WorkerInfo, live_workers
from chervil.operations.opening import Opener
from chervil.operations.plain import plain_text
from chervil.store.protocol import Store
from chervil.store.records import Limits, Query, Scope, State

# An SQL store counts by walking an index. It goes on to the higher cap if few counts reach the lower.
_LOW_CAP, _HIGH_CAP = 10_000, 100_000
_MOST_HIGH_COUNTS = 2
_FRONT = 10  # jobs


class QueueSummary(Struct, kw_only=True):
    name: str
    counts: dict[State, int]  # of every state
    capped: list[State]  # there may be more of these than `counts` says
    oldest_waiting_seconds: float | None  # among the jobs at its front
    paused: bool
    concurrency: int | None
    rate: float | None
    workers: list[str]


def queue_summaries(app: Chervil, queue: str | None = None, exact: bool = False) -> list[QueueSummary]:
    """Every queue that has a job, a limit or a worker; or else `queue`. `exact` lifts the cap on counts."""
    store = app.client.store
    queue = None if queue is None else units.name("A queue's name", queue)
    counts, cap = (store.count(queue), None) if exact else _capped_counts(store, queue)
    limits, serving, now = store.limits("queue", queue), live_workers(store), store.now()
    names = {*counts, *(scope.name for scope in limits), *(name for each in serving for name in each.queues)}
    summaries = []
    for name in sorted(names) if queue is None else [queue]:
        own, found = limits.get(Scope("queue", name), Limits()), counts.get(name, {})
        summaries.append(
            QueueSummary(
                name=name,
                counts={state: found.get(state, 0) for state in State},
                capped=[state for state, number in found.items() if number == cap],
                oldest_waiting_seconds=_oldest_wait(app, name, now) if State.WAITING in found else None,
                paused=own.paused,
                concurrency=own.concurrency,
                rate=own.rate,
                workers=[worker.name for worker in serving if name in worker.queues],
            )
        )
    return summaries


def workers(app: Chervil) -> list[WorkerInfo]:
    return live_workers(app.client.store)


def schedules(app: Chervil) -> list[ScheduleInfo]:
    return [structs.replace(each, error=each.error and plain_text(each.error)) for each in app.list_crons()]


def _capped_counts(store: Store, queue: str | None) -> tuple[dict[str, dict[State, int]], int]:
    counts = store.count(queue, _LOW_CAP)
    reached = sum(number == _LOW_CAP for states in counts.values() for number in states.values())
    return (
        (store.count(queue, _HIGH_CAP), _HIGH_CAP) if 0 < reached <= _MOST_HIGH_COUNTS else (counts, _LOW_CAP)
    )


def _oldest_wait(app: Chervil, queue: str, now: float) -> float | None:
    """A record does not say when it became ready, so this counts from the last time that it does give."""
    opener = Opener.of(app)
    front = app.client.store.find(Query(queue=queue, state=State.WAITING), _FRONT).jobs
    since = [max(job.created_at, job.started_at or 0.0, opener.options(job).eta or 0.0) for job in front]
    return max(now - min(since), 0.0) if since else None
