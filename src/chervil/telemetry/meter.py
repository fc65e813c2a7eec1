"""Counts what a worker settles, a batch at a time, in the one process that sees every outcome."""

from __future__ import annotations

import threading
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import astuple

from chervil.client.options import shared_options
from chervil.client.publish_signals import Published
from chervil.exceptions import ChervilError
from chervil.store.records import ClaimedJob, Outcome, Verdict

BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1_800.0)
_CHARTED = (Verdict.COMPLETE, Verdict.FAIL, Verdict.RETRY)
_UNSORTED_RUNS = 1_024  # run times are put into buckets this many at a time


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
        self.verdicts: Counter[Verdict] = Counter()
        self.waits = self.runs = 0
        self.wait_seconds = self.run_seconds = 0.0
        self.unsorted: list[float] = []
        self._within = [0] * len(BOUNDS)

    def stats(self) -> QueueStats:
        completed, failed, retried = (self.verdicts[each] for each in _CHARTED)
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
        verdicts = [outcome.verdict for outcome in outcomes]
        runs = [outcome.seconds for outcome in outcomes if outcome.seconds]
        with self.lock:
            meter = self.queues[queue]
            if verdicts.count(Verdict.COMPLETE) == len(verdicts):
                meter.verdicts[Verdict.COMPLETE] += len(verdicts)
            else:
                meter.verdicts.update(verdicts)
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
