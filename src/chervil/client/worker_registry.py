"""What workers announce in the store's shared map: that they are alive, what they run, and their limits."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from chervil.store.protocol import Store
from chervil.store.records import ClaimedJob, Limits, Scope, Swap, attempt_number, burst_of

MAX_RUNNING = 1_000  # that one worker lists

_SPACE = "workers"
_RUNNING = "worker-jobs"  # apart from the workers, which every page reads
_HISTORY, _SERVED, _GENERATION, _JOINED = "history", "served", "generation", "joined"
_TIGHTENED = "limits-tightened"
_DECLARATIONS = "worker-limits"
_RATES = "operator-rate-limits"
Rates = dict[str, Limits]  # by task, a rate and its burst; no rate lifts the code's


class WorkerInfo(msgspec.Struct, kw_only=True):
    name: str
    host: str
    pid: int
    queues: list[str]
    concurrency: int
    started_at: float
    active: int = 0
    processed: int = 0
    obeys: bool = False  # whether it takes commands
    hears_broker: bool = False  # whether it takes those of a broker too
    takes_orders: bool = False  # whether it knows quiet and stop
    shows_stacks: bool = False
    is_stopping: bool = False
    quiet_queues: list[str] | None = None  # while it is quiet, those that it served; `queues` is then empty
    seen_at: float | None = None  # on the store's clock; 0.1.0 does not say
    late_at: float | None = None  # by then it will have announced itself again, if it is well
    id: str = ""  # its name, and what tells it from others of that name

    def __post_init__(self) -> None:
        self.id = (
            f"{self.name}:{self.pid}" if self.host in self.name else f"{self.name}@{self.host}:{self.pid}"
        )

    @property
    def status(self) -> str:
        if self.late_at and time.time() > self.late_at:
            return "silent"
        if self.is_stopping:
            return "stopping"
        return "quiet" if self.quiet_queues is not None else "busy" if self.active else "idle"

    @property
    def key(self) -> str:
        # Names need not be unique: a restarted worker may overlap with its predecessor.
        return f"{self.name} {self.host} {self.pid}"


class RunningJob(msgspec.Struct):
    id: str
    name: str
    queue: str
    attempt: int
    pid: int  # of the process that runs its code
    since: float

    @classmethod
    def of(cls, job: ClaimedJob, pid: int, since: float) -> RunningJob:
        return cls(job.id, job.name, job.queue, attempt_number(job), pid, since)


class Blocker(msgspec.Struct):
    """The code that keeps an event loop from turning."""

    job_ids: list[str]  # several for a batch, and none for code outside any job
    name: str | None
    stack: str = ""

    @property
    def title(self) -> str:
        return f"{self.name}[{self.job_ids[0]}]" if self.job_ids else "code outside any job"


class JobStack(msgspec.Struct):
    """A worker's answer to `stack`."""

    pid: int
    runs_on: (
        str  # "main thread", "thread", "green thread" or "coroutine"; "process" if `text` has all threads
    )
    text: str
    blocker: Blocker | None = None  # of its event loop, which may be the job itself


def announce(
    store: Store, worker: WorkerInfo, ttl: float, running: Sequence[RunningJob] | None = None
) -> None:
    """Without `running`, that list stays as it is."""
    swaps = [Swap(_SPACE, worker.key, msgspec.json.encode(worker), ttl=ttl)]
    if running is not None:
        swaps.append(Swap(_RUNNING, worker.key, msgspec.json.encode(running) if running else None, ttl=ttl))
    store.add([], swaps)


def running_jobs(
    store: Store, workers: Iterable[WorkerInfo], job_id: str | None = None
) -> dict[str, list[RunningJob]]:
    """By worker's key. With `job_id`, only the lists that may have that job are decoded."""
    found = store.entries(_RUNNING, keys) if (keys := [worker.key for worker in workers]) else {}
    wanted = b"" if job_id is None else msgspec.json.encode(job_id)
    return {
        key: msgspec.json.decode(each, type=list[RunningJob]) for key, each in found.items() if wanted in each
    }


def note_served(store: Store) -> None:
    store.add([], [Swap(_HISTORY, _SERVED, b"yes")])


def was_ever_served(store: Store) -> bool:
    return bool(store.entries(_HISTORY, [_SERVED]))


def generation(store: Store) -> bytes:
    """A random value, which is new once the store has lost its data."""
    while not (found := store.entries(_HISTORY, [_GENERATION])):
        store.add([], [Swap(_HISTORY, _GENERATION, os.urandom(8), checked=True)])
    return found[_GENERATION]


def joining(store: Store) -> Swap:
    """A swap that fails if another worker commits such a swap first."""
    seen = store.entries(_HISTORY, [_JOINED]).get(_JOINED)
    return Swap(_HISTORY, _JOINED, os.urandom(8), checked=True, expected=seen)


def note_tightening(store: Store) -> None:
    """Tells other workers that a task's limits are about to become stricter."""
    store.add([], [Swap(_HISTORY, _TIGHTENED, os.urandom(8))])


def last_tightening(store: Store) -> bytes | None:
    """A random value, which is new after each `note_tightening`."""
    return store.entries(_HISTORY, [_TIGHTENED]).get(_TIGHTENED)


def withdraw(store: Store, worker: WorkerInfo) -> None:
    store.add([], [Swap(_SPACE, worker.key, None), Swap(_RUNNING, worker.key, None)])


def live_workers(store: Store) -> list[WorkerInfo]:
    return [msgspec.json.decode(entry, type=WorkerInfo) for _, entry in sorted(store.entries(_SPACE).items())]


def operator_rates(store: Store) -> Rates:
    return {task: msgspec.json.decode(value, type=Limits) for task, value in store.entries(_RATES).items()}


def override_rate(store: Store, task: str, rate: Limits) -> None:
    """It holds in place of the code's rate, until it is set to that rate again."""
    in_code = strictest(limits.get(task) for limits in declarations(store).values())
    is_as_in_code = rate.rate == in_code.rate and rate.burst in (None, in_code.burst)
    store.add([], [Swap(_RATES, task, None if is_as_in_code else msgspec.json.encode(rate))])


def restore_rates(store: Store, rates: Rates) -> None:
    for task, rate in rates.items():
        store.add([], [Swap(_RATES, task, msgspec.json.encode(rate), checked=True)])


def declaration(worker_key: str, limits: Mapping[str, Limits] | None, ttl: float) -> Swap:
    """With no `limits`, it is withdrawn."""
    return Swap(_DECLARATIONS, worker_key, None if limits is None else msgspec.json.encode(limits), ttl=ttl)


def declarations(store: Store) -> dict[str, dict[str, Limits]]:
    """By worker, and then by task."""
    found = store.entries(_DECLARATIONS)
    return {key: msgspec.json.decode(value, type=dict[str, Limits]) for key, value in found.items()}


def strictest(limits: Iterable[Limits | None]) -> Limits:
    given = [each for each in limits if each]
    rated = [(burst_of(each.rate, each.burst), each.burst or 0) for each in given if each.rate]
    return Limits(
        min((each.concurrency for each in given if each.concurrency), default=None),
        min((each.rate for each in given if each.rate), default=None),
        burst=min(rated, default=(0, 0))[1] or None,
    )


def set_task_limits(store: Store, limits: Mapping[str, Limits | None]) -> None:
    """For a worker that has the store to itself, as in a test."""
    stored = store.limits("task")
    for task, wanted in limits.items():
        if stored.get(scope := Scope("task", task)) != wanted:
            store.set_limits(scope, wanted)
