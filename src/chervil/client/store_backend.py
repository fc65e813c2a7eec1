"""The backend of an app that keeps its jobs in a store."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, cast
from zlib import crc32

from msgspec.structs import replace

from chervil import states
from chervil.client.actions import cancel, delete_all, predates
from chervil.client.backend import AwaitedSubmission, Backend, Part, Refusals, Revoked, Submission
from chervil.client.options import JobOptions, context_of, shared_options
from chervil.client.plan import Plan, make_plan
from chervil.client.publish_signals import origin
from chervil.client.settings import Settings
from chervil.client.status import IGNORED, Reading, Status
from chervil.client.sync_async import AWAITED
from chervil.client.waiter import Foresight, Notifier, Subject
from chervil.client.worker_registry import live_workers
from chervil.exceptions import ChervilError, DuplicateJob, ImproperlyConfigured, InvalidOption
from chervil.store.protocol import Store, Topic
from chervil.store.records import (
    ENDED,
    FOREVER,
    UNSTARTED,
    Delete,
    JobRecord,
    NewJob,
    Query,
    SavedJob,
    State,
    Swap,
    Terms,
)
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.broker.control import BrokerMailbox

log = logging.getLogger("chervil")

_BUILT_IN = "chervil."  # the name of a workflow's own steps, and of a job that has replaced itself
_GIVEN_RESULT = "chervil.result"  # the name of a record that `store_status` made, and no job
_SAVED_GROUPS, _GIVEN_STATES = "groups", "states"

BoundQueue = Callable[[Settings, Mapping[str, Any]], str]  # finds the queue behind an exchange


class StoreBackend(Backend[NewJob]):
    """`app_module` gives the import name of the app, for advice on starting a worker."""

    keeps_records = knows_every_job = True
    unneeded_tasks = ("celery.backend_cleanup",)  # a store expires its own records

    def __init__(
        self, conf: Settings, store: Store, app_module: Callable[[], str], bound_queue: BoundQueue
    ) -> None:
        if conf.task_send_sent_event:
            raise ImproperlyConfigured(
                "task_send_sent_event needs a broker. Remove it: on a store, a job that waits has a record."
            )
        super().__init__(conf)
        self.store = store
        self._app_module = app_module
        self._bound_queue = bound_queue
        self._unserved_queues: set[str] = set()
        self._foresight = Foresight()

    @property
    def location(self) -> str:
        return self.store.location

    def now(self) -> float:
        return self.store.now()

    def is_in_transaction(self) -> bool:
        is_open = getattr(self.store, "is_in_transaction", None)
        return bool(is_open and is_open())

    def ping(self) -> None:
        self.store.now()

    def plan(self, name: str, options: Mapping[str, Any]) -> Plan:
        if options.get("routing_key") or options.get("exchange"):
            options = {**options, "queue": self._bound_queue(self.conf, options)}
        plan = make_plan(self.conf, name, options)
        if not self.conf.is_celery:  # whose jobs are spared the bytes
            return plan
        reply_to = options.get("reply_to") and units.name("reply_to", options["reply_to"])
        return plan.with_options(replace(shared_options(plan.options), origin=origin(), reply_to=reply_to))

    def enqueue(self, job: NewJob, has_new_id: bool, connection: object) -> str | None:
        self._prepare(job, has_new_id)
        refused = self.add_batch([job], connection)
        if refused and refused[0] == job.id:
            refused = self.add_batch([self._as_rerun(job)], connection)
        return refused.get(0)

    async def aenqueue(self, job: NewJob, has_new_id: bool, connection: object) -> str | None:
        self._prepare(job, has_new_id)
        refused = await self.aadd([job], connection)
        if refused and refused[0] == job.id:
            refused = await self.aadd([await AWAITED.run(self._as_rerun, job)], connection)
        return refused.get(0)

    def enqueue_many(self, jobs: Sequence[NewJob], connection: object = None) -> Refusals:
        return self.add(jobs, connection)

    async def aenqueue_many(self, jobs: Sequence[NewJob], connection: object = None) -> Refusals:
        return await self.aadd(jobs, connection)

    def submit(self, workflow: Submission) -> Any:
        return workflow.store()

    async def asubmit(self, workflow: AwaitedSubmission) -> Any:
        if workflow.connection is None:
            return await super().asubmit(workflow)
        return await workflow.store_in_transaction()

    def results(self, ids: Sequence[str]) -> list[Reading | None]:
        return [*self.records(ids)]

    def alarm(self, topic: Topic, subject: Subject) -> AbstractContextManager[Future[None]]:
        return self._notifier.alarm(topic, subject)

    def store_status(self, task_id: str, status: Status) -> None:
        """An ending is a record, which `get` finds. Any other state shows until the job has a newer one."""
        keep = units.time_limit("result_expires", self.conf.result_expires)
        [held] = self.records([task_id])
        if held and held.state is State.COMPLETED:
            if held.result != IGNORED:  # as in Celery, nothing overwrites a success
                return
            if not held.links:  # an ending given here, or a task that raised `Ignore` and left it to others
                self.change([task_id], Delete())
                held = None
        if status.state == states.SUCCESS:
            result, meta = self.statuses.seal_value(task_id, status.value), None
        else:  # kept as a task's last reported state is, so that a failure is no dead letter
            notes = {"traceback": status.traceback, "follows": _own_state(held)}
            result, meta = IGNORED, self.statuses.seal_meta(task_id, status.state, status.value, **notes)
        if status.state not in states.READY_STATES:
            self.store.add([], [Swap(_GIVEN_STATES, task_id, meta, ttl=keep)])
            return
        now = self.now()
        record = JobRecord(
            id=task_id,
            queue=self.conf.task_default_queue,
            name=_GIVEN_RESULT,
            state=State.COMPLETED,
            payload=None,
            options=b"",
            priority=0,
            retries=0,
            losses=0,
            created_at=now,
            ended_at=now,
            result=result,
            meta=meta,
        )
        if not self.store.restore([SavedJob(record, Terms(keep=keep or FOREVER, keep_dead=FOREVER))]):
            raise InvalidOption(
                f"Job {task_id} is in the store, where only its own run gives it the state {status.state}. "
                "Use revoke() to stop it, or forget() it first if it has ended."
            )

    def given_state(self, task_id: str, record: Reading | None) -> Status | None:
        sealed = self.store.entries(_GIVEN_STATES, [task_id]).get(task_id)
        if sealed is None or self.statuses.open_notes(task_id, sealed)["follows"] != _own_state(record):
            return None
        return self.statuses.read_meta(task_id, sealed)

    def forget(self, job_id: str) -> None:
        self.store.add([], [Swap(_GIVEN_STATES, job_id, None)])
        self.change([job_id], Delete(tuple(ENDED)))

    def save_group(self, group_id: str, tree: Sequence[Any] | None) -> None:
        data = None if tree is None else self.statuses.seal_value(f"group {group_id}", tree)
        ttl = None if tree is None else units.time_limit("result_expires", self.conf.result_expires)
        self.store.add([], [Swap(_SAVED_GROUPS, group_id, data, ttl=ttl)])

    def restore_group(self, group_id: str) -> Sequence[Any] | None:
        data = self.store.entries(_SAVED_GROUPS, [group_id]).get(group_id)
        return None if data is None else list(self.statuses.open_value(f"group {group_id}", data))

    def revoke(self, ids: list[str], terminate: bool, announcing: AbstractContextManager[None]) -> Revoked:
        with announcing:
            cancelled = cancel(self, ids, terminate)
        return Revoked(cancelled, unsent(self, set(ids).difference(cancelled)))

    def count_unstarted(self, queue: str, states: Sequence[State] = UNSTARTED) -> int:
        counts = self.store.count(queue).get(queue, {})
        return sum(counts.get(state, 0) for state in states)

    def live_records(self) -> Iterable[JobRecord]:
        return (job for state in (*UNSTARTED, State.ACTIVE) for job in self.scan(Query(state=state)))

    def count_consumers(self, queue: str) -> int:
        return sum(queue in each.queues for each in live_workers(self.store))

    def purge(self, queues: Iterable[str], as_of: float | None = None) -> int:
        began = self.now() if as_of is None else as_of
        return delete_all(self, list(queues), UNSTARTED, lambda job: predates(job, began))

    def mailboxes(self, in_store: Callable[[Store, bool], Part]) -> list[Part | BrokerMailbox]:
        return [in_store(self.store, False)]

    def schedule_store(self) -> Store:
        return self.store

    def last_receipt(self, space: str, key: str) -> bytes | None:
        return self.store.entries(space, [key]).get(key)

    @contextmanager
    def with_receipt(self, receipt: Swap) -> Iterator[None]:
        store, self.store = self.store, cast(Store, _StoreWithSwap(self.store, receipt))
        try:
            yield
        finally:
            self.store = store

    def require_records(self, what: str) -> None:
        """A store has them."""

    def arguments(self, ids: Sequence[str]) -> dict[str, tuple[Any, Any]]:
        found = {}
        for record in self.records(ids):
            if record and record.payload:
                with suppress(ChervilError):
                    found[record.id] = self.codec.open(record.payload, context_of(record))[:2]
        return found

    def disconnect(self) -> None:
        self.store.close()

    def _prepare(self, job: NewJob, has_new_id: bool) -> None:
        if has_new_id:
            self._foresight.before_add(job)
        else:  # until we know whose record it would replace
            job.rerun = False

    def _as_rerun(self, job: NewJob) -> NewJob:
        check_rerun(job.name, self.records([job.id])[0])
        job.rerun = True
        return job

    def _new_notifier(self) -> Notifier:
        notifier = Notifier(self.store, self._say_if_unserved)
        self._foresight = notifier.foresight
        return notifier

    def _say_if_unserved(self, record: JobRecord) -> None:
        queue = record.queue
        if queue in self._unserved_queues or self.count_consumers(queue):
            return
        self._unserved_queues.add(queue)
        log.warning(
            "Still waiting: no live worker serves the queue %r in %s. Start one with: %s",
            queue,
            self.location,
            shlex.join(["chervil", "-A", self._app_module(), "worker", "-Q", queue]),
        )


class _StoreWithSwap:
    def __init__(self, store: Store, swap: Swap) -> None:
        self._store = store
        self._swaps = [swap]

    def add(
        self, jobs: Sequence[NewJob], swaps: Sequence[Swap] = (), *rest: Any, **named: Any
    ) -> dict[int, str] | None:
        if not (jobs and self._swaps):
            return self._store.add(jobs, swaps, *rest, **named)
        refused = self._store.add(jobs, [*swaps, *self._swaps], *rest, **named)
        if refused is None:
            raise DuplicateJob("This tick has just been sent, perhaps by another scheduler.")
        self._swaps = []
        return refused

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)


def _own_state(record: Reading | None) -> int:
    """A checksum of what a job has itself shown. It is 0 if that is nothing."""
    return crc32((record.meta or b"") + (record.result or b"")) if isinstance(record, JobRecord) else 0


def unsent(client: Backend, ids: Iterable[str]) -> list[str]:
    """The ids that have no record. Their calls may be yet to come, and only workers can hold those back."""
    ids = sorted(ids)
    return [job_id for job_id, record in zip(ids, client.records(ids), strict=True) if record is None]


def taken_id_error(job_id: str) -> DuplicateJob:
    return DuplicateJob(f"Job {job_id} has not ended. Wait for it, revoke it, or use another task_id.")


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
