"""`rate_limit` on a broker, where it holds for one worker, as it does in Celery."""

from __future__ import annotations

import heapq
import time
from collections.abc import Mapping

from chervil.store.records import ClaimedJob

MOST_WAITING = 32  # then the worker fetches no more, and leaves the queue to others


class Pacer:
    def __init__(self, rates: Mapping[str, float]) -> None:
        self.rates = dict(rates)  # starts a second, by task; may be changed at any time
        self.waiting: list[tuple[float, int, ClaimedJob]] = []
        self._next_start: dict[str, float] = {}

    def set_rate(self, name: str, rate: float | None) -> None:
        """The jobs that wait get their turns anew."""
        self.rates = {each: old for each, old in self.rates.items() if each != name} | (
            {name: rate} if rate else {}
        )
        self._next_start.pop(name, None)
        jobs = [job for *_, job in sorted(self.waiting) if job.name == name]
        self.waiting = sorted(each for each in self.waiting if each[2].name != name)
        for job in jobs:
            if not self.holds_back(job):
                heapq.heappush(self.waiting, (0.0, -job.token, job))

    def holds_back(self, job: ClaimedJob) -> bool:
        """Gives the job its turn, and keeps it if that is yet to come."""
        if not (rate := self.rates.get(job.name)):
            return False
        now = time.monotonic()
        start = max(self._next_start.get(job.name, now), now)
        self._next_start[job.name] = start + 1 / rate
        if start > now:
            heapq.heappush(self.waiting, (start, -job.token, job))
        return start > now

    def is_full_for(self, job: ClaimedJob) -> bool:
        return len(self.waiting) >= MOST_WAITING and job.name in self.rates

    def take_due(self) -> list[ClaimedJob]:
        due = []
        while self.next_due() == 0:
            due.append(heapq.heappop(self.waiting)[2])
        return due

    def next_due(self) -> float | None:
        return max(self.waiting[0][0] - time.monotonic(), 0) if self.waiting else None
