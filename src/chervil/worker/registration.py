"""A worker's entry among those that share its store, and the limits that it keeps in force there.

Each worker declares its tasks and their limits, for as long as it lives. The limits in the store are the
strictest of those declared. Any worker puts them right when they are not: after the store has lost its
data, or after a 0.1.0 worker, which writes its own at its start.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Self

import msgspec
from msgspec.structs import replace

from chervil.app.registry import MAIN_MODULES
from chervil.client import worker_registry
from chervil.client.worker_registry import (
    Rates,
    WorkerInfo,
    declaration,
    declarations,
    operator_rates,
    override_rate,
    restore_rates,
    strictest,
)
from chervil.exceptions import ImproperlyConfigured, OperationalError
from chervil.store.records import ClaimedJob, Limits, Scope, Swap
from chervil.utils.threads import PeriodicThread
from chervil.worker.catalog import BUILT_IN_PREFIXES
from chervil.worker.fetcher import Fetcher

if TYPE_CHECKING:
    from chervil.app import Chervil

log = logging.getLogger("chervil.worker")

_SERVICES = "worker-tasks"
_NO_LIMITS = Limits()
_TRUST_SECONDS = 0.02  # no store restarts faster than this
_SCOPES_READ_A_SECOND = 100


class Service(msgspec.Struct):
    """What one worker runs, and where."""

    app: str
    queues: list[str]
    tasks: list[str]
    handled: list[str]  # the queues for which it has a handler

    @classmethod
    def of(
        cls, app: Chervil, queues: Iterable[str], tasks: Iterable[str], handled: Iterable[str] = ()
    ) -> Self:
        named = [task for task in tasks if not task.startswith(BUILT_IN_PREFIXES)]
        return cls(_name_of(app), list(queues), named, list(handled))

    def refuse_clash(self, other: Service, worker: str) -> None:
        if self.app and other.app and (clash := self._clash_with(other)):
            raise ImproperlyConfigured(
                f"A live worker of the app {other.app!r} ({worker}) {clash}, so it and the app "
                f"{self.app!r} would run each other's jobs. Give each app its own queues, task names "
                "or store. If they are one app, give them one name."
            )

    def is_rival(self, other: Service) -> bool:
        """Whether the two would clash if they shared a queue."""
        return bool(
            self.app and other.app and replace(self, queues=[""])._clash_with(replace(other, queues=[""]))
        )

    def _clash_with(self, other: Service) -> str | None:
        # One module, which names its app after itself, can be imported with or without its package.
        shorter, longer = sorted((f".{self.app}", f".{other.app}"), key=len)
        if longer.endswith(shorter):
            return None
        tasks = sorted(set(self.tasks).intersection(other.tasks))
        for queue in (each for each in self.queues if each in other.queues):
            if tasks:
                return f"serves the queue {queue!r}, and has a task named {tasks[0]!r} too"
            if queue in self.handled and queue in other.handled:
                return f"has a handler for the queue {queue!r} too"
        return None


class Registration:
    """`limits` has each task that the worker runs, and `handled` each queue for which it has a handler."""

    def __init__(
        self,
        app: Chervil,
        info: WorkerInfo,
        lease: float,
        limits: Mapping[str, Limits | None],
        handled: Sequence[str],
    ) -> None:
        self._store = app.client.store
        self._key = info.key
        self._lease = lease
        self._interval = min(1.0, lease / 5)
        self._tasks = list(limits)
        self._own = {task: each for task, each in limits.items() if each}
        self._service = Service.of(app, info.queues, limits, handled)
        self._lock = threading.RLock()
        self._generation: bytes | None = None
        self._tightening: bytes | None = None
        self._rates: Rates = {}
        self._wanted: dict[str, Limits] = {}  # by task, what the store should have
        self._unexplained_since: dict[str, float] = {}  # by task, for stricter limits that nobody declares
        self._remembered: dict[Scope, Limits] = {}  # those that no worker declares: all but tasks'
        self._is_store_up = True
        self._renew_at = self._remember_at = 0.0
        self._checked_at = self._repaired_at = -math.inf

    def __enter__(self) -> Self:
        """Raises `ImproperlyConfigured` if a live worker of another app would be given this one's jobs."""
        self.serve(self._service.queues)
        self._rates = operator_rates(self._store)
        self._check(is_starting=True)
        self._remember()
        for task, rate in self._rates.items():
            if task in self._tasks:
                limit = f"{rate.rate:g} starts a second" if rate.rate else "no rate limit"
                log.warning("%s has %s, set by a command in place of its code's rate_limit.", task, limit)
        return self

    def __exit__(self, *exception: object) -> None:
        swaps = [Swap(_SERVICES, self._key, None), declaration(self._key, None, self._lease)]
        if self._is_store_up:
            with suppress(OperationalError):  # the entries expire by themselves
                self._store.add([], swaps)

    def serve(self, queues: Sequence[str]) -> None:
        """Of two that clash and ask at once, one swap succeeds, and the other then sees that worker."""
        service = replace(self._service, queues=list(queues))
        added = [each for each in queues if self._generation is None or each not in self._service.queues]
        with self._lock:
            while True:
                turn = worker_registry.joining(self._store)
                if added and service.app:
                    self._refuse_clash(replace(service, queues=added))
                if self._store.add([], [turn, *self._entries(service)]) is not None:
                    self._service = service
                    return

    def set_rate(self, task: str, rate: Limits) -> None:
        with self._lock:
            override_rate(self._store, task, rate)
            self._rates = operator_rates(self._store)
            self._check()

    @contextmanager
    def guarding(self, fetcher: Fetcher) -> Iterator[None]:
        """Keeps the entry alive and the limits in force, and starts no job that was claimed without them."""
        fetcher.checks.append(lambda jobs: self._drop_unlimited(jobs, fetcher.asked_at))
        with closing(PeriodicThread("registration", self._refresh, self._interval)):
            try:
                yield
            finally:
                self._is_store_up = fetcher.is_up

    def _entries(self, service: Service) -> list[Swap]:
        entry = msgspec.json.encode(service) if service.app else None
        return [
            Swap(_SERVICES, self._key, entry, ttl=self._lease),
            declaration(self._key, self._own, self._lease),
        ]

    def _refuse_clash(self, service: Service) -> None:
        for key, entry in self._store.entries(_SERVICES).items():
            if key != self._key:
                service.refuse_clash(msgspec.json.decode(entry, type=Service), key)

    def _refresh(self) -> float:
        with self._lock:
            self._check()
            if time.monotonic() >= self._renew_at:
                self._renew()
            if time.monotonic() >= self._remember_at:
                self._remember()
        return self._interval

    def _renew(self) -> None:
        self._store.add([], self._entries(self._service))
        self._renew_at = time.monotonic() + self._lease / 5

    def _drop_unlimited(self, jobs: list[ClaimedJob], claimed_at: float) -> None:
        """Takes out the jobs whose limits may have been missing from the store when they were claimed."""
        wanted = self._wanted
        is_task_limited = bool(wanted) and any(job.name in wanted for job in jobs)
        if not (is_task_limited or (jobs and self._remembered)):
            return
        try:
            if is_task_limited or time.monotonic() > self._checked_at + _TRUST_SECONDS:
                self._check()
            if self._repaired_at < claimed_at:
                return
        except OperationalError as error:
            log.debug("The limits could not be checked: %s", error)
        queues = {scope.name for scope in self._remembered if scope.kind != "named"}
        jobs[:] = [job for job in jobs if not (job.name in wanted or job.queue in queues or job.misfit)]

    def _check(self, is_starting: bool = False) -> None:
        with self._lock:
            started, generation = time.monotonic(), worker_registry.generation(self._store)
            if self._generation not in (None, generation):
                self._restore()
            self._generation = generation
            if self._tasks:
                self._publish(is_starting)
            # Limits that look right may have been missing at our claim, and restored by another worker since.
            if self._wanted and (latest := worker_registry.last_tightening(self._store)) != self._tightening:
                self._tightening, self._repaired_at = latest, time.monotonic()
            self._checked_at = started

    def _undeclared(self) -> dict[Scope, Limits]:
        return self._store.limits("queue") | self._store.limits("group") | self._store.limits("named")

    def _remember(self) -> None:
        found = self._undeclared()
        # Read second, or the limits of a store that has just lost them would be taken for the truth.
        if worker_registry.generation(self._store) == self._generation:
            kept = {scope: replace(limits, events=False) for scope, limits in found.items()}
            self._remembered = {
                scope: limits
                for scope, limits in kept.items()
                if scope.kind != "queue" or limits != _NO_LIMITS
            }
            self._remember_at = time.monotonic() + len(found) / _SCOPES_READ_A_SECOND

    def _restore(self) -> None:
        log.warning("%s has lost its data. Its limits are set again.", self._store.location)
        self._renew()
        restore_rates(self._store, self._rates)
        newer = self._undeclared()
        for scope, limits in self._remembered.items():
            if scope not in newer:
                self._store.set_limits(scope, limits)
        if self._tasks:
            worker_registry.note_served(self._store)
        self._repaired_at = time.monotonic()

    def _publish(self, is_starting: bool) -> None:
        stored = self._stored()
        if stored == self._combined([]):  # if another worker is stricter, that one will see to it
            self._wanted, self._unexplained_since = stored, {}
            return
        declared, rates = declarations(self._store), operator_rates(self._store)
        if worker_registry.generation(self._store) != self._generation:
            self._repaired_at = time.monotonic()
            return  # the data has only just been lost, and the next check restores it
        self._rates = rates
        while True:
            wanted = self._combined(list(declared.values()))
            differing = [task for task in {*stored, *wanted} if stored.get(task) != wanted.get(task)]
            now = time.monotonic()
            self._unexplained_since = {task: self._unexplained_since.get(task, now) for task in differing}
            has_older = bool(differing) and self._has_older_workers(declared)
            for task in differing:
                old, new = stored.get(task, _NO_LIMITS), wanted.get(task, _NO_LIMITS)
                # A 0.1.0 worker declares nothing, and sets its limits a while before it announces itself.
                is_explained = is_starting or old == self._wanted.get(task)
                is_abandoned = now > self._unexplained_since[task] + self._lease / 2
                if has_older or not (is_explained or is_abandoned):
                    new = strictest([old, new])
                if task in rates:
                    new = replace(rates[task], concurrency=new.concurrency)
                if is_tighter := strictest([old, new]) != old:
                    worker_registry.note_tightening(self._store)
                if new != old:
                    self._store.set_limits(Scope("task", task), None if new == _NO_LIMITS else new)
                if is_tighter:
                    self._repaired_at = time.monotonic()
            self._wanted = wanted
            if not differing:
                return
            # A worker that joined meanwhile may have had its stricter limits overwritten.
            before, declared = declared, declarations(self._store)
            if declared == before:
                return
            stored = self._stored()

    def _stored(self) -> dict[str, Limits]:
        found = {scope.name: limits for scope, limits in self._store.limits("task").items()}
        return {task: found[task] for task in self._tasks if task in found}

    def _combined(self, others: Sequence[Mapping[str, Limits]]) -> dict[str, Limits]:
        combined, rates = {}, self._rates
        for task in {*rates, *self._own}.union(*others).intersection(self._tasks):
            limits = strictest(each.get(task) for each in (self._own, *others))
            limits = replace(rates[task], concurrency=limits.concurrency) if task in rates else limits
            if limits != _NO_LIMITS:
                combined[task] = limits
        return combined

    def _has_older_workers(self, declared: Mapping[str, object]) -> bool:
        return any(worker.key not in declared for worker in worker_registry.live_workers(self._store))


def _name_of(app: Chervil) -> str:
    """Empty for an app whose name says nothing of which it is."""
    is_named = app.main not in MAIN_MODULES and app.module != "chervil.app.from_config"
    return str(app.main or "") if is_named else ""
