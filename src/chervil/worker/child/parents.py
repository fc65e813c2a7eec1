"""Reads the parent of one step together with those of the steps that the child has been given after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from chervil.client.client import Client
from chervil.store.records import MAX_BATCH_BYTES, ClaimedJob, JobRecord, State
from chervil.worker.channel import Lease

_MOST_AHEAD = 15  # the size of a result is unknown until it is read, and this saves most of the calls


class ParentReader:
    """For one thread. A record is held for one claim, made before it was read, so it is never stale."""

    def __init__(self, client: Client, upcoming: Callable[[int], Sequence[ClaimedJob]]) -> None:
        self._client = client
        self._upcoming = upcoming
        self._ahead = 0
        self._held: dict[Lease, JobRecord] = {}

    def records(self, job: ClaimedJob, ids: Sequence[str]) -> Sequence[JobRecord | None]:
        parent = _only_parent(job)
        if parent is None or list(ids) != [parent]:
            return self._client.records(ids)
        return [self._held.pop((job.id, job.token), None) or self._read_ahead(parent)]

    def _read_ahead(self, own: str) -> JobRecord | None:
        parents = {(job.id, job.token): _only_parent(job) for job in self._upcoming(self._ahead)}
        ids = list({own, *filter(None, parents.values())})
        found = dict(zip(ids, self._client.records(ids), strict=True))
        self._held = {
            lease: record
            for lease, parent in parents.items()
            if parent and (record := found[parent]) and record.state is State.COMPLETED
        }
        # It grows by steps, since one small result says little about the next.
        longest = max(len(record.result or b"") if record else 0 for record in found.values())
        self._ahead = min(2 * self._ahead + 1, _MOST_AHEAD, MAX_BATCH_BYTES // (longest + 1))
        return found[own]


def _only_parent(job: ClaimedJob) -> str | None:
    """A step with several parents reads them in one call as it is."""
    links = job.links
    return links.parents[0].parent if links and links.workflow and len(links.parents) == 1 else None
