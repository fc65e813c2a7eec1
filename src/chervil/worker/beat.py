"""A worker's part in schedules: with `-B` it keeps a scheduler running, and otherwise looks out for one."""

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
from chervil.beat.entries import CodeEntries
from chervil.beat.host import open_scheduler, scheduler_class
from chervil.beat.registry import Registry
from chervil.utils.threads import PeriodicThread
from chervil.worker.config import WorkerConfig
from chervil.worker.forkserver import AppCarrier, ForkServer, exiting_on_failure

if TYPE_CHECKING:
    from chervil.app import Chervil

log = logging.getLogger("chervil.worker")

_STARTED = b"1"
_RESTART_SECONDS = 1.0
_FAREWELL_SECONDS = 1.0  # killing a scheduler loses nothing, so it gets little time


class _BeatProgram(AppCarrier):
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
    """A scheduler in a process of its own, since it runs user code, which the supervisor must not.

    Make it after the crew's nursery, and before the supervisor has any thread.
    """

    def __init__(self, app: Chervil, app_name: str, config: WorkerConfig) -> None:
        if scheduler_class(app) is None:
            CodeEntries(app)()  # a bad entry stops the worker from starting
        self._forkserver = ForkServer(config.start_method, _BeatProgram(app, app_name, config))
        self._leash: socket.socket | None = None  # the scheduler stops when this is closed
        self._has_started = False
        self.cannot_start = False
        self._minder = PeriodicThread("beat", self._mind, _RESTART_SECONDS)

    def close(self) -> None:
        self._minder.close()
        if self._let_go():
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while time.monotonic() < deadline and not self._has_exited(_FAREWELL_SECONDS):
                pass
        self._forkserver.close()

    def _mind(self) -> float:
        if self._leash is None:
            theirs, self._leash = socket.socketpair()
            self._leash.setblocking(False)
            self._has_started = False
            self._forkserver.start_child(0, 1, [theirs.detach()])
        has_exited = self._has_exited(0)
        with suppress(OSError):  # it has said nothing new
            if self._leash.recv(1) == _STARTED:
                self._has_started, self.cannot_start = True, False
        if has_exited:
            log.error("The scheduler's process died. Starting another.")
            self.cannot_start = not self._has_started
            self._let_go()
        return _RESTART_SECONDS

    def _has_exited(self, timeout: float) -> bool:
        if not select.select([self._forkserver], [], [], timeout)[0]:
            return False
        news = self._forkserver.read_news()
        return news is None or any(each.has_exited for each in news)

    def _let_go(self) -> bool:
        leash, self._leash = self._leash, None
        if leash is not None:
            leash.close()
        return leash is not None


class Lookout:
    """Says so, once each time, when schedules exist and no scheduler does."""

    def __init__(self, app: Chervil, app_name: str, lease: float) -> None:
        self._registry = Registry(app.client.store)
        self._has_own_entries = bool(app.conf.beat_schedule)
        self._command = shlex.join(["chervil", "-A", app_name, "beat"])
        self._lease = lease
        self._misses = 0
        self._periodic = PeriodicThread("lookout", self._look, lease)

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
