"""One attempt at a task, with its hooks and signals. Workers and eager calls both come through here."""

from __future__ import annotations

import inspect
import logging
import sys
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from functools import cached_property, partial
from types import AsyncGeneratorType, CoroutineType
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from chervil import signals, states
from chervil.app.request import Request, current_request, running
from chervil.app.retry import automatic
from chervil.app.tracebacks import format_error
from chervil.client.status import Status
from chervil.client.sync_async import AWAITED, BLOCKING, drive
from chervil.coroutines import Portal, running_loop, wait_for
from chervil.exceptions import Ignore, Parked, Reject, Replaced, Retry
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app.producer import Arguments
    from chervil.app.task import Task

log = logging.getLogger(__name__)

Seal = Callable[[str, Any], bytes]  # encodes the result of the job with this id
Call = tuple["TaskExecutor", Request, Seal | None]  # a decoded job; no `Seal` if nobody reads its result

_HOOKS = ("before_start", "on_success", "on_retry", "on_failure", "after_return")
_DEFERRED = frozenset({CoroutineType, AsyncGeneratorType})
ENDS_AN_ATTEMPT = (Exception, Parked, BaseExceptionGroup)  # a `TaskGroup` wraps `Parked` in a group


class ExceptionInfo:
    """The `einfo` that hooks and signals are given."""

    def __init__(self, exception: BaseException) -> None:
        self.exception = exception
        self.type = type(exception)
        self.tb = exception.__traceback__
        self.exc_info = (self.type, exception, self.tb)
        # Our own frames come first, and say nothing about the task.
        theirs = self.tb
        while theirs and theirs.tb_next and theirs.tb_frame.f_globals.get("__name__") == __name__:
            theirs = theirs.tb_next
        self.traceback = format_error(exception, theirs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Celery's instrumentations take the exception only from an instance of billiard's class."""
        return getattr(sys.modules.get("billiard.einfo"), "ExceptionInfo", ExceptionInfo)

    def __str__(self) -> str:
        return self.traceback


class AttemptResult(Struct):
    state: str
    value: Any  # the result, or the exception
    sealed: bytes | None = None
    einfo: ExceptionInfo | None = None

    @property
    def traceback(self) -> str | None:
        return self.einfo.traceback if self.einfo else None


class TaskExecutor:
    """Runs attempts at one task. `seal` encodes the value, so that one that cannot be stored is a failure.

    Give each attempt a `contextvars.Context` of its own. Call `run`, then send what follows the task, and
    then call `end`: receivers expect what a task causes to be published before `task_postrun`.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self._is_async = task.is_async
        self._is_wrapped = task.overrides("__call__")
        self._types = task._types
        self._has_hooks = any(task.overrides(hook) for hook in _HOOKS)
        # These mostly come from settings, which are too slow to read for every job.
        self.soft_limit = units.time_limit(f"soft_time_limit of {task.name}", task.soft_time_limit)
        self.ignore_result = task.ignore_result
        self.track_started = task.track_started

    def run(
        self, request: Request, seal: Seal | None = None, limit: AbstractContextManager[Any] | None = None
    ) -> AttemptResult:
        """Calls the task, between its hooks and signals."""
        current_request.set(request)
        request.definition, running[request.id] = self.task, request
        try:
            if self._has_hooks or signals.task_prerun.receivers:
                drive(self._before(request, _BLOCKING))
            if limit is None:
                value = self._call(request)
            else:
                with limit:
                    value = self._call(request)
            result = self._returned(request, value, seal)
        except ENDS_AN_ATTEMPT as error:
            if request.journal:
                drive(request.journal.end(BLOCKING, error))
            result = self._raised(request, error)
        finally:
            running.pop(request.id, None)
        if self._has_hooks or result.einfo or signals.task_success.receivers:
            drive(self._after(request, result, _BLOCKING))
        return result

    async def arun(
        self,
        request: Request,
        seal: Seal | None = None,
        limit: AbstractAsyncContextManager[Any] | None = None,
    ) -> AttemptResult:
        """Like `run`, for a task that is a coroutine."""
        current_request.set(request)
        request.definition, running[request.id] = self.task, request
        try:
            if self._has_hooks or signals.task_prerun.receivers:
                await self._before(request, _AWAITING)
            async with limit or nullcontext():
                value = await self._acall(request)
            result = self._returned(request, value, seal)
        except ENDS_AN_ATTEMPT as error:
            if request.journal:
                await request.journal.end(AWAITED, error)
            result = self._raised(request, error)
        finally:
            running.pop(request.id, None)
        if self._has_hooks or result.einfo or signals.task_success.receivers:
            await self._after(request, result, _AWAITING)
        return result

    def end(self, request: Request, result: AttemptResult) -> None:
        """Sends the last signals of an attempt. A success has only `task_postrun`."""
        drive(self._last(request, result, _BLOCKING))

    async def aend(self, request: Request, result: AttemptResult) -> None:
        """Like `end`, after `arun`."""
        await self._last(request, result, _AWAITING)

    def _enter(self, request: Request) -> Any:
        args, kwargs = self._arguments(request) if self._types else (request.args, request.kwargs)
        if self._is_wrapped:
            return self.task(*args, **kwargs)
        request.is_entered = True
        return self.task.run(*args, **kwargs)

    def _arguments(self, request: Request) -> Arguments:
        """The request keeps the plain data, which hooks are shown and a retry sends."""
        call = request.args, request.kwargs
        return self._types.load(*call) if self._types else call

    def _returned(self, request: Request, value: Any, seal: Seal | None) -> AttemptResult:
        if request.parked is not None:
            return AttemptResult(states.PENDING, request.parked)
        if request.retrying is not None:
            return _retried(request.retrying)
        if seal is None:
            return AttemptResult(states.SUCCESS, value)
        data = self._types.dump_result(value) if self._types else value
        return AttemptResult(states.SUCCESS, value, seal(request.step_id, data))

    def _call(self, request: Request) -> Any:
        value = self._acall(request) if self._is_async else self._enter(request)
        if type(value) in _DEFERRED:  # such as an `async def` under a decorator that is not one
            return wait_for(_resolved(value))
        return value if value is None else _unrolled(value)

    async def _acall(self, request: Request) -> Any:
        if self._is_wrapped and not inspect.iscoroutinefunction(type(self.task).__call__):
            value = await self._call_on_thread(request)
        else:
            value = await self._enter(request)
        return await _resolved(value) if type(value) in _DEFERRED else _unrolled(value)

    async def _call_on_thread(self, request: Request) -> Any:
        """Keeps a sync `__call__`, such as Flask's, inside its `with` block until the coroutine has ended.

        It is called on a twin of the task, which shares its attributes but has a `run` that blocks.
        """
        import asyncio

        portal = Portal(asyncio.get_running_loop())

        def run(*args: Any, **kwargs: Any) -> Any:
            coroutine = self.task.run(*args, **kwargs)
            return coroutine if running_loop() else _giving(portal.call(coroutine))

        twin = object.__new__(self._twin_class)
        object.__setattr__(twin, "__dict__", vars(self.task))
        object.__setattr__(twin, "run", run)
        args, kwargs = self._arguments(request)
        return await portal.serve(partial(twin, *args, **kwargs))

    @cached_property
    def _twin_class(self) -> type[Task]:
        kind = type(self.task)
        return type(kind.__name__, (kind,), {"__slots__": ("run",), "__module__": kind.__module__})

    def _raised(self, request: Request, error: BaseException) -> AttemptResult:
        if parked := request.parked or (isinstance(error, Parked) and error):
            return AttemptResult(states.PENDING, parked)
        if not isinstance(error, Exception):
            raise error
        if request.retrying and isinstance(error, Ignore | Reject) and not isinstance(error, Replaced):
            return _retried(request.retrying)  # in Celery it has been sent already
        if isinstance(error, Ignore):
            return AttemptResult(states.IGNORED, error)
        if isinstance(error, Reject):
            return AttemptResult(states.REJECTED, error, einfo=ExceptionInfo(error))
        try:
            retry = error if isinstance(error, Retry) else request.retrying or automatic(self.task, error)
        except Exception as mistake:  # in the task's retry options
            retry, error = None, mistake
        if retry is None:
            return AttemptResult(states.FAILURE, error, einfo=ExceptionInfo(error))
        return _retried(retry)

    async def _before(self, request: Request, tell: _Listeners) -> None:
        task = self.task
        await tell.send(signals.task_prerun, task, task=task, **_about(request))
        if self._has_hooks:
            await tell.call(task.before_start, request.id, request.args, request.kwargs)

    async def _after(self, request: Request, result: AttemptResult, tell: _Listeners) -> None:
        task, state, value, einfo = self.task, result.state, result.value, result.einfo
        call = request.id, request.args, request.kwargs
        _show_ending(request, result)
        if state == states.SUCCESS:
            if self._has_hooks:
                await tell.hook(task.on_success, value, *call)
            runtime = time.monotonic() - request.started
            await tell.send(signals.task_success, task, result=value, runtime=runtime)
        elif state == states.RETRY:
            await tell.hook(task.on_retry, value.exc, *call, einfo)
            await tell.send(signals.task_retry, task, request=request, reason=value, einfo=einfo)
        elif state == states.FAILURE:
            await tell.hook(task.on_failure, value, *call, einfo)
            await tell.send(signals.task_failure, task, **about_failure(request, value, einfo))
        if self._has_hooks and state in states.READY_STATES:
            await tell.hook(task.after_return, state, value, *call, einfo)

    async def _last(self, request: Request, result: AttemptResult, tell: _Listeners) -> None:
        task, state, value = self.task, result.state, result.value
        _show_ending(request, result)
        await tell.send(signals.task_postrun, task, task=task, retval=value, state=state, **_about(request))
        if state == states.REJECTED and not value.requeue:
            await tell.send(signals.task_failure, task, **about_failure(request, value, result.einfo))


class _Listeners:
    """Calls hooks and receivers, which may be `async def`. Unless `awaits`, no method here suspends."""

    def __init__(self, awaits: bool) -> None:
        self._awaits = awaits

    async def send(self, signal: signals.Signal, sender: object, **named: Any) -> None:
        if self._awaits:
            await signal.asend(sender, **named)
        else:
            signal.send(sender, **named)

    async def call(self, hook: Callable[..., object], *arguments: Any) -> None:
        if type(returned := hook(*arguments)) is CoroutineType:
            await returned if self._awaits else wait_for(returned)

    async def hook(self, hook: Callable[..., object], *arguments: Any) -> None:
        try:
            await self.call(hook, *arguments)
        except Exception as error:
            log.exception("The hook %s raised %r", getattr(hook, "__name__", hook), error)
            if request := current_request.get():
                about = about_failure(request, error, ExceptionInfo(error))
                sender = getattr(hook, "__self__", None)
                await self.send(signals.task_internal_error, sender, request=request, **about)


_BLOCKING, _AWAITING = _Listeners(awaits=False), _Listeners(awaits=True)


def call_hook(hook: Callable[..., object], *arguments: Any) -> None:
    """Calls a hook outside an attempt. Its exception is logged, and sent as `task_internal_error`."""
    drive(_BLOCKING.hook(hook, *arguments))


def _show_ending(request: Request, result: AttemptResult) -> None:
    """Celery stores a result before hooks and receivers run, so they expect to read it by its id."""
    if request.job and result.state in states.READY_STATES and not request.ignore_result:
        request.ending = Status(result.state, result.value, result.traceback)


def _retried(retry: Retry) -> AttemptResult:
    # As in Celery, hooks get the `Retry`. The text is that of its cause, which is the one worth reading.
    einfo = ExceptionInfo(retry.exc or retry)
    einfo.exception, einfo.type, einfo.exc_info = retry, Retry, (Retry, retry, einfo.tb)
    return AttemptResult(states.RETRY, retry, einfo=einfo)


def _unrolled(value: Any) -> Any:
    """A generator's body runs only as it is read, and must run even if nobody wants the result."""
    # The instance is asked first, since asking a class for what it lacks is slow.
    try:
        is_iterator = hasattr(value, "__next__") and hasattr(type(value), "__next__")
    except Exception:  # from a `__getattr__` such as `dict.__getitem__`
        return value
    return list(value) if is_iterator else value


async def _resolved(value: Any) -> Any:
    while type(value) is CoroutineType:
        value = await value
    return [item async for item in value] if type(value) is AsyncGeneratorType else _unrolled(value)


async def _giving(value: Any) -> Any:
    """For a wrapper that goes on to await what `run` has returned."""
    return value


def _about(request: Request) -> dict[str, Any]:
    return {"task_id": request.id, "args": request.args, "kwargs": request.kwargs}


def about_failure(request: Request, error: BaseException, einfo: ExceptionInfo | None) -> dict[str, Any]:
    return {"exception": error, "traceback": error.__traceback__, "einfo": einfo, **_about(request)}
