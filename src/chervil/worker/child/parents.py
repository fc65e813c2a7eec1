"""Reads the parent of one step together with those of the steps that the child has been given after it.

The read counts against that one step's time limit, so it brings only small records.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from chervil.client.client import Client
from chervil.store.records import ClaimedJob, JobRecord
from chervil.worker.channel import Lease

_MOST_AHEAD = 63
_SMALL_BYTES = 4 * 2**10


class ParentReader:
    """For one thread. A record is held for one claim, so a step that runs again reads its parent anew."""

    def __init__(self, client: Client, upcoming: Callable[[int], Sequence[ClaimedJob]]) -> None:
        self._client = client
        self._upcoming = upcoming
        self._held: dict[Lease, JobRecord | None] = {}  # None if it must be read alone

    def records(self, job: ClaimedJob, ids: Sequence[str]) -> Sequence[JobRecord | None]:
        if list(ids) == [_only_parent(job)]:
            if (job.id, job.token) not in self._held:
                self._read_ahead([job, *self._upcoming(_MOST_AHEAD)])
            if record := self._held.pop((job.id, job.token), None):
                return [record]
        return self._client.records(ids)

    def _read_ahead(self, jobs: Sequence[ClaimedJob]) -> None:
        parents = {(job.id, job.token): parent for job in jobs if (parent := _only_parent(job))}
        if len(parents) > 1:
            small = self._client.store.get_small(list(dict.fromkeys(parents.values())), _SMALL_BYTES)
            by_id = {record.id: record for record in small}
            self._held = {lease: by_id.get(parent) for lease, parent in parents.items()}


def _only_parent(job: ClaimedJob) -> str | None:
    """A step with several parents reads them in one call as it is."""
    links = job.links
    return links.parents[0].parent if links and links.workflow and len(links.parents) == 1 else None
