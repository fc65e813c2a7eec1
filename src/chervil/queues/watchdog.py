"""Keeps the time for jobs that run in this process, where there is no supervisor to do it."""

from __future__ import annotations

import math
import time

from chervil.client.reports import Reporter
from chervil.store.records import ClaimedJob
from chervil.worker.channel import Lease
from chervil.worker.time_limits import TimeLimit


class Watchdog:
    """Safe across threads."""

    def __init__(self, reporter: Reporter) -> None:
        self._allowances: dict[Lease, TimeLimit] = {}
        self._reporter = reporter
        reporter.beat_listeners.append(self._beat)

    def watch(self, job: ClaimedJob, now: float) -> bool:
        """Whether the job has any limit."""
        if allowance := TimeLimit.of(job, now):
            self._allowances[job.id, job.token] = allowance
        return allowance is not None

    def forget(self, lease: Lease) -> None:
        self._allowances.pop(lease, None)

    def take_overdue(self, now: float) -> list[TimeLimit]:
        leases = [lease for lease, each in self._allowances.copy().items() if each.ends_at <= now]
        return [allowance for lease in leases if (allowance := self._allowances.pop(lease, None))]

    def wake_at(self) -> float:
        return min((each.ends_at for each in self._allowances.copy().values()), default=math.inf)

    def close(self) -> None:
        self._reporter.beat_listeners.remove(self._beat)

    def _beat(self, job: ClaimedJob) -> None:
        if allowance := self._allowances.get((job.id, job.token)):
            allowance.beat(time.monotonic())
