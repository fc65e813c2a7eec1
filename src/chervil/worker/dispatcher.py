"""Decides how many jobs to claim, and which child gets each."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from chervil.app.outcomes import Outcomes, released
from chervil.store.records import MAX_BATCH_JOBS, ClaimedJob
from chervil.worker.catalog import LOSSES_BEFORE_ISOLATION, Catalog
from chervil.worker.child_handle import ChildHandle
from chervil.worker.pool import Pool

_ISOLATION_WAIT_SECONDS = 1.0  # for a suspect job, while this worker already runs one

Batches = dict[ChildHandle, list[ClaimedJob]]


class Capacity(NamedTuple):
    free_slots: int  # jobs that would start at once
    jobs: int  # those, and the ones that may wait briefly in a buffer


class Dispatcher:
    def __init__(self, crew: Pool, catalog: Catalog, verdicts: Outcomes, has_threads: bool) -> None:
        self._crew = crew
        self._catalog = catalog
        self._verdicts = verdicts
        self._has_threads = has_threads
        # A child has room for a hundred coroutines or one sync job, and the next claim is likely
        # to be like the last.
        self._expects_sync = True

    def capacity(self) -> Capacity:
        children = self._crew.children.values()
        most_each = 1 if self._expects_sync and not self._has_threads else MAX_BATCH_JOBS
        free = min(sum(min(child.free_slots(), most_each) for child in children), MAX_BATCH_JOBS)
        return Capacity(free, min(free + sum(child.buffer_room() for child in children), MAX_BATCH_JOBS))

    def deal(self, jobs: list[ClaimedJob], start_by: float) -> None:
        self._expects_sync = not all(map(self._catalog.is_coroutine, jobs))
        hands: Batches = {child: [] for child in self._crew.children.values()}
        undealt = deque(jobs)
        self._fill_slots(hands, undealt)
        if undealt:
            self._fill_buffers(hands, undealt)
        for child, hand in hands.items():
            if hand:
                child.give(hand, start_by)

    def _fill_slots(self, hands: Batches, undealt: deque[ClaimedJob]) -> None:
        """Round the children, one job at a time, so that coroutines spread over the cores."""
        turns = deque((child, free) for child in hands if (free := child.free_slots()))
        while undealt and turns:
            job = undealt.popleft()
            child, free = turns[0]
            if job.losses and self._set_aside(job):
                continue
            turns.popleft()
            if job.losses >= LOSSES_BEFORE_ISOLATION:
                self._crew.isolate(job, child)
                continue
            hands[child].append(job)
            if free > 1 and not child.is_filled_by(job):
                turns.append((child, free - 1))

    def _set_aside(self, job: ClaimedJob) -> bool:
        if refusal := self._catalog.refusal(job):
            self._crew.outcomes.append(self._verdicts.failed(job, refusal))
        elif job.losses >= LOSSES_BEFORE_ISOLATION and self._crew.isolated:
            self._crew.outcomes.append(released(job, _ISOLATION_WAIT_SECONDS))
        else:
            return False
        return True

    def _fill_buffers(self, hands: Batches, undealt: deque[ClaimedJob]) -> None:
        patient: list[ClaimedJob] = []
        for job in undealt:
            if self._catalog.may_wait_in_buffer(job):
                patient.append(job)
            else:
                self._crew.outcomes.append(released(job))
        rooms = {child: child.buffer_room() for child in hands}
        total = sum(rooms.values())
        for child, room in rooms.items():
            if room:
                share = min(room, -(-len(patient) * room // total))
                hands[child] += patient[:share]
                patient, total = patient[share:], total - room
        self._crew.outcomes += map(released, patient)
