"""What commands do to each source of a worker's jobs: its store, its broker, or both."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Protocol, cast

from msgspec.structs import replace

from chervil.broker.broker import Broker
from chervil.broker.revoked import RevokedStates
from chervil.broker.routing import Exchange, QueueSpec
from chervil.client.actions import cancel
from chervil.worker.control.context import WorkerContext
from chervil.worker.fetcher import Fetcher
from chervil.worker.registration import Registration

if TYPE_CHECKING:
    from chervil.broker.source import BrokerSource

Binding = tuple[Exchange, str]  # with a routing key


class SourceControl(Protocol):
    def set_rate(self, task_name: str, rate: float | None) -> None: ...

    def declare(self, queue: str, binding: Binding | None) -> None:
        """Called before a new queue is served, where a refusal does the worker no harm."""

    def serve(self, queues: list[str]) -> None: ...

    def describe(self, queue: str) -> QueueSpec: ...

    def before_revoke(self, ids: list[str]) -> None:
        """Called before the jobs that the worker holds are stopped."""

    def revoke(self, ids: list[str], running: list[str], unstarted: set[str], terminate: bool) -> None:
        """Takes those that it has dealt with out of `unstarted`."""


class StoreControl:
    def __init__(self, parts: WorkerContext, fetcher: Fetcher, registration: Registration) -> None:
        self._parts = parts
        self._fetcher = fetcher
        self._registration = registration

    def set_rate(self, task_name: str, rate: float | None) -> None:
        self._registration.set_rate(task_name, rate)

    def declare(self, queue: str, binding: Binding | None) -> None:
        """A store's queues need no declaring."""

    def serve(self, queues: list[str]) -> None:
        self._registration.serve(queues)
        self._parts.on_loop(partial(self._fetcher.serve, queues))

    def describe(self, queue: str) -> QueueSpec:
        return QueueSpec(queue)

    def before_revoke(self, ids: list[str]) -> None:
        """A store writes a revoke down, so the worker need not remember it."""

    def revoke(self, ids: list[str], running: list[str], unstarted: set[str], terminate: bool) -> None:
        unstarted.difference_update(cancel(self._parts.app.client, ids, terminate))


class BrokerControl:
    def __init__(
        self,
        parts: WorkerContext,
        fetcher: Fetcher,
        broker: Broker,
        remember: Callable[[Iterable[str]], None],
    ) -> None:
        self._parts = parts
        self._fetcher = fetcher
        self._source = cast("BrokerSource", fetcher.source)
        self._broker = broker
        self._remember = remember
        self._states = RevokedStates(broker)

    def set_rate(self, task_name: str, rate: float | None) -> None:
        change = partial(self._source.pacer.set_rate, task_name, rate)
        self._parts.on_loop(partial(self._fetcher.before_next_claim, change))

    def declare(self, queue: str, binding: Binding | None) -> None:
        if binding:
            self._broker.topology.add(replace(self.describe(queue), bindings=(binding,)))
        self._broker.transport.declare(queue)

    def serve(self, queues: list[str]) -> None:
        def serve() -> None:
            self._fetcher.before_next_claim(partial(self._source.serve, queues))
            self._fetcher.serve(queues, listen_anew=True)  # a listener watches only the queues it began with

        self._parts.on_loop(serve)

    def describe(self, queue: str) -> QueueSpec:
        return self._broker.topology.spec(queue)

    def before_revoke(self, ids: list[str]) -> None:
        self._remember(ids)

    def revoke(self, ids: list[str], running: list[str], unstarted: set[str], terminate: bool) -> None:
        self._states.show(unstarted, running)
