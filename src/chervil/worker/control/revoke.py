"""Revokes jobs. A store writes that down; for a broker's messages it is remembered here, as in Celery."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from signal import Signals

from chervil.broker.revoked import REMEMBER_SECONDS
from chervil.store.records import ClaimedJob, Notice
from chervil.utils import units
from chervil.worker.control.context import WorkerContext

MOST_REMEMBERED = 50_000


class Revocations:
    def __init__(self, parts: WorkerContext) -> None:
        self._parts = parts
        self._grace = units.seconds("worker_terminate_grace", parts.app.conf.worker_terminate_grace)
        self._until: dict[str, float] = {}  # oldest first
        self._lock = threading.Lock()

    def ids(self) -> list[str]:
        now = time.monotonic()
        return [job_id for job_id, until in self._until.copy().items() if until > now]

    def remember(self, ids: Iterable[object]) -> None:
        """Hearing of an id again does not prolong it, or each restart in a fleet would keep it for ever."""
        with self._lock:
            now = time.monotonic()
            kept = (
                {job_id: until for job_id, until in self._until.items() if until > now}
                if self._is_stale(now)
                else self._until
            )
            for job_id in ids:
                if isinstance(job_id, str):
                    kept.setdefault(job_id, now + REMEMBER_SECONDS)
            if len(kept) > MOST_REMEMBERED * 1.1:
                kept = dict(list(kept.items())[-MOST_REMEMBERED:])
            self._until = kept

    def revoke(self, ids: list[str], terminate: bool, gentle: Signals | None) -> list[str]:
        """Returns those that were running here."""
        for source in self._parts.sources:
            source.before_revoke(ids)
        running = self._parts.on_loop(lambda: self._stop(set(ids), terminate, gentle))
        unstarted = set(ids).difference(running)
        for source in self._parts.sources:
            source.revoke(ids, running, unstarted, terminate and not gentle)
        return running

    def _is_stale(self, now: float) -> bool:
        return next(iter(self._until.values()), now) < now - REMEMBER_SECONDS / 10

    def _stop(self, ids: set[str], terminate: bool, gentle: Signals | None) -> list[str]:
        pool, running = self._parts.pool, []
        for child in pool.children.values():
            for lease in [lease for lease in child.held if lease[0] in ids]:
                pool.cancel(lease, Notice.CANCEL)  # takes back what has not started
                pool.outcomes += child.collect()
                if (job := child.held.get(lease)) is None or job.is_internal:
                    continue
                running.append(job.id)
                if terminate and gentle and child.is_filled_by(job):  # only the main thread gets signals
                    child.interrupt(lease, gentle, self._grace)
                elif terminate:
                    child.stop(lease)
        return running

    def turn_away(self, jobs: list[ClaimedJob]) -> None:
        """Cancels the newly claimed jobs that are remembered, and takes them out of the list."""
        if not (until := self._until):
            return
        now = time.monotonic()
        revoked = {job.token: job for job in jobs if until.get(job.id, 0.0) > now and not job.is_internal}
        if revoked:
            self._parts.pool.outcomes += [
                self._parts.verdicts.cancelled(job, "revoked") for job in revoked.values()
            ]
            jobs[:] = [job for job in jobs if job.token not in revoked]
