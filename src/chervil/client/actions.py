"""Cancels, retries, promotes and deletes stored jobs, for every API, page and command that does so.

Changing one job moves others: its dependants fail or start, and the next job in its line is let out.
An action on many jobs therefore chooses them all first, and then takes them in an order in which
none disturbs another. It holds their ids and edges in memory meanwhile, but not their records.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from graphlib import TopologicalSorter
from itertools import groupby, islice
from typing import TYPE_CHECKING, Literal

from chervil.client.backend import Backend
from chervil.client.endings import expect_endings
from chervil.client.history import REWIND, SLEEP, WAIT, History
from chervil.client.options import JobOptions, shared_options
from chervil.client.streams import whole_log
from chervil.exceptions import DecodeError, InvalidOption
from chervil.store.common import pages
from chervil.store.records import (
    DEAD,
    ENDED,
    UNSTARTED,
    Append,
    Cancel,
    ClaimedJob,
    Delete,
    Edge,
    JobRecord,
    Query,
    Reschedule,
    Revive,
    State,
)
from chervil.utils import units
from chervil.utils.redaction import quoted

if TYPE_CHECKING:
    from chervil.app import Chervil

STRIDE = 250  # jobs read in one call: a Redis serves nobody else meanwhile
# The order in which jobs pass through the states, so a scan in this order meets one that moves on.
STATES = (*UNSTARTED, State.ACTIVE, State.FAILED, State.CANCELLED, State.COMPLETED)
# On the first step of a workflow with a unique key: a digest of the key, and the workflow's id.
KEY_TAG, FIRST_STEP_TAG = "chervil.unique:", "chervil.first:"

Test = Callable[[JobRecord], bool]


class Action(StrEnum):
    RETRY = "retry"
    CANCEL = "cancel"
    PROMOTE = "promote"
    DELETE = "delete"

    @property
    def states(self) -> tuple[State, ...]:
        """The states of the jobs that it applies to."""
        return _FITS[self]


_FITS: dict[Action, tuple[State, ...]] = {
    Action.RETRY: DEAD,
    Action.CANCEL: tuple(state for state in STATES if state not in ENDED),
    Action.PROMOTE: (State.DELAYED,),
    Action.DELETE: tuple(state for state in STATES if state is not State.ACTIVE),
}


# Jobs by id. Each function returns the ids of those that changed.


def apply(app: Chervil, action: Action, ids: Sequence[str], terminate: bool = False) -> list[str]:
    """Acts on those that are in a state that the action fits. `terminate` stops a running job."""
    client = app.client
    chosen = strides(client, action, _read(client, ids), lambda job: job.state in action.states)
    return list(dict.fromkeys(key for stride in chosen for key in act(app, action, stride, terminate)))


def cancel(client: Backend, ids: Sequence[str], terminate: bool) -> list[str]:
    """Also cancels the steps that replace these jobs, whose ids come last."""
    if len(ids) == 1:
        return _cancel(client, ids, terminate)
    chosen = _choose(_read(client, ids), lambda job: job.state not in ENDED)
    cancelled = dict.fromkeys(_cancel(client, _in_order(client, Action.CANCEL, dict(chosen)), terminate))
    return list(dict.fromkeys(job_id for job_id in ids if job_id in cancelled) | cancelled)


def promote(client: Backend, ids: Sequence[str]) -> list[str]:
    return client.change(ids, Reschedule(0.0))


def delete(client: Backend, job_id: str) -> list[str]:
    """Deletes one job in any state. If it is running, its lease is lost."""
    return client.change([job_id], Delete())


# Whole queues. Each function returns the number of jobs that changed.


def retry_dead_letters(app: Chervil, queue: str) -> int:
    client, began = app.client, app.client.store.now()
    found = _scan(client, [queue], [State.FAILED])
    chosen = strides(
        client, Action.RETRY, found, lambda job: job.state is State.FAILED and predates(job, began)
    )
    return sum(len(revive(app, stride)) for stride in chosen if stride)


def delete_all(
    client: Backend, queues: Sequence[str], states: Sequence[State], only: Test, limit: int | None = None
) -> int:
    """Deletes the jobs in these queues and states that pass `only`, or the first `limit` of them."""

    def is_chosen(job: JobRecord) -> bool:
        return job.state in states and only(job)

    jobs = islice((job for page in _scan(client, queues, states) for job in page if is_chosen(job)), limit)
    found = iter(lambda: list(islice(jobs, STRIDE)), [])
    chosen = strides(client, Action.DELETE, found, is_chosen)
    return sum(len(_delete(client, stride, states)) for stride in chosen)


def drain(client: Backend, queue: str) -> int:
    """Deletes a queue's jobs that have not started, except those that wait only for jobs that stay."""
    began, drained, dependants = client.store.now(), [], defaultdict(list)
    for page in _scan(client, [queue], UNSTARTED):
        for job in page:
            if job.created_at > began:
                continue
            if not job.pending:
                drained.append(job.id)
            for edge in edges_of(job):
                dependants[edge.parent].append(job.id)
    for job_id in drained:
        drained += dependants.pop(job_id, ())
    ids = set(drained)
    return delete_all(client, [queue], UNSTARTED, lambda job: job.id in ids)


# Any choice of jobs, a stride at a time


def predates(job: JobRecord, moment: float) -> bool:
    """Whether a job was added by then and, if it has ended, had ended by then."""
    return max(job.created_at, job.ended_at or 0.0) <= moment


def strides(
    client: Backend, action: Action, found: Iterable[Sequence[JobRecord]], is_chosen: Test
) -> Iterator[list[JobRecord]]:
    """Yields the chosen jobs among `found`, in the order in which to `act` on them."""
    ids = yield from choose(client, action, found, is_chosen)
    yield from reread(client, ids, is_chosen)


def choose(
    client: Backend, action: Action, found: Iterable[Sequence[JobRecord]], is_chosen: Test
) -> Generator[list[JobRecord], None, list[str]]:
    """Returns the chosen ids, in order.

    For each page it yields the jobs that need not wait their turn, mostly none, so that its caller can pause.
    """
    chosen: dict[str, _Place] = {}
    for page in found:
        if action is Action.DELETE and not chosen and all(job.state in ENDED for job in page):
            yield list(filter(is_chosen, page))  # these move no other job, and there may be millions
        else:
            chosen.update(_choose([page], is_chosen))
            yield []
    return _in_order(client, action, chosen)


def reread(client: Backend, ids: Sequence[str], is_chosen: Test) -> Iterator[list[JobRecord]]:
    """Each job is read and tested again at its turn, since it may have moved on."""
    for page in _read(client, ids):
        yield list(filter(is_chosen, page))


def act(app: Chervil, action: Action, stride: Sequence[JobRecord], terminate: bool = False) -> list[str]:
    """Returns the ids of the jobs that changed."""
    if not stride:
        return []
    match action:
        case Action.RETRY:
            return revive(app, stride)
        case Action.CANCEL:
            return _cancel(app.client, [job.id for job in stride], terminate)
        case Action.PROMOTE:
            return promote(app.client, [job.id for job in stride])
        case Action.DELETE:
            return _delete(app.client, stride, action.states)


_Place = tuple[float, tuple[str, ...]]  # a job's rank among the others, and its parents' ids


def _choose(found: Iterable[Sequence[JobRecord]], is_chosen: Test) -> Iterator[tuple[str, _Place]]:
    for page in found:
        for job in filter(is_chosen, page):
            # Dead jobs rejoin their lines in the order in which they were added. Live ones leave from
            # the back of a line, so that none is let out.
            rank = job.created_at if job.state in ENDED else STATES.index(job.state)
            yield job.id, (rank, _parents_of(job))


def _in_order(client: Backend, action: Action, chosen: Mapping[str, _Place]) -> list[str]:
    """A retry takes parents first. Ending a parent would fail its dependants, so those go before it."""
    if action is Action.RETRY:
        ids = sorted(chosen, key=lambda job_id: (chosen[job_id][0], job_id))
    else:
        ids = sorted(chosen, key=lambda job_id: chosen[job_id][0])
    graph = {job_id: parents for job_id in ids if (parents := chosen[job_id][1])}
    if action is Action.PROMOTE or len(ids) == 1 or not graph:
        return ids
    # One chosen job may depend on another through jobs that were not chosen, as in another queue.
    unread = {parent for parents in graph.values() for parent in parents} - chosen.keys()
    while unread:
        read = {job.id: _parents_of(job) for page in _read(client, list(unread)) for job in page}
        graph |= dict.fromkeys(unread, ()) | read
        unread = {
            key for parents in read.values() for key in parents if key not in graph and key not in chosen
        }
    tied = [key for key in TopologicalSorter(graph).static_order() if key in chosen and chosen[key][1]]
    free = [job_id for job_id in ids if not chosen[job_id][1]]
    return free + tied if action is Action.RETRY else tied[::-1] + free


def _parents_of(job: JobRecord) -> tuple[str, ...]:
    """Empty for a job that its parents can no longer affect."""
    is_tied = job.pending or job.state in DEAD
    return tuple(edge.parent for edge in edges_of(job)) if is_tied else ()


def _read(client: Backend, ids: Sequence[str]) -> Iterator[list[JobRecord]]:
    for start in range(0, len(ids), STRIDE):
        yield list(filter(None, client.records(ids[start : start + STRIDE])))


def _scan(client: Backend, queues: Sequence[str], states: Sequence[State]) -> Iterator[list[JobRecord]]:
    for state in sorted(states, key=STATES.index):
        for queue in queues:
            yield from client.scan_pages(Query(queue=queue, state=state))


def _delete(client: Backend, jobs: Iterable[JobRecord], states: Sequence[State]) -> list[str]:
    """The store checks each job's state again, so that a dead letter which was just retried stays."""
    live = tuple(state for state in states if state not in ENDED)
    runs = groupby(jobs, lambda job: (job.state,) if job.state in ENDED else live)
    return [key for fitting, run in runs for key in client.change([job.id for job in run], Delete(fitting))]


def _cancel(client: Backend, ids: Sequence[str], terminate: bool) -> list[str]:
    """A job that is replacing itself just now sees that it was cancelled."""
    cancelled: dict[str, None] = {}
    while ids:
        expect_endings(client, ids)
        reached = client.change(ids, Cancel(None, terminate))
        cancelled |= dict.fromkeys(reached)
        steps = _replacing(client, (job for page in _read(client, reached) for job in page))
        # Last first, or each cancelled step would make dead letters of those after it.
        ids = [step.id for step in reversed(steps) if step.state not in ENDED and step.id not in cancelled]
    return list(cancelled)


def revive(
    app: Chervil,
    records: Iterable[JobRecord | None],
    payloads: Mapping[str, bytes] = {},
    from_step: str | None = None,
) -> list[str]:
    """Runs dead jobs again, with all that their endings ended. For one of those, starts at the cause.

    A job that has expired, or whose unique key is held, stays dead, as do its replacement and its dependants.
    `payloads` has new ones, by id. `from_step` and the steps stored after it run again.
    """
    client = app.client
    dead = [each for each in records if each and each.state in DEAD]
    origins = [each for each in dead if not (each.cause and each.state is State.FAILED)]
    causes = {each.cause for each in dead if each.cause and each.state is State.FAILED}
    causes |= _in_use(client, "cause", [each.id for each in origins])
    dependants = _ended_by(app, causes)
    origins += filter(None, client.records(list(causes - {each.id for each in origins})))
    replacements = _replacing(client, [each for each in origins if each.state is State.CANCELLED])
    # In this order each is revived once, so the retry ends even if a job fails again at once.
    jobs = {each.id: each for each in (*replacements, *parents_first([*origins, *dependants]))}
    barred = _barred(client, list(jobs.values()))
    if from_step is not None:
        _rewind(
            client, [each.id for each in dead if each.id not in barred], units.name("from_step", from_step)
        )
    runs = groupby((job_id for job_id in jobs if job_id not in barred), payloads.get)
    revived = [job_id for payload, run in runs for job_id in client.change(list(run), Revive(payload))]
    # Since we looked, another job may have been tied to one of these while it was still dead.
    ended_since = _ended_by(app, _in_use(client, "cause", revived))
    late = [each for each in ended_since if each.state is State.FAILED and each.id not in jobs]
    return revived + client.change([each.id for each in parents_first(late)], Revive())


def _rewind(client: Backend, ids: Sequence[str], step: str) -> None:
    """Voids a step of each dead job, and all that the job stored later."""
    for job_id in ids:
        if History(whole_log(client.store, "job", job_id)).first_of(step) is None:
            raise InvalidOption(
                f"Job {job_id} has stored no step {quoted(step)}. `chervil job` lists its steps."
            )
    for page in pages(ids):
        client.store.append(page, Append(REWIND + step, is_for_dead=True))


def expired(client: Backend, jobs: Iterable[JobRecord]) -> list[JobRecord]:
    """Those that a worker would cancel instead of starting. One that has slept or waited never expires."""
    deadlines = []
    for job in jobs:
        with suppress(DecodeError):
            if (deadline := shared_options(job.options).expires_at(job.created_at)) is not None:
                deadlines.append((job, deadline))
    now = client.store.now() if deadlines else 0.0
    return [
        job
        for job, deadline in deadlines
        if deadline <= now and not (job.started_at and has_parked(client, job.id))
    ]


def has_parked(client: Backend, job_id: str) -> bool:
    return any(entry.kind.startswith((SLEEP, WAIT)) for entry in whole_log(client.store, "job", job_id))


def _barred(client: Backend, dead: Sequence[JobRecord]) -> set[str]:
    """The store refuses a job whose key is held, but would take its replacement and its dependants."""
    keyed = [(job, job.links.unique.key) for job in dead if job.links and job.links.unique]
    terms = [each for page in pages(keyed) for each in client.store.terms([job.id for job, _ in page])]
    refused, taken = expired(client, dead) + _superseded(client, dead), set()
    for (job, key), own in zip(keyed, terms, strict=True):
        if own is None or own.key_taken_by or (hold := (job.queue, own.key_name or job.name, key)) in taken:
            refused.append(job)
        else:
            taken.add(hold)
    barred = {job.id for job in (*refused, *_replacing(client, refused))}
    for job in parents_first(dead) if barred else ():
        if any(edge.parent in barred for edge in edges_of(job)):
            barred.add(job.id)
    return barred


def _superseded(client: Backend, dead: Sequence[JobRecord]) -> list[JobRecord]:
    """The steps of ended workflows whose unique key another workflow holds, or takes in this very retry."""
    taken, refused = set(), set()
    for workflow in dict.fromkeys(job.links.workflow for job in dead if job.links and job.links.workflow):
        for first in client.scan(Query(tag=FIRST_STEP_TAG + workflow)):
            [tag] = [tag for tag in (first.links.tags if first.links else ()) if tag.startswith(KEY_TAG)]
            live = {workflow_of(each) for each in key_holders(client, tag)}
            if workflow not in live and (live or tag in taken):
                refused.add(workflow)
            taken.add(tag)
    return [job for job in dead if workflow_of(job) in refused]


def key_holders(client: Backend, tag: str) -> Iterator[JobRecord]:
    """The first steps with this `KEY_TAG` whose workflows have not ended."""
    for first in client.scan(Query(tag=tag)):
        if any(step.state not in ENDED for step in client.scan(Query(workflow=workflow_of(first)))):
            yield first


def catch_up(app: Chervil) -> None:
    """Runs the store's maintenance until it has nothing left to do."""
    while app.client.store.tick(units.seconds("worker_lease", app.conf.worker_lease)):
        pass


def _ended_by(app: Chervil, causes: set[str]) -> list[JobRecord]:
    # A failure spreads a batch at a time, and must have got to its end before it is undone.
    if causes:
        catch_up(app)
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


def _in_use(client: Backend, field: Literal["cause", "workflow"], names: Sequence[str]) -> set[str]:
    return {name for page in pages(names) for name in client.store.in_use(field, page)}


def _replacing(client: Backend, jobs: Iterable[JobRecord]) -> list[JobRecord]:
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
