"""A backend for Django's Tasks API: `django.tasks`, or before Django 6 its backport, `django_tasks`."""

from __future__ import annotations

import inspect
import traceback
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import Any

import django
from django.conf import settings
from django.utils import timezone

from chervil.app import Chervil
from chervil.app.job import Job
from chervil.app.loader import load_app
from chervil.app.task import Task
from chervil.client.plan import store_priority
from chervil.exceptions import ImproperlyConfigured, InvalidOption
from chervil.store.records import ENDED, State
from chervil.utils import units

_API = (
    "django_tasks" if django.VERSION < (6,) or "django_tasks" in settings.INSTALLED_APPS else "django.tasks"
)
_base, _signals, _exceptions, _backends = (
    import_module(f"{_API}.{name}") for name in ("base", "signals", "exceptions", "backends.base")
)
_normalize = _base.normalize_json
_Status = _base.TaskResultStatus

_STATUSES = {
    State.ACTIVE: _Status.RUNNING,
    State.COMPLETED: _Status.SUCCESSFUL,
    State.FAILED: _Status.FAILED,
    State.CANCELLED: _Status.FAILED,
}
_WORKER = "chervil"  # a record does not say which worker ran it


class ChervilBackend(_backends.BaseTaskBackend):  # type: ignore[name-defined,misc]
    """A backend for Django's Tasks API. Name it as a `BACKEND` in the `TASKS` setting.

    Its one option, `app`, names the Chervil app to use, by default `chervil.contrib.django.app`. That app
    needs a store. It supports priorities, `run_after`, async tasks and `get_result`.
    """

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    @cached_property
    def app(self) -> Chervil:
        if unknown := sorted(self.options.keys() - {"app"}):
            raise ImproperlyConfigured(f"The task backend has no option {unknown[0]!r}. The only one is app.")
        return load_app(self.options.get("app", "chervil.contrib.django.app"))

    def validate_task(self, task: Any) -> None:
        """Registers a task when Django defines it, so that a worker runs only declared functions."""
        super().validate_task(task)
        if task.module_path not in self.app.tasks:
            self.app.task(self._wrap(task), name=task.module_path, bind=True, definition=task)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        self.app.client.require_records("Django's Tasks API")
        args, kwargs = _normalize(args), _normalize(kwargs)
        sent = self.app.tasks[task.module_path].apply_async(
            args,
            kwargs,
            queue=task.queue_name,
            # Django runs higher numbers first, whichever way this app counts.
            priority=store_priority(self.app.conf, task.priority) if task.priority else None,
            eta=task.run_after and task.run_after.astimezone(),
        )
        result = self._result(task, sent.id, _Status.READY, args, kwargs, enqueued_at=timezone.now())
        _signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        try:
            job = self.app.job(result_id)
        except InvalidOption:  # no job can have such an id
            job = None
        if job and job.name not in self.app.tasks:
            self.app.import_tasks()
        task = job and getattr(self.app.tasks.get(job.name), "definition", None)
        if not job or not task:
            raise _exceptions.TaskResultDoesNotExist(result_id)
        return self._read(task, job)

    def _read(self, task: Any, job: Job) -> Any:
        error = job.error if job.state in ENDED else None
        result = self._result(
            replace(task, queue_name=job.queue, priority=job.priority, backend=self.alias),
            job.id,
            _STATUSES.get(job.state, _Status.READY),
            job.args or [],
            job.kwargs or {},
            enqueued_at=job.created_at,
            started_at=job.started_at,
            last_attempted_at=job.started_at,
            finished_at=job.ended_at,
            worker_ids=[_WORKER] * (job.attempts + job.losses),
            errors=[_task_error(error, job.traceback)] if error else [],
        )
        return _with(result, _return_value=job.result)

    def _result(self, task: Any, job_id: str, status: Any, args: Any, kwargs: Any, **known: Any) -> Any:
        times = dict.fromkeys(("enqueued_at", "started_at", "last_attempted_at", "finished_at"))
        fields = {**times, "errors": [], "worker_ids": [], **known}
        return _base.TaskResult(
            task=task, id=job_id, status=status, args=args, kwargs=kwargs, backend=self.alias, **fields
        )

    def _wrap(self, task: Any) -> Any:
        def run(bound: Task, /, *args: Any, **kwargs: Any) -> Any:
            with _Attempt(self, task, bound) as attempt:
                return attempt.returned(task.func(*attempt.context, *args, **kwargs))

        async def arun(bound: Task, /, *args: Any, **kwargs: Any) -> Any:
            with _Attempt(self, task, bound) as attempt:
                return attempt.returned(await task.func(*attempt.context, *args, **kwargs))

        return arun if inspect.iscoroutinefunction(task.func) else run


class _Attempt:
    """Sends Django's signals around one run."""

    def __init__(self, backend: ChervilBackend, task: Any, bound: Task) -> None:
        request, now = bound.request, timezone.now()
        earlier = request.retries + (request.job.losses if request.job else 0)
        self._sender = type(backend)
        self._result = backend._result(
            task,
            request.id or "",
            _Status.RUNNING,
            request.args,
            request.kwargs,
            enqueued_at=units.moment(request.job.created_at) if request.job else now,
            started_at=now,
            last_attempted_at=now,
            worker_ids=[_WORKER] * earlier + [request.hostname],
        )
        self.context = [_base.TaskContext(task_result=self._result)] if task.takes_context else []

    def returned(self, value: object) -> Any:
        return _with(self._result, _return_value=_normalize(value))._return_value

    def __enter__(self) -> _Attempt:
        _signals.task_started.send_robust(self._sender, task_result=self._result)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error:
            self._result.errors.append(_task_error(error, "".join(traceback.format_exception(error))))
        _with(
            self._result, status=_Status.FAILED if error else _Status.SUCCESSFUL, finished_at=timezone.now()
        )
        _signals.task_finished.send_robust(self._sender, task_result=self._result)


def _task_error(error: BaseException, text: str | None) -> Any:
    kind = type(error)
    return _base.TaskError(
        exception_class_path=f"{kind.__module__}.{kind.__qualname__}", traceback=text or ""
    )


def _with(result: Any, **fields: Any) -> Any:
    for name, value in fields.items():
        object.__setattr__(result, name, value)  # it is frozen, and this is how Django's backends do it
    return result
