"""The executor of `chervil worker`: spawns children, dispatches jobs to them, and kills and reaps them."""

from __future__ import annotations

import itertools
import logging
import math
import selectors
import signal
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from chervil.app.outcomes import Outcomes, lost, released
from chervil.client.worker_registry import Blocker, RunningJob
from chervil.exceptions import WorkerLostError
from chervil.store.records import MAX_BATCH_JOBS, ClaimedJob, Notice, Outcome
from chervil.telemetry import hooks
from chervil.worker.catalog import LOSSES_BEFORE_ISOLATION, Catalog, KillTerms
from chervil.worker.config import WorkerConfig
from chervil.worker.executors import AUDIT_SECONDS, Capacity, Lease
from chervil.worker.executors.child_handle import ChildHandle
from chervil.worker.executors.sizing import Autoscaler, MemoryWatch
from chervil.worker.forkserver import ChildEvent, ForkServer, kill_tree
from chervil.worker.loop import SHUTDOWN_GRACE_SECONDS, WorkerLoop

log = logging.getLogger("chervil.worker")

Batches = dict[ChildHandle, list[ClaimedJob]]

_RESTART_PAUSE_SECONDS = 1.0  # after a child that died before it was ready
# The most that a kill waits for at-most-once jobs, since the job that it is meant for may be blocking them.
_SPARE_SECONDS = 600.0
_SPAWNS_PER_TURN = 32  # the fork server takes no more orders while its events go unread
_ISOLATION_WAIT_SECONDS = 1.0  # for a suspect job, while this worker already runs one
_EXTRA_IDLE_SECONDS = 30.0  # from an extra child's last job until it is let go

_held_by = attrgetter("held")


class Pool:
    """An `Executor` whose slots are in child processes."""

    def __init__(
        self,
        config: WorkerConfig,
        catalog: Catalog,
        endings: Outcomes,
        forkserver: ForkServer,
        loop: WorkerLoop,
    ) -> None:
        self.children: dict[int, ChildHandle] = {}
        self.outcomes: list[Outcome] = []
        self._config = config
        self._catalog = catalog
        self._endings = endings
        self._forkserver = forkserver
        self._selector = loop.selector
        self._wake = loop.wake
        self._numbers = itertools.count(1)
        self._vacancies = [(0.0, slots) for slots in config.slots]
        self._isolated: ChildHandle | None = None
        self._extras: list[ChildHandle] = []
        self._failed_starts = 0  # since a child last started
        self._is_draining = False
        self._claim_seconds = 0.0
        # A child has room for a hundred coroutines or one sync job, and the next claim is likely to be
        # like the last.
        self._expects_sync = True
        self._sizers: list[Callable[[float], None]] = []
        if config.max_memory_per_child:
            self._sizers.append(MemoryWatch(self, config.max_memory_per_child).check)
        if config.autoscale:
            self._sizers.append(Autoscaler(self, len(config.slots), config.autoscale).check)
        self._selector.register(forkserver, selectors.EVENT_READ, self._read_events)

    @property
    def is_ready(self) -> bool:
        return any(child.has_started for child in self.children.values())

    @property
    def is_closed(self) -> bool:
        return not self.children

    @property
    def is_idle(self) -> bool:
        return not any(map(_held_by, self.children.values()))

    @property
    def regular_children(self) -> list[ChildHandle]:
        """The children that take jobs, or soon will."""
        return [each for each in self.children.values() if not (each.is_dismissed or each.is_extra)]

    @property
    def cannot_start(self) -> bool:
        """Whether no child takes jobs, and the last one died as it started. Safe on any thread."""
        return self._failed_starts > 0 and not any(
            child.has_started and not child.is_dismissed for child in self.children.copy().values()
        )

    @property
    def has_vacancies(self) -> bool:
        return bool(self._vacancies)

    @property
    def size(self) -> int:
        return len(self.regular_children) + len(self._vacancies)

    def fill_vacancies(self, now: float) -> None:
        for at, slots in [each for each in self._vacancies if each[0] <= now][:_SPAWNS_PER_TURN]:
            self._vacancies.remove((at, slots))
            self._spawn(slots)

    def grow(self, slots: int) -> None:
        self._vacancies.append((0.0, slots))

    def shrink(self, idle: ChildHandle) -> None:
        idle.is_dismissed = True
        idle.exit_by = time.monotonic() + SHUTDOWN_GRACE_SECONDS
        idle.channel.dismiss()

    def retire(self, child: ChildHandle) -> None:
        """Replaces it when its running jobs have ended."""
        self.outcomes += map(released, child.take_back())
        child.quota = 0
        if not child.held:
            self._dismiss(child)

    def fail_if_hopeless(self, now: float) -> None:
        """Raises once every child has had its try at starting, and none has."""
        has_tried_all = self._failed_starts >= len(self._config.slots)
        if has_tried_all and self.cannot_start and self.is_idle and not self._is_draining:
            raise WorkerLostError("The worker's child processes fail to start. The log above has the cause.")

    # The `Executor` protocol

    def running(self) -> list[RunningJob]:
        return [
            RunningJob.of(job, child.pid, since)
            for child in self.children.copy().values()
            for lease, since in child.running_since.copy().items()
            if child.pid and (job := child.held.get(lease))
        ]

    def capacity(self, claim_seconds: float) -> Capacity:
        self._claim_seconds, free, room = claim_seconds, 0, 0
        most_each = 1 if self._expects_sync and not self._config.has_threads else MAX_BATCH_JOBS
        for child in self.children.values():
            free += min(child.free_slots(), most_each)
            room += child.room_worth_a_claim()
        if self._extras and self._lent_slots():
            free, room = min(free, self._unlent_slots()), 0
        return Capacity(min(free, MAX_BATCH_JOBS), min(free + room, MAX_BATCH_JOBS))

    def submit(self, jobs: list[ClaimedJob], leased_at: float) -> None:
        self._expects_sync = not all(map(self._catalog.is_coroutine, jobs))
        batches: Batches = {child: [] for child in self.children.values()}
        left = deque(jobs)
        # Only a worker with at-most-once tasks has jobs to keep apart.
        company = _Company(self._catalog) if self._catalog.at_most_once else None
        self._fill_slots(batches, left, company)
        if left:
            self._fill_buffers(batches, left, company)
        for child, batch in batches.items():
            if batch:  # an extra child may take any time to start, and the lease is renewed meanwhile
                child.submit(batch, leased_at + self._config.lease if child.has_started else math.inf)

    def collect(self, now: float) -> list[Outcome]:
        for child in list(self.children.values()):
            if child.needs_watching and not child.is_killed and child.is_due_a_look(now):
                self.outcomes += child.collect()
                self.outcomes += map(released, child.audit(now))
                if child.running_since:  # one may have ended just now, and counted on our next look
                    self.outcomes += child.collect()
                child.stop_overruns(now)
                if child.stopping:
                    self._kill_if_overdue(child, time.monotonic())
            if not child.held and child.exit_by == math.inf and (child.quota <= 0 or self._is_draining):
                self._dismiss(child)
            elif now >= child.exit_by and not child.is_killed:
                log.warning(
                    "Child process %s is killed: a thread or a shutdown hook kept it alive.", child.pid
                )
                self._kill(child)
        for child in self._extras:
            if not (child.held or child.is_dismissed) and now > child.submitted_at + _EXTRA_IDLE_SECONDS:
                self._dismiss(child)
        for check in self._sizers:
            check(now)
        if self._vacancies and not self._is_draining:
            self.fill_vacancies(now)
        outcomes, self.outcomes = self.outcomes, []
        return outcomes

    def wake_at(self, now: float) -> float:
        if self.outcomes:
            return now
        wake_at = min(self._vacancies)[0] if self._vacancies and not self._is_draining else math.inf
        for child in self.children.values():
            if child.needs_watching:
                wake_at = min(wake_at, child.wake_at(now))
        return wake_at

    def cancel(self, lease: Lease, notice: Notice) -> None:
        for child in self.children.values():
            if lease in child.held and not child.is_killed:
                self.outcomes += map(released, child.take_back())
                if lease in child.held and notice is Notice.TERMINATE:
                    child.terminate(lease)
                elif lease in child.held and notice is Notice.LOST:
                    child.stop(lease)

    def drain(self) -> None:
        """Each child exits when its running jobs have ended."""
        self._is_draining = True
        for child in self.children.values():
            self.outcomes += map(released, child.take_back())
        if not self.is_idle:
            log.warning("Stopping when the running jobs have ended. Signal again to stop at once.")
        self._wake()

    def abort(self, spare_at_most_once: bool) -> bool:
        now, children = time.monotonic(), self.children.values()
        spared = [child for child in children if spare_at_most_once and child.runs_at_most_once(now)]
        if not spare_at_most_once and not self.is_idle:
            log.warning("Stopping now. Running jobs go back to their queues, or fail if acks_late=False.")
        for child in children:
            if not spare_at_most_once or (child.held and child not in spared):
                self._kill(child)
        return not spared

    # Dispatching

    def _lent_slots(self) -> int:
        return sum(len(child.held) for child in self._extras)

    def _unlent_slots(self) -> int:
        return max(sum(child.free_slots() for child in self.children.values()) - self._lent_slots(), 0)

    def _fill_slots(self, batches: Batches, left: deque[ClaimedJob], company: _Company | None) -> None:
        """Goes round the children, one job at a time, so that coroutines spread over the cores."""
        turns = deque((child, free) for child in batches if (free := child.free_slots()))
        slots = self._unlent_slots() if self._extras else math.inf
        while left and turns and slots:
            job = left.popleft()
            if job.losses and self._set_aside(job):
                continue
            (child, free), slots = turns.popleft(), slots - 1
            if job.losses >= LOSSES_BEFORE_ISOLATION:
                self._isolated = self._spawn(slots=1, quota=1, is_extra=True)
                batches[self._isolated] = [job]
                continue
            if company and not company.admit(child, job):
                self._keep_apart(job, child.slots, batches, company)
            else:
                batches[child].append(job)
            if free > 1 and not child.is_filled_by(job):
                turns.append((child, free - 1))

    def _keep_apart(self, job: ClaimedJob, slots: int, batches: Batches, company: _Company) -> None:
        """Gives a job to an extra child, where no hard limit meets an at-most-once job."""
        extras = (each for each in self._extras if each.can_add_to(batches[each]))
        if not (child := next((each for each in extras if company.admit(each, job)), None)):
            child = self._spawn(slots, is_extra=True)
            company.admit(child, job)
        if child.channel.is_sending:
            self.outcomes.append(released(job, AUDIT_SECONDS))
        else:
            batches.setdefault(child, []).append(job)

    def _fill_buffers(self, batches: Batches, left: deque[ClaimedJob], company: _Company | None) -> None:
        patient: list[ClaimedJob] = []
        has_lent = any(child.held or batches[child] for child in self._extras)
        for job in left:
            if not has_lent and self._catalog.may_wait_in_buffer(job):
                patient.append(job)
            else:
                self.outcomes.append(released(job))
        rooms = {child: child.buffer_room() for child in batches}
        total = sum(rooms.values())
        for child, room in rooms.items():
            if room:
                share = min(room, -(-len(patient) * room // total))
                offered = patient[:share]
                if company is None or all(company.admit(child, job) for job in offered):
                    batches[child] += offered
                else:
                    child.stop_buffering()
                    self.outcomes += map(released, offered)
                patient, total = patient[share:], total - room
        self.outcomes += map(released, patient)

    def _set_aside(self, job: ClaimedJob) -> bool:
        if refusal := self._catalog.refusal(job):
            self.outcomes.append(self._endings.failed(job, refusal))
        elif job.losses >= LOSSES_BEFORE_ISOLATION and self._isolated:
            self.outcomes.append(released(job, _ISOLATION_WAIT_SECONDS))
        else:
            return False
        return True

    # The life of a child

    def _spawn(self, slots: int, quota: float | None = None, is_extra: bool = False) -> ChildHandle:
        quota = quota or self._config.max_tasks_per_child or math.inf
        has_threads = self._config.has_threads
        child = ChildHandle(next(self._numbers), slots, quota, has_threads, self._catalog, self._wake)
        self.children[child.number] = child
        if is_extra:
            self._make_extra(child)
        self._selector.register(child.channel, selectors.EVENT_READ, partial(self._read_child, child))
        self._selector.register(child.channel.beat_pipe, selectors.EVENT_READ, child.read_beats)
        self._forkserver.spawn(
            "Child", slots, child.channel.child_descriptors, partial(self._on_event, child)
        )
        return child

    def _make_extra(self, child: ChildHandle) -> None:
        child.is_extra = True
        self._extras.append(child)

    def _dismiss(self, child: ChildHandle) -> None:
        if not child.is_extra and not child.is_dismissed:
            self._vacancies.append((0.0, child.slots))
        self.shrink(child)

    def _read_child(self, child: ChildHandle) -> None:
        if child.number not in self.children:  # it was reaped in this same turn
            return
        if (work := child.channel.read_work_done()) is None:
            self._selector.unregister(child.channel)
            return
        if not child.has_started:
            self._failed_starts = 0
        child.note_work(work, self._claim_seconds)
        self.outcomes += child.collect()

    def _kill_if_overdue(self, child: ChildHandle, now: float) -> None:
        if not child.is_overdue(now):
            return
        # Tickets go first, so that the kill cannot hit a job that starts just as the late one ends.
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
            "Child process %s has a job to stop. It is killed when its acks_late=False jobs have ended.",
            child.pid,
        )
        child.spared_until, child.quota, child.is_dismissed = now + _SPARE_SECONDS, 0, True
        if not (child.is_extra or self._is_draining):
            self._make_extra(child)
            self._spawn(child.slots)

    def _kill(self, child: ChildHandle) -> None:
        if not child.is_killed and child.pid:
            kill_tree(child.pid)
        child.is_killed = True

    def _read_events(self) -> None:
        if not self._forkserver.read_events():
            for child in list(self.children.values()):
                self._kill(child)
                self._reap(child, -signal.SIGKILL)
            raise WorkerLostError("The process that forks child processes died. Restart the worker.")

    def _on_event(self, child: ChildHandle, event: ChildEvent) -> None:
        child.pid = event.pid
        if event.has_exited:
            self._reap(child, event.exit_code)
        elif child.is_killed:  # before its pid was known
            kill_tree(event.pid)

    def _reap(self, child: ChildHandle, exit_code: int) -> None:
        self.outcomes += child.collect()
        pause = 0.0 if child.has_started else _RESTART_PAUSE_SECONDS
        self.outcomes += [released(job, pause) for job in child.take_back()]
        is_unexpected = not child.is_killed and (bool(child.held) or not child.is_dismissed)
        if is_unexpected and not child.has_started and not child.held:
            self._failed_starts += 1
            log.error(
                "Child process %s %s before it was ready, and took no job.",
                child.pid,
                _how_it_ended(exit_code),
            )
        elif is_unexpected:
            jobs = ", ".join(f"{job.name}[{job.id}]" for job in itertools.islice(child.held.values(), 10))
            log.error(
                "Child process %s %s while it ran %s", child.pid, _how_it_ended(exit_code), jobs or "no job"
            )
        if child.is_killed and child.blocker and (held_up := child.held_up_by_a_job()):
            self._blame(child, child.blocker, held_up)
        self.outcomes += [self._interrupted(child, lease, job) for lease, job in child.held.items()]
        del self.children[child.number]
        if child.channel in self._selector.get_map():
            self._selector.unregister(child.channel)
        self._selector.unregister(child.channel.beat_pipe)
        child.channel.close()
        if child is self._isolated:
            self._isolated = None
        if child.is_extra:
            self._extras.remove(child)
        elif not child.is_dismissed:
            self._vacancies.append((time.monotonic() + pause, child.slots))

    def _blame(self, child: ChildHandle, blocker: Blocker, held_up: list[Lease]) -> None:
        """The job that blocked the loop counts a loss, so it soon runs alone. The late ones go back."""
        late = ", ".join(f"{child.held[lease].name}[{lease[0]}]" for lease in held_up[:10])
        blocking = [job for job in child.held.values() if job.id in blocker.job_ids]
        message = "Job %s[%s] blocked its event loop past the time limit of %s, so process %s was killed."
        log.error(message, blocker.name, blocking[0].id, late, child.pid, extra=hooks.about(blocking[0]))
        for lease in held_up:
            if not self._catalog.is_at_most_once(child.held[lease]):
                self.outcomes.append(self._endings.interrupted(child.held.pop(lease)))
        for job in blocking:
            if (job.id, job.token) not in child.stopping:
                self.outcomes.append(lost(child.held.pop((job.id, job.token))))

    def _interrupted(self, child: ChildHandle, lease: Lease, job: ClaimedJob) -> Outcome:
        if stopping := child.stopping.get(lease):
            return stopping.stop.outcome(self._endings, job)
        # When we did the killing, the job is not to blame. But it did start, which at-most-once must count.
        is_blameless = child.is_killed and not self._catalog.is_at_most_once(job)
        return self._endings.interrupted(job) if is_blameless else lost(job)


class _Company:
    """The kinds of job that each child holds, or is about to be given."""

    def __init__(self, catalog: Catalog) -> None:
        self._terms_of = catalog.kill_terms
        self._terms: dict[ChildHandle, set[KillTerms]] = {}

    def admit(self, child: ChildHandle, job: ClaimedJob) -> bool:
        """Counts the job among the child's, unless it conflicts with one of them."""
        if child not in self._terms:
            self._terms[child] = set(map(self._terms_of, child.held.values()))
        terms = self._terms_of(job)
        if any(map(terms.conflicts_with, self._terms[child])):
            return False
        self._terms[child].add(terms)
        return True


def _how_it_ended(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
