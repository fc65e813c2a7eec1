"""A job's progress, log and chunks: writing them, and following a job's or a queue's log from any id."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from chervil.client.batcher import Batcher, send_each_id_once
from chervil.client.history import is_durable
from chervil.client.options import shared_options
from chervil.client.status import StatusCodec
from chervil.client.sync_async import AWAITED, Calls
from chervil.client.waiter import POLL_SECONDS, Subject
from chervil.exceptions import LeaseLost, PayloadTooLarge, ResultExpired, StoreUnavailable, TimeoutError
from chervil.store.common import new_token
from chervil.store.protocol import Store
from chervil.store.records import (
    DEAD,
    ENDED,
    MAX_BATCH_JOBS,
    Append,
    ClaimedJob,
    Entry,
    JobRecord,
    Limits,
    Report,
    Scope,
    Swap,
    attempt_number,
)
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.client.backend import Backend

Kind = Literal["progress", "log", "chunk"]
PROGRESS_STATE = "PROGRESS"

_ENTRY_OVERHEAD = 64  # so that empty chunks count too
_REMEMBERED_JOBS = 4_096
log = logging.getLogger("chervil")
_LOCKS, _READERS = "queue-locks", "event-readers"
_LOCK_SECONDS = 10.0  # in case its holder dies
_LOCK_POLL_SECONDS = 0.005


def lease_lost(job_id: str) -> LeaseLost:
    return LeaseLost(
        f"Job {job_id} is no longer held: it ended, timed out, lost its lease, or was removed. "
        "Stop working on it."
    )


def whole_log(store: Store, of: Literal["job", "queue"], name: str, after: int = 0) -> Iterator[Entry]:
    while entries := store.read_log(of, name, after, MAX_BATCH_JOBS):
        yield from entries
        after = entries[-1].id


class _Tally:
    """How much a job's log holds: the entries up to `read_to`, and what we have written since."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.read_to: int | None = None
        self.read_bytes = self.written_bytes = 0

    def needs_reading(self, job: ClaimedJob, is_only_writer: bool) -> bool:
        return not is_only_writer or (job.has_log and self.read_to is None)


class Reporter:
    def __init__(self, store: Callable[[], Store], statuses: StatusCodec, max_bytes: int) -> None:
        self.beat_listeners: list[Callable[[ClaimedJob], None]] = []
        self._store = store  # asked for on use, since a broker has none
        self._statuses = statuses
        self._max_bytes = max_bytes
        self._tally = lru_cache(_REMEMBERED_JOBS)(lambda job_id, token: _Tally())
        self._batcher = Batcher(self._send, _report_size, lambda: store().turn())

    def beat(self, job: ClaimedJob) -> None:
        """Tells whoever enforces the job's `stall_timeout`, who is never further away than its worker."""
        if shared_options(job.options).stall_timeout:
            for listener in tuple(self.beat_listeners):
                listener(job)

    def write(self, job: ClaimedJob, kind: Kind, value: Any, is_only_writer: bool = True) -> None:
        """Returns once the entry is committed. Concurrent reports are batched."""
        if self._batcher.call([self._admit(job, self._seal(job, kind, value), is_only_writer)]):
            raise lease_lost(job.id)

    async def awrite(self, job: ClaimedJob, kind: Kind, value: Any, is_only_writer: bool = True) -> None:
        report = self._seal(job, kind, value)
        if self._tally(job.id, job.token).needs_reading(job, is_only_writer):
            await AWAITED.run(self._admit, job, report, is_only_writer)
        else:
            self._admit(job, report, is_only_writer)
        if await self._batcher.acall([report]):
            raise lease_lost(job.id)

    def report(self, job: ClaimedJob, meta: bytes | None, entries: Sequence[Entry] = ()) -> None:
        """Stores values that are sealed already, whatever the log's size. A lost lease is no error."""
        self._batcher.call([Report(job.id, job.token, meta, entries)])

    async def append(self, calls: Calls, job: ClaimedJob, entry: Entry) -> None:
        """Stores the sealed entry of a step or a wait, which does not count against `max_stream_bytes`."""
        self.beat(job)
        reports = [Report(job.id, job.token, None, [entry])]
        if await self._batcher.acall(reports) if calls is AWAITED else self._batcher.call(reports):
            raise lease_lost(job.id)

    def pass_on(self, job: ClaimedJob, job_id: str, kind: Kind, value: Any) -> None:
        """Copies what a step of a replacement has written to the log of the job that it replaces."""
        data = self._statuses.seal_entry(job_id, kind, value)
        self._store().append([job_id], Append(kind, data, attempt_number(job)))

    def _send(self, reports: Sequence[Report]) -> dict[int, str]:
        return send_each_id_once(reports, [each.id for each in reports], self._store().report_many)

    def _seal(self, job: ClaimedJob, kind: Kind, value: Any) -> Report:
        self.beat(job)
        data = self._statuses.seal_entry(job.id, kind, value)
        meta = self._statuses.seal_meta(job.id, PROGRESS_STATE, value) if kind == "progress" else None
        return Report(job.id, job.token, meta, [Entry(kind, data, job.id, attempt_number(job))])

    def _admit(self, job: ClaimedJob, report: Report, is_only_writer: bool) -> Report:
        """Counts the report's entry against `max_stream_bytes`."""
        tally, [entry] = self._tally(job.id, job.token), report.entries
        with tally.lock:
            if tally.needs_reading(job, is_only_writer):
                read_to, read_bytes = tally.read_to or 0, tally.read_bytes
                for stored in whole_log(self._store(), "job", job.id, read_to):
                    read_to, read_bytes = stored.id, read_bytes + (0 if is_durable(stored) else _size(stored))
                tally.read_to, tally.read_bytes, tally.written_bytes = read_to, read_bytes, 0
            if tally.read_bytes + tally.written_bytes + _size(entry) <= self._max_bytes:
                tally.written_bytes += _size(entry)
            elif entry.kind == "progress":  # it can still be shown, without its history
                report.entries = ()
            else:
                raise PayloadTooLarge(
                    f"The chunks and logs of job {job.id} would pass {self._max_bytes:,} bytes. "
                    "Write less, or raise max_stream_bytes."
                )
        return report


def _size(entry: Entry) -> int:
    return len(entry.data) + _ENTRY_OVERHEAD


def _report_size(report: Report) -> int:
    return len(report.meta or b"") + sum(map(_size, report.entries))


class Event(Struct, frozen=True):
    """Something that happened to a job, from `Queue.events` or `Job.events`.

    `kind` is the job's new state, or "progress", "log", "chunk", "retry", "lost" or "children". It also has
    `job_id`, `attempt`, the time `at`, and `data`. Pass its `id` as `after` to resume from here.
    """

    id: int  # pass it as `after` to go on from here
    kind: str
    job_id: str
    attempt: int
    at: datetime | None
    data: Any = None


def deadline_in(timeout: units.Duration | None) -> float:
    return math.inf if timeout is None else time.monotonic() + units.seconds("timeout", timeout)


def record_gone(job_id: str) -> ResultExpired:
    return ResultExpired(
        f"The record of job {job_id} is gone: it expired, was removed, or was not to be kept. "
        "Read it sooner, or raise keep_completed_age or result_expires."
    )


def read_event(client: Backend, entry: Entry, job_id: str) -> Event:
    data = None
    if entry.data and entry.kind == "retry":
        data = client.statuses.open_error(job_id, entry.data).value
    elif entry.data:
        data = client.statuses.open_entry(job_id, entry.kind, entry.data)
    return Event(entry.id, entry.kind, job_id, entry.attempt, units.moment(entry.at), data)


async def job_events(
    client: Backend,
    calls: Calls,
    job_id: str,
    after: int,
    timeout: units.Duration | None,
    exists: bool = True,
) -> AsyncGenerator[Event, None]:
    """The last event is the job's ending, with its `Status`. It repeats the id of the event before it."""
    after = units.whole_number("after", after, 0, 2**62)

    def read() -> list[Event]:
        nonlocal exists, after
        # The record first: if it has ended, its log is complete.
        [record] = client.store.get([job_id], watch=True)
        if record is None:
            if exists:
                raise record_gone(job_id)
            return []
        exists = True
        while entries := client.store.read_log("job", job_id, after, MAX_BATCH_JOBS):
            if events := [read_event(client, entry, job_id) for entry in entries if not is_durable(entry)]:
                return events
            after = entries[-1].id
        return [_ending(client, record, after)] if record.state in ENDED else []

    while events := await _next(client, calls, ("job", job_id), read, timeout):
        for event in events:
            after = event.id
            yield event
            if event.kind in ENDED:
                return
    raise TimeoutError(f"Job {job_id} has been silent for the whole timeout. Read again, with after={after}.")


async def chunks(
    client: Backend,
    calls: Calls,
    job_id: str,
    after: int,
    timeout: units.Duration | None,
    exists: bool = True,
) -> AsyncGenerator[Event, None]:
    async with aclosing(job_events(client, calls, job_id, after, timeout, exists)) as events:
        async for event in events:
            if event.kind == "chunk":
                yield event
            elif event.kind in DEAD:
                event.data.throw_if_failed()


async def queue_events(
    client: Backend, calls: Calls, queue: str, after: int, timeout: units.Duration | None, linger: float
) -> AsyncGenerator[Event, None]:
    after, renew_at = units.whole_number("after", after, 0, 2**62), 0.0

    def read() -> list[Event]:
        nonlocal renew_at
        if time.monotonic() >= renew_at:
            want_events(client.store, queue, 1.25 * linger + POLL_SECONDS)
            renew_at = time.monotonic() + linger / 4
        entries = client.store.read_log("queue", queue, after, MAX_BATCH_JOBS)
        return [read_event(client, entry, entry.job_id) for entry in entries]

    while events := await _next(client, calls, ("queue", queue), read, timeout):
        after = events[-1].id
        for event in events:
            yield event


async def _next(
    client: Backend,
    calls: Calls,
    subject: Subject,
    read: Callable[[], list[Event]],
    timeout: units.Duration | None,
) -> list[Event]:
    """Nothing, if the time runs out. A reader outlasts an outage, since the log does."""
    deadline = deadline_in(timeout)
    while True:
        with client.alarm("jobs", subject) as alarm:
            try:
                if events := await calls.run(read):
                    return events
            except StoreUnavailable as error:
                if time.monotonic() >= deadline:
                    raise
                log.warning("Still waiting for events. %s", error)
            if (left := deadline - time.monotonic()) <= 0:
                return []
            await calls.sleep(alarm, min(left, POLL_SECONDS))


def _ending(client: Backend, record: JobRecord, after: int) -> Event:
    attempt, at = attempt_number(record), units.moment(record.ended_at)
    return Event(after, record.state.value, record.id, attempt, at, client.status(record))


def queue_limits(store: Store, queue: str) -> Limits:
    return store.limits("queue", queue).get(Scope("queue", queue), Limits())


def amend_queue(store: Store, queue: str, **changes: Any) -> None:
    with _locked(store, queue):
        _amend(store, queue, **changes)


def want_events(store: Store, queue: str, seconds: float) -> None:
    """Has the queue keep its log of events for at least this much longer."""
    with _locked(store, queue):
        store.add([], [Swap(_READERS, queue, b"wanted", ttl=seconds)])
        _amend(store, queue, events=True)


def stop_unwanted_events(store: Store) -> None:
    for scope, limits in store.limits("queue").items():
        if limits.events and not store.entries(_READERS, [scope.name]):
            with _locked(store, scope.name):
                _amend(store, scope.name, events=bool(store.entries(_READERS, [scope.name])))


def _amend(store: Store, queue: str, **changes: Any) -> None:
    old = queue_limits(store, queue)
    if (new := replace(old, **changes)) != old:
        store.set_limits(Scope("queue", queue), None if new == Limits() else new)


@contextmanager
def _locked(store: Store, queue: str) -> Iterator[None]:
    """A store replaces limits whole, so without this a change of rate could undo a pause."""
    mine = str(new_token()).encode()
    while store.add([], [Swap(_LOCKS, queue, mine, checked=True, ttl=_LOCK_SECONDS)]) is None:
        time.sleep(_LOCK_POLL_SECONDS)
    try:
        yield
    finally:
        store.add([], [Swap(_LOCKS, queue, None, checked=True, expected=mine)])
