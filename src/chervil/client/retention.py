"""Honours `keep_completed_count`, after jobs have been settled and a page at a time."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress

from chervil.client.options import shared_options
from chervil.exceptions import ChervilError, OperationalError
from chervil.store.protocol import Store
from chervil.store.records import (
    MAX_BATCH_JOBS,
    ClaimedJob,
    Delete,
    JobRecord,
    Outcome,
    Query,
    State,
    Verdict,
)
from chervil.utils.threads import PeriodicThread

_PAUSE_SECONDS = 0.25  # a trim reads the records that it keeps, so many endings share one


class Trimmer:
    """Counts by queue and name, and only jobs that were given the option, outside any workflow."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._claimed: dict[tuple[str, int], tuple[Query, int]] = {}
        self._due: dict[Query, int] = {}
        self._lock = threading.Lock()
        self._periodic: PeriodicThread | None = None

    def claimed(self, jobs: Iterable[ClaimedJob]) -> None:
        for job in jobs:
            if job.options and (count := _count(job)) is not None:
                query = Query(queue=job.queue, state=State.COMPLETED, name=job.name)
                self._claimed[job.id, job.token] = query, count

    def settled(self, outcomes: Iterable[Outcome], stale: object = None) -> None:
        for outcome in outcomes if self._claimed else ():
            limit = self._claimed.pop((outcome.id, outcome.token), None)
            if limit and outcome.verdict is Verdict.COMPLETE:
                with self._lock:
                    self._due.update([limit])
                    self._periodic = self._periodic or PeriodicThread("trim", self._trim_all, _PAUSE_SECONDS)

    def close(self) -> None:
        if self._periodic:
            self._periodic.close()
            with suppress(OperationalError):  # the records expire by themselves
                self._trim_all()

    def _trim_all(self) -> float:
        with self._lock:
            due, self._due = self._due, {}
        for query, count in due.items():
            for ids in self._surplus(query, count):
                self._store.change(ids, Delete((State.COMPLETED,), spares_parents=True))
        return _PAUSE_SECONDS

    def _surplus(self, query: Query, count: int) -> Iterator[list[str]]:
        cursor = None
        while True:
            page = self._store.find(query, MAX_BATCH_JOBS, cursor)
            ids = [job.id for job in page.jobs if _count(job) is not None]
            if surplus := ids[count:]:
                yield surplus
            count = max(count - len(ids), 0)
            if (cursor := page.cursor) is None:
                return


def _count(job: ClaimedJob | JobRecord) -> int | None:
    if job.links and job.links.workflow:
        return None
    try:
        return shared_options(job.options).keep_completed_count
    except ChervilError:  # the job's runner reports that
        return None
