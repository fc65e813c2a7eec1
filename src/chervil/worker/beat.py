"""A worker's part in schedules: with `-B` it keeps a scheduler running, and otherwise warns if none runs."""

from __future__ import annotations

import logging
import os
import select
import shlex
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from chervil import signals
from chervil.beat.celery_scheduler import open_scheduler
from chervil.beat.storage import Registry
from chervil.utils.threads import PeriodicThread
from chervil.worker.forkserver import AppCarrier, ChildEvent, ForkServer, exiting_on_failure

if TYPE_CHECKING:
    from chervil.app import Chervil

log = logging.getLogger("chervil.worker")

_STARTED = b"1"
_RESTART_SECONDS = 1.0
_EXIT_SECONDS = 1.0  # killing a scheduler loses nothing, so it gets little time


class BeatProgram(AppCarrier):
    def __call__(self, slots: int, descriptors: Sequence[int]) -> None:
        with exiting_on_failure():
            scheduler = open_scheduler(self.load())
            signals.beat_embedded_init.send_or_raise(scheduler)
            signals.beat_init.send_or_raise(scheduler)
            scheduler.refuse_clashes()
        with suppress(ConnectionError):  # the worker has stopped meanwhile
            os.write(descriptors[0], _STARTED)
        scheduler.run(lambda pause: select.select(descriptors, [], [], pause)[0])


class EmbeddedBeat:
    """A scheduler in a process of its own, since it runs user code, which the supervisor must not."""

    def __init__(self, forkserver: ForkServer) -> None:
        self.cannot_start = False
        self._forkserver = forkserver
        self._socket: socket.socket | None = None  # the scheduler stops when this is closed
        self._has_started = self._is_closed = False
        self._start_at = 0.0

    def keep_running(self, now: float) -> None:
        if self._socket is None and now >= self._start_at:
            theirs, self._socket = socket.socketpair()
            self._socket.setblocking(False)
            self._has_started = False
            self._forkserver.spawn("Beat", 1, [theirs.detach()], self._on_event)
        elif self._socket and not self._has_started:
            with suppress(OSError):  # it has said nothing yet
                self._has_started = self._socket.recv(1) == _STARTED
            self.cannot_start &= not self._has_started

    def close(self) -> None:
        self._is_closed = True
        if self._socket:
            self._socket.close()
            self._forkserver.wait_until(lambda: self._socket is None, time.monotonic() + _EXIT_SECONDS)

    def _on_event(self, event: ChildEvent) -> None:
        if not (event.has_exited and self._socket):
            return
        if not self._is_closed:
            log.error("The scheduler's process died. Starting another.")
            self.keep_running(now := time.monotonic())  # to learn whether it had started
            self.cannot_start, self._start_at = not self._has_started, now + _RESTART_SECONDS
        self._socket.close()
        self._socket = None


class SchedulerCheck:
    """Says so, once each time, when schedules exist and no scheduler does."""

    def __init__(self, app: Chervil, app_name: str, lease: float) -> None:
        self._registry = Registry(app.client.store)
        self._has_own_entries = bool(app.conf.beat_schedule)
        self._command = shlex.join(["chervil", "-A", app_name, "beat"])
        self._lease = lease
        self._misses = 0
        self._periodic = PeriodicThread("scheduler-check", self._look, lease)

    def close(self) -> None:
        self._periodic.close(timeout=0)

    def _look(self) -> float:
        if self._registry.schedulers():
            self._misses = 0
        elif self._misses < 2 and (self._has_own_entries or self._has_stored_entries()):
            self._misses += 1
            if self._misses == 2:  # the first time, one may have been starting
                log.warning(
                    "There are schedules, but no scheduler is running, so none fires. "
                    "Add -B to a worker, or run: %s",
                    self._command,
                )
        return self._lease

    def _has_stored_entries(self) -> bool:
        return any(each.next_tick and not each.is_from_code for each in self._registry.schedules())
