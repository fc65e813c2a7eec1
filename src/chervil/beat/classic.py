"""The base classes of Celery's pluggable schedulers, such as django-celery-beat's. `hosting` runs them."""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self

from chervil.beat.receipts import Receipt
from chervil.beat.scheduler import RETRY_SECONDS, state_store
from chervil.exceptions import ChervilError
from chervil.schedules import maybe_schedule
from chervil.store.records import Swap

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.result import AsyncResult

log = logging.getLogger("chervil.beat")

DEFAULT_MAX_INTERVAL = 300
_CLEANUP = "celery.backend_cleanup"
_LAST_RUNS = "beat-last-runs"


class SchedulingError(ChervilError):
    """An entry's job could not be sent."""


class ScheduleEntry:
    def __init__(
        self,
        name: str = "",
        task: str = "",
        last_run_at: datetime | None = None,
        total_run_count: int | None = None,
        schedule: object = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        relative: bool = False,
        app: Chervil | None = None,
    ) -> None:
        self.app, self.name, self.task = app, name, task
        self.args, self.kwargs, self.options = args, kwargs or {}, options or {}
        self.schedule = maybe_schedule(schedule, relative, app)
        self.last_run_at = last_run_at or self.default_now()
        self.total_run_count = total_run_count or 0

    def default_now(self) -> datetime:
        now: datetime = self.schedule.now()
        return now

    def is_due(self) -> Any:
        return self.schedule.is_due(self.last_run_at)

    def __next__(self) -> Self:
        """The entry as it is after a run."""
        after = copy.copy(self)
        after.last_run_at, after.total_run_count = self.default_now(), self.total_run_count + 1
        return after


class Scheduler:
    Entry = ScheduleEntry
    max_interval: float = DEFAULT_MAX_INTERVAL
    logger = log

    def __init__(
        self,
        app: Chervil,
        schedule: dict[str, ScheduleEntry] | None = None,
        max_interval: float | None = None,
        lazy: bool = False,
        **_: Any,
    ) -> None:
        self.app = app
        self.data = schedule or {}
        self.max_interval = max_interval or self.max_interval
        self._retry_at: dict[str, float] = {}
        if not lazy:
            self.setup_schedule()

    @property
    def schedule(self) -> dict[str, ScheduleEntry]:
        return self.data

    def setup_schedule(self) -> None:
        self.install_default_entries(self.data)
        self.update_from_dict(self.app.conf.beat_schedule or {})

    def install_default_entries(self, data: Mapping[str, ScheduleEntry]) -> None: ...

    def update_from_dict(self, mapping: Mapping[str, Mapping[str, Any]]) -> None:
        for name, fields in mapping.items():
            self.add(**{**fields, "name": name})

    def add(self, **fields: Any) -> ScheduleEntry:
        entry = self.Entry(app=self.app, **fields)
        self.schedule[entry.name] = entry
        return entry

    def tick(self) -> float:
        """Fires what is due, and returns the seconds until it should be called again."""
        schedule, wait = self.schedule, self.max_interval
        for name, entry in list(schedule.items()):
            if (pause := self._retry_at.get(name, 0.0) - time.monotonic()) <= 0:
                pause = self._serve(schedule, name, entry)
            wait = min(wait, pause)
        return wait

    def _serve(self, schedule: dict[str, ScheduleEntry], name: str, entry: ScheduleEntry) -> float:
        """Sends before it records, so a crash between the two loses no tick. Its receipt stops a repeat."""
        try:
            is_due, pause = self.is_due(entry)
            if is_due:
                receipt = Receipt(self.app.client, f"{self.app.main} {name}", entry.last_run_at)
                if receipt.sent_at is None:
                    with receipt.stored_with_jobs():
                        self.apply_entry(entry)
                schedule[name] = self.reserve(entry)
                if receipt.sent_at is not None:  # the next tick counts from then, and may be due already
                    log.info("Schedule %r had sent this tick, and now records it.", name)
                    schedule[name].last_run_at, pause = receipt.sent_at, 0.0
                self.sync()
        except Exception as error:
            log.error("Schedule %r cannot be sent, and will be tried again: %r", name, error)
            self._retry_at[name] = time.monotonic() + RETRY_SECONDS
            return RETRY_SECONDS
        return self.max_interval if pause is None else float(pause)

    def is_due(self, entry: ScheduleEntry) -> Any:
        return entry.is_due()

    def reserve(self, entry: ScheduleEntry) -> ScheduleEntry:
        after = self.schedule[entry.name] = next(entry)
        return after

    def apply_entry(self, entry: ScheduleEntry, producer: object = None) -> None:
        if entry.task != _CLEANUP or self.app.conf.sends_messages:  # a store expires its own records
            result = self.apply_async(entry, advance=False)
            log.info("Schedule %r sent %s[%s]", entry.name, entry.task, getattr(result, "id", None))

    def apply_async(
        self, entry: ScheduleEntry, producer: object = None, advance: bool = True, **_: Any
    ) -> AsyncResult:
        entry = self.reserve(entry) if advance else entry
        if task := self.app.tasks.get(entry.task):
            return task.apply_async(entry.args, entry.kwargs, **entry.options)
        return self.app.send_task(entry.task, entry.args, entry.kwargs, **entry.options)

    def sync(self) -> None:
        """Saves when each entry last ran."""

    def close(self) -> None:
        self.sync()


class PersistentScheduler(Scheduler):
    """Keeps each entry's last run in the store, where Celery's has a file."""

    def setup_schedule(self) -> None:
        super().setup_schedule()
        self._store = state_store(self.app)
        self._saved = self._store.entries(_LAST_RUNS)
        for name in self._saved.keys() & self.schedule.keys():
            self.schedule[name].last_run_at = datetime.fromisoformat(self._saved[name].decode())
        self.sync()

    def sync(self) -> None:
        runs = {name: entry.last_run_at.isoformat().encode() for name, entry in self.schedule.items()}
        self._store.add([], [Swap(_LAST_RUNS, *run) for run in runs.items() - self._saved.items()])
        self._saved = runs
