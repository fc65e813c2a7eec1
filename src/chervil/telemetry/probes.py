"""Ties a meter, probes and a port to a worker of either kind, or to a scheduler."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from chervil.client.settings import Settings
from chervil.telemetry.meter import Meter
from chervil.utils import units
from chervil.utils.threads import PeriodicThread

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.beat.scheduler import Scheduler
    from chervil.telemetry.server import MetricsServer
    from chervil.worker.fetcher import Fetcher

_REACH_SECONDS = 1.0
_TURN_SECONDS = 1.0  # an idle loop turns this often
_UNREACHABLE = "The store or the broker cannot be reached."


class Health:
    """The liveness and readiness checks. Each returns the reason why it fails, or None.

    `turned_at` gives the monotonic time of the main loop's last pass. `obstacle` says what keeps the process
    from taking work, if anything does.
    """

    def __init__(
        self, conf: Settings, turned_at: Callable[[], float], obstacle: Callable[[], str | None]
    ) -> None:
        lease = units.seconds("worker_lease", conf.worker_lease)
        self.late_after = _TURN_SECONDS + lease / 3
        # A store that is away holds an idle loop for one call's timeout, and a restart would not help.
        self._frozen_after = units.seconds("store_timeout", conf.store_timeout) + lease + _TURN_SECONDS
        self._turned_at = turned_at
        self._obstacle = obstacle

    def why_not_live(self) -> str | None:
        return self._silence(self._frozen_after)

    def why_not_ready(self) -> str | None:
        return self._silence(self.late_after) or self._obstacle()

    def _silence(self, limit: float) -> str | None:
        seconds = time.monotonic() - self._turned_at()
        return f"The main loop has been stuck for {seconds:.0f} s." if seconds > limit else None


@contextmanager
def worker_port(
    app: Chervil,
    port: int,
    host: str | None,
    meter: Meter,
    fetchers: Sequence[Fetcher],
    is_serving: Callable[[], bool],
    failed_start: Callable[[], str | None] = lambda: None,
) -> Iterator[MetricsServer]:
    """Busy slots are no obstacle: a worker that is full is doing what it should."""
    from chervil.telemetry.server import MetricsServer

    def obstacle() -> str | None:
        if not all(fetcher.is_up for fetcher in fetchers):
            return _UNREACHABLE
        if not all(fetcher.renewer.is_renewing for fetcher in fetchers):
            return "Leases cannot be renewed, so the worker claims no job. See its log."
        return failed_start() or (None if is_serving() else "The worker is starting or stopping.")

    health = Health(app.conf, lambda: max(fetcher.updated_at for fetcher in fetchers), obstacle)
    with closing(MetricsServer(app, port, host, health=health, meter=meter)) as server:
        yield server


def scheduler_port(scheduler: Scheduler, port: int, host: str | None) -> MetricsServer:
    from chervil.telemetry.server import MetricsServer

    app, reached_at = scheduler.app, -math.inf

    def reach() -> float:
        nonlocal reached_at
        app.client.ping()
        reached_at = time.monotonic()
        return _REACH_SECONDS

    def obstacle() -> str | None:
        since = time.monotonic() - health.late_after
        if (scheduler.progressed_at or -math.inf) < since:
            return "The scheduler is starting, or cannot finish a pass. See its log."
        return _UNREACHABLE if reached_at < since else None

    health = Health(app.conf, lambda: scheduler.turned_at, obstacle)
    PeriodicThread("reach", reach, _REACH_SECONDS)  # a pass with nothing due may touch only a local file
    return MetricsServer(app, port, host, health=health)
