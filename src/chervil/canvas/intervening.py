"""Cancels and revives stored jobs, together with the steps that replace them or that they held up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING, Literal

from chervil.client.client import Client
from chervil.client.options import JobOptions
from chervil.common import units
from chervil.exceptions import DecodeError
from chervil.store.calls import pages
from chervil.store.changes import Cancel, Revive
from chervil.store.records import ENDED, ClaimedJob, Edge, JobRecord, Query, State

if TYPE_CHECKING:
    from chervil.app import Chervil


def cancel(client: Client, ids: Sequence[str], terminate: bool) -> list[str]:
    """Returns the ids that it reached. A job that is replacing itself just now sees that it was cancelled."""
    cancelled: dict[str, None] = {}
    while ids:
        reached = client.change(ids, Cancel(None, terminate))
        cancelled |= dict.fromkeys(reached)
        steps = _replacing(client, filter(None, client.records(reached)))
        # Last first, or each cancelled step would make dead letters of those after it.
        ids = [step.id for step in reversed(steps) if step.state not in ENDED and step.id not in cancelled]
    return list(cancelled)


def revive(app: Chervil, records: Iterable[JobRecord | None]) -> list[str]:
    """Runs dead jobs again, with all that their endings ended. For one of those, starts at the cause."""
    client = app.client
    dead = [each for each in records if each and each.state in (State.FAILED, State.CANCELLED)]
    origins = [each for each in dead if not (each.cause and each.state is State.FAILED)]
    causes = {each.cause for each in dead if each.cause and each.state is State.FAILED}
    causes |= _in_use(client, "cause", [each.id for each in origins])
    dependants = _ended_by(app, causes)
    origins += filter(None, client.records(list(causes - {each.id for each in origins})))
    replacements = _replacing(client, [each for each in origins if each.state is State.CANCELLED])
    # In this order each is revived once, so the retry ends even if a job fails again at once.
    ids = dict.fromkeys(each.id for each in (*replacements, *parents_first([*origins, *dependants])))
    revived = client.change(list(ids), Revive())
    # Since we looked, another job may have been tied to one of these while it was still dead.
    ended_since = _ended_by(app, _in_use(client, "cause", revived))
    late = [each for each in ended_since if each.state is State.FAILED and each.id not in ids]
    return revived + client.change([each.id for each in parents_first(late)], Revive())


def _ended_by(app: Chervil, causes: set[str]) -> list[JobRecord]:
    # A failure spreads a batch at a time, and must have got to its end before it is undone.
    while causes and app.client.store.tick(units.seconds("worker_lease", app.conf.worker_lease)):
        pass
    return [each for cause in causes for each in app.client.scan(Query(cause=cause))]


def workflow_of(job: JobRecord | ClaimedJob) -> str:
    """A job that was sent alone belongs to none, yet gives its id to the steps that replace it."""
    return (job.links and job.links.workflow) or job.id


def parents_first(records: Iterable[JobRecord]) -> list[JobRecord]:
    by_id = {record.id: record for record in sorted(records, key=lambda each: (each.created_at, each.id))}
    sorter = TopologicalSorter({key: [edge.parent for edge in edges_of(by_id[key])] for key in by_id})
    return [by_id[job_id] for job_id in sorter.static_order() if job_id in by_id]


def edges_of(record: JobRecord) -> tuple[Edge, ...]:
    return record.links.parents if record.links else ()


def _in_use(client: Client, field: Literal["cause", "workflow"], names: Sequence[str]) -> set[str]:
    return {name for page in pages(names) for name in client.store.in_use(field, page)}


def _replacing(client: Client, jobs: Iterable[JobRecord]) -> list[JobRecord]:
    """The steps that replace these jobs, and those that replace them in turn, parents first."""
    started = [job for job in jobs if job.started_at is not None]
    by_job: defaultdict[str | None, list[JobRecord]] = defaultdict(list)
    for workflow in _in_use(client, "workflow", list(set(map(workflow_of, started)))):
        for step in client.scan(Query(workflow=workflow)):
            with suppress(DecodeError):
                by_job[JobOptions.decode(step.options).replaces].append(step)
    found = list(started)
    for job in found:  # an older step replaced an earlier job with this id
        found += [step for step in by_job.pop(job.id, ()) if step.created_at >= job.created_at]
    return parents_first(found[len(started) :])
