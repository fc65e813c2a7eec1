"""`Job`: a job as users see it, whether a task's or a queue's, and what can be done to it."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from msgspec import UNSET, Struct
from msgspec.structs import replace

from chervil import states
from chervil.app import signalling
from chervil.app.stored_calls import new_payload, new_payloads
from chervil.app.waiting import timeout_seconds
from chervil.client import actions, streams
from chervil.client.history import awaited_by, due_time
from chervil.client.options import JobOptions, context_of, name_of, shared_options
from chervil.client.plan import store_priority
from chervil.client.status import Status
from chervil.client.streams import PROGRESS_STATE, Event, whole_log
from chervil.client.sync_async import AWAITED, Awaited, Blocking, SyncOrAsync, operation
from chervil.client.waiter import Watch
from chervil.exceptions import DecodeError, InvalidOption
from chervil.store.records import (
    ENDED,
    Amend,
    Change,
    ClaimedJob,
    Entry,
    JobRecord,
    Links,
    NewJob,
    Reschedule,
    State,
    UniqueMode,
    uses_in,
    without_uses,
)
from chervil.utils import units
from chervil.utils.redaction import quoted

if TYPE_CHECKING:
    from chervil.app import Chervil

Stored = JobRecord | NewJob | ClaimedJob


class PastAttempt(Struct, frozen=True):
    """An attempt that did not end its job."""

    ended_at: datetime | None
    was_lost: bool  # its process or worker died; otherwise it asked for a retry
    error: BaseException | None = None
    traceback: str | None = None


class BaseJob(SyncOrAsync):
    """The fields and methods that `Job` and `AsyncJob` share."""

    id: str
    """The job's id, which is unique in its store."""
    is_duplicate = False
    """Whether `add` returned this existing job, and added none."""

    def __init__(self, app: Chervil, stored: Stored) -> None:
        self.app = app
        self.id = stored.id
        self._stored = stored

    @property
    def record(self) -> JobRecord:
        # The stored record. For a job that was just added or claimed, it is read on first use.
        if not isinstance(self._stored, JobRecord):
            self._refresh()
        if not isinstance(self._stored, JobRecord):
            raise streams.record_gone(self.id)
        return self._stored

    @property
    def name(self) -> str:
        """The task's name, or the name given to `Queue.add`."""
        return name_of(self._stored)

    @property
    def queue(self) -> str:
        """The name of its queue."""
        return self._stored.queue

    @property
    def options(self) -> JobOptions:
        # The stored options that travel with it.
        return shared_options(self._stored.options)

    @property
    def priority(self) -> int:
        """Its priority. Higher runs first, whatever `priority_order` says."""
        return self._stored.priority

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags that it was added with."""
        return without_uses(self._stored.links.tags) if self._stored.links else ()

    @property
    def uses(self) -> dict[str, int]:
        """The named limits that it uses, with its costs."""
        return uses_in(self._stored.links.tags) if self._stored.links else {}

    @property
    def group_key(self) -> str | None:
        """The `group_key` that it was added with, or None."""
        return self._stored.links.group_key if self._stored.links else None

    @property
    def max_attempts(self) -> int | None:
        """How often it may be attempted. None for a task's job, which follows `max_retries`."""
        return self.options.max_attempts

    @cached_property
    def data(self) -> Any:
        """Its data; for a task, a dict of "args" and "kwargs". None after success if it was over 1 KB."""
        return self._read_data()

    def _read_data(self) -> Any:
        args, kwargs = self._arguments()
        return None if args is None else self.options.data_of(args, kwargs or {})

    @property
    def args(self) -> list[Any] | None:
        """The task's positional arguments. None after success if the arguments were over 1 KB."""
        return self._arguments()[0]

    @property
    def kwargs(self) -> dict[str, Any] | None:
        """The task's keyword arguments. None whenever `args` is."""
        return self._arguments()[1]

    @property
    def state(self) -> State:
        """One of waiting, delayed, blocked, active, completed, failed and cancelled."""
        return State.ACTIVE if self._is_held else self.record.state

    @property
    def retries(self) -> int:
        """How often it has been retried."""
        return self._counted.retries

    @property
    def losses(self) -> int:
        """How many attempts were lost because their process or worker died."""
        return self._counted.losses

    @property
    def attempts(self) -> int:
        """How many attempts have started, the running one included. Lost ones count in `losses`."""
        has_run = self.state in ENDED and self.record.started_at is not None
        return self.retries + (has_run or self.state is State.ACTIVE)

    @property
    def created_at(self) -> datetime | None:
        """When it was added."""
        return units.moment(self._counted.created_at)

    @property
    def due_at(self) -> datetime | None:
        """When a delayed job may start. None if it waits for a signal with no timeout."""
        return units.moment(due_time(self.record))

    @property
    def waits_for(self) -> list[tuple[str, str]]:
        """What a parked job waits for, such as ("signal", "approval") or ("sleep", "cool-off")."""
        return [] if self._is_held else awaited_by(self.record)

    @property
    def next_retry_at(self) -> datetime | None:
        """When its next attempt may start, if it is waiting to be retried."""
        return self.due_at if self.retries and self.state is State.DELAYED and not self.waits_for else None

    @property
    def started_at(self) -> datetime | None:
        """When it started, or None."""
        return units.moment(self.record.started_at)

    @property
    def ended_at(self) -> datetime | None:
        """When it ended, or None."""
        return units.moment(self.record.ended_at)

    @property
    def result(self) -> Any:
        """What it returned, or None if it has not completed."""
        status = self._status
        return status.value if status.state == states.SUCCESS else None

    @property
    def error(self) -> BaseException | None:
        """Why it failed or was cancelled; until it ends, the error of its last retry."""
        status = self._status
        return status.value if status.state in states.EXCEPTION_STATES else None

    @property
    def traceback(self) -> str | None:
        """The traceback of `error`, as text."""
        return self._status.traceback

    @property
    def last_progress(self) -> Any:
        """The value last given to `progress`, or None."""
        meta = self.app.client.statuses.open_meta(self.record)
        return meta["info"] if meta.get("state") == PROGRESS_STATE else None

    def _refresh(self) -> bool:
        [record] = self.app.client.records([self.id])
        if record is not None:
            self._take(record)
            vars(self).pop("data", None)
        return record is not None

    def _take(self, record: JobRecord) -> None:
        self._stored = record
        vars(self).pop("_cause", None)

    @cached_property
    def _cause(self) -> JobRecord | None:
        """The record of the job whose failure ended this one, and whose error this one reports."""
        return self.app.client.records([cause])[0] if (cause := self.record.cause) else None

    @property
    def _status(self) -> Status:
        client, record = self.app.client, self.record
        return client.statuses.read(record, self._cause) if record.cause else client.status(record)

    @property
    def _counted(self) -> JobRecord | ClaimedJob:
        return self._stored if isinstance(self._stored, ClaimedJob) and self._is_held else self.record

    @property
    def _is_held(self) -> bool:
        return False

    def _arguments(self) -> tuple[list[Any] | None, dict[str, Any] | None]:
        if (payload := self._stored.payload) is None:
            return None, None
        match self.app.client.codec.open(payload, context_of(self._stored)):
            case [list() | tuple() as args, dict() as kwargs]:
                return list(args), kwargs
        raise DecodeError(f"The payload of job {self.id} holds neither data nor a task's arguments.")

    def __repr__(self) -> str:
        state = f" {self._stored.state}" if isinstance(self._stored, JobRecord) else ""
        return f"<{type(self).__name__} {self.name}[{self.id}]{state}>"

    # Reading

    @operation
    def refresh(self) -> bool:
        """Reads the job again. Returns False, and changes nothing, if its record is gone."""
        return self._refresh()

    @operation
    async def finished(self, timeout: units.Duration | None = None) -> Any:
        """Waits for the job to end, then returns its result or raises its error."""
        client = self.app.client
        seconds = timeout_seconds(timeout)
        records = await self._calls.watch(client, Watch([self.id], seconds, exist=True, until_failure=False))
        if not isinstance(record := records[self.id], JobRecord):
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
        """Yields the chunks that it emits, then raises its error if it fails.

        `after` is the id of the last chunk seen, and `timeout` the longest wait for the next.
        """
        async with aclosing(streams.chunks(self.app.client, self._calls, self.id, after, timeout)) as chunks:
            async for chunk in chunks:
                yield chunk

    @operation
    async def events(
        self, after: int = 0, timeout: units.Duration | None = None
    ) -> AsyncGenerator[Event, None]:
        """Like `stream`, for its progress, logs, chunks, retries and losses, and last its ending."""
        events = streams.job_events(self.app.client, self._calls, self.id, after, timeout)
        async with aclosing(events):
            async for event in events:
                yield replace(event, data=event.data.value) if event.kind in ENDED else event

    @operation
    def logs(self) -> list[Event]:
        """The lines that it gave to `log`, oldest first."""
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

    # Changing

    @operation
    def retry(
        self,
        *,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        data: Any = UNSET,
        from_step: str | None = None,
    ) -> bool:
        """Runs a failed or cancelled job again, with all its attempts, then the jobs that it held up.

        It keeps its durable steps, except `from_step` and those after it. Returns False if it is in another
        state, or if another job holds its `unique_key`. `args` and `kwargs` replace those of a task's job,
        and `data` that of a queue's. Raises `TypeError` if they do not fit the task.
        """
        [record] = self.app.client.records([self.id])
        payloads = new_payloads(self.app, record, args, kwargs, data)
        is_revived = self.id in actions.revive(self.app, [record], payloads, from_step)
        self._refresh()
        return is_revived

    @operation
    def cancel(self, terminate: bool = False) -> bool:
        """Cancels it, or returns False if it has ended. A running attempt stops only with `terminate`."""
        is_cancelled = bool(actions.cancel(self.app.client, [self.id], terminate))
        self._refresh()
        return is_cancelled

    @operation
    async def signal(self, name: str, value: Any = None, *, connection: object = None) -> None:
        """Stores a signal for its `wait_for`, and wakes it. See `AsyncResult.signal`."""
        await signalling.send(self._calls, self.app, self.id, name, value, connection)

    async def asignal(self, name: str, value: Any = None, *, connection: object = None) -> None:
        """Like `signal`, without blocking the event loop."""
        await signalling.send(AWAITED, self.app, self.id, name, value, connection)

    @operation
    def delete(self) -> bool:
        """Deletes its record in any state, and returns whether there was one."""
        return bool(actions.delete(self.app.client, self.id))

    @operation
    def promote(self) -> bool:
        """Makes a delayed job due now, and returns whether it was delayed and not parked."""
        is_promoted = bool(actions.promote(self.app.client, [self.id]))
        self._refresh()
        return is_promoted

    @operation
    def change_delay(self, delay: units.Duration) -> bool:
        """Makes it due `delay` from now, and returns whether its state allowed that."""
        return self._change(Reschedule(units.delay("delay", delay)))

    @operation
    def change_priority(self, priority: int) -> bool:
        """Sets its priority, and returns whether its state allowed that."""
        return self._change(Amend(priority=store_priority(self.app.conf, priority)))

    @operation
    def change_data(self, data: Any) -> bool:
        """Sets `data` for its next attempt, and returns whether its state allowed that.

        Raises `TypeError` for arguments that its task cannot take.
        """
        call = (*_task_call(data), UNSET) if self.options.is_task_call else (None, None, data)
        # A retry may have changed the options, to which the payload is bound.
        if not self._refresh() or self.record.payload is None:
            return False
        return self._change(Amend(payload=new_payload(self.app, self.record, *call)))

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
    """A snapshot of one job, from `Queue.add`, `app.job(id)` or a listing.

        job = emails.add("welcome", {"to": "ada@example.com"})
        job.finished(timeout=30)

    `refresh` reads it again, as does any change that you make through it.
    """


class AsyncJob(BaseJob, Awaited):
    """A `Job` whose methods are awaited."""

    def __init__(self, app: Chervil, stored: Stored) -> None:
        super().__init__(app, stored)
        self._made_at = time.time()
        if isinstance(stored, JobRecord):
            self._take(stored)

    @property
    def record(self) -> JobRecord:
        """A property cannot be awaited, so a new job's record is inferred until it is refreshed."""
        if isinstance(self._stored, NewJob):
            if self.is_duplicate:  # of a holder whose record had gone
                raise streams.record_gone(self.id)
            self._stored = as_sent(self._stored, self._made_at)
        return super().record

    def _take(self, record: JobRecord) -> None:
        """Runs off the event loop, so it also reads the record that `error` will need."""
        super()._take(record)
        _ = self._cause


def as_sent(job: NewJob, now: float) -> JobRecord:
    """The record that the store made of a new job, as far as the sender can tell."""
    links = job.links or Links()
    window = links.unique.window if links.unique and links.unique.mode is UniqueMode.DEBOUNCE else None
    due_at = max(now + max(job.delay, window or 0.0), job.eta or 0.0)
    state = State.BLOCKED if links.parents else State.DELAYED if due_at > now else State.WAITING
    return JobRecord(
        id=job.id,
        queue=job.queue,
        name=job.name,
        state=state,
        payload=job.payload,
        options=job.options,
        priority=job.priority,
        retries=0,
        losses=0,
        created_at=now,
        due_at=due_at if state is State.DELAYED else None,
        pending=len(links.parents),
        links=job.links,
    )


def _task_call(data: Any) -> tuple[Any, Any]:
    match data:
        case {"args": list() | tuple() as args, "kwargs": Mapping() as kwargs}:
            return args, dict(kwargs)
    raise InvalidOption(
        f"A task's job takes {{'args': [...], 'kwargs': {{...}}}} as data, not {quoted(data)}."
    )
