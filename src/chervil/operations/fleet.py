"""Which worker runs what, where a running job is in its code, and quieting or stopping one worker.

Workers announce themselves and their jobs in the store, so looking asks nothing of them. A stack and an
order are control commands, and wait for the worker's answer.
"""

from __future__ import annotations

import time
from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from chervil.app import Chervil
from chervil.client.worker_registry import JobStack, RunningJob, WorkerInfo, live_workers, running_jobs
from chervil.exceptions import InvalidOption, WorkerUnreachable
from chervil.operations.display import plain_text
from chervil.store.records import JobRecord, State, attempt_number
from chervil.utils import units
from chervil.utils.redaction import quoted

ANSWER_SECONDS = 8.0


class Order(StrEnum):
    QUIET = "quiet"
    UNQUIET = "unquiet"
    STOP = "stop"


class WorkerDetail(Struct):
    worker: WorkerInfo
    running: list[RunningJob]  # the oldest first


class Placement(Struct):
    """Where a job is running."""

    worker: WorkerInfo
    pid: int  # of the process that runs the job's code


class Stack(Struct):
    """Where a running job is in its code, with secrets hidden and no variable's value."""

    job_id: str
    worker: WorkerInfo
    at: float
    found: JobStack
    summary: str

    @property
    def blocking_text(self) -> str | None:
        """The stack of what blocks the job's event loop, unless that is the job's own."""
        blocker = self.found.blocker
        return blocker.stack if blocker and blocker.stack != self.found.text else None


def describe_worker(app: Chervil, name: str) -> WorkerDetail | None:
    """Takes a worker's `id`, or its name or `-n` if no other has that. None if no such worker is alive."""
    units.name("A worker's name", name)
    workers = live_workers(app.client.store)
    found = [each for each in workers if name in (each.id, each.name, each.name.partition("@")[2])]
    if len(found) > 1:
        ids = ", ".join(each.id for each in found)
        raise InvalidOption(f"{len(found)} workers are named {quoted(name)}. Choose one by its id: {ids}.")
    if not found:
        return None
    return WorkerDetail(found[0], running_jobs(app.client.store, found).get(found[0].key, []))


def no_such_worker(name: str) -> str:
    return f"No worker {quoted(name)} is alive. It has stopped, or has been silent for worker_lease."


def placement_of(app: Chervil, record: JobRecord) -> Placement | None:
    """None unless the job is active and a worker has announced it, which takes up to a second."""
    if record.state is not State.ACTIVE:
        return None
    workers = {each.key: each for each in live_workers(app.client.store) if each.active}
    found = [
        (job.since, Placement(workers[key], job.pid))
        for key, jobs in running_jobs(app.client.store, workers.values(), record.id).items()
        for job in jobs
        if job.id == record.id and job.attempt == attempt_number(record)
    ]
    return max(found, key=lambda each: each[0])[1] if found else None


def order_worker(app: Chervil, worker: WorkerInfo, order: Order) -> str:
    """Returns a sentence on what the worker has done. Raises `WorkerUnreachable` if it has not."""
    order = units.member("order", order, Order)
    if not worker.takes_orders:
        raise WorkerUnreachable(
            f"{worker.name} takes no such command: it is part of a program, has remote control off, "
            "or is of an older version."
        )
    _ask(app, [worker], order.value, {"worker_id": worker.id})
    return f"{worker.id} {_EFFECTS[order]}"


_EFFECTS = {
    Order.QUIET: "is quiet: it finishes its running jobs, and takes no more.",
    Order.UNQUIET: "takes jobs again.",
    Order.STOP: "is stopping: it exits when its running jobs have ended.",
}


def job_stack(app: Chervil, record: JobRecord) -> Stack:
    """Asks the job's worker. Raises `WorkerUnreachable` if no stack comes, and says why."""
    if record.state is not State.ACTIVE:
        raise WorkerUnreachable(f"The job is {record.state}, and only a running job has a stack.")
    placement = placement_of(app, record)
    holders = [placement.worker] if placement else live_workers(app.client.store)
    if not (asked := [each for each in holders if each.shows_stacks]):
        raise WorkerUnreachable(
            "No worker that can show a stack has the job. It was pulled, or its worker has died, "
            "has remote control off, or is of an older version."
        )
    worker, answer = _ask(app, asked, "stack", {"task_id": record.id})
    try:
        found = msgspec.convert(answer["stack"], JobStack)
    except (KeyError, msgspec.ValidationError) as error:
        raise WorkerUnreachable(f"{worker.name} gave an answer that is not a stack.") from error
    blocker = found.blocker and replace(found.blocker, stack=plain_text(found.blocker.stack))
    found = replace(found, text=plain_text(found.text), blocker=blocker)
    return Stack(record.id, worker, time.time(), found, plain_text(_summary(record.id, found)))


def _summary(job_id: str, found: JobStack) -> str:
    if found.runs_on == "process":
        return (
            f"Process {found.pid} is too busy to look for the job, as when C code holds the GIL. "
            "These are all of its threads, each with its latest call first."
        )
    where = {"main thread": "on the main thread", "coroutine": "as a coroutine"}
    summary = f"It runs {where.get(found.runs_on, f'on a {found.runs_on}')} of process {found.pid}."
    if found.blocker and job_id in found.blocker.job_ids:
        return f"{summary} It blocks its event loop, and so every other coroutine there."
    if found.blocker:
        return f"{summary} It cannot go on, since its event loop is blocked by {found.blocker.title}."
    return summary


def _ask(
    app: Chervil, workers: list[WorkerInfo], command: str, arguments: dict[str, Any]
) -> tuple[WorkerInfo, dict[str, Any]]:
    """Commands go by name, which workers may share. So the one that is concerned answers with its id."""
    by_id, names = {each.id: each for each in workers}, sorted({each.name for each in workers})
    hearers = [each for each in live_workers(app.client.store) if each.name in names]
    replies = app.control.broadcast(
        command,
        arguments,
        names,
        reply=True,
        timeout=ANSWER_SECONDS,
        limit=sum(each.obeys or each.shows_stacks for each in hearers),
    )
    answers = [each for reply in replies or () for each in reply.values() if isinstance(each, dict)]
    for answer in answers:
        if worker := by_id.get(str(answer.get("worker_id"))):
            return worker, answer
    if errors := [str(answer["error"]) for answer in answers if "error" in answer]:
        raise WorkerUnreachable(plain_text(f"The worker refused. {errors[0]}"))
    if command == "stack" and len(answers) >= len(workers):
        raise WorkerUnreachable("No worker is running the job's code now. It may have just ended.")
    raise WorkerUnreachable(
        f"{', '.join(names[:3])} did not answer within {ANSWER_SECONDS:g} s. It may be frozen or cut off"
        + (", and may still obey." if command != "stack" else ".")
    )
