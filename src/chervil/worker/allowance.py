"""How long a running job may go on: its time limit, and the `stall_timeout` that signs of life push back."""

from __future__ import annotations

import math
from contextlib import suppress

from chervil.client.options import shared_options
from chervil.exceptions import ChervilError, TimeLimitExceeded
from chervil.store.records import ClaimedJob


class Allowance:
    def __init__(self, job: ClaimedJob, now: float, time_limit: float | None, stall: float | None) -> None:
        self.job = job
        self._time_limit = time_limit or math.inf
        self._stall = stall or math.inf
        self._limit_at = now + self._time_limit
        self._stall_at = now + self._stall

    @classmethod
    def of(cls, job: ClaimedJob, now: float, default_limit: float | None = None) -> Allowance | None:
        """None if the job may run for ever."""
        limit, stall = default_limit, None
        if job.options:
            with suppress(ChervilError):  # whoever opens the job reports options that cannot be read
                options = shared_options(job.options)
                limit, stall = options.time_limit or limit, options.stall_timeout
        return cls(job, now, limit, stall) if limit or stall else None

    @property
    def ends_at(self) -> float:
        return min(self._limit_at, self._stall_at)

    def beat(self, now: float) -> None:
        self._stall_at = now + self._stall

    def error(self) -> TimeLimitExceeded:
        if self._stall_at < self._limit_at:
            return TimeLimitExceeded(
                f"The job stalled: it sent no heartbeat, progress, log or chunk for {self._stall:g} s."
            )
        return TimeLimitExceeded(f"The task ran past its time limit of {self._time_limit:g} s.")
