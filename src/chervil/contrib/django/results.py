"""`result_backend = "django-db"`: results in the tables of django-celery-results, as it writes them."""

from __future__ import annotations

import reprlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import msgspec
from asgiref.sync import SyncToAsync
from django.apps import apps
from django.db import DataError, Error, IntegrityError, connections, router, transaction
from django.utils import timezone

from chervil import signals, states
from chervil.app.execution import ExceptionInfo, call_hook
from chervil.app.request import Request
from chervil.app.task import Task
from chervil.broker.broker import result_format
from chervil.broker.follow_ups import extended, result_of, stored
from chervil.broker.protocol import ResultMessage, TaskMessage
from chervil.broker.results import BackendConfig, EncodedResult, ResultBackend, Tree, is_refused_by_database
from chervil.contrib.django.fixup import set_up
from chervil.exceptions import ImproperlyConfigured, Retry, TaskRevokedError
from chervil.store.common import pages
from chervil.utils.threads import PeriodicThread

if TYPE_CHECKING:
    from chervil.app import Chervil

_APP = "django_celery_results"
_READ = ("task_id", "status", "result", "traceback", "meta", "content_encoding", "date_done")

_pack = msgspec.msgpack.encode
_unpack = msgspec.msgpack.Decoder(dict[str, Any]).decode
_CLEANUP_SECONDS = 3_600.0


class DjangoBackend(ResultBackend):
    failures = (Error,)

    def encode(self, result: ResultMessage) -> bytes:
        fields, extra = self.format.to_fields(result), result.extra
        row = self._labels | {
            "status": result.status,
            "result": self._text(fields["result"]),
            "traceback": fields["traceback"] and fields["traceback"].replace("\0", "\\0"),
            "meta": self._text({"children": result.children}),
        }
        if "name" in extra:  # under result_extended
            row |= {
                "task_name": extra["name"],
                "periodic_task_name": extra.get("periodic_task_name"),
                "worker": extra.get("worker"),
                "task_args": self._text(reprlib.repr(tuple(extra.get("args") or ()))),
                "task_kwargs": self._text(reprlib.repr(extra.get("kwargs") or {})),
            }
        return _pack(row)

    def decode(self, task_id: str, data: bytes) -> ResultMessage:
        row = _unpack(data)
        value, meta = (self._value(row[column], row["content_encoding"]) for column in ("result", "meta"))
        fields = {key: row.get(key) for key in ("status", "traceback", "date_done")}
        return self.format.from_fields({**(meta or {}), **fields, "result": value}, task_id)

    def write(self, results: Sequence[EncodedResult]) -> None:
        with self._using(self._tasks) as tasks, transaction.atomic(tasks.db):
            for each in results:
                if self.takes_id(each.id):  # another would fail the whole batch, and could not be read
                    self._write(tasks, each.id, _unpack(each.data))

    def read(self, ids: Sequence[str], watch: bool = False) -> list[bytes | None]:
        with self._using(self._tasks) as tasks:
            rows = [row for page in pages(ids) for row in tasks.filter(task_id__in=page).values(*_READ)]
        found = {row["task_id"]: _pack(row | {"date_done": row["date_done"].isoformat()}) for row in rows}
        return [found.get(each) for each in ids]

    def forget(self, ids: Sequence[str]) -> None:
        with self._using(self._tasks) as tasks:
            for page in pages(ids):
                tasks.filter(task_id__in=page).delete()

    def remove_expired(self) -> None:
        for model in (self._tasks, self._groups) if self.expires else ():
            with self._using(model):
                model._default_manager.delete_expired(self.expires)

    def save_group(self, group_id: str, tree: Tree) -> None:
        with self._using(self._groups) as groups:
            groups.update_or_create(group_id=group_id, defaults=self._labels | {"result": self._text(tree)})

    def restore_group(self, group_id: str) -> Tree | None:
        with self._using(self._groups) as groups:
            group = groups.filter(group_id=group_id).first()
        tree: Tree | None = group and self._value(group.result, group.content_encoding)
        return tree

    def delete_group(self, group_id: str) -> None:
        with self._using(self._groups) as groups:
            groups.filter(group_id=group_id).delete()

    def takes_id(self, task_id: str) -> bool:
        # Every table has room for a UUID, and a producer need not set Django up to learn that.
        return len(task_id) <= 36 or len(task_id) <= self._tasks._meta.get_field("task_id").max_length

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, DataError | IntegrityError) or is_refused_by_database(error.__cause__)

    def close(self) -> None:
        """The connections are Django's."""

    def _write(self, tasks: Any, task_id: str, row: dict[str, Any]) -> None:
        row["date_done"] = timezone.now()
        if row["status"] == states.STARTED:
            row["date_started"] = row["date_done"]
        # The write comes first: on SQLite a transaction that has read cannot wait for the lock.
        if not tasks.filter(task_id=task_id).exclude(status=states.SUCCESS).update(**row):
            tasks.bulk_create([self._tasks(task_id=task_id, **row)], ignore_conflicts=True)

    @contextmanager
    def _using(self, model: Any) -> Iterator[Any]:
        """Yields the model's manager on the primary database, for reads too, since a replica may lag."""
        connection = connections[router.db_for_write(model)]
        with self.translating_errors():
            try:
                yield model._default_manager.using(connection.alias)
            except Error:
                if not connection.in_atomic_block:
                    connection.close()  # no request ends on our threads, so nothing else would mend it
                raise

    @cached_property
    def _tasks(self) -> Any:
        return _model("TaskResult")

    @cached_property
    def _groups(self) -> Any:
        return _model("GroupResult")

    @cached_property
    def _labels(self) -> dict[str, Any]:
        serializer = self.format.serializer
        return {"content_type": serializer.content_type, "content_encoding": serializer.content_encoding}

    def _text(self, value: object) -> str:
        data = self.format.policy.dump(self.format.serializer, value)
        return (b64encode(data) if self._labels["content_encoding"] == "binary" else data).decode()

    def _value(self, text: str | None, encoding: str) -> Any:
        if not text:
            return None
        return self.format.loads(b64decode(text) if encoding == "binary" else text.encode())


def _model(name: str) -> Any:
    set_up()
    if not apps.is_installed(_APP):
        raise ImproperlyConfigured(
            f"The result backend django-db needs {_APP!r} in INSTALLED_APPS. "
            "Install django-celery-results, add it there, and run migrate."
        )
    return apps.get_model(_APP, name)


class RowWriter:
    """Copies the states of a store's jobs into django-db's tables. A failed write is only logged."""

    def __init__(self, app: Chervil) -> None:
        self._conf = conf = app.conf
        unused = cast(Any, None)  # this backend has no need of a broker
        self._backend = DjangoBackend(BackendConfig("django-db", conf, result_format(conf), unused, unused))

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
            signals.worker_ready.connect(self._start_cleanup, dispatch_uid=__name__)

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

    def _start_cleanup(self, **_: Any) -> None:
        PeriodicThread("results", self._remove_expired, _CLEANUP_SECONDS)

    def _remove_expired(self) -> float:
        self._backend.remove_expired()
        connections.close_all()
        return _CLEANUP_SECONDS
