"""`Backend`: where an app sends its jobs and reads their results, be that a store, a broker or both."""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar
from urllib.parse import quote

from chervil.client import large_workflows
from chervil.client.batcher import LARGE_BYTES, Batcher, note_failure
from chervil.client.plan import BasePlan, PlanCache
from chervil.client.publish_signals import Outgoing, Published
from chervil.client.settings import DEFAULTS, Settings
from chervil.client.status import Reading, Status, StatusCodec, TaskMeta
from chervil.client.streams import Reporter
from chervil.client.sync_async import AWAITED
from chervil.client.waiter import Notifier, Records, Subject, Watch
from chervil.codec import Codec
from chervil.exceptions import ImproperlyConfigured, InvalidOption
from chervil.store.common import batches, pages
from chervil.store.credentials import Credentials
from chervil.store.protocol import Store, StoreOptions, Topic
from chervil.store.records import MAX_BATCH_JOBS, UNSTARTED, Change, JobRecord, NewJob, Query, State, Swap
from chervil.utils import units

if TYPE_CHECKING:
    import typing_extensions

    from chervil.broker.broker import Broker
    from chervil.broker.control import BrokerMailbox

    Job = typing_extensions.TypeVar("Job", bound=Outgoing, default=Any)
else:
    Job = TypeVar("Job", bound=Outgoing)

Part = TypeVar("Part")
Refusals = dict[int, str]  # by position, the jobs that were not added, each with the id of the one in its way

# A wait's own thread enforces its timeout. If the store hangs that thread, the caller stops this much later.
_BACKSTOP_SECONDS = 0.5
NOWHERE_TO_SEND = "This app has nowhere to send jobs. Pass store=, or set CHERVIL_STORE_URL."
_NEEDS_RECORDS = (
    "needs job records, and a broker keeps none. Pass store= to the app. For an app of Celery's own, "
    'set store_url and broker_transport = "chervil.contrib.celery:Transport".'
)
log = logging.getLogger("chervil")


class Backend(ABC, Generic[Job]):
    """The type of `app.client`. It is safe across threads and forks, and takes any number of jobs at once.

    `Job` is what its plans build: a record for a store, or a message for a broker.
    """

    keeps_records: ClassVar[bool]  # for a worker's set-up; without records, `store` raises `InvalidOption`
    unneeded_tasks: ClassVar[Container[str]] = ()  # of Celery's own, which a scheduler need not send
    knows_every_job: ClassVar[bool] = False  # whether an id with no record cannot be waiting elsewhere

    def __init__(self, conf: Settings) -> None:
        self.conf = conf
        self.codec = payload_codec(conf)
        self.statuses = status_codec(conf)
        self.plans = PlanCache(conf)
        self.published = Published()
        stream_bytes = units.whole_number("max_stream_bytes", conf.max_stream_bytes, 1, 2**40)
        self.reporter = Reporter(lambda: self.store, self.statuses, stream_bytes)
        self._adds: Batcher[NewJob, str] = Batcher(
            lambda jobs: self.store.add(jobs) or {}, _weight, lambda: self.store.turn()
        )
        self._reads: Batcher[str, JobRecord | None] = Batcher(
            lambda ids: dict(enumerate(self.store.get(ids)))
        )
        self._call_timeout = store_options(conf).timeout
        self._attached: dict[object, Any] = {}
        self._attaching = threading.RLock()
        _backends.add(self)

    @property
    @abstractmethod
    def location(self) -> str:
        """The URL to which jobs go, with no password."""

    @abstractmethod
    def now(self) -> float:
        """The Unix time by the clock that producers and workers share."""

    @abstractmethod
    def ping(self) -> None:
        """Raises `OperationalError` unless the place to which jobs go answers."""

    # Sending

    @abstractmethod
    def plan(self, name: str, options: Mapping[str, Any]) -> BasePlan[Job]:
        """Checks the options of a task's call, and refuses those that this backend cannot honour."""

    @abstractmethod
    def enqueue(self, job: Job, has_new_id: bool, connection: object) -> str | None:
        """Sends one job. If it is turned away, returns the id of the job in its way."""

    @abstractmethod
    async def aenqueue(self, job: Job, has_new_id: bool, connection: object) -> str | None: ...

    @abstractmethod
    def enqueue_many(self, jobs: Sequence[Job], connection: object = None) -> Refusals: ...

    @abstractmethod
    async def aenqueue_many(self, jobs: Sequence[Job], connection: object = None) -> Refusals: ...

    @abstractmethod
    def submit(self, workflow: Submission) -> Any:
        """Starts a workflow, and returns its result."""

    async def asubmit(self, workflow: AwaitedSubmission) -> Any:
        return await AWAITED.run(self.submit, workflow)

    # Results

    @abstractmethod
    def results(self, ids: Sequence[str]) -> list[Reading | None]:
        """What is known of each job, for `status` to read."""

    def status(self, reading: Reading) -> Status:
        if isinstance(reading, TaskMeta):
            return reading.status
        cause = self.records([reading.cause])[0] if reading.cause else None
        return self.statuses.read(reading, cause)

    def wait(self, watch: Watch) -> Records:
        self._notifier.submit_and_lead(watch, self._call_timeout)
        try:
            return watch.future.result(_backstop(watch))
        except TimeoutError as error:
            raise watch.timed_out() from error.__cause__
        finally:
            watch.future.cancel()

    async def await_(self, watch: Watch) -> Records:
        import asyncio

        self._notifier.submit(watch)
        try:
            async with asyncio.timeout(_backstop(watch)):
                return await asyncio.wrap_future(watch.future)
        except TimeoutError as error:
            raise watch.timed_out() from (error.__cause__ if isinstance(error.__cause__, Exception) else None)

    def alarm(self, topic: Topic, subject: Subject) -> AbstractContextManager[Future[None]]:
        """A future that is done when the store notifies of `subject`, for streams and pulls."""
        raise InvalidOption(f"This {_NEEDS_RECORDS}")

    def set_state(self, task_id: str, state: str, value: Any) -> None:
        """`update_state`, for an id other than that of the running job."""
        self.store_status(task_id, Status(state, value))

    @abstractmethod
    def store_status(self, task_id: str, status: Status) -> None:
        """Sets what an id shows, for `app.backend`. A store refuses to end a job in this way."""

    def given_state(self, task_id: str, record: Reading | None) -> Status | None:
        """What `store_status` gave an id whose job has not ended, unless the job has shown a state since."""
        return None

    @property
    def results_location(self) -> str:
        """The URL at which results are kept, with no password."""
        return self.location

    @property
    def joins_chords(self) -> bool:
        return True

    @abstractmethod
    def forget(self, job_id: str) -> None:
        """Removes the result of a job that has ended."""

    @abstractmethod
    def save_group(self, group_id: str, tree: Sequence[Any] | None) -> None:
        """Keeps a group's `as_tuple()` for `result_expires`. None deletes it."""

    @abstractmethod
    def restore_group(self, group_id: str) -> Sequence[Any] | None: ...

    # Control

    @abstractmethod
    def revoke(self, ids: list[str], terminate: bool, announcing: AbstractContextManager[None]) -> Revoked:
        """Cancels the jobs that have records, inside `announcing`."""

    @abstractmethod
    def count_unstarted(self, queue: str, states: Sequence[State] = UNSTARTED) -> int:
        """`states` are those of the records that count. A broker counts the messages in the queue."""

    def is_in_transaction(self) -> bool:
        """Whether what this thread sends joins a transaction of Django's."""
        return False

    def live_records(self) -> Iterable[JobRecord]:
        """The records of the jobs that have not ended. A broker has none."""
        return ()

    def count_consumers(self, queue: str) -> int | None:
        """The live workers that serve a queue, if that is known."""
        return None

    @abstractmethod
    def purge(self, queues: Iterable[str], as_of: float | None = None) -> int:
        """Deletes and counts the unstarted jobs. Records added after `as_of`, by default now, are left."""

    @abstractmethod
    def mailboxes(self, in_store: Callable[[Store, bool], Part]) -> list[Part | BrokerMailbox]:
        """Where workers hear commands. `in_store` takes a store, and whether a broker broadcasts them too."""

    # Schedules

    @abstractmethod
    def schedule_store(self) -> Store:
        """Where schedulers keep their state."""

    def last_receipt(self, space: str, key: str) -> bytes | None:
        """What `with_receipt` last wrote under this key. A broker keeps no receipts."""
        return None

    def with_receipt(self, receipt: Swap) -> AbstractContextManager[None]:
        """Commits `receipt` together with the first jobs that the block sends."""
        return nullcontext()

    # Job records

    def require_records(self, what: str) -> None:
        """Refuses a part of the app that cannot work without job records."""
        raise ImproperlyConfigured(f"{what} {_NEEDS_RECORDS}")

    def arguments(self, ids: Sequence[str]) -> dict[str, tuple[Any, Any]]:
        """The `args` and `kwargs` of those jobs whose records can be read."""
        return {}

    @cached_property
    def store(self) -> Store:
        raise InvalidOption(f"This {_NEEDS_RECORDS}")

    def add(self, jobs: Sequence[NewJob], connection: object = None) -> Refusals:
        if len(jobs) == 1:
            return self.add_batch(jobs, connection)
        refused: Refusals = {}
        start = 0
        for batch in batches(jobs, _size):
            try:
                refused |= _shifted(self.add_batch(batch, connection), start)
            except BaseException as error:
                note_failure(error, range(start), range(start, start + len(batch)), refused)
                raise
            start += len(batch)
        return refused

    def add_batch(self, jobs: Sequence[NewJob], connection: object) -> Refusals:
        """Adds jobs that fit one call, which concurrent callers share unless it joins a transaction."""
        store = self.store
        is_in_transaction = getattr(store, "is_in_transaction", None)  # only Django's store has it
        if connection is not None or (is_in_transaction and is_in_transaction()):
            return self.published.note(jobs, store.add(jobs, (), connection))
        return self.published.note(jobs, self._adds.call(jobs))

    async def aadd(self, jobs: Sequence[NewJob], connection: object = None) -> Refusals:
        store = self.store
        if connection is None:
            if len(jobs) >= MAX_BATCH_JOBS or sum(map(_weight, jobs)) > LARGE_BYTES:
                return await AWAITED.run(self.add, jobs)
            return self.published.note(jobs, await self._adds.acall(jobs)) if jobs else {}
        refused: Refusals = {}
        start = 0
        for batch in batches(jobs, _size):
            try:
                own = await store.add_within(batch, connection)
            except BaseException as error:
                note_failure(error, range(start), range(start, start + len(batch)), refused)
                raise
            refused |= _shifted(self.published.note(batch, own), start)
            start += len(batch)
        return refused

    def add_whole(self, jobs: Sequence[NewJob]) -> Refusals:
        """Adds one workflow, of any size, so that all of it runs or none does."""
        return self.published.note(jobs, large_workflows.add_whole(self.store, jobs) or {})

    def add_whole_if(self, jobs: Sequence[NewJob], check: Swap) -> Refusals | None:
        """As `add_whole`, together with a checked swap. If that fails, it adds nothing and returns None."""
        refused = large_workflows.add_whole(self.store, jobs, [check])
        return None if refused is None else self.published.note(jobs, refused)

    def records(self, ids: Sequence[str]) -> list[JobRecord | None]:
        return [record for page in pages(ids) for record in self._reads.call(page).values()]

    def scan(self, query: Query) -> Iterator[JobRecord]:
        return chain.from_iterable(self.scan_pages(query))

    def scan_pages(self, query: Query, limit: int = MAX_BATCH_JOBS) -> Iterator[list[JobRecord]]:
        page = self.store.find(query, limit)
        yield page.jobs
        while page.cursor is not None:
            page = self.store.find(query, limit, page.cursor)
            yield page.jobs

    def change(self, ids: Sequence[str], change: Change) -> list[str]:
        return [job_id for page in pages(ids) for job_id in self.store.change(page, change)]

    # Threads and connections

    def attached(self, key: object, make: Callable[[], Part]) -> Part:
        """Something with threads of its own, made once in each process, and closed with the backend."""
        with self._attaching:
            if key not in self._attached:
                self._attached[key] = make()
            part: Part = self._attached[key]
            return part

    def close(self) -> None:
        vars(self).pop("_notifier", None)
        while self._attached:
            self._attached.popitem()[1].close()
        self.disconnect()

    @abstractmethod
    def disconnect(self) -> None:
        """Closes idle connections. A later call opens new ones."""

    @abstractmethod
    def _new_notifier(self) -> Notifier: ...

    @cached_property
    def _notifier(self) -> Notifier:
        return self.attached(Notifier, self._new_notifier)


class Submission(Protocol):
    """A workflow on its way. A backend calls the method for the form that it takes."""

    def store(self) -> Any: ...

    def publish(self, broker: Broker) -> Any: ...


class AwaitedSubmission(Submission, Protocol):
    connection: object  # the caller's open transaction, if any

    async def store_in_transaction(self) -> Any: ...


class Revoked(NamedTuple):
    cancelled: list[str]  # in the store, with the steps that replace them
    elsewhere: list[str]  # these may be messages, which only workers can hold back


def _size(job: NewJob) -> int:
    return len(job.payload) + len(job.options)


def _weight(job: NewJob) -> int:
    """A missing parent refuses a whole batch, so a job with parents counts as too large to share one."""
    return LARGE_BYTES + 1 if job.links and job.links.parents else len(job.payload) + len(job.options)


def _shifted(refused: Refusals, start: int) -> Refusals:
    return {start + index: holder for index, holder in refused.items()}


def _backstop(watch: Watch) -> float | None:
    return None if watch.timeout is None else max(watch.deadline - time.monotonic(), 0) + _BACKSTOP_SECONDS


def _forget_threads() -> None:
    """Threads do not survive a fork."""
    for backend in _backends:
        vars(backend).pop("_notifier", None)
        backend.published.reset()
        backend.plans = PlanCache(backend.conf)  # they may name the process
        vars(backend).update(_attached={}, _attaching=threading.RLock())


_backends: weakref.WeakSet[Backend[Any]] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_threads)


def store_url(conf: Settings, home: Path) -> str | None:
    """`home` is the folder of the app's module, so that producers and workers agree from any folder.

    None for an app that has only a broker.
    """
    broker = conf.broker_url
    if broker is not None and str(broker).startswith(("sqlite", "postgres")):
        scheme = str(broker).partition(":")[0]
        raise ImproperlyConfigured(f"A {scheme}:// URL names a store, not a broker. Pass it as store=.")
    if conf.store_url is not None:
        return str(conf.store_url)
    if broker is not None:
        for name in ("store_credential_provider", "store_listen_url"):
            if conf[name]:
                raise ImproperlyConfigured(
                    f"{name} is for a store, and the app has only a broker. Remove it."
                )
        return None
    if not conf.store_default_sqlite:
        raise ImproperlyConfigured(NOWHERE_TO_SEND)
    return _default_store(home / "chervil.db")


@cache  # so that an app that reconnects warns once
def _default_store(path: Path) -> str:
    log.warning("No store is named, so jobs are kept in %s", path)
    return f"sqlite:///{quote(str(path))}"


def store_options(conf: Settings) -> StoreOptions:
    return StoreOptions(
        timeout=units.seconds("store_timeout", conf.store_timeout),
        pool_size=units.whole_number("store_pool_size", conf.store_pool_size, 1),
        backoff=units.seconds("store_reconnect_backoff", conf.store_reconnect_backoff),
        backoff_max=units.seconds("store_reconnect_backoff_max", conf.store_reconnect_backoff_max),
        create=bool(conf.store_create),
        accept_risks=bool(conf.store_accept_risks),
        credentials=Credentials.of("store_credential_provider", conf.store_credential_provider),
        listen_url=str(conf.store_listen_url or "").strip() or None,
    )


def payload_codec(conf: Settings) -> Codec:
    return _codec(conf, conf.accept_content, conf.max_payload_bytes)


def status_codec(conf: Settings) -> StatusCodec:
    values = _codec(conf, conf.result_accept_content or conf.accept_content, conf.max_payload_bytes)
    # Errors are always JSON, and must be storable however tight the settings for values are.
    errors = _codec(conf, ("json",), max(conf.max_payload_bytes, DEFAULTS["max_payload_bytes"]))
    return StatusCodec(values, errors, conf.result_serializer, conf.result_compression)


def _codec(conf: Settings, accept: Any, max_bytes: int) -> Codec:
    return Codec(
        accept=accept,
        max_bytes=max_bytes,
        signing_keys=conf.signing_keys,
        verify=conf.verify_signatures,
        encryption_keys=conf.encryption_keys,
    )
