"""The result backends that only Celery has, such as Cassandra and S3, through Celery's own classes.

Celery's class knows the server and the layout. Values and errors are still encoded and decoded here, so
`accept_content`, the size limits and the keys apply as they do on any other backend.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any

import celery
from celery.app.backends import by_url
from celery.app.defaults import _TO_NEW_KEY
from celery.app.task import Context
from celery.backends.base import Backend
from celery.result import result_from_tuple

from chervil import states
from chervil.broker.follow_ups import all_ready, read_tree
from chervil.broker.protocol import ResultFormat, ResultMessage
from chervil.broker.results import (
    BackendConfig,
    ChordPart,
    CountingBackend,
    EncodedResult,
    ResultBackend,
    Tree,
    as_bytes,
    as_stored,
    count_leaves,
    unknown_backend,
)
from chervil.exceptions import ChervilError, DecodeError, ImproperlyConfigured, StoreUnavailable
from chervil.utils import uuid
from chervil.utils.redaction import redact

_UNREADABLE = b"\0unreadable\0"  # with the reason, in place of a result, so that the rest of a batch is read
_LONGEST_FILE_ID = 200  # bytes, which leaves room for a key's prefix in a file's name
# Settings that Celery's class would act on, though they are dealt with here.
_WITHHELD = (
    *("broker_", "task_", "worker_", "beat_", "accept_content", "result_accept_content"),
    *("result_serializer", "result_compression", "result_extended", "result_backend_always_retry"),
)


def open_borrowed(config: BackendConfig) -> ResultBackend:
    conf = config.conf
    app = celery.Celery(broker="memory://", set_as_current=False, fixups=[])
    settings = {_TO_NEW_KEY.get(key, key): conf[key] for key in conf.changed if not key.startswith(_WITHHELD)}
    app.conf.update(settings, result_expires=conf.result_expires)
    named = conf.result_backend if isinstance(conf.result_backend, type) else config.url
    try:
        kind, url = by_url(named, app.loader)
    except (ImportError, AttributeError, celery.exceptions.ImproperlyConfigured) as error:
        raise unknown_backend(config.url) from error
    if not (isinstance(kind, type) and issubclass(kind, Backend)) or kind.__module__.startswith("chervil."):
        raise unknown_backend(config.url)
    adapted = _adapted(kind, config.format)
    app._get_backend = partial(adapted, app=app, url=url)
    return (_Counting if getattr(kind, "implements_incr", False) else BorrowedBackend)(config, app)


def _adapted(kind: type[Any], format: ResultFormat) -> Any:
    serializer, policy = format.serializer, format.policy
    compresses = getattr(kind, "supports_result_compression", False)

    class Adapted(kind):  # type: ignore[misc]
        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments)
            self.serializer, self.content_encoding = serializer.name, "binary"

        def encode(self, data: object) -> bytes | str:
            return as_stored(format, format.dumps(data) if compresses else policy.dump(serializer, data))

        def decode(self, payload: bytes | str | None) -> Any:
            return payload and format.loads(as_bytes(payload))

        def exception_to_python(self, described: object) -> object:
            return described

        def current_task_children(self, request: Any = None) -> Any:
            return request.children

        def _get_result_meta(self, *arguments: Any, **named: Any) -> Any:
            request = named["request"] if "request" in named else arguments[3]
            return request.fields | super()._get_result_meta(*arguments, **named)

    return Adapted


class BorrowedBackend(ResultBackend):
    failures = (Exception,)  # of any driver

    def __init__(self, config: BackendConfig, app: Any) -> None:
        super().__init__(config)
        self._app = app
        self._is_on_disk = config.url.startswith("file:")
        try:
            # Celery's classes are safe across neither threads nor forks, so each call borrows an instance.
            self._idle: dict[int, list[Any]] = {os.getpid(): [app._get_backend()]}
        except Exception as error:
            reason = redact(" ".join(str(error).split()))
            raise ImproperlyConfigured(f"Celery cannot use the backend {self.location}: {reason}") from error

    def encode(self, result: ResultMessage) -> bytes:
        return self.format.policy.dump(self.format.serializer, self.format.to_fields(result))

    def decode(self, task_id: str, data: bytes) -> ResultMessage:
        if data.startswith(_UNREADABLE):
            raise DecodeError(data.removeprefix(_UNREADABLE).decode())
        return super().decode(task_id, data)

    def write(self, results: Sequence[EncodedResult]) -> None:
        for result in results:
            if self.takes_id(result.id):
                self._write(result)

    def _write(self, result: EncodedResult) -> None:
        """Drivers do not say when the data is at fault. It is if it fails twice, while a probe is stored."""
        for is_last_try in (False, True):
            try:
                return self._store(result)
            except StoreUnavailable as error:
                probe = uuid()
                self._store(EncodedResult(probe, self.encode(ResultMessage(probe, states.SUCCESS))))
                self.forget([probe])
                if is_last_try:
                    raise self.refused(redact(str(error.__cause__))[:200]) from error
        return None

    def _store(self, result: EncodedResult) -> None:
        try:
            fields = self.format.policy.load(self.format.serializer, result.data)
        except ChervilError as error:
            raise self.refused(error) from error
        request = Context(id=result.id, children=fields["children"], fields=fields)
        arguments = result.id, fields["result"], fields["status"], fields["traceback"]
        with self._backend() as backend:
            try:
                backend._store_result(*arguments, request=request)
            except DecodeError:  # it reads the earlier result first, which a crash may have cut short
                backend.forget(result.id)
                backend._store_result(*arguments, request=request)

    def read(self, ids: Sequence[str], watch: bool = False) -> list[bytes | None]:
        with self._backend() as backend:
            return [self._read(backend, each) if self.takes_id(each) else None for each in ids]

    def _read(self, backend: Any, task_id: str) -> bytes | None:
        try:
            fields = backend.get_task_meta(task_id, cache=False)
            if fields["status"] == states.PENDING and fields.get("result") is None:
                return None
            if isinstance(date := fields.get("date_done"), datetime):
                fields["date_done"] = date.isoformat()
            return self.format.policy.dump(self.format.serializer, fields)
        except (ChervilError, KeyError, TypeError) as error:
            return _UNREADABLE + f"The stored result cannot be read: {error}".encode(errors="replace")

    def forget(self, ids: Sequence[str]) -> None:
        with self._backend() as backend:
            for task_id in filter(self.takes_id, ids):
                with suppress(FileNotFoundError):
                    backend.forget(task_id)

    def takes_id(self, task_id: str) -> bool:
        is_file_name = (
            task_id.isprintable() and "/" not in task_id and len(task_id.encode()) <= _LONGEST_FILE_ID
        )
        return is_file_name or not self._is_on_disk

    def remove_expired(self) -> None:
        with self._backend() as backend:
            backend.cleanup()

    def save_group(self, group_id: str, tree: Tree) -> None:
        with self._backend("_save_group") as backend:
            backend.save_group(group_id, result_from_tuple(tree, self._app))

    def restore_group(self, group_id: str) -> Tree | None:
        with self._backend("_restore_group") as backend:
            found = backend.restore_group(group_id, cache=False)
        members = getattr(found, "results", found)  # some classes give a list, and some a group
        return None if found is None else [[group_id, None], [each.as_tuple() for each in members]]

    def delete_group(self, group_id: str) -> None:
        with self._backend("_delete_group") as backend, suppress(FileNotFoundError):
            backend.delete_group(group_id)

    def close(self) -> None:
        for backend in self._idle.pop(os.getpid(), ()):
            backend.process_cleanup()

    @contextmanager
    def _backend(self, group_method: str | None = None) -> Iterator[Any]:
        idle, backend = self._idle.setdefault(os.getpid(), []), None
        with self.translating_errors():
            with suppress(IndexError):
                backend = idle.pop()
            backend = backend or self._app._get_backend()
            try:
                if group_method and not hasattr(backend, group_method):
                    raise self._keeps_no_groups()
                yield backend
            finally:
                idle.append(backend)


class _Counting(BorrowedBackend, CountingBackend):
    """DynamoDB and Google Cloud Storage, where Celery counts a chord's members and sends no task to poll."""

    def open_chord(self, group_id: str, size: int, tree: Tree) -> None:
        with self._backend() as backend:
            backend._apply_chord_incr((group_id, result_from_tuple(tree, self._app).results), None)

    def count_part(self, part: ChordPart) -> bool:
        if (tree := self.restore_group(part.group_id)) is None:
            return False
        with self._backend() as backend:
            count = backend.incr(backend.get_key_for_chord(part.group_id))
        # A member that runs again is counted again, so the count only says when it is worth looking.
        return count >= count_leaves(tree) and all_ready(read_tree(self, tree[1]))

    def close_chord(self, group_id: str) -> None:
        self.delete_group(group_id)
        with self._backend() as backend:
            backend.delete(backend.get_key_for_chord(group_id))
