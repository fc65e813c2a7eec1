"""Sends a signal to a job or a workflow, and on to the steps that replace a job."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from chervil.client.actions import catch_up, edges_of, parents_first, workflow_of
from chervil.client.backend import Backend
from chervil.client.history import History, open_shared
from chervil.client.options import needs_store, readable_options
from chervil.client.streams import whole_log
from chervil.client.sync_async import AWAITED, Calls
from chervil.exceptions import DecodeError, SignalRefused
from chervil.store.common import pages
from chervil.store.records import (
    ENDED,
    MAX_SIGNALS,
    SIGNAL,
    Append,
    ClaimedJob,
    JobRecord,
    NewJob,
    Query,
    State,
)
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app import Chervil

WAIT_FOR = "chervil.wait_for"  # the built-in step of a canvas
FORWARD = "chervil.forward_signals"  # the built-in task that follows up a signal in a transaction
_WAIT_TAG = "chervil.awaits:"

Recipients = Callable[[], Sequence[JobRecord]]


def signal_name(name: object) -> str:
    return units.name("A signal's name", name)


def wait_tag(name: str) -> str:
    """Marks a `wait_for` step, so that a sender finds it without opening any payload."""
    return units.name("A signal's name", _WAIT_TAG + signal_name(name))


async def send(
    calls: Calls,
    app: Chervil,
    subject: str,
    name: str,
    value: Any,
    connection: object,
    recipients: Recipients | None = None,
) -> list[str]:
    """Returns the ids of the jobs that got it. `subject` is the job, or the workflow of `recipients`."""
    if not (client := app.client).keeps_records:
        raise needs_store("signal")
    name, store = signal_name(name), client.store
    records = await calls.run(recipients or (lambda: _job_and_earlier_steps(client, subject)))
    live = _without_early_steps([each for each in records if each.state not in ENDED])
    if live and client.codec.lacks_keys_of(live[0].payload or b""):
        raise SignalRefused(f"Job {live[0].id} is signed or encrypted. Give this process the app's keys.")
    ids, entry = _addressed(client, live, subject, name, value)
    reached: list[str] = []
    for page in pages(ids):
        if calls is AWAITED and connection is not None:
            reached += await store.append_within(page, entry, connection)
        else:
            reached += await calls.run(store.append, page, entry, connection)
        if reached and entry.is_exclusive:
            break
    if not reached:
        raise SignalRefused(f"The signal {name!r} was not sent. {await calls.run(_why, client, ids, entry)}")
    is_joined = calls is not AWAITED and client.is_in_transaction()  # Django's `atomic`
    if connection is None and not is_joined:
        await calls.run(_follow_replacements, client, reached)
    elif not entry.is_exclusive and (
        task := next((job for job in live if readable_options(job).is_task_call), None)
    ):
        # A task may replace itself before the commit, and only a job of the same transaction runs after that.
        sender = app.sender_for(FORWARD)
        options = {"queue": task.queue, "lifo": True, "ignore_result": True, "connection": connection}
        if calls is AWAITED:
            await sender.asend([reached], {}, options)
        else:
            sender.send([reached], {}, options)
    return reached


def forward(app: Chervil, ids: Sequence[str]) -> None:
    """Follows up a signal whose transaction has committed. PostgreSQL may still have it staged."""
    catch_up(app)
    _follow_replacements(app.client, ids)


def _without_early_steps(jobs: list[JobRecord]) -> list[JobRecord]:
    """Until a job's outcome is stored, its replacement gets signals only through it, to keep their order."""
    unreplaced = {each.id for each in jobs if not readable_options(each).replaced_name}
    return [each for each in jobs if readable_options(each).replaces not in unreplaced]


def _follow_replacements(client: Backend, ids: Sequence[str]) -> None:
    """A job that was replacing itself just now may have passed its signals on before the latest came.

    One that is neither running nor replaced has yet to read its log.
    """
    jobs = [
        each
        for each in client.records(ids)
        if each and (each.state == State.ACTIVE or readable_options(each).replaced_name)
    ]
    replacements: defaultdict[str | None, list[JobRecord]] = defaultdict(list)
    for workflow in {workflow_of(job) for job in jobs}:
        for step in client.scan(Query(workflow=workflow)):
            options = readable_options(step)
            replacements[options.replaces].append(replace(step, name=options.replaced_name or step.name))
    for job in jobs:
        if job.id in replacements:
            pass_on(client, job, parents_first(replacements[job.id]))


def _job_and_earlier_steps(client: Backend, job_id: str) -> list[JobRecord]:
    """The result of a chain is that of its last step, and a replaced job waits for its replacement."""
    [job] = client.records([job_id])
    if job is None or not job.pending:
        return [job] if job else []
    steps = {each.id: each for each in client.scan(Query(workflow=workflow_of(job)))}
    found = [job]
    for each in found:
        found += [steps.pop(edge.parent) for edge in edges_of(each) if edge.parent in steps]
    return parents_first(found)


def _addressed(
    client: Backend, jobs: Sequence[JobRecord | NewJob], subject: str, name: str, value: Any
) -> tuple[list[str], Append]:
    """`wait_for` steps of this name take one signal each, in order. Without any, every job gets it."""
    tag = _WAIT_TAG + name
    waits = [job for job in jobs if job.name == WAIT_FOR and job.links and tag in job.links.tags]
    chosen = waits or [job for job in jobs if not job.name.startswith("chervil.")]
    if jobs and not chosen:
        raise SignalRefused(f"The signal {name!r} was not sent. No step of {subject} can wait for it.")
    # A job that is not stored yet may be in the caller's transaction.
    ids = [job.id for job in chosen] or [subject]
    seal_id = (len(ids) > 1 and chosen[0].links and chosen[0].links.workflow) or ids[0]
    data = client.statuses.seal_signal(seal_id, name, value)
    return ids, Append(SIGNAL + name, data, is_exclusive=bool(waits))


def _why(client: Backend, ids: Sequence[str], entry: Append) -> str:
    [job] = client.records(ids[-1:])
    if job is None:
        return f"The store has no job {ids[-1]}, and no workflow of that id that is still running."
    if job.state in ENDED:
        return f"Job {job.id} has ended: it is {job.state}."
    if entry.is_exclusive:
        return "Every step that waits for it has had one."
    return f"Job {job.id} has had {MAX_SIGNALS:,} signals, which is the limit."


def pass_on(client: Backend, job: ClaimedJob | JobRecord, steps: Sequence[NewJob | JobRecord]) -> None:
    """Gives the signals that a job has not taken to the steps that replace it.

    The store knows a repeat by its number, so this may be cut short, run again, or run twice at once.
    """
    history = History(whole_log(client.store, "job", job.id))
    history.drop_taken_signals(client.statuses, job.id)
    untaken = {
        history.signals[name][at].id for name, positions in history.untaken.items() for at in positions
    }
    signals = sorted(chain.from_iterable(history.signals.values()), key=lambda each: each.id)
    reached: set[str] = set()
    for number, signal in enumerate(signals, 1):
        if signal.id in untaken:
            try:
                value = open_shared(client.statuses, signal, job.id, workflow_of(job))
                ids, entry = _addressed(client, steps, job.id, signal.kind.removeprefix(SIGNAL), value)
            except (DecodeError, SignalRefused):  # no step could have taken it
                continue
            reached.update(client.change(ids, replace(entry, number=number)))
    if reached:
        _follow_replacements(client, sorted(reached))
