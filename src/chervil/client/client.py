"""An app's connection to its store: adds jobs, reads records and waits for endings."""

from __future__ import annotations

import logging
import os
import shlex
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from chervil.client import staging
from chervil.client.failures import note_failure
from chervil.client.notifier import Notifier
from chervil.client.publish_signals import Published
from chervil.client.reports import Reporter
from chervil.client.status import Status, StatusCodec
from chervil.client.sync_async import AWAITED
from chervil.client.waiter import Foresight, Records, Waiter, Watch
from chervil.client.worker_registry import live_workers
from chervil.codec import Codec
from chervil.store.calls import batches, pages
from chervil.store.protocol import Store, StoreOptions, Topic
from chervil.store.records import ENDED, MAX_BATCH_JOBS, Change, Delete, JobRecord, NewJob, Query

if TYPE_CHECKING:
    from chervil.broker.broker import Broker
    from chervil.broker.protocol import ResultMessage
    from chervil.client.batcher import Batcher, Refusals

log = logging.getLogger("chervil")

Part = TypeVar("Part")

# A wait's own thread enforces its timeout. If the store hangs that thread, the caller stops this much later.
_BACKSTOP_SECONDS = 0.5


class Client:
    """Safe across threads and forks. Takes any number of jobs, and splits them into the store's batches."""

    call_timeout = StoreOptions().timeout
    broker: Broker | None = None
    foresight: Foresight | None = None  # once something has waited
    sends_messages = False  # to the broker; `store` then refuses all that needs a record

    def __init__(
        self,
        store: Store,
        codec: Codec,
        statuses: StatusCodec,
        app_module: Callable[[], str],
        max_stream_bytes: int,
    ) -> None:
        self.store = store
        self._watched = store  # where waits look for endings
        self.codec = codec
        self.statuses = statuses
        self.reporter = Reporter(store, statuses, max_stream_bytes)
        self.published = Published()
        self._app_module = app_module
        self._attached: dict[object, Any] = {}
        self._attaching = threading.RLock()
        self._unserved_queues: set[str] = set()
        _clients.add(self)

    def add(self, jobs: Sequence[NewJob], connection: object = None) -> Refusals:
        """Returns the jobs that were not added, by position, each with the id of the job in its way."""
        if len(jobs) == 1:
            return self.published.note(jobs, self.store.add(jobs, (), connection))
        refused: Refusals = {}
        start = 0
        for batch in batches(jobs, _size):
            try:
                refused |= _shifted(self.published.note(batch, self.store.add(batch, (), connection)), start)
            except BaseException as error:
                note_failure(error, range(start), range(start, start + len(batch)), refused)
                raise
            start += len(batch)
        return refused

    async def aadd(self, jobs: Sequence[NewJob], connection: object = None) -> Refusals:
        if connection is None:
            # A missing parent refuses a whole batch, so such jobs travel alone, as do batches that are full.
            if len(jobs) >= MAX_BATCH_JOBS or any(job.links and job.links.parents for job in jobs):
                return await AWAITED.run(self.add, jobs)
            return await self._batcher.write(jobs)
        refused: Refusals = {}
        start = 0
        for batch in batches(jobs, _size):
            try:
                own = await self.store.add_within(batch, connection)
            except BaseException as error:
                note_failure(error, range(start), range(start, start + len(batch)), refused)
                raise
            refused |= _shifted(self.published.note(batch, own), start)
            start += len(batch)
        return refused

    def add_whole(self, jobs: Sequence[NewJob]) -> Refusals:
        """Adds one workflow, of any size, so that all of it runs or none does."""
        return self.published.note(jobs, staging.add_whole(self.store, jobs))

    def records(self, ids: Sequence[str]) -> list[JobRecord | None]:
        return [record for page in pages(ids) for record in self.store.get(page)]

    def results(self, ids: Sequence[str]) -> list[JobRecord | None]:
        """As `records`, for reading states, which a broker's result backend may have instead."""
        return self.records(ids)

    def kept_by_backend(self, job_id: str) -> ResultMessage | None:
        return None

    def forget(self, job_id: str) -> None:
        self.change([job_id], Delete(tuple(ENDED)))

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

    def status(self, record: JobRecord) -> Status:
        cause = self.store.get([record.cause])[0] if record.cause else None
        return self.statuses.read(record, cause)

    def wait(self, watch: Watch) -> Records:
        self._waiter.submit_and_lead(watch, self.call_timeout)
        try:
            return watch.future.result(_backstop(watch))
        except TimeoutError as error:
            raise watch.timed_out() from error.__cause__
        finally:
            watch.future.cancel()

    async def await_(self, watch: Watch) -> Records:
        import asyncio

        self._waiter.submit(watch)
        try:
            async with asyncio.timeout(_backstop(watch)):
                return await asyncio.wrap_future(watch.future)
        except TimeoutError as error:
            raise watch.timed_out() from (error.__cause__ if isinstance(error.__cause__, Exception) else None)

    def alarms(self, topic: Topic) -> Notifier:
        return self.attached(topic, lambda: Notifier(self.store, topic))

    def attached(self, key: object, make: Callable[[], Part]) -> Part:
        """Something with threads of its own, made once in each process, and closed with the client."""
        with self._attaching:
            if key not in self._attached:
                self._attached[key] = make()
            part: Part = self._attached[key]
            return part

    def close(self) -> None:
        while self._attached:
            self._attached.popitem()[1].close()
        if waiter := vars(self).pop("_waiter", None):
            waiter.close()
        self.store.close()

    @cached_property
    def _waiter(self) -> Waiter:
        waiter = Waiter(self._watched, self._say_if_unserved)
        if self._watched is self.store:
            self.foresight = waiter.foresight
        return waiter

    @cached_property
    def _batcher(self) -> Batcher[NewJob]:
        from chervil.client.batcher import Batcher  # asyncio is slow to import

        return Batcher(self.add)

    def _say_if_unserved(self, record: JobRecord) -> None:
        queue = record.queue
        if queue in self._unserved_queues or any(queue in each.queues for each in live_workers(self.store)):
            return
        self._unserved_queues.add(queue)
        log.warning(
            "Still waiting: no live worker serves the queue %r in %s. Start one with: %s",
            queue,
            self.store.location,
            shlex.join(["chervil", "-A", self._app_module(), "worker", "-Q", queue]),
        )


def _size(job: NewJob) -> int:
    return len(job.payload) + len(job.options)


def _shifted(refused: Refusals | None, start: int) -> Refusals:
    return {start + index: holder for index, holder in (refused or {}).items()}


def _backstop(watch: Watch) -> float | None:
    return None if watch.timeout is None else max(watch.deadline - time.monotonic(), 0) + _BACKSTOP_SECONDS


def _forget_threads() -> None:
    """Threads do not survive a fork."""
    for client in _clients:
        vars(client).pop("_waiter", None)
        vars(client).pop("_batcher", None)
        client.published.reset()
        vars(client).update(_attached={}, _attaching=threading.RLock())


_clients: weakref.WeakSet[Client] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_threads)
