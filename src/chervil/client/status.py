"""How results, errors and reported states are written into a record, and read back in Celery's terms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from chervil import states
from chervil.codec import Codec
from chervil.codec.errors import describe_error, rebuild_error
from chervil.codec.serializers import PICKLE_NAMES
from chervil.codec.serializers import ResultBase as ResultBase
from chervil.codec.typed import simplify
from chervil.exceptions import ChervilError, DependencyFailed, EncodeError, RemoteTraceback, TaskRevokedError
from chervil.store.records import DEAD, SIGNAL, JobRecord, State

# The result of a task that raised `Ignore`. No sealed value looks like it.
IGNORED = b"ignored"

# An error must always fit, so a traceback keeps only its last part.
_MAX_TRACEBACK_CHARACTERS = 50_000


class Status(Struct, frozen=True):
    state: str
    value: Any = None  # the result, the exception, or what `update_state` gave
    traceback: str | None = None

    def throw_if_failed(self) -> None:
        if self.state not in states.PROPAGATE_STATES:
            return
        # An eager task's exception has a traceback of its own.
        if self.traceback and self.value.__traceback__ is None:
            raise self.value from RemoteTraceback(f"\n\n{self.traceback}")
        raise self.value


PENDING = Status(states.PENDING)


class TaskMeta(Struct, frozen=True):
    """What a result backend of Celery's has for a task."""

    id: str
    state: State  # ACTIVE for any that has not ended
    status: Status
    children: Sequence[Any]  # each in the form of `as_tuple()`
    details: Mapping[str, Any]  # by the names of `Job`'s attributes


Reading = JobRecord | TaskMeta  # what a backend knows of one job


class StatusCodec:
    """Everything here is signed with the job's id, so that one job's result cannot pass for another's."""

    def __init__(self, codec: Codec, error_codec: Codec, serializer: str, compression: str | None) -> None:
        self._codec = codec
        self._error_codec = error_codec
        self._serializer = serializer
        self._compression = compression

    def seal_value(self, job_id: str, value: Any) -> bytes:
        if isinstance(value, ResultBase) and self._serializer not in PICKLE_NAMES:
            value = value.as_tuple()
        return self._codec.seal(value, ("result", job_id), self._serializer, self._compression)

    def seal_error(self, job_id: str, error: BaseException, traceback: str | None = None) -> bytes:
        described = describe_error(error) | {
            "traceback": traceback and traceback[-_MAX_TRACEBACK_CHARACTERS:]
        }
        return self._error_codec.seal(described, ("error", job_id))

    def seal_meta(self, job_id: str, state: str, info: Any, **notes: Any) -> bytes:
        if isinstance(info, BaseException):
            info, notes = None, notes | {"error": describe_error(info)}
        return self._error_codec.seal({"state": state, "info": info, **notes}, ("meta", job_id))

    def seal_entry(self, job_id: str, kind: str, value: Any) -> bytes:
        return self._codec.seal(value, ("entry", kind, job_id), self._serializer, self._compression)

    def seal_signal(self, job_id: str, name: str, value: Any) -> bytes:
        """No annotation says what a wait expects, so a dataclass or a model goes as plain data."""
        try:
            return self.seal_entry(job_id, SIGNAL + name, value)
        except EncodeError:
            return self.seal_entry(job_id, SIGNAL + name, simplify(value))

    def open_entry(self, job_id: str, kind: str, sealed: bytes) -> Any:
        return self._codec.open(sealed, ("entry", kind, job_id))

    def open_value(self, job_id: str, sealed: bytes) -> Any:
        return self._codec.open(sealed, ("result", job_id))

    def open_error(self, job_id: str, sealed: bytes, state: str = states.FAILURE) -> Status:
        described = self._error_codec.open(sealed, ("error", job_id))
        traceback = described.get("traceback") if isinstance(described, dict) else None
        return Status(state, rebuild_error(described), traceback)

    def open_meta(self, record: JobRecord) -> dict[str, Any]:
        return self.open_notes(record.id, record.meta) if record.meta else {}

    def open_notes(self, job_id: str, sealed: bytes) -> dict[str, Any]:
        return dict(self._error_codec.open(sealed, ("meta", job_id)))

    def read(self, record: JobRecord, cause: JobRecord | None = None) -> Status:
        """`cause` is the record that `record.cause` names, whose error then stands for this job's."""
        match record.state:
            case State.COMPLETED if record.result == IGNORED:
                return self._reported(record) or Status(states.IGNORED)
            case State.COMPLETED:
                return Status(states.SUCCESS, record.result and self.open_value(record.id, record.result))
            case State.FAILED if record.cause:
                return self._inherited(record, cause)
            case State.CANCELLED if record.cause or not record.result:
                return Status(states.REVOKED, TaskRevokedError("revoked"))
            case State.CANCELLED if record.result:
                return self.open_error(record.id, record.result, states.REVOKED)
            case State.FAILED if record.result:
                return self.open_error(record.id, record.result)
            case State.FAILED:
                lost = ChervilError("The job did not run, because the store has lost some of its arguments.")
                return Status(states.FAILURE, lost)
        if reported := self._reported(record):
            return reported
        return self.open_error(record.id, record.result, states.RETRY) if record.result else PENDING

    def _reported(self, record: JobRecord) -> Status | None:
        return self.read_meta(record.id, record.meta) if record.meta else None

    def read_meta(self, job_id: str, sealed: bytes) -> Status:
        meta = self.open_notes(job_id, sealed)
        state, info = meta["state"], meta["info"]
        if "error" in meta or state in states.EXCEPTION_STATES:
            return Status(state, rebuild_error(meta.get("error", info)), meta.get("traceback"))
        return Status(state, info)

    def _inherited(self, record: JobRecord, cause: JobRecord | None) -> Status:
        if cause is not None and cause.state in DEAD and not cause.cause:
            status = self.read(cause)
            status.value.add_note(
                f"Job {record.id} did not run, because it depends on {cause.name}[{cause.id}]."
            )
            return Status(states.FAILURE, status.value, status.traceback)
        error = DependencyFailed(f"Job {record.id} did not run, because job {record.cause} did not succeed.")
        return Status(states.FAILURE, error)
