"""Copies how a store's jobs end into django-db's tables, which projects query and show in their admin."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from asgiref.sync import SyncToAsync
from django.db import connections

from chervil import signals, states
from chervil.app.execution import ExceptionInfo, call_hook
from chervil.app.request import Request
from chervil.app.task import Task
from chervil.broker.broker import result_format
from chervil.broker.follow_ups import extended, result_of, stored
from chervil.broker.protocol import TaskMessage
from chervil.broker.results.base import Context
from chervil.contrib.django.results import DjangoBackend
from chervil.exceptions import Retry, TaskRevokedError
from chervil.utils.threads import PeriodicThread

if TYPE_CHECKING:
    from chervil.app import Chervil

_CLEANUP_SECONDS = 3_600.0


class RowWriter:
    """The job's record stays the truth, so a row that cannot be written is only logged."""

    def __init__(self, app: Chervil) -> None:
        self._conf = conf = app.conf
        unused = cast(Any, None)  # this backend has no need of a broker
        self._backend = DjangoBackend(Context("django-db", conf, result_format(conf), unused, unused))

    def connect(self) -> None:
        for signal, receiver in (
            (signals.task_prerun, self._started),
            (signals.task_success, self._succeeded),
            (signals.task_retry, self._retried),
            (signals.task_failure, self._failed),
            (signals.task_revoked, self._revoked),
        ):
            signal.connect(receiver, dispatch_uid=__name__)
        if self._conf.broker_url is None:  # with one, the worker removes expired rows as it serves that
            signals.worker_ready.connect(self._keep_tidy, dispatch_uid=__name__)

    def _started(self, sender: Task, **_: Any) -> None:
        if sender.track_started:
            self._write(sender, sender.request, states.STARTED, {"hostname": sender.request.hostname})

    def _succeeded(self, sender: Task, result: Any, **_: Any) -> None:
        self._write(sender, sender.request, states.SUCCESS, result)

    def _retried(self, sender: Task, reason: Retry, einfo: ExceptionInfo, **_: Any) -> None:
        self._write(sender, sender.request, states.RETRY, reason.exc or reason, einfo.traceback)

    def _failed(self, sender: Task, exception: BaseException, einfo: ExceptionInfo, **_: Any) -> None:
        self._write(sender, sender.request, states.FAILURE, exception, einfo.traceback)

    def _revoked(self, sender: Task, request: Request, expired: bool, **_: Any) -> None:
        self._write(sender, request, states.REVOKED, TaskRevokedError("expired" if expired else "revoked"))

    def _write(self, task: Task, request: Request, state: str, value: Any, trace: str | None = None) -> None:
        is_written = request.adapter and request.adapter.writes_result_backend
        if request.is_eager or is_written or not self._is_kept(task, request, state):
            return
        call = TaskMessage(task.name, id=str(request.id), args=request.args, kwargs=request.kwargs)
        call.retries, call.headers = request.retries, request.headers or {}
        result = extended(self._conf, call, result_of(call, state, value, trace), worker=request.hostname)
        rows = [stored(self._backend, call, result)]
        if task.is_async:  # Django refuses queries on the loop
            SyncToAsync.single_thread_executor.submit(call_hook, self._backend.write, rows)
        else:
            self._backend.write(rows)

    def _is_kept(self, task: Task, request: Request, state: str) -> bool:
        is_ignored = task.ignore_result if request.ignore_result is None else request.ignore_result
        return not is_ignored or (state == states.FAILURE and task.store_errors_even_if_ignored)

    def _keep_tidy(self, **_: Any) -> None:
        PeriodicThread("results", self._remove_expired, _CLEANUP_SECONDS)

    def _remove_expired(self) -> float:
        self._backend.remove_expired()
        connections.close_all()
        return _CLEANUP_SECONDS
