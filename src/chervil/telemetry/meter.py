"""Counts the jobs that a worker settles, and records their history in the store's shared map.

Workers add their counts into the same time buckets, by compare-and-set. So a read costs the same however many
workers there are, and a write the same however many jobs there were.
"""

from __future__ import annotations

import random
import threading
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from chervil.client.options import name_of, shared_options
from chervil.client.publish_signals import Published
from chervil.exceptions import ChervilError
from chervil.store.common import pages
from chervil.store.protocol import Store
from chervil.store.records import ClaimedJob, Outcome, OutcomeKind, Swap
from chervil.telemetry.task_history import TaskStats, binned, bucket_starts, places

MAX_NAMES = 100
OTHER_NAMES = ""
BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1_800.0)
_CHARTED = (OutcomeKind.COMPLETE, OutcomeKind.FAIL, OutcomeKind.RETRY)
_SAMPLED_RUNS = 128  # of one task, in a second or so
_MOST_UNTAKEN = 4_096  # jobs, in a worker that has no store to record their times in
_SPACE = "history"
_WRITE_SECONDS = 2.0
_CLOCK_SECONDS = 60.0
_LAST_TRIES = 5
_random = random.Random()  # a program may have seeded the shared one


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


class TaskMeter:
    """The totals of one task on one queue, since the worker started. Call `add_up` before reading them."""

    def __init__(self) -> None:
        self.kinds: Counter[OutcomeKind] = Counter()
        self.runs = 0
        self.run_seconds = 0.0
        self.within = [0] * len(BOUNDS)  # how many runs took at most each of `BOUNDS`
        self.successes: list[float] = []  # the run times of jobs that are not in the totals yet
        self.other_runs: list[float] = []  # likewise, but these are in `kinds` already
        self.waits: list[tuple[float, int]] = []  # each with the number of jobs that it stands for
        self._untaken_runs: list[float] = []
        self._taken = QueueStats()

    def add_up(self, is_scraped: bool) -> None:
        runs = self.successes + self.other_runs
        self.kinds[OutcomeKind.COMPLETE] += len(self.successes)
        self.runs, self.run_seconds = self.runs + len(runs), self.run_seconds + sum(runs)
        self.successes, self.other_runs = [], []
        self._untaken_runs += runs
        if is_scraped and runs:
            runs.sort()
            self.within = [
                n + bisect_right(runs, bound) for n, bound in zip(self.within, BOUNDS, strict=True)
            ]

    def take(self, is_scraped: bool) -> tuple[QueueStats, TaskStats] | None:
        """What is new since the last call, for the queue's history and for the task's."""
        if self.successes or self.other_runs:
            self.add_up(is_scraped)
        completed, failed, retried = (self.kinds[each] for each in _CHARTED)
        total, waits, runs = QueueStats(completed, failed, retried), self.waits, self._untaken_runs
        if total == self._taken and not (waits or runs):
            return None
        waited = sum([count for _, count in waits]), sum([seconds * count for seconds, count in waits])
        new = total - self._taken + QueueStats(0, 0, 0, *waited, len(runs), sum(runs))
        self._taken, self.waits, self._untaken_runs = total, [], []
        sample = runs if len(runs) <= _SAMPLED_RUNS else _random.choices(runs, k=_SAMPLED_RUNS)
        run_bins = binned((seconds, len(runs) / len(sample)) for seconds in sample)
        return new, TaskStats(new.completed, new.failed, new.retried, binned(waits), run_bins)


class Meter:
    """Counts jobs from a fetcher's `claimed` and `settled` calls. Hold `lock` to read `tasks`.

    A job's name can be any text, so apart from the `known` names only the first `MAX_NAMES` are kept apart.
    """

    def __init__(self, queues: Sequence[str], published: Published, known: Container[str] = ()) -> None:
        self.lock = threading.Lock()
        self.tasks = {(queue, OTHER_NAMES): TaskMeter() for queue in queues}  # by queue and name
        self.is_scraped = False  # what only a scrape reads is otherwise not counted
        self.is_recorded = False  # whether a `HistoryRecorder` takes the times that gather
        self.clock_offset = 0.0  # the store's clock, less ours
        self._published = published
        self._known = known
        self._unknown = self._untaken = 0
        self._by_stored_name: dict[tuple[str, str], TaskMeter] = {}
        self._meter_of: dict[str, TaskMeter] = {}  # by the id of each job that is held
        # For the second outcome of an id that was held twice at once.
        self._spare = next(iter(self.tasks.values()), TaskMeter())

    def claimed(self, jobs: list[ClaimedJob]) -> None:
        self._meter_of.update(zip([job.id for job in jobs], self.sample_waits(jobs), strict=True))

    def settled(self, outcomes: Sequence[Outcome], stale: list[str]) -> None:
        if self.is_scraped:
            for sent in [outcome.sent for outcome in outcomes if outcome.sent]:
                self._published.merge(sent)
        if refused := set(stale):  # another worker has these jobs now, and will count them
            outcomes = [outcome for outcome in outcomes if outcome.id not in refused]
            for job_id in refused:
                self._meter_of.pop(job_id, None)
        meter_of, spare, complete = self._meter_of.pop, self._spare, OutcomeKind.COMPLETE
        with self.lock:
            for outcome in outcomes:
                meter = meter_of(outcome.id, spare)
                if outcome.kind is complete and outcome.seconds:
                    meter.successes.append(outcome.seconds)
                else:
                    meter.kinds[outcome.kind] += 1
                    meter.other_runs += [outcome.seconds] if outcome.seconds else ()
        if not self.is_recorded:
            self._untaken += len(outcomes)
            if self._untaken >= _MOST_UNTAKEN:
                self.take()

    def count(self, job: ClaimedJob, outcome: Outcome) -> None:
        """For a pulled job, which another process may have claimed."""
        meter = self._meter_for(job)
        with self.lock:
            meter.kinds[outcome.kind] += 1

    def take(self) -> list[tuple[tuple[str, str], tuple[QueueStats, TaskStats]]]:
        """What is new since the last call, by queue and name."""
        with self.lock:
            self._untaken = 0
            return [(key, new) for key, each in self.tasks.items() if (new := each.take(self.is_scraped))]

    def sample_waits(self, jobs: list[ClaimedJob]) -> list[TaskMeter]:
        """Returns each job's meter, and takes the wait of a task's last job for that of all its jobs."""
        find, now = self._by_stored_name.get, time.time() + self.clock_offset
        meters = [find((job.queue, job.name)) or self._meter_for(job) for job in jobs]
        lasts = dict(zip(meters, jobs, strict=True))
        counts = Counter(meters) if len(lasts) > 1 else dict.fromkeys(lasts, len(jobs))
        with self.lock:
            for meter, job in lasts.items():
                has_run = job.retries or job.losses or job.has_log  # a log shows a wake, or a retry by hand
                if has_run or not job.created_at or (job.links and job.links.parents):
                    continue  # nothing says since when it has been ready
                ready_at = max(job.created_at, self._eta(job)) if job.options else job.created_at
                meter.waits.append((max(now - ready_at, 0.0), counts[meter]))
        return meters

    def _eta(self, job: ClaimedJob) -> float:
        try:
            return (shared_options(job.options).eta or 0.0) + self.clock_offset
        except ChervilError:  # the job's runner reports that
            return 0.0

    def _meter_for(self, job: ClaimedJob) -> TaskMeter:
        name = name_of(job)
        with self.lock:
            if (job.queue, name) not in self.tasks and name not in self._known:
                self._unknown += 1
                name = name if self._unknown <= MAX_NAMES else OTHER_NAMES
            meter = self.tasks.get((job.queue, name)) or self.tasks.setdefault((job.queue, name), TaskMeter())
        if name == job.name and not name.startswith("chervil."):  # jobs that were replaced share such a name
            self._by_stored_name[job.queue, name] = meter
        return meter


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
    starts = bucket_starts(store.now(), min(seconds, resolution.span), resolution.width)
    keys = {at: resolution.key(at, queue) for at in starts}
    stored = store.entries(_SPACE, list(keys.values()))
    return resolution.width, {at: _decode(stored.get(key)) for at, key in keys.items()}


class HistoryRecorder:
    """Adds a meter's counts to the history. Counts that cannot be written are kept for the next try."""

    def __init__(self, store: Store, meter: Meter) -> None:
        self._store = store
        self._meter = meter
        self._unwritten: dict[tuple[str, str, int], Any] = {}  # stats, by space, key and lifetime
        self._write_at = self._set_clock_at = 0.0
        self._lock = threading.Lock()
        meter.is_recorded = True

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
        at = time.time() + self._meter.clock_offset
        for (queue, name), (of_queue, of_task) in self._meter.take():
            for each in RESOLUTIONS:
                for scope in (queue, None):
                    self._add((_SPACE, each.key(at, scope), each.span + each.width), of_queue)
            for place in places(at, queue, name):
                self._add(place, of_task)

    def _add(self, place: tuple[str, str, int], stats: QueueStats | TaskStats) -> None:
        self._unwritten.setdefault(place, type(stats)())
        self._unwritten[place] += stats

    def _write(self) -> None:
        for page in pages(list(self._unwritten)):
            by_space = defaultdict(list)
            for space, key, _ in page:
                by_space[space].append(key)
            stored = {space: self._store.entries(space, keys) for space, keys in by_space.items()}
            swaps = [self._swap(space, key, ttl, stored[space].get(key)) for space, key, ttl in page]
            if self._store.add([], swaps) is not None:
                for each in page:
                    del self._unwritten[each]

    def _swap(self, space: str, key: str, ttl: int, stored: bytes | None) -> Swap:
        new = self._unwritten[space, key, ttl]
        total = msgspec.msgpack.decode(stored, type=type(new)) if stored else type(new)()
        total += new
        return Swap(space, key, msgspec.msgpack.encode(total), checked=True, expected=stored, ttl=ttl)


def _decode(stored: bytes | None) -> QueueStats:
    return msgspec.msgpack.decode(stored, type=QueueStats) if stored else _NOTHING
