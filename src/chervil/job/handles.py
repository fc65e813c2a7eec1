"""What can be asked of a job and done to it, blocking or awaited."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct
from msgspec.structs import replace

from chervil.client import actions, streams
from chervil.client.flavours import Awaited, Blocking, Flavoured, operation
from chervil.client.plan import store_priority
from chervil.client.reports import whole_log
from chervil.client.streams import Event
from chervil.client.waiter import Watch
from chervil.common import units
from chervil.exceptions import InvalidOption
from chervil.job.snapshot import Snapshot, Stored, as_sent
from chervil.store.changes import Amend, Change, Reschedule
from chervil.store.records import (
    ENDED,
    FOREVER,
    Entry,
    JobRecord,
    NewJob,
)

if TYPE_CHECKING:
    from chervil.app import Chervil


class PastAttempt(Struct, frozen=True):
    """An attempt that did not end its job."""

    ended_at: datetime | None
    was_lost: bool  # its process or worker died; otherwise it asked for a retry
    error: BaseException | None = None
    traceback: str | None = None


class BaseJob(Snapshot, Flavoured):
    """A snapshot of one job. `refresh` reads it again, as does each method that changes it."""

    # Reading

    @operation
    def refresh(self) -> bool:
        """False if the record is gone; the snapshot then stays as it was."""
        return self._refresh()

    @operation
    async def finished(self, timeout: units.Duration | None = None) -> Any:
        """Waits for the job to end, then returns its result or raises its error."""
        client = self.app.client
        seconds = None if timeout is None else units.seconds("timeout", timeout)
        records = await self._calls.watch(client, Watch([self.id], seconds, exist=True, until_failure=False))
        if (record := records[self.id]) is None:
            raise streams.record_gone(self.id)
        if record.cause:
            await self._calls.run(self._take, record)
        else:
            self._take(record)
        status = self._status
        status.throw_if_failed()
        return status.value

    @operation
    async def stream(
        self, after: int = 0, timeout: units.Duration | None = None
    ) -> AsyncGenerator[Event, None]:
        """Its chunks, from the first or `after` an id, then its error. `timeout` is the longest silence."""
        async with aclosing(streams.chunks(self.app.client, self._calls, self.id, after, timeout)) as chunks:
            async for chunk in chunks:
                yield chunk

    @operation
    async def events(
        self, after: int = 0, timeout: units.Duration | None = None
    ) -> AsyncGenerator[Event, None]:
        """Its progress, logs, chunks, retries and losses, and last its ending, with the result or error."""
        events = streams.job_events(self.app.client, self._calls, self.id, after, timeout)
        async with aclosing(events):
            async for event in events:
                yield replace(event, data=event.data.value) if event.kind in ENDED else event

    @operation
    def logs(self) -> list[Event]:
        return [streams.read_event(self.app.client, entry, self.id) for entry in self._entries("log")]

    @operation
    def history(self) -> list[PastAttempt]:
        """Its retries and lost attempts, oldest first. The store keeps the first hundred."""
        return [self._attempt(entry) for entry in self._entries("retry", "lost")]

    @operation
    def children(self) -> list[Self]:
        """The jobs that it waits for, in order: its children in a flow, and its `depends_on`."""
        ids = [edge.parent for edge in self._stored.links.parents] if self._stored.links else []
        records = self.app.client.records(ids)
        for job_id, record in zip(ids, records, strict=True):
            if record is None:
                raise streams.record_gone(job_id)
        kind: Any = AsyncJob if isinstance(self, Awaited) else Job  # the children of a held job are not held
        return [kind(self.app, record) for record in records if record]

    # Changing. Each returns whether the job was in a state that allowed it.

    @operation
    def retry(self) -> bool:
        """Runs a failed or cancelled job again, with all of its attempts, then the jobs that it held up.

        While another job holds its `unique_key`, it stays as it is.
        """
        is_revived = self.id in actions.revive(self.app, self.app.client.records([self.id]))
        self._refresh()
        return is_revived

    @operation
    def cancel(self, terminate: bool = False) -> bool:
        """A running job goes on, but is not retried; with `terminate` it is stopped."""
        is_cancelled = bool(actions.cancel(self.app.client, [self.id], terminate))
        self._refresh()
        return is_cancelled

    @operation
    def delete(self) -> bool:
        return bool(actions.delete(self.app.client, self.id))

    @operation
    def promote(self) -> bool:
        """Makes a delayed job due now."""
        is_promoted = bool(actions.promote(self.app.client, [self.id]))
        self._refresh()
        return is_promoted

    @operation
    def change_delay(self, delay: units.Duration) -> bool:
        return self._change(Reschedule(min(max(units.seconds("delay", delay), 0.0), FOREVER)))

    @operation
    def change_priority(self, priority: int) -> bool:
        return self._change(Amend(priority=store_priority(self.app.conf, priority)))

    @operation
    def change_data(self, data: Any) -> bool:
        """Takes what `data` gives. A running job sees the change on its next attempt."""
        self._refresh()  # a retry may have changed the options, to which the payload is bound
        conf, call = self.app.conf, ((data,), {}) if self.max_attempts else _task_call(data)
        payload = self.app.client.codec.seal(call, self._context, conf.task_serializer, conf.task_compression)
        return self._change(Amend(payload=payload))

    def _change(self, change: Change) -> bool:
        changed = self.app.client.change([self.id], change)
        self._refresh()
        return bool(changed)

    def _entries(self, *kinds: str) -> list[Entry]:
        return [entry for entry in whole_log(self.app.client.store, "job", self.id) if entry.kind in kinds]

    def _attempt(self, entry: Entry) -> PastAttempt:
        ended_at, was_lost = units.moment(entry.at), entry.kind == "lost"
        if not entry.data:
            return PastAttempt(ended_at, was_lost)
        status = self.app.client.statuses.open_error(self.id, entry.data)
        return PastAttempt(ended_at, was_lost, status.value, status.traceback)


class Job(BaseJob, Blocking):
    """A job whose methods block."""


class AsyncJob(BaseJob, Awaited):
    """A job whose methods are awaited."""

    def __init__(self, app: Chervil, stored: Stored) -> None:
        super().__init__(app, stored)
        self._made_at = time.time()
        if isinstance(stored, JobRecord):
            self._take(stored)

    @property
    def record(self) -> JobRecord:
        """Until it is refreshed, a job that was just added is as it was sent: a field cannot be awaited."""
        if isinstance(self._stored, NewJob):
            if self.is_duplicate:  # of a holder whose record had gone
                raise streams.record_gone(self.id)
            self._stored = as_sent(self._stored, self._made_at)
        return super().record

    def _take(self, record: JobRecord) -> None:
        """Called off the event loop, so this is the time to read what `error` will need."""
        super()._take(record)
        _ = self._cause


def _task_call(data: Any) -> tuple[Any, Any]:
    match data:
        case {"args": list() | tuple() as args, "kwargs": Mapping() as kwargs}:
            return args, dict(kwargs)
    raise InvalidOption(f"A task's job takes {{'args': [...], 'kwargs': {{...}}}} as data, not {data!r:.80}.")
