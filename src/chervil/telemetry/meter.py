"""Counts the jobs that a worker settles, and records each queue's history in the store's shared map.

Workers add their counts into the same time buckets, by compare-and-set. So a read costs the same however many
workers there are, and a write the same however many jobs there were.
"""

from __future__ import annotations

import random
import threading
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from chervil.client.options import shared_options
from chervil.client.publish_signals import Published
from chervil.exceptions import ChervilError
from chervil.store.common import pages
from chervil.store.protocol import Store
from chervil.store.records import ClaimedJob, Outcome, OutcomeKind, Swap

BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1_800.0)
_CHARTED = (OutcomeKind.COMPLETE, OutcomeKind.FAIL, OutcomeKind.RETRY)
_UNSORTED_RUNS = 1_024  # run times are put into buckets this many at a time
_SPACE = "history"
_WRITE_SECONDS = 2.0
_CLOCK_SECONDS = 60.0
_LAST_TRIES = 5


class QueueStats(Struct, array_like=True, frozen=True, gc=False):
    """What happened on one queue in some span of time. This is a stored format."""

    completed: int = 0
    failed: int = 0
    retried: int = 0
    waits: int = 0
    wait_seconds: float = 0.0
    runs: int = 0
    run_seconds: float = 0.0

    def __add__(self, other: QueueStats) -> QueueStats:
        return QueueStats(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: QueueStats) -> QueueStats:
        return QueueStats(*(a - b for a, b in zip(astuple(self), astuple(other), strict=True)))


class QueueMeter:
    """One queue's totals since the worker started."""

    def __init__(self) -> None:
        self.kinds: Counter[OutcomeKind] = Counter()
        self.waits = self.runs = 0
        self.wait_seconds = self.run_seconds = 0.0
        self.unsorted: list[float] = []
        self._within = [0] * len(BOUNDS)

    def stats(self) -> QueueStats:
        completed, failed, retried = (self.kinds[each] for each in _CHARTED)
        return QueueStats(
            completed, failed, retried, self.waits, self.wait_seconds, self.runs, self.run_seconds
        )

    def histogram(self) -> list[int]:
        """How many runs took at most each of `BOUNDS`."""
        runs, self.unsorted = sorted(self.unsorted), []
        self._within = [
            count + bisect_right(runs, bound) for count, bound in zip(self._within, BOUNDS, strict=True)
        ]
        return self._within


class Meter:
    """Counts jobs from a fetcher's `claimed` and `settled` calls. Hold `lock` to read `queues`."""

    def __init__(self, queues: Sequence[str], published: Published) -> None:
        self.lock = threading.Lock()
        self.queues: defaultdict[str, QueueMeter] = defaultdict(QueueMeter)
        self.queues.update({queue: QueueMeter() for queue in queues})
        self.is_scraped = False  # what only a scrape reads is otherwise not counted
        self.clock_offset = 0.0  # the store's clock, less ours
        self._published = published
        self._only_queue = queues[0] if len(queues) == 1 else None
        self._queue_of: dict[str, str] = {}

    def snapshot(self) -> dict[str, QueueStats]:
        with self.lock:
            return {queue: each.stats() for queue, each in self.queues.items()}

    def expect_any_queue(self, held: Iterable[ClaimedJob]) -> None:
        """Tracks each job's queue from now on, for a worker whose queues change while it runs."""
        self._only_queue = None
        self._queue_of |= {job.id: job.queue for job in held}

    def claimed(self, jobs: list[ClaimedJob]) -> None:
        if jobs and self._only_queue is not None:
            self.sample_wait(jobs)
            return
        by_queue = defaultdict(list)
        for job in jobs:
            by_queue[job.queue].append(job)
            self._queue_of[job.id] = job.queue
        for own in by_queue.values():
            self.sample_wait(own)

    def settled(self, outcomes: Sequence[Outcome], stale: list[str]) -> None:
        if self.is_scraped:
            for sent in [outcome.sent for outcome in outcomes if outcome.sent]:
                self._published.merge(sent)
        if stale:  # another worker has these jobs now, and will count them
            refused = set(stale)
            outcomes = [outcome for outcome in outcomes if outcome.id not in refused]
            for job_id in refused.difference(outcome.id for outcome in outcomes):
                self._queue_of.pop(job_id, None)
        if self._only_queue is not None:
            self.count(self._only_queue, outcomes)
            return
        by_queue = defaultdict(list)
        for outcome in outcomes:
            by_queue[self._queue_of.pop(outcome.id, None)].append(outcome)
        for queue, own in by_queue.items():
            if queue is not None:
                self.count(queue, own)

    def count(self, queue: str, outcomes: Sequence[Outcome]) -> None:
        kinds = [outcome.kind for outcome in outcomes]
        runs = [outcome.seconds for outcome in outcomes if outcome.seconds]
        with self.lock:
            meter = self.queues[queue]
            if kinds.count(OutcomeKind.COMPLETE) == len(kinds):
                meter.kinds[OutcomeKind.COMPLETE] += len(kinds)
            else:
                meter.kinds.update(kinds)
            meter.runs += len(runs)
            meter.run_seconds += sum(runs)
            if self.is_scraped:
                meter.unsorted += runs
                if len(meter.unsorted) >= _UNSORTED_RUNS:
                    meter.histogram()

    def sample_wait(self, jobs: list[ClaimedJob]) -> None:
        """Records the wait of a claim's jobs, estimated from the one in the middle."""
        job = jobs[len(jobs) // 2]
        if job.retries or job.losses or not job.created_at or (job.links and job.links.parents):
            return  # nothing says since when it has been ready
        ready_at = job.created_at - self.clock_offset
        if job.options:
            with suppress(ChervilError):
                ready_at = max(ready_at, shared_options(job.options).eta or 0.0)
        with self.lock:
            meter = self.queues[job.queue]
            meter.waits += len(jobs)
            meter.wait_seconds += max(time.time() - ready_at, 0.0) * len(jobs)


_NOTHING = QueueStats()


class Resolution(NamedTuple):
    width: int
    span: int  # how far back it reaches

    def key(self, at: float, queue: str | None) -> str:
        return f"{self.width}:{int(at // self.width)}" + ("" if queue is None else f":{queue}")


RESOLUTIONS = (Resolution(10, 3_600), Resolution(300, 86_400), Resolution(3_600, 14 * 86_400))


def read_history(store: Store, seconds: float, queue: str | None) -> tuple[int, dict[int, QueueStats]]:
    """Returns the finest bucket width that covers `seconds`, and the buckets by start, oldest first."""
    resolution = next((each for each in RESOLUTIONS if seconds <= each.span), RESOLUTIONS[-1])
    width, now = resolution.width, store.now()
    first = int((now - min(seconds, resolution.span)) // width) * width
    keys = {at: resolution.key(at, queue) for at in range(first, int(now) + 1, width)}
    stored = store.entries(_SPACE, list(keys.values()))
    return width, {at: _decode(stored.get(key)) for at, key in keys.items()}


class HistoryRecorder:
    """Adds a meter's counts to the history. Counts that cannot be written are kept for the next try."""

    def __init__(self, store: Store, meter: Meter) -> None:
        self._store = store
        self._meter = meter
        self._seen: dict[str, QueueStats] = {}
        self._unwritten: defaultdict[tuple[str, Resolution], QueueStats] = defaultdict(QueueStats)
        self._write_at = self._set_clock_at = 0.0
        self._lock = threading.Lock()

    def record(self) -> None:
        now = time.monotonic()
        if now >= self._set_clock_at:
            self._meter.clock_offset = self._store.now() - time.time()
            self._set_clock_at = now + _CLOCK_SECONDS
        with self._lock:
            self._gather()
            if self._unwritten and now >= self._write_at:
                # The jitter keeps workers that started together from colliding every time.
                self._write_at = now + _WRITE_SECONDS * random.uniform(0.5, 1.5)
                self._write()

    def finish(self) -> None:
        with self._lock:
            self._gather()
            for _ in range(_LAST_TRIES):
                self._write()

    def _gather(self) -> None:
        at, snapshot = time.time() + self._meter.clock_offset, self._meter.snapshot()
        for queue, stats in snapshot.items():
            if stats != (seen := self._seen.get(queue, _NOTHING)):
                for resolution in RESOLUTIONS:
                    for scope in (queue, None):
                        self._unwritten[resolution.key(at, scope), resolution] += stats - seen
        self._seen = snapshot

    def _write(self) -> None:
        for page in pages(list(self._unwritten)):
            stored = self._store.entries(_SPACE, [key for key, _ in page])
            swaps = [self._swap(key, resolution, stored.get(key)) for key, resolution in page]
            if self._store.add([], swaps) is not None:
                for each in page:
                    del self._unwritten[each]

    def _swap(self, key: str, resolution: Resolution, stored: bytes | None) -> Swap:
        value = msgspec.msgpack.encode(_decode(stored) + self._unwritten[key, resolution])
        return Swap(_SPACE, key, value, checked=True, expected=stored, ttl=resolution.span + resolution.width)


def _decode(stored: bytes | None) -> QueueStats:
    return msgspec.msgpack.decode(stored, type=QueueStats) if stored else _NOTHING
