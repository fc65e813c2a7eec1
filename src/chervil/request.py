"""What a running task knows about its job: `self.request`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from chervil import units
from chervil.client.options import NO_OPTIONS, JobOptions
from chervil.exceptions import Retry
from chervil.store.records import ClaimedJob


class Request:
    """One is made for every job, so all but the first few fields are worked out only when read."""

    hostname: str | None = None
    is_eager = False
    called_directly = False
    # Whether the task's function has been entered; a further call of the task is then a direct one.
    is_entered = False
    # Set by `Task.retry`. The job is retried even if the task swallows the exception, as in Celery.
    retrying: Retry | None = None
    outer: Request | None = None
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
