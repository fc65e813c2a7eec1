"""A store at a glance: its queues, workers and schedules, as data and as Prometheus metrics."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from difflib import get_close_matches

from msgspec import Struct, structs

from chervil.app import Chervil
from chervil.app.host import HostApp
from chervil.beat.storage import Registry, ScheduleInfo
from chervil.client.limits import rate_texts
from chervil.client.worker_registry import WorkerInfo, live_workers
from chervil.exceptions import ChervilError, InvalidOption
from chervil.operations.display import plain_text
from chervil.store.protocol import Store
from chervil.store.records import Limits, Scope, State
from chervil.telemetry.meter import QueueStats, read_history
from chervil.telemetry.series import Gauge, Series
from chervil.utils import units

# An SQL store counts by walking an index. It goes on to a higher cap while few counts reach the last.
_CAPS = (100, 300, 1_000, 3_000, 10_000, 100_000)
_MOST_WALKED = 200_000  # jobs, by the counts that reach one cap

Counts = dict[str, dict[State, int]]
_BY_QUEUE = {
    "oldest_waiting_seconds": "How long the oldest waiting job has waited.",
    "paused": "1 while the queue is paused.",
}
_COUNT_WAIT_SECONDS = 0.05
_STALE_SECONDS, _RECENT_SECONDS = 90.0, 15.0
_REST_SECONDS, _LARGE = 5.0, 100_000  # after a slow count of so many jobs
_SEND_WAIT_SECONDS = 3.0  # a scheduler looks every second


class QueueSummary(Struct, kw_only=True):
    """A queue's counts, limits and workers."""

    name: str
    counts: dict[State, int]  # of every state
    capped: list[State]  # there may be more of these than `counts` says
    oldest_waiting_seconds: float | None
    paused: bool
    concurrency: int | None
    rate: float | None  # a second
    rate_text: str | None  # as it was given, such as "600/m"
    burst: int | None
    workers: list[str]

    @property
    def is_unserved(self) -> bool:
        """Whether jobs wait in it while no live worker serves it."""
        return bool(self.counts[State.WAITING] and not self.workers)


def queue_summaries(app: Chervil, queue: str | None = None, exact: bool = False) -> list[QueueSummary]:
    """Summarises `queue`, or each queue with a job, limit or worker. `exact` lifts the cap on counts."""
    store = app.client.store
    queue = None if queue is None else units.name("A queue's name", queue)
    counts, cap = (store.count(queue), None) if exact else _capped_counts(store, queue)
    return _summarise_queues(store, counts, cap, queue)


class NoSuchQueue(InvalidOption):
    """The store knows nothing of a queue that was asked about."""


def check_queue(app: Chervil, queue: str | None) -> None:
    """Raises `NoSuchQueue` unless it has a job, a limit, a worker or some history."""
    store = app.client.store
    if (
        queue is None
        or store.count(units.name("A queue's name", queue), cap=1)
        or store.limits("queue", queue)
    ):
        return
    known = [each.name for each in _summarise_queues(store, store.count(cap=1))]
    if queue in known or any(
        each != QueueStats() for each in read_history(store, math.inf, queue)[1].values()
    ):
        return
    hint = "".join(f" Did you mean {name!r}?" for name in get_close_matches(queue, known, 1))
    raise NoSuchQueue(f"There is no queue {queue!r}: it has no job, limit, worker or history.{hint}")


def _summarise_queues(
    store: Store, counts: Counts, cap: int | None = None, queue: str | None = None
) -> list[QueueSummary]:
    limits, serving = store.limits("queue", queue), live_workers(store)
    waits = store.longest_waits([name for name, found in counts.items() if State.WAITING in found])
    names = {*counts, *(scope.name for scope in limits), *(name for each in serving for name in each.queues)}
    summaries, texts = [], rate_texts(store, limits)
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
                rate_text=texts.get(Scope("queue", name)),
                burst=own.burst,
                workers=[worker.name for worker in serving if name in worker.queues],
            )
        )
    return summaries


def workers(app: Chervil) -> list[WorkerInfo]:
    """Lists the live workers."""
    return live_workers(app.client.store)


def schedules(app: Chervil) -> list[ScheduleInfo]:
    """Lists the schedules, with their next and last ticks."""
    return [structs.replace(each, error=each.error and plain_text(each.error)) for each in app.list_crons()]


def no_schedules(app: Chervil) -> str:
    """Says why `schedules` found none, though the app's code may have some."""
    if isinstance(app, HostApp):
        reason = "This is an app of Celery's own, so `celery beat` keeps and fires its beat_schedule."
    else:
        reason = "Those in an app's beat_schedule appear once `chervil beat` has run."
    return f"The store has no schedules. {reason}"


def run_schedule(app: Chervil, name: str) -> str:
    """Has a scheduler send one extra job, waits briefly until it has, and returns the job's id."""
    return Registry(app.client.store).run_now(name, _SEND_WAIT_SECONDS)


def _capped_counts(store: Store, queue: str | None) -> tuple[Counts, int]:
    cap = _CAPS[0]
    while True:
        counts = store.count(queue, cap)
        reached = sum(number == cap for states in counts.values() for number in states.values())
        higher = [each for each in _CAPS if each > cap and 0 < reached * each <= _MOST_WALKED]
        if not higher:
            return counts, cap
        cap = higher[-1]


class _CountCache:
    """Counts jobs exactly, on a thread. If that is slow, as on a huge SQL store, it gives the last count."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "chervil-census")
        self._counting: Future[Counts] | None = None
        self._last: tuple[float, Counts] | None = None
        self._rest_until = 0.0

    def counts(self) -> Counts:
        return self.recent(_STALE_SECONDS) or (self._counting.result() if self._counting else {})

    def recent(self, most_seconds: float) -> Counts | None:
        """None if counting is slow, and the last count is older than this."""
        if self._last and time.monotonic() < self._rest_until:
            return self._last[1]
        if (counting := self._counting) is None or counting.done():
            counting = self._counting = self._thread.submit(self._count)
        last, is_late = self._last, wait([counting], _COUNT_WAIT_SECONDS).not_done
        if not is_late:
            return counting.result()
        return last[1] if last and time.monotonic() - last[0] < most_seconds else None

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _count(self) -> Counts:
        began, counts = time.monotonic(), self._store.count()
        self._last = (now := time.monotonic()), counts
        if now - began > _COUNT_WAIT_SECONDS and sum(sum(each.values()) for each in counts.values()) > _LARGE:
            self._rest_until = now + _REST_SECONDS
        return counts


def recent_counts(app: Chervil) -> Counts | None:
    """Exact counts of the whole store, unless they would take long. They are then ready a little later."""
    return _count_cache(app).recent(_RECENT_SECONDS)


def begin_counting(app: Chervil) -> None:
    """For a server that starts, so that its first scrape need not wait."""
    with suppress(ChervilError):  # which that scrape will report
        recent_counts(app)


def _count_cache(app: Chervil) -> _CountCache:
    return app.client.attached(_CountCache, lambda: _CountCache(app.client.store))


def store_metrics(app: Chervil) -> str:
    """Returns the whole store's metrics as text. Only the dashboard serves them, so that sums are right."""
    return Series(app, gauges=_gauges(app)).text()


def _gauges(app: Chervil) -> Iterator[Gauge]:
    store = app.client.store
    queues = _summarise_queues(store, store.count(cap=1))
    live, schedulers = workers(app), Registry(store).schedulers()
    counts = _count_cache(app).counts()  # last, since on SQLite other reads wait while a count goes on
    depths = {
        (each.name, state.value): counts.get(each.name, {}).get(state, 0)
        for each in queues
        for state in State
    }
    yield Gauge("queue_depth", "Jobs in the store, by state.", ["queue", "state"], depths.items())
    for field, about in _BY_QUEUE.items():
        samples = [((queue.name,), float(getattr(queue, field) or 0)) for queue in queues]
        yield Gauge(f"queue_{field}", about, ["queue"], samples)
    serving = [((queue.name,), len(queue.workers)) for queue in queues]
    yield Gauge("queue_workers", "Live workers that serve the queue.", ["queue"], serving)
    yield Gauge("workers", "Live workers.", [], [((), len(live))])
    yield Gauge("schedulers", "Live schedulers.", [], [((), len(schedulers))])
