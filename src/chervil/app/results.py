"""`AsyncResult`: the handle on one job's result."""

from __future__ import annotations

import math
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from uuid import UUID

from chervil import states
from chervil.app import signalling
from chervil.app.current import get_current_app
from chervil.app.request import running_request
from chervil.app.waiting import (
    OnMessage,
    calls_for_reading,
    follow,
    refuse_wait_in_task,
    refuse_wait_in_transaction,
    timeout_seconds,
    watch_for,
)
from chervil.client.actions import workflow_of
from chervil.client.backend import Backend
from chervil.client.options import shared_options
from chervil.client.plan import keeps_results
from chervil.client.status import PENDING, Reading, ResultBase, Status, TaskMeta
from chervil.client.streams import Event, chunks, whole_log
from chervil.client.sync_async import AWAITED, BLOCKING, awaited, drive, drive_all
from chervil.client.waiter import Records, Watch
from chervil.exceptions import (
    ChordError,
    ImproperlyConfigured,
    IncompleteStream,
    InvalidOption,
    ResultExpired,
    TimeoutError,
)
from chervil.store.common import pages
from chervil.store.records import ENDED, ClaimedJob, Entry, JobRecord, Query, State, When
from chervil.utils import units
from chervil.utils.unsupported import refuse, refusing

if TYPE_CHECKING:
    import typing_extensions

    from chervil.app import Chervil
    from chervil.app.result_backend import AppResults
    from chervil.canvas.workflow import Workflow

    R = typing_extensions.TypeVar("R", default=Any)
else:
    R = TypeVar("R")

_CHILDREN = "children"  # the kind of log entry that lists the jobs which a task has sent


@refusing("AsyncResult")
class AsyncResult(ResultBase, Generic[R]):
    """The result of one job. Reading its state costs a call to the store, until the job has ended."""

    parent: Any = None
    """In a workflow, the result of the step or group before this one."""
    is_duplicate = False
    """Whether a `unique_key` made this the result of an earlier job."""
    ignored = False
    """Whether the job keeps no result, so that `get` returns None at once."""
    # Whether the job is known to have been stored, so that a missing record means it is gone.
    # False for one that may be yet to come, as in a transaction, and None for a bare id.
    was_stored: bool | None = None
    id: str
    """The job's id."""
    app: Chervil
    _final: Status | None = None
    _is_as_sent = False  # it ran eagerly, and would otherwise have to be waited for
    TimeoutError = TimeoutError
    supports_native_join = True
    """Always true: a wait for many results reads them together."""

    def __init__(
        self,
        id: str,
        app: Chervil | None = None,
        parent: Any = None,
        *,
        backend: AppResults | None = None,
        task_name: str | None = None,
    ) -> None:
        self.id = id if type(id) is str else units.name("A result's id", id)
        # Celery's second argument is a backend.
        self.app = getattr(app, "_results_of", app) or app_of(backend) or get_current_app()
        if parent is not None and type(parent) is not str:  # and its third a name, which it does not use
            self.parent = parent
        self._task_name = task_name  # whose annotation gives the value its type; else the record says

    @property
    def task_id(self) -> str:
        """The same as `id`."""
        return self.id

    @property
    def backend(self) -> AppResults:
        """The same as `app.backend`."""
        return self.app.backend

    def get(
        self,
        timeout: units.Duration | None = None,
        propagate: bool = True,
        interval: float | None = None,
        no_ack: bool = True,
        follow_parents: bool = True,
        callback: Callable[[str, Any], object] | None = None,
        on_message: OnMessage | None = None,
        on_interval: Callable[[], object] | None = None,
        disable_sync_subtasks: bool = True,
        EXCEPTION_STATES: None = None,
        PROPAGATE_STATES: None = None,
    ) -> R:
        """Waits for the job to end, then returns its value or raises its exception.

        `propagate=False` returns the exception instead. Raises `TimeoutError` after `timeout`,
        `ResultExpired` if the record is gone, and `WaitInsideTask` inside a task. `interval` paces only
        `on_interval`, and `on_message`, which gets each state that lasts that long and always the last.
        """
        if EXCEPTION_STATES or PROPAGATE_STATES:
            refuse(EXCEPTION_STATES=EXCEPTION_STATES, PROPAGATE_STATES=PROPAGATE_STATES)
        if on_message or on_interval:
            if disable_sync_subtasks and self._needs_wait():
                refuse_wait_in_task()
            follow([self], timeout_seconds(timeout), interval, propagate, on_message, on_interval)
        if self._needs_wait():
            if disable_sync_subtasks:
                refuse_wait_in_task()
            self._accept(self.app.client.wait(self._watch(timeout)))
        elif self._is_as_sent and disable_sync_subtasks:
            refuse_wait_in_task()
        if propagate and follow_parents and self._is_failed_chord():
            self._throw_from_parents()
        value: R = self._value(propagate)
        if callback:
            callback(self.id, value)
        return value

    wait = get

    async def aget(self, timeout: units.Duration | None = None, propagate: bool = True) -> R:
        """Like `get`, without blocking the event loop."""
        if self._needs_wait():
            records = await self.app.client.await_(self._watch(timeout))
            await calls_for_reading(records).run(self._accept, records)
        if propagate and self._is_failed_chord():
            await AWAITED.run(self._throw_from_parents)
        return self._value(propagate)  # type: ignore[no-any-return]

    def stream(self, after: int = 0, timeout: units.Duration | None = None) -> Generator[Event, None, None]:
        """The chunks that the task emits, then its error if it fails. `timeout` is the longest silence."""
        refuse_wait_in_transaction([self])
        return drive_all(chunks(self.app.client, BLOCKING, self.id, after, timeout, self._must_exist()))

    def astream(self, after: int = 0, timeout: units.Duration | None = None) -> AsyncGenerator[Event, None]:
        """Like `stream`, for `async for`."""
        return chunks(self.app.client, AWAITED, self.id, after, timeout, self._must_exist())

    @property
    def state(self) -> str:
        """PENDING, STARTED, RETRY, SUCCESS, FAILURE, REVOKED, or what `update_state` gave."""
        return self._status().state

    @property
    def result(self) -> Any:
        """The value, the exception, or what the task last gave `update_state`."""
        return self._status().value

    status = state
    info = result

    @property
    def traceback(self) -> str | None:
        """The traceback of its exception, as text, or None."""
        return self._status().traceback

    def ready(self) -> bool:
        """Whether the job has ended, in any way."""
        return self.state in states.READY_STATES

    def successful(self) -> bool:
        """Whether the job has succeeded."""
        return self.state == states.SUCCESS

    def failed(self) -> bool:
        """Whether the job has failed for good."""
        return self.state == states.FAILURE

    def exists(self) -> bool:
        """Whether anything is kept under this id. On a store, a job that waits has a record already."""
        [record] = self.app.client.results([self.id])
        return isinstance(record, JobRecord) or self.state != states.PENDING

    def maybe_throw(
        self, propagate: bool = True, callback: Callable[[str, Any], object] | None = None
    ) -> Any:
        """Raises the exception of a job that failed or was revoked, or returns `result`. Never waits."""
        status = self._status()
        if propagate:
            status.throw_if_failed()
        if callback:
            callback(self.id, status.value)
        return status.value

    maybe_reraise = throw = maybe_throw

    @property
    def date_done(self) -> datetime | None:
        """When the job ended, or None."""
        return self._of_job("ended_at")  # type: ignore[no-any-return]

    name = property(lambda self: self._of_job("name"))
    """The task's name. This and the other fields of the call are None if they are not kept."""
    args = property(lambda self: self._of_job("args"))
    """The call's positional arguments."""
    kwargs = property(lambda self: self._of_job("kwargs"))
    """The call's keyword arguments."""
    queue = property(lambda self: self._of_job("queue"))
    """The job's queue."""
    retries = property(lambda self: self._of_job("retries"))
    """How often the job has been retried."""
    worker = property(lambda self: self._of_job("worker"))
    """The worker that ran it, which only a result backend keeps, under `result_extended`."""

    def revoke(
        self,
        connection: object = None,
        terminate: bool = False,
        signal: str | int | None = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Cancels the job. If it is running it finishes, but is not retried, unless `terminate` stops it.

        `wait` waits for the workers' replies, for `timeout` seconds at most.
        """
        check_connection(connection)
        self.app.control.revoke(self.id, None, terminate, signal, reply=wait, timeout=timeout)

    async def astate(self) -> str:
        """Like `state`, without blocking the event loop."""
        return await AWAITED.run(lambda: self.state)

    async def aworkflow(self) -> Workflow:
        """Like `workflow`, without blocking the event loop."""
        return await AWAITED.run(lambda: self.workflow)

    arevoke = awaited(revoke)

    def revoke_by_stamped_headers(
        self,
        headers: Mapping[str, Any],
        connection: object = None,
        terminate: bool = False,
        signal: str | int | None = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Like `revoke`, for every job that has one of these stamps."""
        control = self.app.control
        control.revoke_by_stamped_headers(headers, None, terminate, signal, reply=wait, timeout=timeout)

    def signal(self, name: str, value: Any = None, *, connection: object = None) -> None:
        """Stores a signal for the task's `wait_for`, and wakes the job. One that comes early is kept.

        In a workflow, it also reaches the steps before this one. With `connection`, it joins that SQL
        transaction. Raises `SignalRefused` if the job is unknown or has ended.
        """
        drive(signalling.send(BLOCKING, self.app, self.id, name, value, connection))

    async def asignal(self, name: str, value: Any = None, *, connection: object = None) -> None:
        """Like `signal`, without blocking the event loop."""
        await signalling.send(AWAITED, self.app, self.id, name, value, connection)

    def forget(self) -> None:
        """Removes the record of a job that has ended."""
        self._final = None
        self.app.client.forget(self.id)

    @property
    def workflow(self) -> Workflow:
        """The workflow that the job is a step of. Raises `ResultExpired` if its record is gone."""
        [record] = self.app.client.records([self.id])
        if record is None:
            raise ResultExpired(f"The store has no record of job {self.id}, so its workflow is not known.")
        return self.app.workflow(workflow_of(record))

    @property
    def children(self) -> list[AsyncResult[Any]] | Any:
        """What the task sent, then the steps that follow it. None while the job is PENDING.

        Reads the whole of its workflow, if any.
        """
        client = self.app.client
        [record] = client.results([self.id])
        if record is None or client.status(record).state == states.PENDING:
            return None
        if isinstance(record, TaskMeta):
            from chervil.app.result_sets import result_from_tuple

            return [result_from_tuple(child, self.app) for child in record.children]
        if record.state is not State.COMPLETED:
            return []
        ids = read_children(client, self.id)
        if workflow := record.links and record.links.workflow:
            after = sorted(
                (shared_options(step.options).sibling_order, step.id)
                for step in client.scan(Query(workflow=workflow))
                if step.links
                and any(e.parent == self.id and e.when is not When.FAILURE for e in step.links.parents)
            )
            ids += [step_id for _, step_id in after]
        return [AsyncResult(child, self.app) for child in ids]

    def collect(self, intermediate: bool = False, **waiting: Any) -> Iterator[tuple[AsyncResult[Any], Any]]:
        """Waits for this job, its children and theirs, and yields each with its value."""
        return ((result, result.get(**waiting)) for _, result in self.iterdeps(intermediate=True))

    def iterdeps(self, intermediate: bool = False) -> Iterator[tuple[Any, AsyncResult[Any]]]:
        """Yields this result, its children and theirs, each after the result that it is a child of.

        Raises `IncompleteStream` after one that has not ended, unless `intermediate` is true.
        """
        found: list[tuple[Any, AsyncResult[Any]]] = [(None, self)]
        seen = {self.id}
        for parent, result in found:
            yield parent, result
            if not intermediate and not result.ready():
                raise IncompleteStream(f"Job {result.id} has not ended, so its children are not known.")
            found += (new := [(result, child) for child in result.children or () if child.id not in seen])
            seen.update(child.id for _, child in new)

    def get_leaf(self) -> Any:
        """The value of the last of `iterdeps`."""
        return [result.get() for _, result in self.iterdeps()][-1]

    def as_list(self) -> list[str]:
        """The ids of this result and of its parents, nearest first."""
        ids, result = [], self
        while result is not None:
            ids.append(result.id)
            result = result.parent
        return ids

    def as_tuple(self) -> tuple[Any, ...]:
        """A form that can be serialized, and that `result_from_tuple` reads back."""
        return ancestry_as_tuple(self)

    def _members_as_tuples(self) -> None:
        return None

    def _of_job(self, field: str) -> Any:
        from chervil.app.job import Job

        [record] = self.app.client.results([self.id])
        if isinstance(record, TaskMeta):
            return record.details.get(field)
        return getattr(Job(self.app, record), field) if record and field != "worker" else None

    def _status(self) -> Status:
        if self._final is not None:
            return self._final
        if (request := running_request()) and request.ending and request.id == self.id:
            return request.ending
        [record] = self.app.client.results([self.id])
        status = PENDING if record is None else self._read(record)
        return self._final or self.app.client.given_state(self.id, record) or status

    def _read(self, record: Reading) -> Status:
        status = self.app.client.status(record)
        if record.state in ENDED:
            self._final = status = self._typed(status, getattr(record, "name", ""))
        return status

    def _typed(self, status: Status, name: str) -> Status:
        task = self.app.tasks.find(self._task_name or name)
        if task is None or task._types is None or status.state != states.SUCCESS:
            return status
        return Status(status.state, task._types.load_result(status.value))

    def _needs_wait(self) -> bool:
        if self._final is not None:
            return False
        if self.ignored and not keeps_results(self.app.conf):
            raise ImproperlyConfigured("This app keeps no results. Set result_backend to keep them.")
        return not self.ignored

    def _watch(self, timeout: units.Duration | None) -> Watch:
        return watch_for([self], timeout, until_failure=False)

    def _must_exist(self) -> bool:
        return bool(self.was_stored) or time.time() > self._gone_after()

    def _gone_after(self) -> float:
        """The time from which a bare id with no record is taken to have expired, and not to be yet to come.

        Our ids show when they were made. A Celery app waits, as Celery does, and a broker may have the job.
        """
        app = self.app
        if self.was_stored is not None or app.conf.is_celery or not app.client.knows_every_job:
            return math.inf
        try:
            uuid = UUID(self.id)
        except ValueError:
            return math.inf
        keep = units.time_limit("result_expires", app.conf.result_expires)
        return (uuid.int >> 80) / 1_000 + keep if keep and uuid.version == 7 else math.inf

    def _accept(self, records: Records) -> None:
        if (record := records[self.id]) is None:
            raise expired_error(self.id)
        self._read(record)

    def _is_failed_chord(self) -> bool:
        return self.parent is not None and self._final is not None and type(self._final.value) is ChordError

    def _throw_from_parents(self) -> None:
        """Raises the error of the member that failed a broker's chord, as Celery and a store do."""
        for parent in reversed(_ancestry(self.parent)):
            parent.maybe_throw()

    def _value(self, propagate: bool) -> Any:
        if self._final is None:
            return None
        if propagate:
            self._final.throw_if_failed()
        return self._final.value

    def __eq__(self, other: object) -> bool:
        return self.id == (other.id if isinstance(other, AsyncResult) else other)

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        return self.id

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.id}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncResult, (self.id, None, self.parent)


def app_of(backend: Any) -> Chervil | None:
    """The app whose `backend` this is. No other backend can be read."""
    app: Chervil | None = getattr(backend, "_results_of", None)
    refuse(backend=None if app else backend)
    return app


def check_connection(connection: object) -> None:
    if isinstance(connection, bool):
        raise InvalidOption("The first parameter of revoke is connection, as in Celery. Write terminate=.")


def write_children(client: Backend, job: ClaimedJob, ids: Sequence[str]) -> Entry:
    """Returns the last page unwritten. It goes with the job's outcome, and so needs no commit of its own."""
    *earlier, last = (
        Entry(_CHILDREN, client.statuses.seal_entry(job.id, _CHILDREN, page)) for page in pages(ids)
    )
    for entry in earlier:
        client.reporter.report(job, None, [entry])
    return last


def read_children(client: Backend, job_id: str) -> list[str]:
    sealed = [entry.data for entry in whole_log(client.store, "job", job_id) if entry.kind == _CHILDREN]
    return [child for data in sealed for child in client.statuses.open_entry(job_id, _CHILDREN, data)]


def ancestry_as_tuple(result: Any) -> tuple[Any, ...]:
    """Celery's nested form of a result and its parents, built without recursion along a chain."""
    form: Any = None
    for each in reversed(_ancestry(result)):
        form = (each.id, form), each._members_as_tuples()
    return tuple(form)


def _ancestry(result: Any) -> list[Any]:
    ancestry = [result]
    while ancestry[-1].parent is not None:
        ancestry.append(ancestry[-1].parent)
    return ancestry


def expired_error(job_id: str) -> ResultExpired:
    return ResultExpired(
        f"The record of job {job_id} is gone: it expired, was removed or rolled back, or its task ignores "
        "results. Read results sooner, or raise result_expires."
    )
