"""A task's state as Celery's result stores keep it."""

from __future__ import annotations

from base64 import b64decode, b64encode
from datetime import datetime
from typing import Any

import msgspec

from chervil.broker.protocol.message import Policy
from chervil.broker.protocol.tasks import read_moment
from chervil.codec import Codec, Keys, compress, decompress, find_serializer
from chervil.codec.errors import describe_error, rebuild_error
from chervil.codec.serializers import ResultBase
from chervil.exceptions import DecodeError, RemoteError
from chervil.states import EXCEPTION_STATES
from chervil.utils.redaction import encodable

EXTENDED_FIELDS = ("name", "args", "kwargs", "worker", "retries", "queue")  # besides stamps
_COMPRESSED = b"\0celery-compressed\0"
# A seal follows the traceback, the one field of free text that every result store has.
_SEAL = "\n[chervil seal] "
_MAX_TRACEBACK_CHARACTERS = 50_000


class ResultMessage(msgspec.Struct):
    """A task's state and value, as a result backend keeps it. `ResultFormat` reads and writes it.

    `result` is the value, the exception, or what `update_state` gave. The other fields are `task_id`,
    `status`, `traceback`, `date_done`, `children`, and `extra`, which has those of `result_extended`.
    """

    task_id: str
    status: str
    result: Any = None  # the value, the exception, or what `update_state` gave
    traceback: str | None = None
    date_done: datetime | None = None
    children: list[Any] = []
    extra: dict[str, Any] = {}  # group_id, parent_id, and the fields of `result_extended`


class _Fields(msgspec.Struct, gc=False):
    status: str
    task_id: str | None = None
    result: Any = None
    traceback: str | None = None
    date_done: Any = None
    children: list[Any] | None = None


class ResultFormat:
    """Encodes and decodes results as Celery's backends keep them.

    A stored result does not name its serializer, so writer and reader must agree on it. With keys, a result
    also holds a protected copy of itself, bound to its task's id. Celery can still read a signed result;
    of an encrypted one, it sees only the state.
    """

    def __init__(
        self,
        serializer: str = "json",
        compression: str | None = None,
        policy: Policy | None = None,
        signing_keys: Keys | None = None,
        verify: bool = True,
        encryption_keys: Keys | None = None,
    ) -> None:
        self.serializer = find_serializer(serializer)
        self.policy = policy or Policy(serializer)
        self.has_keys = signing_keys is not None or encryption_keys is not None
        self._compression = compression
        self._codec = Codec(serializer, self.policy.max_bytes, signing_keys, verify, encryption_keys)

    def encode(self, result: ResultMessage) -> bytes:
        """Returns the bytes that a key-value backend such as Redis stores."""
        return self.dumps(self.to_fields(result))

    def decode(self, data: bytes, task_id: str | None = None) -> ResultMessage:
        """Parses stored bytes. Give `task_id` if you know it, to check a signature against it."""
        return self.from_fields(self.loads(data), task_id)

    def dumps(self, value: object) -> bytes:
        data = self.policy.dump(self.serializer, value)
        if self._compression:
            data, label = compress(data, self._compression)
            return b"%s%s\0%s" % (_COMPRESSED, label.encode(), data)
        return data

    def loads(self, data: bytes) -> Any:
        serializer = self.policy.accept.admit(self.serializer.name)
        if data.startswith(_COMPRESSED):
            label, _, packed = data.removeprefix(_COMPRESSED).partition(b"\0")
            data = decompress(packed, label.decode("latin-1"), self.policy.max_bytes)
        return self.policy.load(serializer, data)

    def to_fields(self, result: ResultMessage) -> dict[str, Any]:
        value, traceback = self.plain(result), result.traceback
        if traceback:
            traceback = encodable(traceback[-_MAX_TRACEBACK_CHARACTERS:])
        if self.has_keys:
            value, traceback = self._sealed(result, value, traceback)
        return {
            "status": result.status,
            "result": value,
            "traceback": traceback,
            "children": result.children,
            "date_done": result.date_done and result.date_done.isoformat(),
            "task_id": result.task_id,
            **result.extra,
        }

    def from_fields(self, source: object, task_id: str | None = None) -> ResultMessage:
        try:
            fields = msgspec.convert(source, _Fields)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise DecodeError(f"The stored value is not a task's result: {error}") from error
        assert isinstance(source, dict)
        task_id = task_id or fields.task_id or ""
        status, value, traceback = self._opened(task_id, fields)
        return ResultMessage(
            task_id,
            status,
            self.rich(status, value),
            traceback,
            read_moment("date_done", fields.date_done),
            fields.children or [],
            {key: source[key] for key in source.keys() - _Fields.__struct_fields__},
        )

    def plain(self, result: ResultMessage) -> Any:
        # The value to serialize. With pickle, Celery expects the exception itself.
        is_error = isinstance(result.result, BaseException) and result.status != "SUCCESS"
        if is_error and self.serializer.name != "pickle":
            return describe_error(result.result, self.serializer.name, for_celery=True)
        if isinstance(result.result, ResultBase) and self.serializer.name != "pickle":
            return result.result.as_tuple()
        return result.result

    def rich(self, status: str, value: object) -> Any:
        is_described = status in EXCEPTION_STATES and not isinstance(value, Exception)
        return rebuild_error(value) if is_described else value

    def _sealed(self, result: ResultMessage, value: object, traceback: str | None) -> tuple[Any, str]:
        contents = result.status, value, traceback
        blob = self._codec.seal(contents, ("result", result.task_id), self.serializer.name)
        if self._codec.cipher:
            hidden = RemoteError("The error is encrypted.") if result.status in EXCEPTION_STATES else None
            value, traceback = hidden and describe_error(hidden), None
        return value, f"{traceback or ''}{_SEAL}{b64encode(blob).decode()}"

    def _opened(self, task_id: str, fields: _Fields) -> tuple[str, Any, str | None]:
        _, is_sealed, seal = (fields.traceback or "").rpartition(_SEAL)
        if not is_sealed:
            if self._codec.verifier:
                self._codec.verifier.verify(None, None, b"")
            return fields.status, fields.result, fields.traceback
        try:
            blob = b64decode(seal)
        except ValueError as error:
            raise DecodeError(f"The result's protected copy is damaged: {error}") from error
        match self._codec.open(blob, ("result", task_id)):
            case [str() as status, value, str() | None as traceback]:
                return status, value, traceback
        raise DecodeError("The result's protected copy lacks a state, a value or a traceback.")
