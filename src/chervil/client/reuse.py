"""Ids that callers choose. A whole store shares them, so one may belong to other work than the caller's."""

from __future__ import annotations

from chervil.client.options import JobOptions
from chervil.exceptions import DuplicateJob
from chervil.store.calls import TakenId
from chervil.store.records import JobRecord, NewJob, State

_BUILT_IN = "chervil."  # the name of a workflow's own steps, and of a job that has replaced itself


def job_id_clash(job: NewJob, in_the_way: str, holder: JobRecord | None) -> DuplicateJob | None:
    """The error for a queue's job that was turned away, unless it is a repeat of the job in its way."""
    if in_the_way != job.id:
        return None
    queue = in_the_way.queue if isinstance(in_the_way, TakenId) else holder.queue if holder else job.queue
    if queue != job.queue:
        owner = f"a job of the queue {queue!r}"
    elif holder and holder.name != job.name and JobOptions.decode(holder.options).is_task_call:
        owner = f"a call of the task {holder.name!r}"
    else:
        return None
    return DuplicateJob(
        f"The job_id {job.id!r} belongs to {owner}, so {job.name!r} was not added to {job.queue!r}. "
        f"Ids are shared by a whole store: use one such as {f'{job.queue}:{job.id}'!r}."
    )


def check_rerun(name: str, holder: JobRecord | None) -> None:
    """Raises if a call of the task `name` would destroy other work by taking over the id of `holder`."""
    if holder is None:
        return
    is_other_task = holder.name != name and not (
        holder.name.startswith(_BUILT_IN) or name.startswith(_BUILT_IN)
    )
    if not JobOptions.decode(holder.options).is_task_call:
        owner = f"a job of the queue {holder.queue!r}"
    elif is_other_task and holder.state is State.FAILED:
        owner = f"a dead letter of the task {holder.name!r}"
    else:
        return
    raise DuplicateJob(
        f"The task_id {holder.id!r} belongs to {owner}, so {name!r} was not sent. "
        "Ids are shared by a whole store: use another, or delete that job."
    )
