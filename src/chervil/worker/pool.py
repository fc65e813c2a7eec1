"""Keeps the worker's children alive, stops those that must be stopped, and accounts for what they held."""

from __future__ import annotations

import itertools
import logging
import math
import os
import selectors
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

import psutil

from chervil.app.outcomes import Outcomes, lost, released
from chervil.exceptions import WorkerLostError
from chervil.store.records import ClaimedJob, Notice, Outcome
from chervil.worker.catalog import Catalog
from chervil.worker.channel import Lease
from chervil.worker.child_handle import ChildHandle
from chervil.worker.config import WorkerConfig
from chervil.worker.forkserver import ForkServer, kill_tree

log = logging.getLogger("chervil.worker")

FAREWELL_SECONDS = 5.0  # for children's shutdown hooks, and for a store that is away, after the last job
_RESTART_PAUSE_SECONDS = 1.0  # after a child that died before it was ready
# The most that a kill waits for at-most-once jobs, since the job that it is meant for may be blocking them.
_SPARE_SECONDS = 600.0
_HIRES_PER_TURN = 32  # the nursery takes no more orders while its news goes unread


class Pool:
    """Every job that it is given comes back, exactly once, through `take_outcomes`."""

    def __init__(
        self,
        config: WorkerConfig,
        catalog: Catalog,
        verdicts: Outcomes,
        forkserver: ForkServer,
        selector: selectors.BaseSelector,
        wake: Callable[[], None],
    ) -> None:
        self.children: dict[int, ChildHandle] = {}
        self.outcomes: list[Outcome] = []
        self.isolated: ChildHandle | None = None
        self.failed_starts = 0  # since a child last started
        self._config = config
        self._catalog = catalog
        self._verdicts = verdicts
        self._forkserver = forkserver
        self._selector = selector
        self._wake = wake
        self._numbers = itertools.count(1)
        self._vacancies = [(0.0, slots) for slots in config.slots]
        self._is_disbanding = False
        selector.register(forkserver, selectors.EVENT_READ, self._read_news)

    @property
    def is_idle(self) -> bool:
        return not any(child.held for child in self.children.values())

    @property
    def regulars(self) -> list[ChildHandle]:
        """The children that take jobs, or soon will."""
        return [
            each for each in self.children.values() if not each.is_dismissed and each is not self.isolated
        ]

    @property
    def cannot_start(self) -> bool:
        """Whether no child takes jobs, and the last one died as it started. Safe on any thread."""
        return self.failed_starts > 0 and not any(
            child.has_started and not child.is_dismissed for child in self.children.copy().values()
        )

    @property
    def has_vacancies(self) -> bool:
        return bool(self._vacancies)

    @property
    def size(self) -> int:
        return len(self.regulars) + len(self._vacancies)

    def grow(self, slots: int) -> None:
        self._vacancies.append((0.0, slots))

    def shrink(self, idle: ChildHandle) -> None:
        idle.is_dismissed = True
        idle.exit_by = time.monotonic() + FAREWELL_SECONDS
        idle.channel.dismiss()

    def retire(self, child: ChildHandle) -> None:
        """Replaces it when its running jobs have ended."""
        self.outcomes += map(released, child.take_back())
        child.quota = 0
        if not child.held:
            self._dismiss(child)

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self.outcomes = self.outcomes, []
        return outcomes

    def tend(self, now: float) -> None:
        for child in list(self.children.values()):
            if child.needs_watching and not child.is_killed:
                self.outcomes += child.collect()
                self.outcomes += map(released, child.audit(now))
                if child.is_overdue(now):
                    self._enforce_deadlines(child, now)
            if not child.held and child.exit_by == math.inf and (child.quota <= 0 or self._is_disbanding):
                self._dismiss(child)
            elif now >= child.exit_by and not child.is_killed:
                log.warning("Child %s is killed: a thread or a shutdown hook kept it alive.", child.pid)
                self._kill(child)
        if self._vacancies and not self._is_disbanding:
            for at, slots in [vacancy for vacancy in self._vacancies if vacancy[0] <= now][:_HIRES_PER_TURN]:
                self._vacancies.remove((at, slots))
                self._spawn(slots, self._config.max_tasks_per_child or math.inf)

    def wake_at(self, now: float) -> float:
        times = [child.wake_at(now) for child in self.children.values() if child.needs_watching]
        if not self._is_disbanding:
            times += [at for at, _ in self._vacancies]
        return min(times, default=math.inf)

    def isolate(self, job: ClaimedJob, lender: ChildHandle) -> None:
        """Runs a job in a process of its own, in place of one of `lender`'s."""
        lender.lent_slots += 1
        self.isolated = self._spawn(slots=1, quota=1)
        # It may take any time to start, so it is not held to the lease as it stood at the claim.
        self.isolated.give([job], math.inf)

    def handle_notice(self, lease: Lease, notice: Notice) -> None:
        for child in self.children.values():
            if lease in child.held and not child.is_killed:
                self.outcomes += map(released, child.take_back())
                if lease in child.held and notice is not Notice.CANCEL:
                    child.terminate(lease)

    def disband(self) -> None:
        """Starts nothing more, and lets each child go when its running jobs have ended."""
        self._is_disbanding = True
        for child in self.children.values():
            self.outcomes += map(released, child.take_back())

    def kill_repeatable(self) -> bool:
        """Kills each busy child whose jobs can all run again. Returns whether no other is left."""
        now = time.monotonic()
        spared = [child for child in self.children.values() if child.runs_at_most_once(now)]
        for child in self.children.values():
            if child.held and child not in spared:
                self._kill(child)
        return not spared

    def kill_all(self) -> None:
        for child in self.children.values():
            self._kill(child)

    def _spawn(self, slots: int, quota: float) -> ChildHandle:
        has_threads = self._config.has_threads
        child = ChildHandle(next(self._numbers), slots, quota, has_threads, self._catalog, self._wake)
        self.children[child.number] = child
        self._selector.register(child.channel, selectors.EVENT_READ, partial(self._hear, child))
        self._selector.register(child.channel.beat_pipe, selectors.EVENT_READ, child.hear_beats)
        self._forkserver.start_child(child.number, slots, child.channel.child_descriptors)
        return child

    def _dismiss(self, child: ChildHandle) -> None:
        if child is not self.isolated and not child.is_dismissed:
            self._vacancies.append((0.0, child.slots))
        self.shrink(child)

    def _hear(self, child: ChildHandle) -> None:
        if child.number not in self.children:  # it was buried in this same turn
            return
        if (work := child.channel.read_rings()) is None:
            self._selector.unregister(child.channel)
            return
        if not child.has_started:
            self.failed_starts = 0
        child.hear(work)
        self.outcomes += child.collect()

    def _enforce_deadlines(self, child: ChildHandle, now: float) -> None:
        child.hear_beats()
        # Close the door first, so that the kill cannot hit a job that starts just as the late one ends.
        self.outcomes += map(released, child.take_back())
        self.outcomes += child.collect()
        if not child.is_overdue(now):
            return
        if not child.runs_at_most_once(now) or now >= (child.spared_until or math.inf):
            self._kill(child)
        elif child.spared_until is None:
            self._spare(child, now)

    def _spare(self, child: ChildHandle, now: float) -> None:
        """Puts its kill off, and gives its free slots to a new child meanwhile."""
        log.warning(
            "Child %s has a job to stop. It is killed when its acks_late=False jobs have ended.",
            child.pid,
        )
        child.spared_until, child.quota, child.is_dismissed = now + _SPARE_SECONDS, 0, True
        if not self._is_disbanding:
            self._spawn(child.slots, self._config.max_tasks_per_child or math.inf).predecessor = child

    def _kill(self, child: ChildHandle) -> None:
        if not child.is_killed and child.pid:
            kill_tree(child.pid)
        child.is_killed = True

    def _read_news(self) -> None:
        news = self._forkserver.read_news()
        if news is None:
            self.kill_all()
            for child in list(self.children.values()):
                self._reap(child, -signal.SIGKILL)
            raise WorkerLostError("The process that starts this worker's children died. Restart the worker.")
        for item in news:
            child = self.children[item.number]
            child.pid = item.pid
            if item.has_exited:
                self._reap(child, item.exit_code)
            elif child.is_killed:  # before its pid was known
                kill_tree(item.pid)

    def _reap(self, child: ChildHandle, exit_code: int) -> None:
        self.outcomes += child.collect()
        pause = 0.0 if child.has_started else _RESTART_PAUSE_SECONDS
        self.outcomes += [released(job, pause) for job in child.take_back()]
        is_unexpected = not child.is_killed and (bool(child.held) or not child.is_dismissed)
        if is_unexpected and not child.has_started and not child.held:
            self.failed_starts += 1
            log.error(
                "Child %s %s before it was ready, and took no job.", child.pid, _how_it_ended(exit_code)
            )
        elif is_unexpected:
            jobs = ", ".join(f"{job.name}[{job.id}]" for job in itertools.islice(child.held.values(), 10))
            log.error("Child %s %s while it ran %s", child.pid, _how_it_ended(exit_code), jobs or "no job")
        self.outcomes += [self._interrupted(child, lease, job) for lease, job in child.held.items()]
        del self.children[child.number]
        if child.channel in self._selector.get_map():
            self._selector.unregister(child.channel)
        self._selector.unregister(child.channel.beat_pipe)
        child.channel.close()
        for successor in self.children.values():
            if successor.predecessor is child:
                successor.predecessor = None
        if child is self.isolated:
            self.isolated = None
            for lender in self.children.values():
                lender.lent_slots = 0
        elif not child.is_dismissed:
            self._vacancies.append((time.monotonic() + pause, child.slots))

    def _interrupted(self, child: ChildHandle, lease: Lease, job: ClaimedJob) -> Outcome:
        deadline = child.deadlines.get(lease)
        if deadline and deadline.allowance is None:
            return self._verdicts.cancelled(job)
        if deadline and deadline.allowance and deadline.at <= time.monotonic():
            return self._verdicts.attempt_failed(job, deadline.allowance.error())
        # When we did the killing, the job is not to blame. But it did start, which at-most-once must count.
        return released(job) if child.is_killed and not self._catalog.is_at_most_once(job) else lost(job)


def _how_it_ended(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"


KEEPALIVE_VARIABLE = "AUTOSCALE_KEEPALIVE"  # Celery's name
KEEPALIVE_SECONDS = 30.0


def sizing_chores(crew: Pool, config: WorkerConfig) -> Iterator[Callable[[float], None]]:
    if config.max_memory_per_child:
        yield MemoryWatch(crew, config.max_memory_per_child).tend
    if config.autoscale:
        yield Autoscaler(crew, len(config.slots), config.autoscale).tend


class Autoscaler:
    """Adds a child while all are busy, and lets one go that has been idle for the keep-alive time."""

    def __init__(self, crew: Pool, least: int, most: int) -> None:
        self._crew = crew
        self._least, self._most = least, most
        self._keepalive = float(os.environ.get(KEEPALIVE_VARIABLE, KEEPALIVE_SECONDS))
        self._last_work: WeakKeyDictionary[ChildHandle, tuple[int, float]] = WeakKeyDictionary()

    def tend(self, now: float) -> None:
        crew, idle = self._crew, []
        for child in crew.regulars:
            tickets = child.channel.next_ticket
            if child.held or self._last_work.get(child, (None,))[0] != tickets:
                self._last_work[child] = tickets, now
            if not child.held:
                idle.append(child)
        if not idle and not crew.has_vacancies and crew.size < self._most:
            crew.grow(slots=1)
            log.info("Scaling up to %d children", crew.size)
        has_surplus = len(idle) > 1 and crew.size > self._least  # the last spare would be started again
        if has_surplus and now - self._last_work[idle[-1]][1] >= self._keepalive:
            crew.shrink(idle[-1])
            log.info("Scaling down to %d children", crew.size)


class MemoryWatch:
    """Weighs a child whenever it has ended jobs. One that is too large is replaced, but never interrupted."""

    def __init__(self, crew: Pool, kibibytes: int) -> None:
        self._crew = crew
        self._kibibytes = kibibytes
        self._weighed_after: WeakKeyDictionary[ChildHandle, int] = WeakKeyDictionary()

    def tend(self, now: float) -> None:
        for child in self._crew.regulars:
            ended = child.channel.next_ticket - len(child.held)
            if child.pid and child.quota > 0 and ended != self._weighed_after.get(child, 0):
                self._weighed_after[child] = ended
                with suppress(psutil.Error):
                    if (size := psutil.Process(child.pid).memory_info().rss // 1_024) > self._kibibytes:
                        log.warning("Child %s uses %d KiB, over its limit, and is replaced.", child.pid, size)
                        self._crew.retire(child)
