"""The backend of an app that keeps its jobs in a store."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, cast

from chervil.client.actions import cancel, delete_all, predates
from chervil.client.backend import AwaitedSubmission, Backend, Part, Refusals, Revoked, Submission
from chervil.client.options import JobOptions, payload_context
from chervil.client.plan import Plan, make_plan
from chervil.client.settings import Settings
from chervil.client.status import Reading
from chervil.client.sync_async import AWAITED
from chervil.client.waiter import Foresight, Notifier, Subject
from chervil.client.worker_registry import live_workers
from chervil.exceptions import ChervilError, DuplicateJob, InvalidOption
from chervil.store.protocol import Store, Topic
from chervil.store.records import ENDED, UNSTARTED, Delete, JobRecord, NewJob, State, Swap
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.broker.control import BrokerMailbox

log = logging.getLogger("chervil")

_BUILT_IN = "chervil."  # the name of a workflow's own steps, and of a job that has replaced itself
_SAVED_GROUPS = "groups"
ONLY_OWN_STATE = "On a store, update_state reaches only the job that is running. Omit task_id."

BoundQueue = Callable[[Settings, Mapping[str, Any]], str]  # finds the queue behind an exchange


class StoreBackend(Backend[NewJob]):
    """`app_module` gives the import name of the app, for advice on starting a worker."""

    keeps_records = knows_every_job = True
    unneeded_tasks = ("celery.backend_cleanup",)  # a store expires its own records

    def __init__(
        self, conf: Settings, store: Store, app_module: Callable[[], str], bound_queue: BoundQueue
    ) -> None:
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

    def ping(self) -> None:
        self.store.now()

    def plan(self, name: str, options: Mapping[str, Any]) -> Plan:
        if options.get("routing_key") or options.get("exchange"):
            options = {**options, "queue": self._bound_queue(self.conf, options)}
        return make_plan(self.conf, name, options)

    def enqueue(self, job: NewJob, has_new_id: bool, connection: object) -> str | None:
        self._prepare(job, has_new_id)
        refused = self.add([job], connection)
        if refused and refused[0] == job.id:
            refused = self.add([self._as_rerun(job)], connection)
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

    def set_state(self, task_id: str, state: str, value: Any, is_own: bool) -> None:
        if not is_own:
            raise InvalidOption(ONLY_OWN_STATE)

    def forget(self, job_id: str) -> None:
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
            return Revoked(cancel(self, ids, terminate), [])

    def count_unstarted(self, queue: str) -> int:
        counts = self.store.count(queue).get(queue, {})
        return sum(counts.get(state, 0) for state in UNSTARTED)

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
                context = payload_context(record.name, record.id, record.options, record.links)
                with suppress(ChervilError):
                    found[record.id] = self.codec.open(record.payload, context)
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
        if queue in self._unserved_queues or any(queue in each.queues for each in live_workers(self.store)):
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
