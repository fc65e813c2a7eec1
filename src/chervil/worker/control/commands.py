"""The commands that change a worker. Each public method is one, and returns its answer."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from chervil.app.control import gentle_signal
from chervil.broker.protocol.control import Clock
from chervil.broker.routing import Exchange
from chervil.exceptions import InvalidOption
from chervil.utils import units
from chervil.worker.control.context import WorkerContext
from chervil.worker.control.events import EventSender
from chervil.worker.control.revoke import Revocations

log = logging.getLogger("chervil.worker")

Answer = dict[str, Any]

_MOST_NEW_CHILDREN = 256  # at once, against a slip of the finger


class ControlCommands:
    def __init__(
        self,
        parts: WorkerContext,
        clock: Clock,
        revocations: Revocations,
        reporter: EventSender | None,
        announce: Callable[[], None],
    ) -> None:
        self._parts = parts
        self._clock = clock
        self._revocations = revocations
        self._reporter = reporter
        self._announce = announce

    def revoke(self, task_id: Any, terminate: bool = False, signal: object = None, **_: Any) -> Answer:
        ids = [units.name("task_id", each) for each in (task_id if isinstance(task_id, list) else [task_id])]
        running = self._revocations.revoke(ids, terminate, gentle_signal(signal) if terminate else None)
        if terminate:
            return {"ok": f"terminate: {', '.join(running) or 'tasks unknown'}"}
        return {"ok": f"{len(ids)} tasks flagged as revoked"}

    def terminate(self, task_id: Any, signal: object = None, **_: Any) -> Answer:
        return self.revoke(task_id, True, signal)

    def hello(self, from_node: str, revoked: Any = None, **_: Any) -> Answer:
        """Each side learns what the other knows to be revoked."""
        self._revocations.remember(revoked or ())
        return {"revoked": self._revocations.ids(), "clock": self._clock.tick()}

    def rate_limit(self, task_name: str, rate_limit: Any, **_: Any) -> Answer:
        parts, rate = self._parts, units.per_second("rate_limit", rate_limit or None)
        task = self._task(task_name)
        for source in parts.sources:
            source.set_rate(task_name, rate)
        task.rate_limit = rate_limit or None
        return {"ok": "new rate limit set successfully" if rate else "rate limit disabled successfully"}

    def time_limit(self, task_name: str, hard: object = None, soft: object = None, **_: Any) -> Answer:
        task, limits = self._task(task_name), (units.time_limit("hard", hard), units.time_limit("soft", soft))
        self._parts.on_loop(lambda: self._parts.catalog.set_time_limits(task_name, *limits))
        task.time_limit, task.soft_time_limit = limits
        return {"ok": "time limits set successfully"}

    def add_consumer(
        self,
        queue: str,
        exchange: str | None = None,
        exchange_type: str | None = None,
        routing_key: str | None = None,
        **_: Any,
    ) -> Answer:
        queue = units.name("queue", queue)
        if queue in self._parts.info.queues:
            return {"ok": f"already consuming from {queue}"}
        binding = None
        if exchange or routing_key:
            named = Exchange(units.name("exchange", exchange or queue), exchange_type or "direct")
            binding = named, units.name("routing_key", routing_key or queue)
        for source in self._parts.sources:
            source.declare(queue, binding)
        self._serve([*self._parts.info.queues, queue])
        return {"ok": f"add consumer {queue}"}

    def cancel_consumer(self, queue: str, **_: Any) -> Answer:
        if queue in self._parts.info.queues:
            self._serve([each for each in self._parts.info.queues if each != queue])
        return {"ok": f"no longer consuming from {queue}"}

    def pool_grow(self, n: int = 1, **_: Any) -> Answer:
        self._resize(units.whole_number("n", n, 1, _MOST_NEW_CHILDREN))
        return {"ok": "pool will grow"}

    def pool_shrink(self, n: int = 1, **_: Any) -> Answer:
        self._resize(-units.whole_number("n", n, 1))
        return {"ok": "pool will shrink"}

    def enable_events(self, **_: Any) -> Answer:
        return self._switch_events(True, "enabled")

    def disable_events(self, **_: Any) -> Answer:
        return self._switch_events(False, "disabled")

    def heartbeat(self, **_: Any) -> Answer:
        self._events().beat_now()
        return {"ok": "heartbeat sent"}

    def shutdown(self, **_: Any) -> Answer:
        """As a first SIGTERM, however often it is sent."""
        loop = self._parts.loop
        log.warning("Stopping, as a command asks.")
        self._parts.on_loop(lambda: None if loop.is_stopping else loop.stop())
        return {"ok": "shutting down"}

    def _task(self, name: str) -> Any:
        if name not in self._parts.catalog.limits:
            raise InvalidOption("unknown task")
        return self._parts.app.tasks[name]

    def _serve(self, queues: list[str]) -> None:
        parts = self._parts
        parts.on_loop(lambda: parts.meter.expect_any_queue(parts.held()))
        for source in parts.sources:
            source.serve(queues)
        parts.info.queues = queues
        self._announce()

    def _resize(self, change: int) -> None:
        parts, pool = self._parts, self._parts.pool

        def resize() -> None:
            idle = [child for child in pool.regular_children if not child.held]
            if parts.config.autoscale or parts.config.pool == "solo":
                raise InvalidOption("This worker's pool is sized by --autoscale, or is solo.")
            if -change > min(len(idle), pool.size - 1):
                raise InvalidOption("Only idle children can be let go, and one must stay.")
            for child in idle[: max(-change, 0)]:
                pool.shrink(child)
                parts.info.concurrency -= child.slots
            for _ in range(change):
                pool.grow(parts.config.slots[-1])
                parts.info.concurrency += parts.config.slots[-1]

        parts.on_loop(resize)
        self._announce()

    def _switch_events(self, is_on: bool, word: str) -> Answer:
        reporter = self._events()
        has_changed = self._parts.on_loop(lambda: reporter.switch(is_on))
        return {"ok": f"task events {word}" if has_changed else f"task events already {word}"}

    def _events(self) -> EventSender:
        if self._reporter is None:
            raise InvalidOption(
                "Events need Redis or RabbitMQ as the broker. For a store, use the dashboard."
            )
        return self._reporter
