"""The backends of an app that names a broker: alone, or beside a store while it moves across or back."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from chervil import states
from chervil.broker.broker import Broker
from chervil.broker.compose import MessagePlan, NewMessage, plan_message
from chervil.broker.control import BrokerMailbox, note_revoked
from chervil.broker.protocol import ResultMessage
from chervil.broker.results import ResultBackend
from chervil.broker.routing import bound_queue
from chervil.broker.transports import OutgoingMessage
from chervil.client import worker_registry
from chervil.client.backend import Backend, Part, Refusals, Revoked, Submission
from chervil.client.batcher import Batcher, stored_before
from chervil.client.endings import ENDING, is_celerys
from chervil.client.options import JobOptions, context_of
from chervil.client.settings import Settings
from chervil.client.status import Reading, Status, TaskMeta
from chervil.client.store_backend import StoreBackend
from chervil.client.waiter import Notifier
from chervil.client.worker_registry import live_workers
from chervil.exceptions import InvalidOption, OperationalError
from chervil.store import open_store
from chervil.store.common import pages
from chervil.store.protocol import Listener, Store, Topic
from chervil.store.records import UNSTARTED, Delete, JobRecord, Links, NewJob, Query, State, without_uses
from chervil.utils import units

log = logging.getLogger("chervil")

_ENDED = {states.SUCCESS: State.COMPLETED, states.FAILURE: State.FAILED, states.REVOKED: State.CANCELLED}
_UNSTARTED = (State.WAITING, State.DELAYED)


class BrokerBackend(Backend[NewMessage]):
    """Sends Celery's messages, and reads Celery's result backend."""

    keeps_records = False

    def __init__(self, conf: Settings) -> None:
        super().__init__(conf)
        self._batcher = Batcher(self.enqueue_many)
        self.broker = Broker(conf)
        self._results = _Results(None, self.broker)

    @property
    def location(self) -> str:
        return self.broker.transport.location

    def now(self) -> float:
        return time.time()

    def ping(self) -> None:
        self.count_unstarted(self.conf.task_default_queue)

    def plan(self, name: str, options: Mapping[str, Any]) -> MessagePlan:
        if self.conf.task_send_sent_event and self.broker.events is None:
            raise InvalidOption(f"{self.location} cannot broadcast events. Remove task_send_sent_event.")
        return plan_message(self.broker, name, options)

    def enqueue(self, job: NewMessage, has_new_id: bool, connection: object) -> None:
        self.broker.send([job.message])
        self.published.note([job], None)

    async def aenqueue(self, job: NewMessage, has_new_id: bool, connection: object) -> None:
        await self._batcher.acall([job])

    def enqueue_many(self, jobs: Sequence[NewMessage], connection: object = None) -> Refusals:
        try:
            self.broker.send([job.message for job in jobs])
        except BaseException as error:
            self.published.note(stored_before(error, jobs), None)
            raise
        return self.published.note(jobs, None)

    async def aenqueue_many(self, jobs: Sequence[NewMessage], connection: object = None) -> Refusals:
        return await self._batcher.acall(jobs)

    def submit(self, workflow: Submission) -> Any:
        return workflow.publish(self.broker)

    def results(self, ids: Sequence[str]) -> list[Reading | None]:
        return self._results.get_all(ids)

    def set_state(self, task_id: str, state: str, value: Any) -> None:
        from chervil.broker.follow_ups import show_state  # only workers need the rest of that module

        show_state(self.broker, None, task_id, state, value)

    def store_status(self, task_id: str, status: Status) -> None:
        from chervil.broker.follow_ups import show_state

        self.broker.backend_for("Storing a result")
        show_state(self.broker, None, task_id, status.state, status.value, status.traceback)

    @property
    def results_location(self) -> str:
        return self.broker.backend.location if self.broker.backend else "disabled://"

    @property
    def joins_chords(self) -> bool:
        return self.broker.readable_backend is not None

    def forget(self, job_id: str) -> None:
        if self.broker.backend:
            self.broker.backend.forget([job_id])

    def save_group(self, group_id: str, tree: Sequence[Any] | None) -> None:
        results = self.broker.backend_for("Saving a group")
        if tree is None:
            results.delete_group(group_id)
        else:
            results.save_group(group_id, tree)

    def restore_group(self, group_id: str) -> Sequence[Any] | None:
        return self.broker.backend_for("Saving a group").restore_group(group_id)

    def revoke(self, ids: list[str], terminate: bool, announcing: AbstractContextManager[None]) -> Revoked:
        note_revoked(self.broker, ids)
        return Revoked([], sorted(set(ids)))

    def count_unstarted(self, queue: str, states: Sequence[State] = UNSTARTED) -> int:
        return self.broker.transport.size(queue)

    def purge(self, queues: Iterable[str], as_of: float | None = None) -> int:
        return sum(map(self.broker.transport.purge, queues))

    def mailboxes(self, in_store: Callable[[Store, bool], Part]) -> list[Part | BrokerMailbox]:
        if self.broker.mailbox is None:
            raise InvalidOption(
                f"Commands cannot be broadcast on {self.location}. Use Redis or RabbitMQ, or add store=."
            )
        return [self.broker.mailbox]

    def schedule_store(self) -> Store:
        """A SQLite file beside Celery's own."""
        path = Path(f"{self.conf.beat_schedule_filename}.sqlite3").resolve()
        return open_store(f"sqlite:///{quote(str(path))}")

    def disconnect(self) -> None:
        self.broker.close()

    def _new_notifier(self) -> Notifier:
        return Notifier(self._results, lambda record: None)


class StoreAndBrokerBackend(StoreBackend):
    """New jobs go to the store. Messages that the broker still has can be read, revoked and purged."""

    knows_every_job = False

    def __init__(self, conf: Settings, store: Store, app_module: Callable[[], str]) -> None:
        super().__init__(conf, store, app_module, bound_queue)
        self.broker = Broker(conf)
        self._results = _Results(store, self.broker)
        self._has_asked_who_serves = False

    def add_batch(self, jobs: Sequence[NewJob], connection: object) -> Refusals:
        refused = super().add_batch(jobs, connection)
        if not self._has_asked_who_serves:
            self._has_asked_who_serves = True
            with suppress(OperationalError):  # the jobs are stored, and this is only advice
                self._say_if_never_served()
        return refused

    def results(self, ids: Sequence[str]) -> list[Reading | None]:
        return self._results.get_all(ids)

    def forget(self, job_id: str) -> None:
        super().forget(job_id)
        if self.broker.backend:
            self.broker.backend.forget([job_id])

    def revoke(self, ids: list[str], terminate: bool, announcing: AbstractContextManager[None]) -> Revoked:
        cancelled, unsent = super().revoke(ids, terminate, announcing)
        elsewhere = sorted(set(ids) - set(cancelled)) if self.broker.mailbox else unsent
        note_revoked(self.broker, elsewhere)
        return Revoked(cancelled, elsewhere)

    def count_unstarted(self, queue: str, states: Sequence[State] = UNSTARTED) -> int:
        return super().count_unstarted(queue, states) + self.broker.transport.size(queue)

    def purge(self, queues: Iterable[str], as_of: float | None = None) -> int:
        queues = list(queues)
        return sum(map(self.broker.transport.purge, queues)) + super().purge(queues, as_of)

    def mailboxes(self, in_store: Callable[[Store, bool], Part]) -> list[Part | BrokerMailbox]:
        on_broker = self.broker.mailbox
        return [in_store(self.store, True), on_broker] if on_broker else super().mailboxes(in_store)

    def as_message(self, record: JobRecord) -> OutgoingMessage | None:
        """The message that Celery's own code wrote as this record. Only its app's backend can rebuild it."""
        return None

    def close(self) -> None:
        super().close()
        self.broker.close()

    def _new_notifier(self) -> Notifier:
        return Notifier(self._results, self._say_if_unserved)

    def _say_if_never_served(self) -> None:
        if not worker_registry.was_ever_served(self.store):
            log.warning(
                "Jobs now go to %s, which no worker has ever served. Celery's workers read only the broker: "
                "start Chervil's with the same store=.",
                self.location,
            )


class _Results:
    """Reads the store, if there is one, and the result backend for the ids that it lacks."""

    def __init__(self, store: Store | None, broker: Broker) -> None:
        self._store = store
        self._broker = broker

    def get_all(self, ids: Sequence[str]) -> list[Reading | None]:
        return [reading for page in pages(ids) for reading in self.get(page)]

    def get(self, ids: Sequence[str], watch: bool = False) -> Sequence[Reading | None]:
        records = self._store.get(ids, watch) if self._store else [None] * len(ids)
        missing = [job_id for job_id, record in zip(ids, records, strict=True) if record is None]
        if not missing or not (backend := self._backend()):
            return records
        found = dict(zip(missing, backend.read(missing, watch), strict=True))
        return [
            record or self._read(backend, each, found[each])
            for each, record in zip(ids, records, strict=True)
        ]

    def listen(self, topic: Topic, *more: Topic) -> Listener:
        return (
            self._store.listen(topic, *more) if self._store else self._broker.backend_for("Waiting").listen()
        )

    def _backend(self) -> ResultBackend | None:
        if self._store is None:
            return self._broker.backend_for("Reading a task's state")
        return self._broker.readable_backend

    def _read(self, backend: ResultBackend, task_id: str, data: bytes | None) -> TaskMeta | None:
        if data is None:  # a result backend cannot tell a task that waits from one that never was
            return None if self._store else _meta(ResultMessage(task_id, states.PENDING))
        try:
            return _meta(backend.decode(task_id, data))
        except ValueError as error:  # one bad result must not end the other waits of this process
            return _meta(ResultMessage(task_id, states.FAILURE, error))


def _meta(result: ResultMessage) -> TaskMeta:
    status = Status(result.status, result.result, result.traceback)
    details = {**result.extra, "ended_at": result.date_done}
    return TaskMeta(result.task_id, _ENDED.get(result.status, State.ACTIVE), status, result.children, details)


def hand_back(client: Backend, broker: Broker, queue: str | None = None) -> tuple[int, list[JobRecord]]:
    """Returns how many waiting and delayed jobs became messages, and the jobs that cannot."""
    if workers := live_workers(client.store):
        raise InvalidOption(
            f"{workers[0].name} is serving the store, and could run a job as it moves. Stop it."
        )
    moved = 0
    left: list[JobRecord] = []
    for each in [queue] if queue else client.store.count():
        left += client.scan(Query(queue=each, state=State.BLOCKED))
        for state in reversed(_UNSTARTED):  # a delayed job may come due meanwhile
            for page in pages(list(client.scan(Query(queue=each, state=state)))):
                messages = {record.id: _as_message(client, broker, record) for record in page}
                left += [record for record in page if messages[record.id] is None]
                moved += _move(client, broker, {key: message for key, message in messages.items() if message})
    return moved, left


def _move(client: Backend, broker: Broker, messages: dict[str, OutgoingMessage]) -> int:
    sent = list(messages)
    try:
        broker.send(list(messages.values()))
    except BaseException as error:  # the jobs that did go must not also stay
        sent = stored_before(error, sent)
        raise
    finally:
        deleted = client.change(sent, Delete(_UNSTARTED))
    return len(deleted)


def _as_message(client: Backend, broker: Broker, record: JobRecord) -> OutgoingMessage | None:
    """None for a job that depends on its record: a workflow's step, a queue's job, or one with a key."""
    links = record.links or Links()
    try:
        own = JobOptions.decode(record.options)
        if record.name == ENDING or own.max_attempts or links != Links(tags=without_uses(links.tags)):
            return None
        if is_celerys(record):
            return client.as_message(record) if isinstance(client, StoreAndBrokerBackend) else None
        args, kwargs = client.codec.open(record.payload or b"", context_of(record))
        carried = ("priority", "time_limit", "soft_time_limit", "ignore_result", "headers", "shadow")
        options = {option: getattr(own, option) for option in (*carried, "root_id", "parent_id")}
        options |= {"queue": record.queue, "retries": record.retries}
        options |= {
            "eta": units.moment(record.due_at),
            "expires": units.moment(own.expires_at(record.created_at)),
        }
        given = {option: value for option, value in options.items() if value is not None}
        return plan_message(broker, record.name, given).build(client.codec, record.id, args, kwargs).message
    except (ValueError, TypeError):
        return None
