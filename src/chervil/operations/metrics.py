"""The series that describe a whole store. Only the dashboard serves them, so that sums are right."""

from __future__ import annotations

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from chervil.app import Chervil
from chervil.beat.registry import Registry
from chervil.operations.fleet import Counts, summarise_queues, workers
from chervil.store.protocol import Store
from chervil.telemetry.series import Gauge, Series

_BY_QUEUE = {
    "oldest_waiting_seconds": "How long the oldest waiting job has waited.",
    "paused": "1 while the queue is paused.",
}
_PATIENCE_SECONDS = 0.05
_STALE_SECONDS = 90.0


class _Census:
    """Exact counts. A SQL store walks an index for them, so on a huge one a scrape gets the last scrape's."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "chervil-census")
        self._counting: Future[Counts] | None = None
        self._last: tuple[float, Counts] | None = None

    def counts(self) -> Counts:
        if (counting := self._counting) is None or counting.done():
            counting = self._counting = self._thread.submit(self._count)
        last, is_late = self._last, wait([counting], _PATIENCE_SECONDS).not_done
        if is_late and last and time.monotonic() - last[0] < _STALE_SECONDS:
            return last[1]
        return counting.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _count(self) -> Counts:
        counts = self._store.count()
        self._last = time.monotonic(), counts
        return counts


def store_metrics(app: Chervil) -> str:
    """In Prometheus's text format, with the count of the jobs that this process has added itself."""
    return Series(app, gauges=_gauges(app)).text()


def _gauges(app: Chervil) -> Iterator[Gauge]:
    store = app.client.store
    queues = summarise_queues(store, app.client.attached(_Census, lambda: _Census(store)).counts())
    depths = {(queue.name, state.value): count for queue in queues for state, count in queue.counts.items()}
    yield Gauge("queue_depth", "Jobs in the store, by state.", ["queue", "state"], depths.items())
    for field, about in _BY_QUEUE.items():
        samples = [((queue.name,), float(getattr(queue, field) or 0)) for queue in queues]
        yield Gauge(f"queue_{field}", about, ["queue"], samples)
    serving = [((queue.name,), len(queue.workers)) for queue in queues]
    yield Gauge("queue_workers", "Live workers that serve the queue.", ["queue"], serving)
    yield Gauge("workers", "Live workers.", [], [((), len(workers(app)))])
    yield Gauge("schedulers", "Live schedulers.", [], [((), len(Registry(store).schedulers()))])
