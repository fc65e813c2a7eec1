"""The ids of the jobs that a task sent, kept in its job's log for `AsyncResult.children`."""

from __future__ import annotations

from collections.abc import Sequence

from chervil.client.client import Client
from chervil.store.calls import pages
from chervil.store.records import ClaimedJob, Entry

_KIND = "children"


def write(client: Client, job: ClaimedJob, ids: Sequence[str]) -> None:
    for page in pages(ids):
        entry = Entry(_KIND, client.statuses.seal_entry(job.id, _KIND, page))
        client.store.report(job.id, job.token, None, [entry])


def read(client: Client, job_id: str) -> list[str]:
    ids: list[str] = []
    after = 0
    while entries := client.store.read_log("job", job_id, after):
        for entry in entries:
            if entry.kind == _KIND:
                ids += client.statuses.open_entry(job_id, _KIND, entry.data)
        after = entries[-1].id
    return ids
