"""The parts of a worker that commands reach, and the way onto the loop that owns them."""

from __future__ import annotations

import selectors
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from chervil.app.outcomes import Outcomes
from chervil.broker.protocol.control import call_fields
from chervil.client.worker_registry import WorkerInfo
from chervil.exceptions import ChervilError, OperationalError
from chervil.store.records import ClaimedJob
from chervil.telemetry.meter import Meter
from chervil.utils.threads import Waker
from chervil.worker.catalog import Catalog
from chervil.worker.config import WorkerConfig
from chervil.worker.fetcher import Fetcher
from chervil.worker.pool import Pool
from chervil.worker.registration import Registration
from chervil.worker.runner import Runner
from chervil.worker.supervisor import Supervisor

if TYPE_CHECKING:
    from chervil.app import Chervil

T = TypeVar("T")

_PATIENCE_SECONDS = 10.0  # the loop may be waiting for a source that is away


@dataclass
class WorkerContext:
    app: Chervil
    config: WorkerConfig
    catalog: Catalog
    verdicts: Outcomes
    crew: Pool
    fetchers: list[Fetcher]  # the store's, then the broker's
    meter: Meter
    supervisor: Supervisor
    info: WorkerInfo
    registration: Registration | None  # with a store
    _errands: deque[tuple[Callable[[], Any], Future[Any]]] = field(default_factory=deque)
    _waker: Waker = field(default_factory=Waker)

    @property
    def store_fetcher(self) -> Fetcher | None:
        return None if self.app.client.sends_messages else self.fetchers[0]

    @property
    def broker_fetcher(self) -> Fetcher | None:
        return self.fetchers[-1] if self.app.client.broker else None

    def held(self) -> Iterator[ClaimedJob]:
        """Only on the loop."""
        return (job for child in self.crew.children.values() for job in child.held.values())

    def call_of(self, job: ClaimedJob) -> dict[str, Any]:
        """Describes a job for events and `inspect` as its sender did: the supervisor opens no payload."""
        headers: dict[str, Any] = {"retries": job.retries}
        with suppress(ChervilError):
            headers = self._runner.adapter_for(job).headers(job)
        return call_fields(job.id, job.name, headers)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self.app, self.config.name)

    def take_errands_on(self, selector: selectors.BaseSelector) -> None:
        selector.register(self._waker, selectors.EVENT_READ, self._run_errands)

    def on_loop(self, errand: Callable[[], T]) -> T:
        """From another thread, has the supervisor call something quick between two of its turns."""
        future: Future[T] = Future()
        self._errands.append((errand, future))
        self._waker.ring()
        try:
            return future.result(_PATIENCE_SECONDS)
        except TimeoutError:
            if future.cancel():
                raise OperationalError("The worker's main loop is held up. See its log.") from None
            return future.result()

    def _run_errands(self) -> None:
        self._waker.clear()
        while self._errands:
            errand, future = self._errands.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(errand())
                except Exception as error:
                    future.set_exception(error)
