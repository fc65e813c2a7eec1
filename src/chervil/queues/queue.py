"""A queue of named jobs: `app.queue(name)` and `app.async_queue(name)`."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from functools import cached_property, partial
from typing import Any, Generic, TypeVar, Unpack, overload

from msgspec.structs import replace

from chervil.app.job import AsyncJob, Job
from chervil.client.failures import BulkAdd, note_failure
from chervil.client.options import AddOptions
from chervil.client.reports import lease_lost, whole_log
from chervil.client.streams import Event, deadline_in, queue_events, want_events
from chervil.client.sync_async import Awaited, Blocking, operation
from chervil.client.waiter import POLL_SECONDS
from chervil.exceptions import InvalidOption
from chervil.queues.handlers import BATCH_WAIT_SECONDS, Handler
from chervil.queues.held import AsyncHeldJob, BaseHeldJob, Held, HeldJob
from chervil.queues.manage import J, Managing
from chervil.queues.planner import Planner, Spec, job_id_clash
from chervil.queues.pull import Puller
from chervil.store.records import MAX_BATCH_JOBS, NewJob
from chervil.utils import units

Function = TypeVar("Function", bound=Callable[[Any], Any])


class BaseQueue(Managing[J], Generic[J, Held]):
    _held_kind: type[Held]

    # Adding. Each returns once the store has committed the jobs.

    @operation
    async def add(self, name: str, data: Any = None, **options: Unpack[AddOptions]) -> J:
        job = self._planner.job(self.name, name, data, options)
        if refused := await self._calls.add(self.app.client, [job], options.get("connection")):
            return (await self._calls.run(self._with_duplicates, [job], refused))[0]
        return self._job_kind(self.app, job)

    @operation
    async def add_bulk(
        self, jobs: Iterable[Spec | tuple[str, Any]], **options: Unpack[AddOptions]
    ) -> list[J]:
        """Each is a `(name, data)` pair, or a dict of "name", "data" and options that win over these.

        Whatever it raises has `stored` and `uncertain`: job ids, by position. The other jobs were not added.
        """
        with BulkAdd() as bulk:
            new = bulk.jobs = self._planner.jobs(self.name, jobs, options)
            refused = bulk.refused = await self._calls.add(self.app.client, new, options.get("connection"))
            if refused:
                return await self._calls.run(self._with_duplicates, new, refused)
            return [self._job_kind(self.app, job) for job in new]

    @operation
    async def add_flow(
        self, name: str, data: Any = None, *, children: Iterable[Spec], **options: Unpack[AddOptions]
    ) -> J:
        """Adds a job that runs after its children, each a dict that may have a "queue" and "children"."""
        connection = options.pop("connection", None)
        jobs = self._planner.flow(self.name, {"name": name, "data": data, "children": children, **options})
        root, last = jobs[-1], len(jobs) - 1
        # Found out later, a taken id would leave the other jobs stored and tied to a stranger.
        named = [root] if options.get("job_id") is not None else []
        if connection is None:
            named = [job for job in jobs if named or not job.id.startswith(root.id)]
        records = await self._calls.run(self.app.client.records, [job.id for job in named]) if named else []
        if records and records[-1] and named[-1] is root:
            return (await self._calls.run(self._with_duplicates, [root], {0: root.id}))[0]
        for job, record in zip(named, records, strict=True):
            if record and (clash := job_id_clash(job, record.id, record)):
                raise clash
        if refused := await self._add_whole(jobs, connection):
            return (await self._calls.run(self._with_duplicates, jobs, refused))[last]
        return self._job_kind(self.app, root)

    async def _add_whole(self, jobs: list[NewJob], connection: object) -> dict[int, str]:
        if connection is not None:  # the caller's transaction makes it whole
            return await self._calls.add(self.app.client, jobs, connection)
        return await self._calls.run(self.app.client.add_whole, jobs)

    def _with_duplicates(self, jobs: Sequence[NewJob], refused: dict[int, str]) -> list[J]:
        holders = dict(zip(refused, self.app.client.records(list(map(str, refused.values()))), strict=True))
        clashes = {
            index: clash
            for index in refused
            if (clash := job_id_clash(jobs[index], refused[index], holders[index]))
        }
        for clash in clashes.values():
            note_failure(
                clash, (index for index in range(len(jobs)) if index not in clashes), refused=refused
            )
            raise clash
        handles = [self._job_kind(self.app, holders.get(index) or job) for index, job in enumerate(jobs)]
        for index, holder_id in refused.items():
            if holders[index] is None:  # a throttled key can outlast its holder's record
                handles[index] = self._job_kind(self.app, replace(jobs[index], id=str(holder_id)))
            handles[index].is_duplicate = True
        return handles

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self.app)

    # Taking

    @operation
    async def pull(
        self, timeout: units.Duration | None = 0, *, lease: units.Duration | None = None
    ) -> Held | None:
        """The next job, or None if none comes within `timeout`. A timeout of None waits for ever.

        A thread renews the job's lease for as long as the job is referred to. With `lease`, nothing
        renews it but `heartbeat`.
        """
        jobs = await self._pull(1, timeout, lease)
        return jobs[0] if jobs else None

    @operation
    async def pull_batch(
        self, limit: int, timeout: units.Duration | None = 0, *, lease: units.Duration | None = None
    ) -> list[Held]:
        """As `pull`. It returns as soon as there is any job, with up to `limit`."""
        return await self._pull(units.whole_number("limit", limit, 1, MAX_BATCH_JOBS), timeout, lease)

    @operation
    def attach(self, job_id: str, token: int) -> Held:
        """A job that any process has pulled, to report on or to end. The token is checked when it is used."""
        [job] = self._attach([(job_id, token)])
        if job is None:
            raise lease_lost(job_id)
        return job

    @operation
    def attach_bulk(self, leases: Iterable[tuple[str, int]]) -> list[Held | None]:
        """As `attach`, for pairs of an id and a token, with None for each job that is no longer held."""
        return self._attach(leases)

    def _attach(self, leases: Iterable[tuple[str, int]]) -> list[Held | None]:
        checked = [
            (units.name("job_id", job_id), units.whole_number("token", token, 1, 2**53))
            for job_id, token in leases
        ]
        return self._puller().attach(self._held_kind, self.name, checked)

    @operation
    async def ack_bulk(self, results: Iterable[tuple[Held, Any]]) -> list[Held]:
        """Completes pulled jobs, each with its result. Returns those that were no longer ours."""
        puller, endings = self._puller(), []
        for pair in results:
            match pair:
                case (BaseHeldJob() as job, result) if job.custodian is puller:
                    endings.append((pair[0], job.completed(result)))
                case _:
                    raise InvalidOption(
                        f"ack_bulk takes pairs of a pulled job and its result, not {pair!r:.80}."
                    )
        refused = await puller.settle_all(endings, is_awaited=isinstance(self, Awaited))
        return [endings[index][0] for index in sorted(refused)]

    async def _pull(self, limit: int, timeout: units.Duration | None, lease: object) -> list[Held]:
        deadline, puller = deadline_in(timeout), self._puller()
        pull = partial(puller.pull, self._held_kind, self.name, limit, units.time_limit("lease", lease))
        while True:
            with self.app.client.alarms("work").on(("queue", self.name)) as alarm:
                jobs, retry_in = await self._calls.take(pull, lambda taken: puller.give_back(taken[0]))
                left = deadline - time.monotonic()
                if jobs or (left <= 0 and retry_in):
                    return jobs
                await self._calls.sleep(alarm, max(min(left, retry_in, POLL_SECONDS), 0.0))

    def _puller(self) -> Puller:
        return self.app.client.attached(Puller, lambda: Puller(self.app))

    @overload
    def process(self, function: Function, /) -> Function: ...

    @overload
    def process(
        self, /, *, batch_size: int | None = None, batch_wait: units.Duration = BATCH_WAIT_SECONDS
    ) -> Callable[[Function], Function]: ...

    def process(
        self,
        function: Function | None = None,
        /,
        *,
        batch_size: int | None = None,
        batch_wait: units.Duration = BATCH_WAIT_SECONDS,
    ) -> Any:
        """Has `chervil worker` serve this queue, and call the function with each job or batch."""

        def register(function: Function) -> Function:
            known = self.app.handlers.get(self.name)
            if known and _origin(known.function) != _origin(function):
                raise InvalidOption(
                    f"The queue {self.name!r} already has a handler. Have that one look at job.name."
                )
            self.app.handlers[self.name] = Handler(function, batch_size, batch_wait)
            return function

        return register if function is None else register(function)

    # Events

    @operation
    def record_events(self) -> int:
        """Starts the log of events, if it is off, and returns the id after which new ones will come."""
        return self._record_events()

    @operation
    async def events(
        self, after: int | None = None, timeout: units.Duration | None = None
    ) -> AsyncGenerator[Event, None]:
        """Changes of state and progress, `after` an id or from now on, until a silent `timeout`."""
        if after is None:
            after = await self._calls.run(self._record_events)
        events = queue_events(self.app.client, self._calls, self.name, after, timeout, self._linger)
        async with aclosing(events):
            async for event in events:
                yield event

    def _record_events(self) -> int:
        want_events(self._store, self.name, self._linger)
        last = deque(whole_log(self._store, "queue", self.name), maxlen=1)
        return last[0].id if last else 0

    @property
    def _linger(self) -> float:
        return max(units.seconds("queue_events_linger", self.app.conf.queue_events_linger), POLL_SECONDS)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class Queue(BaseQueue[Job, HeldJob], Blocking):
    """A queue whose methods block."""

    _job_kind = Job
    _held_kind = HeldJob


class AsyncQueue(BaseQueue[AsyncJob, AsyncHeldJob], Awaited):
    """A queue whose methods are awaited. Calls of `add` that meet are sent as one batch."""

    _job_kind = AsyncJob
    _held_kind = AsyncHeldJob


def _origin(function: object) -> object:
    """A module can be imported twice, once as `__main__`, and its handler is then still the same one."""
    code = getattr(function, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else function
