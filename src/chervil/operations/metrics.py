"""The series that describe a whole store. Only the dashboard serves them, so that sums are right."""

from __future__ import annotations

from collections.abc import Iterator

from chervil.app import Chervil
from chervil.beat.registry import Registry
from chervil.operations.fleet import queue_summaries, workers
from chervil.telemetry.series import Gauge, Series

_BY_QUEUE = {
    "oldest_waiting_seconds": "How long the oldest job at the queue's front has waited.",
    "paused": "1 while the queue is paused.",
}


def store_metrics(app: Chervil) -> str:
    """In Prometheus's text format, with the count of the jobs that this process has added itself."""
    return Series(app, gauges=_gauges(app)).text()


def _gauges(app: Chervil) -> Iterator[Gauge]:
    queues = queue_summaries(app, exact=True)
    depths = {(queue.name, state.value): count for queue in queues for state, count in queue.counts.items()}
    yield Gauge("queue_depth", "Jobs in the store, by state.", ["queue", "state"], depths.items())
    for field, about in _BY_QUEUE.items():
        samples = [((queue.name,), float(getattr(queue, field) or 0)) for queue in queues]
        yield Gauge(f"queue_{field}", about, ["queue"], samples)
    serving = [((queue.name,), len(queue.workers)) for queue in queues]
    yield Gauge("queue_workers", "Live workers that serve the queue.", ["queue"], serving)
    yield Gauge("workers", "Live workers.", [], [((), len(workers(app)))])
    yield Gauge("schedulers", "Live schedulers.", [], [((), len(Registry(app.client.store).schedulers()))])
