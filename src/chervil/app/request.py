"""What a running task knows about its job: `self.request`."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any

from chervil.client.options import NO_OPTIONS, JobOptions
from chervil.exceptions import Retry
from chervil.store.records import ClaimedJob
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.broker.protocol import TaskMessage


class _FromMessage:
    """A field that only a broker's message has."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, request: object, owner: type) -> Any:
        return getattr(getattr(request, "message", None), self._name, None)


class Request:
    """One is made for every job, so all but the first few fields are worked out only when read."""

    hostname: str | None = None
    started = 0.0  # on the monotonic clock
    # On a store a workflow is in the records, and nobody awaits a reply.
    callbacks: Any = _FromMessage()
    errbacks: Any = _FromMessage()
    chain: Any = _FromMessage()
    reply_to: Any = _FromMessage()
    origin: Any = _FromMessage()
    utc = True
    is_eager = False
    called_directly = False
    # Whether the task's function has been entered; a further call of the task is then a direct one.
    is_entered = False
    # Set by `Task.retry`. The job is retried even if the task swallows the exception, as in Celery.
    retrying: Retry | None = None
    outer: Request | None = None
    message: TaskMessage | None = None  # if the job came from a broker
    children: list[str] | None = None  # the ids of the jobs that the task has sent
    chord_additions = 0
    own_args: Sequence[Any] | None = None  # `args` without the input from its parents, if it has one

    def __init__(
        self,
        task: str,
        id: str | None = None,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        retries: int = 0,
        options: JobOptions = NO_OPTIONS,
        job: ClaimedJob | None = None,
    ) -> None:
        self.task = task
        self.id = id
        self.args = args
        self.kwargs = kwargs or {}
        self.retries = retries
        self.options = options
        self.job = job
        if options.headers:
            # As in Celery, headers are attributes too. Tracers read them so.
            own = {key: value for key, value in options.headers.items() if not hasattr(Request, key)}
            self.__dict__ = own | vars(self)

    @cached_property
    def name(self) -> str:
        return self.task

    task_name = property(lambda self: self.task)
    task_id = property(lambda self: self.id)
    taskset = property(lambda self: self.group)

    @cached_property
    def argsrepr(self) -> str:
        return self.options.argsrepr or reprlib.repr(tuple(self.args))

    @cached_property
    def kwargsrepr(self) -> str:
        return self.options.kwargsrepr or reprlib.repr(self.kwargs)

    @cached_property
    def ignore_result(self) -> bool | None:
        return self.options.ignore_result

    @cached_property
    def headers(self) -> dict[str, Any] | None:
        return self.options.headers

    @cached_property
    def properties(self) -> dict[str, Any]:
        return self.options.properties or {}

    @cached_property
    def root_id(self) -> str | None:
        return self.options.root_id or self.id

    @cached_property
    def parent_id(self) -> str | None:
        return self.options.parent_id

    @cached_property
    def group(self) -> str | None:
        return self.options.group

    @cached_property
    def group_index(self) -> int | None:
        return self.options.group_index

    @cached_property
    def chord(self) -> str | None:
        return self.options.chord

    @cached_property
    def stamps(self) -> dict[str, Any] | None:
        return self.options.stamps

    @cached_property
    def stamped_headers(self) -> list[str] | None:
        return list(self.stamps) if self.stamps else None

    @cached_property
    def correlation_id(self) -> str | None:
        return self.id

    @cached_property
    def shadow(self) -> str | None:
        return self.options.shadow

    @cached_property
    def eta(self) -> str | None:
        return _iso(self.options.eta)

    @cached_property
    def expires(self) -> str | None:
        return _iso(self.options.expires)

    @cached_property
    def timelimit(self) -> tuple[float | None, float | None]:
        return self.options.time_limit, self.options.soft_time_limit

    @cached_property
    def delivery_info(self) -> dict[str, Any]:
        if self.job is None:
            return {"is_eager": self.is_eager}
        return {
            "exchange": "",
            "routing_key": self.job.queue,
            "priority": self.options.priority,
            "redelivered": self.job.losses > 0,
        }

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key, default)

    def update(self, *mappings: Any, **fields: Any) -> None:
        vars(self).update(*mappings, **fields)

    def __repr__(self) -> str:
        return f"<Request {self.task}[{self.id}]>"


Context = Request

# A context variable, so that each thread and each coroutine has its own.
current_request: ContextVar[Request | None] = ContextVar("current_request", default=None)


def running_request() -> Request | None:
    """The job that this code runs in, looking past direct calls of tasks."""
    request = current_request.get()
    while request is not None and request.called_directly:
        request = request.outer
    return request


def note_children(ids: Iterable[str]) -> None:
    if (request := running_request()) is not None:
        request.children = request.children or []
        request.children += ids


def _iso(unix_seconds: float | None) -> str | None:
    moment = units.moment(unix_seconds)
    return moment.isoformat() if moment else None
