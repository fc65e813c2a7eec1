"""Runs the scheduler class that `beat_scheduler` or `beat --scheduler` names."""

from __future__ import annotations

import logging
import time
from contextlib import suppress
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from chervil.beat import celery_scheduler
from chervil.beat.entries import Entry
from chervil.beat.scheduler import POLL_SECONDS, Scheduler
from chervil.exceptions import ImproperlyConfigured, OperationalError
from chervil.store.protocol import Store
from chervil.store.records import Swap

if TYPE_CHECKING:
    from chervil.app import Chervil

log = logging.getLogger("chervil.beat")

_OUR_OWN = (None, "celery.beat:PersistentScheduler", "celery.beat.PersistentScheduler")
_NICKNAMES = {"django": "django_celery_beat.schedulers:DatabaseScheduler"}
_LOCKS = "beat-turns"
_BY_APP = b"by app"
_NO_ENTRIES: dict[str, Entry] = {}


def open_scheduler(app: Chervil, store: Store | None = None) -> Scheduler:
    custom = scheduler_class(app)
    return SchedulerHost(app, custom, store) if custom else Scheduler(app, store=store)


def scheduler_class(app: Chervil) -> type[celery_scheduler.Scheduler] | None:
    named = app.conf.get("beat_scheduler")
    if named in _OUR_OWN:
        return None
    try:
        found = resolve_name(_NICKNAMES.get(named, named)) if isinstance(named, str) else named
    except (ImportError, AttributeError, ValueError) as error:
        raise ImproperlyConfigured(f"The scheduler {named!r} cannot be imported: {error}") from error
    if not (isinstance(found, type) and issubclass(found, celery_scheduler.Scheduler)):
        raise ImproperlyConfigured(
            f"The scheduler {named!r} is not built on Chervil's. If it is one of Celery's, add --as-celery."
        )
    return found


class SchedulerHost(Scheduler):
    """Runs a Celery-style scheduler under a lock, so that each app has only one that is active."""

    def __init__(
        self, app: Chervil, custom_class: type[celery_scheduler.Scheduler], store: Store | None
    ) -> None:
        app.finalize()
        super().__init__(app, lambda: _NO_ENTRIES, store=store)
        self._custom_class = custom_class
        self._custom: celery_scheduler.Scheduler | None = None
        self._name = self._info.id.encode()
        self._tick_at = 0.0

    def step(self) -> float:
        progressed_at = self.progressed_at
        pause = super().step()  # for the schedules that `add_cron` has stored
        # The pass counts for /readyz only once the custom scheduler has done its part too.
        stepped_at, self.progressed_at = self.progressed_at, progressed_at
        pause = self._step_custom(pause)
        self.progressed_at = stepped_at
        return pause

    def _step_custom(self, pause: float) -> float:
        if not (self._swap(self._name, self._name) or self._take_lock()):
            return pause
        if not self._shut_out_older_hosts():
            self._custom = None
            return pause
        if self._custom is None:
            log.info("Schedules now come from %s.", self._custom_class.__name__)
            try:
                self._custom, self._tick_at = self._custom_class(app=self.app), 0.0
            except Exception:
                self._swap(self._name, None)  # another host may be able to start it
                raise
        if self._tick_at <= time.monotonic():
            # Never later than our own poll, so that a changed row is seen as soon as a changed entry is.
            self._tick_at = min(self._custom.tick() or 0.0, POLL_SECONDS) + time.monotonic()
        return max(0.0, min(pause, self._tick_at - time.monotonic()))

    def close(self) -> None:
        if self._custom is not None:
            self._custom.close()
        with suppress(OperationalError):  # the lock expires by itself
            self._swap(self._name, None)
        super().close()

    def _take_lock(self) -> bool:
        self._custom = None  # what it remembers is stale once another may have run
        return self._swap(None, self._name)

    def _shut_out_older_hosts(self) -> bool:
        """Also holds the lock of Chervil 0.1, which has one for all apps. Newer hosts share it."""
        key = self._custom_class.__name__
        return self._swap(_BY_APP, _BY_APP, key) or self._swap(None, _BY_APP, key)

    def _swap(self, expected: bytes | None, value: bytes | None, key: str | None = None) -> bool:
        key = key or f"{self._custom_class.__name__} {self._info.app}"
        swap = Swap(_LOCKS, key, value, True, expected, self._lease)
        return self._store.add([], [swap]) is not None
