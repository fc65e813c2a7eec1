"""Gathers jobs for a handler that takes them in batches."""

from __future__ import annotations

import logging
import math

from msgspec import Struct

from chervil.app.outcomes import released
from chervil.store.protocol import Source
from chervil.store.records import ClaimedJob, Outcome
from chervil.worker.lease_renewer import RENEWALS_PER_LEASE, in_doubt

log = logging.getLogger("chervil.worker")


class Batch(Struct, eq=False, gc=False):
    """The jobs of one call of a handler."""

    jobs: list[ClaimedJob]
    # After this the worker may have been frozen, and have lost the leases: `confirm` them before the call.
    stale_at: float

    def confirm(self, source: Source, lease: float) -> list[Outcome]:
        """Asks the store. Takes out the jobs that must not start, and returns their outcomes."""
        doubted, unstarted = in_doubt(source, self.jobs, lease), []
        for job in self.jobs:
            if job.id in doubted:
                log.warning("Job %s is not started, since its lease is in doubt or it was cancelled", job.id)
                unstarted.append(released(job))
        self.jobs = [job for job in self.jobs if job.id not in doubted]
        return unstarted


class Gatherer:
    """A batch is due when it has `size` jobs, or `wait` seconds after its first."""

    def __init__(self, size: int, wait: float, lease: float) -> None:
        self.jobs: list[ClaimedJob] = []
        self._size = size
        self._wait = wait
        self._lease = lease
        self._since = 0.0

    @property
    def due_at(self) -> float:
        if not self.jobs:
            return math.inf
        return self._since + (self._wait if len(self.jobs) < self._size else 0.0)

    def add(self, jobs: list[ClaimedJob], leased_at: float) -> None:
        if not self.jobs:
            self._since = leased_at
        self.jobs += jobs

    def take(self, leased_at: float | None = None) -> Batch:
        """`leased_at` is that of the jobs which remain, if the caller knows it."""
        batch = Batch(self.jobs[: self._size], self._since + self._lease / RENEWALS_PER_LEASE)
        del self.jobs[: self._size]
        self._since = leased_at or self._since
        return batch
