"""Queues, workers and schedules at a glance."""

from __future__ import annotations

from msgspec import Struct, structs

from chervil.app import Chervil
from chervil.beat.registry import ScheduleInfo
from chervil.client.worker_registry import WorkerInfo, live_workers
from chervil.operations.display import plain_text
from chervil.store.protocol import Store
from chervil.store.records import Limits, Scope, State
from chervil.utils import units

# An SQL store counts by walking an index. It goes on to a higher cap while few counts reach the last.
_CAPS = (100, 300, 1_000, 3_000, 10_000, 100_000)
_MOST_WALKED = 200_000  # jobs, by the counts that reach one cap

Counts = dict[str, dict[State, int]]


class QueueSummary(Struct, kw_only=True):
    name: str
    counts: dict[State, int]  # of every state
    capped: list[State]  # there may be more of these than `counts` says
    oldest_waiting_seconds: float | None
    paused: bool
    concurrency: int | None
    rate: float | None
    workers: list[str]


def queue_summaries(app: Chervil, queue: str | None = None, exact: bool = False) -> list[QueueSummary]:
    """Every queue that has a job, a limit or a worker; or else `queue`. `exact` lifts the cap on counts."""
    store = app.client.store
    queue = None if queue is None else units.name("A queue's name", queue)
    counts, cap = (store.count(queue), None) if exact else _capped_counts(store, queue)
    return summarise_queues(store, counts, cap, queue)


def summarise_queues(
    store: Store, counts: Counts, cap: int | None = None, queue: str | None = None
) -> list[QueueSummary]:
    limits, serving = store.limits("queue", queue), live_workers(store)
    waits = store.longest_waits([name for name, found in counts.items() if State.WAITING in found])
    names = {*counts, *(scope.name for scope in limits), *(name for each in serving for name in each.queues)}
    summaries = []
    for name in sorted(names) if queue is None else [queue]:
        own, found = limits.get(Scope("queue", name), Limits()), counts.get(name, {})
        summaries.append(
            QueueSummary(
                name=name,
                counts={state: found.get(state, 0) for state in State},
                capped=[state for state, number in found.items() if number == cap],
                oldest_waiting_seconds=waits.get(name),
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


def _capped_counts(store: Store, queue: str | None) -> tuple[Counts, int]:
    cap = _CAPS[0]
    while True:
        counts = store.count(queue, cap)
        reached = sum(number == cap for states in counts.values() for number in states.values())
        higher = [each for each in _CAPS if each > cap and 0 < reached * each <= _MOST_WALKED]
        if not higher:
            return counts, cap
        cap = higher[-1]
