"""How many jobs this process has added, by queue."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Mapping, Sequence

from chervil.client import publishing
from chervil.signals import after_task_publish
from chervil.store.records import NewJob

# A program may name a queue after each customer, and must not grow for ever because of it.
MAX_QUEUES = 1_000
OTHER_QUEUES = ""


class Published:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.counts: dict[str, int] = {}
        self._lock = threading.RLock()  # a signal handler may send a job

    def note(self, jobs: Sequence[NewJob], refused: dict[int, str] | None) -> dict[int, str]:
        """Takes what the store said of `jobs`, and passes it on."""
        if after_task_publish.receivers:
            publishing.confirm(jobs, refused or {})
        if len(jobs) == 1 and not refused:
            self._add(jobs[0].queue, 1)
            return {}
        counts = Counter([job.queue for job in jobs])
        counts.subtract(jobs[position].queue for position in refused or ())
        self.merge(counts)
        return refused or {}

    def merge(self, counts: Mapping[str, int]) -> None:
        for queue, count in counts.items():
            self._add(queue, count)

    def take(self) -> dict[str, int]:
        with self._lock:
            counts, self.counts = self.counts, {}
        return counts

    def _add(self, queue: str, count: int) -> None:
        with self._lock:
            counts = self.counts
            if queue not in counts and len(counts) >= MAX_QUEUES:
                queue = OTHER_QUEUES
            counts[queue] = counts.get(queue, 0) + count
