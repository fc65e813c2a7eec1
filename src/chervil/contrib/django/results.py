"""`result_backend = "django-db"`: results in the tables of django-celery-results, as it writes them."""

from __future__ import annotations

import reprlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import msgspec
from django.apps import apps
from django.db import DataError, Error, IntegrityError, connections, router, transaction
from django.utils import timezone

from chervil import states
from chervil.broker.protocol import ResultMessage
from chervil.broker.results.base import ResultBackend, Stored, Tree, is_refused_by_database
from chervil.contrib.django.fixup import set_up
from chervil.exceptions import ImproperlyConfigured
from chervil.store.calls import pages

_APP = "django_celery_results"
_READ = ("task_id", "status", "result", "traceback", "meta", "content_encoding", "date_done")

_pack = msgspec.msgpack.encode
_unpack = msgspec.msgpack.Decoder(dict[str, Any]).decode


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

    def write(self, results: Sequence[Stored]) -> None:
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
        """Also reads from the database that is written to, since a replica may lag."""
        connection = connections[router.db_for_write(model)]
        with self.reaching():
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
