"""One attempt at a task, with its hooks and signals. Workers and eager calls both come through here."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from chervil import signals, states
from chervil.app.request import Request, current_request
from chervil.app.retry import automatic
from chervil.app.tracebacks import format_error
from chervil.exceptions import Ignore, Reject, Retry
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app.task import Task

log = logging.getLogger(__name__)

Seal = Callable[[str, Any], bytes]  # encodes the result of the job with this id
Call = tuple["TaskExecutor", Request, Seal | None]  # a decoded job; no `Seal` if nobody reads its result

_HOOKS = ("before_start", "on_success", "on_retry", "on_failure", "after_return")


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
    """Runs attempts at one task. `seal` encodes the value, so that one that cannot be stored is a failure."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._is_wrapped = task.overrides("__call__")
        self._has_hooks = any(task.overrides(hook) for hook in _HOOKS)
        # These mostly come from settings, which are too slow to read for every job.
        self.soft_limit = units.time_limit(f"soft_time_limit of {task.name}", task.soft_time_limit)
        self.ignore_result = task.ignore_result
        self.track_started = task.track_started

    def run(
        self, request: Request, seal: Seal | None = None, limit: AbstractContextManager[Any] | None = None
    ) -> AttemptResult:
        token = current_request.set(request)
        try:
            self._begin(request)
            if limit is None:
                value = self._call(request)
            else:
                with limit:
                    value = self._call(request)
            result = _returned(request, value, seal)
        except Exception as error:
            return self._finish(request, self._raised(request, error))
        else:
            return self._finish(request, result)
        finally:
            current_request.reset(token)

    async def arun(
        self,
        request: Request,
        seal: Seal | None = None,
        limit: AbstractAsyncContextManager[Any] | None = None,
    ) -> AttemptResult:
        token = current_request.set(request)
        try:
            self._begin(request)
            async with limit or nullcontext():
                value = await self._enter(request)
            result = _returned(request, _unrolled(value), seal)
        except Exception as error:
            return self._finish(request, self._raised(request, error))
        else:
            return self._finish(request, result)
        finally:
            current_request.reset(token)

    def _begin(self, request: Request) -> None:
        task, args, kwargs = self.task, request.args, request.kwargs
        if signals.task_prerun.receivers:
            signals.task_prerun.send(task, task_id=request.id, task=task, args=args, kwargs=kwargs)
        if self._has_hooks:
            task.before_start(request.id or "", args, kwargs)

    def _enter(self, request: Request) -> Any:
        if self._is_wrapped:
            return self.task(*request.args, **request.kwargs)
        request.is_entered = True
        return self.task.run(*request.args, **request.kwargs)

    def _call(self, request: Request) -> Any:
        value = self._enter(request)
        if type(value) is CoroutineType:  # an `async def` under a decorator that is not one
            import asyncio

            value = asyncio.run(value)
        return _unrolled(value)

    def _raised(self, request: Request, error: Exception) -> AttemptResult:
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

    def _finish(self, request: Request, result: AttemptResult) -> AttemptResult:
        task, state, value, einfo = self.task, result.state, result.value, result.einfo
        if state == states.SUCCESS:
            if self._has_hooks:
                call_hook(task.on_success, value, request.id, request.args, request.kwargs)
            if signals.task_success.receivers:
                signals.task_success.send(task, result=value, runtime=time.monotonic() - request.started)
        elif state == states.RETRY:
            call_hook(task.on_retry, value.exc, request.id, request.args, request.kwargs, einfo)
            signals.task_retry.send(task, request=request, reason=value, einfo=einfo)
        elif state == states.FAILURE:
            call_hook(task.on_failure, value, request.id, request.args, request.kwargs, einfo)
            signals.task_failure.send(
                task, exception=value, traceback=value.__traceback__, einfo=einfo, **_about(request)
            )
        if self._has_hooks and state in states.READY_STATES:
            call_hook(task.after_return, state, value, request.id, request.args, request.kwargs, einfo)
        if signals.task_postrun.receivers:
            signals.task_postrun.send(task, task=task, retval=value, state=state, **_about(request))
        return result


def _returned(request: Request, value: Any, seal: Seal | None) -> AttemptResult:
    if request.retrying is not None:
        return _retried(request.retrying)
    return AttemptResult(states.SUCCESS, value, seal(request.id or "", value) if seal else None)


def _retried(retry: Retry) -> AttemptResult:
    return AttemptResult(states.RETRY, retry, einfo=ExceptionInfo(retry.exc or retry))


def _unrolled(value: Any) -> Any:
    """A generator's body runs only as it is read, and must run even if nobody wants the result."""
    return list(value) if hasattr(value, "__next__") else value


def _about(request: Request) -> dict[str, Any]:
    return {"task_id": request.id, "args": request.args, "kwargs": request.kwargs}


def call_hook(hook: Callable[..., object], *arguments: Any) -> None:
    try:
        hook(*arguments)
    except Exception as error:
        log.exception("The hook %s raised %r", getattr(hook, "__name__", hook), error)
        if signals.task_internal_error.receivers and (request := current_request.get()):
            signals.task_internal_error.send(
                getattr(hook, "__self__", None),
                request=request,
                exception=error,
                traceback=error.__traceback__,
                einfo=ExceptionInfo(error),
                **_about(request),
            )
