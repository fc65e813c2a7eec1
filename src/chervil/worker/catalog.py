"""What the supervisor knows about tasks by their names, so that it need never open a payload."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from chervil.client.celery_settings import ROWS
from chervil.client.limits import read_uses, task_rate
from chervil.client.options import shared_options
from chervil.exceptions import DecodeError, InvalidOption, WorkerLostError
from chervil.store.records import ClaimedJob, Limits
from chervil.utils import units
from chervil.worker.channel import Orders
from chervil.worker.time_limits import own_limits

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.task import Task

LOSSES_BEFORE_ISOLATION = 2
MAX_LOSSES = 3
BUILT_IN_PREFIXES = ("chervil.", "celery.")  # of the names of tasks that no application has defined


class KillTerms(NamedTuple):
    """What a job has to do with the killing of its child."""

    is_at_most_once: bool
    has_hard_limit: bool
    is_stoppable: bool

    def conflicts_with(self, other: KillTerms) -> bool:
        """Whether one job's hard limit could need a kill that the other must not suffer."""
        if all(self) and all(other):  # a process for each would undo the point of coroutines
            return False
        return (self.is_at_most_once and other.has_hard_limit) or (
            self.has_hard_limit and other.is_at_most_once
        )


class Catalog:
    """Making one checks every task's options, so that a mistake stops the worker at its start."""

    def __init__(self, app: Chervil, is_green: bool = False) -> None:
        self._is_green = is_green
        tasks = app.tasks.with_aliases()
        for task in tasks.values():
            _refuse_redelivery(task)
            read_uses(task.uses or ())
        self._coroutines = frozenset(name for name, task in tasks.items() if task.is_async)
        self.at_most_once = frozenset(name for name, task in tasks.items() if task.acks_late is False)
        self.limits = {name: _fleet_limits(task) for name, task in tasks.items()}
        self.rate_limited = {name: limits for name, limits in self.limits.items() if limits and limits.rate}
        self._time_limits = {name: time_limits(task)[0] for name, task in tasks.items()}
        self._handled = frozenset(app.handlers)
        self.terminate_grace = units.seconds("worker_terminate_grace", app.conf.worker_terminate_grace)
        self.orders: Orders | None = None
        self.dispatched: Counter[str] = Counter()  # the jobs that children have started or hold, by name
        self._handled_on_loop = frozenset(queue for queue, each in app.handlers.items() if each.needs_loop)

    def is_for_handler(self, job: ClaimedJob) -> bool:
        return job.queue in self._handled and not calls_task(job, self.limits)

    def is_coroutine(self, job: ClaimedJob) -> bool:
        return job.name in self._coroutines or (
            job.queue in self._handled_on_loop and self.is_for_handler(job)
        )

    def is_at_most_once(self, job: ClaimedJob) -> bool:
        return job.name in self.at_most_once

    def is_stoppable(self, job: ClaimedJob) -> bool:
        """Whether its child can stop it alone, and so need not be killed."""
        return self._is_green or self.is_coroutine(job)

    def kill_terms(self, job: ClaimedJob) -> KillTerms:
        has_hard_limit = bool(self.time_limit(job) or any(own_limits(job.options)))
        return KillTerms(self.is_at_most_once(job), has_hard_limit, self.is_stoppable(job))

    def time_limit(self, job: ClaimedJob) -> float | None:
        """The hard limit of the job's task. The job's own options outrank it."""
        return self._time_limits.get(job.name)

    def set_time_limits(self, name: str, hard: float | None, soft: float | None) -> None:
        self._time_limits[name] = hard
        self.amend_orders(soft_limits=(self.orders or Orders()).soft_limits | {name: soft})

    def amend_orders(self, **changes: Any) -> None:
        self.orders = replace(self.orders or Orders(), **changes)

    def may_wait_in_buffer(self, job: ClaimedJob) -> bool:
        """A crash counts against every job that the worker holds, started or not."""
        return not job.losses and job.name not in self.at_most_once

    def refusal(self, job: ClaimedJob) -> WorkerLostError | None:
        """Why a job that was lost may not run again."""
        if job.losses >= MAX_LOSSES:
            return WorkerLostError(
                f"The process running this job died {job.losses} times, so the job is the likely cause. "
                "Look for a crash or a memory limit in the worker's log, then retry the job."
            )
        if job.losses and self.is_at_most_once(job):
            return WorkerLostError(
                "The job was interrupted, and has acks_late=False, so it is not run again."
            )
        return None


def calls_task(job: ClaimedJob, task_names: Container[str]) -> bool:
    """Whether a job on a queue with a handler is for a task instead.

    A task's call is, even if this worker does not know the task: a newer worker may.
    """
    try:
        return job.name in task_names or shared_options(job.options).is_task_call
    except DecodeError:  # which is reported when the job is opened
        return False


def time_limits(task: Task) -> tuple[float | None, float | None]:
    """Hard, then soft."""
    return (
        units.time_limit(f"time_limit of {task.name}", task.time_limit),
        units.time_limit(f"soft_time_limit of {task.name}", task.soft_time_limit),
    )


def _refuse_redelivery(task: Task) -> None:
    """As the settings of the same names are."""
    for option in ("acks_on_failure_or_timeout", "acks_on_failure", "acks_on_timeout"):
        if getattr(task, option, None) is False:
            raise InvalidOption(f"{task.name} has {option}=False. {ROWS[f'task_{option}'].note}")


def _fleet_limits(task: Task) -> Limits | None:
    conf = task.app.conf
    rate = task_rate(conf, f"rate_limit of {task.name}", task.rate_limit, task.burst)
    rate = Limits() if conf.worker_disable_rate_limits else rate
    concurrency = task.concurrency_limit
    if concurrency is not None:
        concurrency = units.whole_number(f"concurrency_limit of {task.name}", concurrency, 1)
    return replace(rate, concurrency=concurrency) if concurrency or rate.rate else None
