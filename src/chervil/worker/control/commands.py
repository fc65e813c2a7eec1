"""The commands that change a worker, and what they do to its store and its broker."""

from __future__ import annotations

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from signal import Signals
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import asdict, replace

from chervil.app.control import gentle_signal, has_stamp, is_kill
from chervil.app.host import HostApp
from chervil.broker.broker import Broker
from chervil.broker.control import REMEMBER_SECONDS, RevokedStates
from chervil.broker.protocol.control import Clock
from chervil.broker.routing import Exchange, QueueSpec
from chervil.client.actions import cancel
from chervil.client.limits import note_task_rates, task_rate
from chervil.client.store_backend import unsent
from chervil.exceptions import InvalidOption
from chervil.store.records import ClaimedJob, Limits, Notice
from chervil.utils import units
from chervil.worker.control import WorkerContext
from chervil.worker.events import EventSender
from chervil.worker.fetcher import Fetcher
from chervil.worker.registration import Registration

if TYPE_CHECKING:
    from chervil.broker.source import BrokerSource
    from chervil.worker.executors.child_handle import ChildHandle

log = logging.getLogger("chervil.worker")

Answer = dict[str, Any]

_RIVAL_SECONDS = 2.0  # how long other workers get to say what they serve
_MOST_NEW_CHILDREN = 256  # at once, against a slip of the finger
MOST_REMEMBERED = 50_000
_MOST_STAMPS = 1_000  # each stamped job is compared with all of them
Binding = tuple[Exchange, str]  # with a routing key


class ControlCommands:
    """Each public method is a command, and returns its answer."""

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
        self._serving = threading.Lock()
        self._announce = announce

    def revoke(self, task_id: Any, terminate: bool = False, signal: object = None, **_: Any) -> Answer:
        ids = [units.name("task_id", each) for each in (task_id if isinstance(task_id, list) else [task_id])]
        running = self._revocations.revoke(ids, terminate, signal)
        if terminate:
            return {"ok": f"terminate: {', '.join(running) or 'tasks unknown'}"}
        return {"ok": f"{len(ids)} tasks flagged as revoked"}

    def revoke_by_stamped_headers(
        self, headers: Any, terminate: bool = False, signal: object = None, **_: Any
    ) -> Answer:
        if isinstance(headers, list):  # as Celery's command line sends them
            headers = dict(str(each).partition("=")[::2] for each in headers)
        self._revocations.revoke(self._revocations.remember_stamps(dict(headers)), terminate, signal)
        return {"ok": f"headers {', '.join(headers)} flagged as revoked"}

    def terminate(self, task_id: Any, signal: object = None, **_: Any) -> Answer:
        return self.revoke(task_id, True, signal)

    def hello(self, from_node: str, revoked: Any = None, wants_service: bool = False, **more: Any) -> Answer:
        """Each side learns what the other knows to be revoked."""
        self._revocations.remember(revoked or ())
        self._parts.meet(more.get("service"))
        service = {"service": asdict(self._parts.service())} if wants_service else {}
        return {"revoked": self._revocations.ids(), "clock": self._clock.tick()} | service

    def rate_limit(self, task_name: str, rate_limit: Any, burst: Any = None, **_: Any) -> Answer:
        parts, rate = self._parts, task_rate(self._parts.app.conf, "rate_limit", rate_limit or None, burst)
        task = self._task(task_name)
        for source in parts.sources:
            source.set_rate(task_name, rate)
        task.rate_limit, task.burst = rate_limit or None, burst
        if rate.rate and parts.registration:
            note_task_rates(parts.app.client.store, {task_name: rate_limit})
        return {"ok": "new rate limit set successfully" if rate.rate else "rate limit disabled successfully"}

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
        if queue in self._queues():
            return {"ok": f"already consuming from {queue}"}
        binding = None
        if exchange or routing_key:
            named = Exchange(units.name("exchange", exchange or queue), exchange_type or "direct")
            binding = named, units.name("routing_key", routing_key or queue)
        self._parts.wanted_queues.append(queue)
        try:
            for source in self._parts.sources:
                source.declare(queue, binding)
            with self._serving:
                self._set_queues([*dict.fromkeys([*self._queues(), queue])])
        finally:
            self._parts.wanted_queues.remove(queue)
        return {"ok": f"add consumer {queue}"}

    def cancel_consumer(self, queue: str, **_: Any) -> Answer:
        with self._serving:
            if queue in self._queues():
                self._set_queues([each for each in self._queues() if each != queue])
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

    # With `worker_id`, these three are for one of the workers that share a name.

    def stop(self, worker_id: str | None = None, **_: Any) -> Answer:
        """Unlike `shutdown`, it is unknown to Celery and to 0.1.0, which would ignore `worker_id`."""

        def stop() -> None:
            self._parts.info.is_stopping = True
            self._announce()  # first, or it could outlive the worker's withdrawal
            self.shutdown()

        return self._if_meant(worker_id, stop, "shutting down")

    def quiet(self, worker_id: str | None = None, **_: Any) -> Answer:
        """Running jobs finish, and the worker stays up, but it serves no queue."""

        def quiet() -> None:
            self._parts.info.quiet_queues = self._queues()
            self._serve([])
            self._announce()
            log.warning("Quiet, as a command asks: no job is claimed until unquiet.")

        return self._if_meant(worker_id, quiet, "taking no more jobs")

    def unquiet(self, worker_id: str | None = None, **_: Any) -> Answer:
        def unquiet() -> None:
            self._serve(self._queues())
            self._parts.info.quiet_queues = None
            self._announce()

        return self._if_meant(worker_id, unquiet, "taking jobs")

    def _if_meant(self, worker_id: str | None, obey: Callable[[], object], done: str) -> Answer:
        if worker_id not in (None, self._parts.info.id):
            return {"ok": "meant for another worker of this name"}
        obey()
        return {"ok": done, "worker_id": self._parts.info.id}

    def _queues(self) -> list[str]:
        info = self._parts.info
        return info.queues if info.quiet_queues is None else info.quiet_queues

    def _set_queues(self, queues: list[str]) -> None:
        if self._parts.info.quiet_queues is None:
            self._serve(queues)
        else:
            self._parts.info.quiet_queues = queues
        self._announce()

    def _task(self, name: str) -> Any:
        if name not in self._parts.catalog.limits:
            raise InvalidOption("unknown task")
        return self._parts.app.tasks[name]

    def _serve(self, queues: list[str]) -> None:
        parts = self._parts
        for source in parts.sources:
            source.serve(queues)
        parts.info.queues = queues

    def _resize(self, change: int) -> None:
        parts, pool = self._parts, self._parts.pool

        def resize() -> None:
            idle = [child for child in pool.regular_children if not child.held]
            if parts.config.autoscale or parts.config.pool == "solo":
                raise InvalidOption("This worker's pool is sized by --autoscale, or is solo.")
            if -change > min(len(idle), pool.size - 1):
                raise InvalidOption("Only idle child processes can be removed, and one must stay.")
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
            raise InvalidOption("Events need a store, or Redis or RabbitMQ as the broker.")
        return self._reporter


class Revocations:
    """Revokes jobs. A store writes that down; all else is remembered here, as in Celery."""

    def __init__(self, parts: WorkerContext) -> None:
        self._parts = parts
        self._until: dict[str, float] = {}  # oldest first
        self._stamps: list[tuple[dict[str, Any], float]] = []  # each with when it is forgotten
        self._by_app = parts.app.revoked_ids() if isinstance(parts.app, HostApp) else ()
        self._stamps_by_app = parts.app.revoked_stamps() if isinstance(parts.app, HostApp) else {}
        self._lock = threading.Lock()

    def ids(self) -> list[str]:
        now = time.monotonic()
        remembered = [job_id for job_id, until in self._until.copy().items() if until > now]
        return list(dict.fromkeys([*remembered, *self._by_app]))

    def remember(self, ids: Iterable[object]) -> None:
        """Hearing of an id again does not prolong it, or each restart in a fleet would keep it for ever."""
        with self._lock:
            now = time.monotonic()
            kept = (
                {job_id: until for job_id, until in self._until.items() if until > now}
                if self._is_stale(now)
                else self._until
            )
            for job_id in ids:
                if isinstance(job_id, str):
                    kept.setdefault(job_id, now + REMEMBER_SECONDS)
            if len(kept) > MOST_REMEMBERED * 1.1:
                kept = dict(list(kept.items())[-MOST_REMEMBERED:])
            self._until = kept

    def remember_stamps(self, stamps: dict[str, Any]) -> list[str]:
        """Returns the ids of the jobs held here that have one of them."""
        now = time.monotonic()
        with self._lock:
            kept = [each for each in self._stamps[-_MOST_STAMPS:] if each[1] > now]
            self._stamps = [*kept, (stamps, now + REMEMBER_SECONDS)]
        held = self._parts.on_loop(lambda: list(self._parts.held()))
        return [job.id for job in held if self._has_revoked_stamp(job, now)]

    def _has_revoked_stamp(self, job: ClaimedJob, now: float) -> bool:
        if not (self._stamps_by_app or (self._stamps and self._stamps[-1][1] > now)):
            return False
        if not (stamps := self._parts.headers_of(job).get("stamps")):
            return False
        return has_stamp(stamps, dict(self._stamps_by_app)) or any(
            until > now and has_stamp(stamps, each) for each, until in self._stamps
        )

    def revoke(self, ids: list[str], terminate: bool, signal: object) -> list[str]:
        """Returns those that were running here."""
        gentle, kill = gentle_signal(signal) if terminate else None, is_kill(signal)
        for source in self._parts.sources:
            source.before_revoke(ids)
        running, to_signal = self._parts.on_loop(lambda: self._stop(set(ids), terminate, bool(gentle), kill))
        for child, job in to_signal:
            assert gentle is not None
            self._parts.announce_signal(job, gentle)  # first, so that it cannot replace the job's own ending
            self._parts.on_loop(partial(self._interrupt, child, job, gentle))
        unstarted = set(ids).difference(running)
        for source in self._parts.sources:
            source.revoke(ids, running, unstarted, terminate and not gentle)
        return running

    def _is_stale(self, now: float) -> bool:
        return next(iter(self._until.values()), now) < now - REMEMBER_SECONDS / 10

    def _interrupt(self, child: ChildHandle, job: ClaimedJob, signal: Signals) -> None:
        pool, lease = self._parts.pool, (job.id, job.token)
        if child in pool.children.values():  # it may have died, or ended the job, since
            pool.outcomes += child.collect()
            if lease in child.held:
                child.interrupt(lease, signal, self._parts.catalog.terminate_grace)

    def _stop(
        self, ids: set[str], terminate: bool, gentle: bool, kill: bool
    ) -> tuple[list[str], list[tuple[ChildHandle, ClaimedJob]]]:
        """Returns the ids that are running, and the jobs that are yet to get the gentle signal."""
        pool, running, to_signal = self._parts.pool, [], []
        for child in pool.children.values():
            for lease in [lease for lease in child.held if lease[0] in ids]:
                pool.cancel(lease, Notice.CANCEL)  # takes back what has not started
                pool.outcomes += child.collect()
                if (job := child.held.get(lease)) is None or job.is_internal:
                    continue
                running.append(job.id)
                if terminate and gentle and child.is_filled_by(job):  # only the main thread gets signals
                    to_signal.append((child, job))
                elif terminate and kill:
                    child.stop(lease)
                elif terminate:
                    child.terminate(lease)
        return running, to_signal

    def turn_away(self, jobs: list[ClaimedJob]) -> None:
        """Cancels the newly claimed jobs that are remembered, and takes them out of the list."""
        if not (self._until or self._stamps or self._by_app or self._stamps_by_app):
            return
        until, now = self._until, time.monotonic()
        revoked = {
            (job.id, job.token): job
            for job in jobs
            if not job.is_internal
            and (until.get(job.id, 0.0) > now or job.id in self._by_app or self._has_revoked_stamp(job, now))
        }
        if revoked:
            self._parts.pool.outcomes += [
                self._parts.outcomes.cancelled(job, "revoked") for job in revoked.values()
            ]
            jobs[:] = [job for job in jobs if (job.id, job.token) not in revoked]


class SourceControl(ABC):
    """What commands do to one source of the worker's jobs. The defaults suit a store."""

    @abstractmethod
    def set_rate(self, task_name: str, rate: Limits) -> None: ...

    def declare(self, queue: str, binding: Binding | None) -> None:  # noqa: B027
        """Called before a new queue is served, where a refusal does the worker no harm."""

    @abstractmethod
    def serve(self, queues: list[str]) -> None: ...

    def describe(self, queue: str) -> QueueSpec:
        return QueueSpec(queue)

    def before_revoke(self, ids: list[str]) -> None:  # noqa: B027
        """Called before the jobs that the worker holds are stopped."""

    @abstractmethod
    def revoke(self, ids: list[str], running: list[str], unstarted: set[str], terminate: bool) -> None:
        """Takes those that it has dealt with out of `unstarted`."""


class StoreControl(SourceControl):
    def __init__(
        self,
        parts: WorkerContext,
        fetcher: Fetcher,
        registration: Registration,
        remember: Callable[[Iterable[str]], None],
    ) -> None:
        self._remember = remember
        self._parts = parts
        self._fetcher = fetcher
        self._registration = registration

    def set_rate(self, task_name: str, rate: Limits) -> None:
        self._registration.set_rate(task_name, rate)

    def serve(self, queues: list[str]) -> None:
        self._registration.serve(queues)
        self._parts.on_loop(partial(self._fetcher.serve, queues))

    def revoke(self, ids: list[str], running: list[str], unstarted: set[str], terminate: bool) -> None:
        unstarted.difference_update(cancel(self._parts.app.client, ids, terminate))
        self._remember(unsent(self._parts.app.client, unstarted))


class BrokerControl(SourceControl):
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
        self._queues = parts.info.queues
        self._paused: frozenset[str] = frozenset()

    def set_rate(self, task_name: str, rate: Limits) -> None:
        change = partial(self._source.pacer.set_rate, task_name, rate)
        self._parts.on_loop(partial(self._fetcher.before_next_claim, change))

    def declare(self, queue: str, binding: Binding | None) -> None:
        parts = self._parts
        for worker, answer in parts.greet(_RIVAL_SECONDS) if parts.has_rival else ():
            if other := parts.meet(answer.get("service")):
                replace(parts.service(), queues=[queue]).refuse_clash(other, worker)
        if binding:
            self._broker.topology.add(replace(self.describe(queue), bindings=(binding,)))
        self._broker.transport.declare(queue)

    def serve(self, queues: list[str]) -> None:
        self._queues = queues
        self._parts.on_loop(self._serve_unpaused)

    def pause(self, paused: frozenset[str]) -> None:
        """Stops consuming from these queues, and resumes the others."""
        self._paused = paused
        self._parts.on_loop(self._serve_unpaused)

    def _serve_unpaused(self) -> None:
        queues = [each for each in self._queues if each not in self._paused]
        self._fetcher.before_next_claim(partial(self._source.serve, queues))
        self._fetcher.serve(queues, listen_anew=True)  # a listener watches only the queues it began with

    def describe(self, queue: str) -> QueueSpec:
        return self._broker.topology.spec(queue)

    def before_revoke(self, ids: list[str]) -> None:
        self._remember(ids)

    def revoke(self, ids: list[str], running: list[str], unstarted: set[str], terminate: bool) -> None:
        self._states.show(unstarted, running)
