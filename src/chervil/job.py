"""A job's record as users see it: `app.job(id)`."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from chervil import states, units
from chervil.client.options import payload_context
from chervil.store.changes import Delete, Revive
from chervil.store.records import MAX_HISTORY, Entry, JobRecord, State

if TYPE_CHECKING:
    from chervil.app import Chervil


class PastAttempt(Struct, frozen=True):
    """An attempt that did not end its job."""

    ended_at: datetime | None
    was_lost: bool  # its process or worker died; otherwise it asked for a retry
    error: BaseException | None = None
    traceback: str | None = None


class Job:
    """A snapshot of one job. `refresh` reads it again, as does each method that changes it."""

    def __init__(self, app: Chervil, record: JobRecord) -> None:
        self.app = app
        self.record = record

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def queue(self) -> str:
        return self.record.queue

    @property
    def state(self) -> State:
        return self.record.state

    @property
    def retries(self) -> int:
        return self.record.retries

    @property
    def losses(self) -> int:
        return self.record.losses

    @property
    def created_at(self) -> datetime | None:
        return units.moment(self.record.created_at)

    @property
    def due_at(self) -> datetime | None:
        return units.moment(self.record.due_at)

    @property
    def started_at(self) -> datetime | None:
        return units.moment(self.record.started_at)

    @property
    def ended_at(self) -> datetime | None:
        return units.moment(self.record.ended_at)

    @property
    def args(self) -> list[Any] | None:
        """None once success has dropped arguments of over 1 KB."""
        return self._arguments()[0]

    @property
    def kwargs(self) -> dict[str, Any] | None:
        return self._arguments()[1]

    @property
    def result(self) -> Any:
        status = self.app.client.status(self.record)
        return status.value if status.state == states.SUCCESS else None

    @property
    def error(self) -> BaseException | None:
        """Why it failed or was cancelled; while it is live, the error of its last retry."""
        status = self.app.client.status(self.record)
        return status.value if status.state in states.EXCEPTION_STATES else None

    @property
    def traceback(self) -> str | None:
        return self.app.client.status(self.record).traceback

    def history(self) -> list[PastAttempt]:
        """Its retries and lost attempts, oldest first. The store keeps the first hundred."""
        attempts: list[PastAttempt] = []
        after = 0
        while entries := self.app.client.store.read_log("job", self.id, after, MAX_HISTORY):
            attempts += [self._attempt(entry) for entry in entries if entry.kind in ("retry", "lost")]
            after = entries[-1].id
        return attempts

    def refresh(self) -> bool:
        """False if the record is gone; the snapshot then stays as it was."""
        [record] = self.app.client.records([self.id])
        self.record = record or self.record
        return record is not None

    def retry(self) -> bool:
        """Runs a failed or cancelled job again. False if it is neither."""
        return self._refreshed(self.app.client.change([self.id], Revive()))

    def cancel(self, terminate: bool = False) -> bool:
        """As `control.revoke`. False if the job has already ended."""
        return self._refreshed(self.app.control.revoke(self.id, terminate=terminate))

    def delete(self) -> bool:
        return bool(self.app.client.change([self.id], Delete()))

    def _refreshed(self, changed: list[str]) -> bool:
        self.refresh()
        return bool(changed)

    def _arguments(self) -> tuple[list[Any] | None, dict[str, Any] | None]:
        record = self.record
        if record.payload is None:
            return None, None
        context = payload_context(record.name, record.id, record.options, record.links)
        args, kwargs = self.app.client.codec.open(record.payload, context)
        return list(args), kwargs

    def _attempt(self, entry: Entry) -> PastAttempt:
        ended_at, was_lost = units.moment(entry.at), entry.kind == "lost"
        if not entry.data:
            return PastAttempt(ended_at, was_lost)
        status = self.app.client.statuses.open_error(self.id, entry.data)
        return PastAttempt(ended_at, was_lost, status.value, status.traceback)

    def __repr__(self) -> str:
        return f"<Job {self.name}[{self.id}] {self.state}>"
