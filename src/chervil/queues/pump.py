"""The thread of an in-process worker that claims jobs for its slots, and settles what they have done."""

from __future__ import annotations

import math
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from chervil.app.outcomes import Outcomes, released
from chervil.client.retention import Trimmer
from chervil.queues.handlers import Handler
from chervil.queues.held import BaseHeldJob
from chervil.queues.slots import Hand, LoopSlots, Slots, ThreadSlots
from chervil.queues.watchdog import Watchdog
from chervil.store import has_server
from chervil.store.records import MAX_BATCH_JOBS, ClaimedJob, Notice, Outcome, Verdict
from chervil.telemetry.monitor import metered, worker_port
from chervil.utils.threads import Waker
from chervil.worker.catalog import LOSSES_BEFORE_ISOLATION, Catalog
from chervil.worker.channel import AUDIT_SECONDS, LOOK_SECONDS, Lease, WorkDone, next_buffer
from chervil.worker.config import lease_seconds
from chervil.worker.fetcher import POLL_SECONDS, Fetcher
from chervil.worker.lease_renewer import RENEWALS_PER_LEASE, in_doubt, open_renewer
from chervil.worker.maintenance import Maintenance, describe_this_process, describer
from chervil.worker.pool import FAREWELL_SECONDS
from chervil.worker.registration import Registration
from chervil.worker.runner import Runner

if TYPE_CHECKING:
    from chervil.app import Chervil

Item = TypeVar("Item")

_EVENTS = {Verdict.COMPLETE: "completed", Verdict.RETRY: "failed", Verdict.FAIL: "failed"}


class Pump:
    """`listeners` has only the events that somebody wants, which `tell` then announces."""

    def __init__(
        self,
        app: Chervil,
        queues: Sequence[str],
        handler: Handler,
        concurrency: int,
        listeners: dict[str, Any],
        tell: Callable[..., None],
    ) -> None:
        self._app = app
        self._queues = queues
        self._handler = handler
        self._listeners = listeners
        self._tell = tell
        self._lease = lease_seconds(app.conf)
        self._verdicts = Outcomes(app)
        self._catalog = Catalog(app)
        self._waker = Waker()
        self.metrics_port: int | None = None
        self._is_rung = False
        self._stop_at: float | None = None
        self._out: set[Hand] = set()  # dealt, and not yet back
        # A job that was lost twice runs alone, so that another crash is counted against no other job.
        self._suspect: Hand | None = None  # it waits for the running jobs to end
        self._isolated: Hand | None = None
        self._gathering: list[ClaimedJob] = []
        self._gathered_at = 0.0
        self._buffer = 0
        self._has_worked = False
        self._untold: dict[Lease, BaseHeldJob] = {}
        self._refusals: dict[str, BaseException] = {}  # by id: why the store would not take a job's outcome
        kind = LoopSlots if handler.is_async else ThreadSlots
        make_runner = partial(Runner, app, socket.gethostname(), handlers=dict.fromkeys(queues, handler))
        self.slots: Slots = kind(make_runner, concurrency, self._lease, self._on_start, self._wake)

    def stop(self, timeout: float) -> None:
        self._stop_at = min(time.monotonic() + timeout, self._stop_at or math.inf)
        self._waker.ring()

    def run(self, on_ready: Callable[[], None], port: int | None, host: str | None) -> None:
        client = self._app.client
        with ExitStack() as stack:
            stack.callback(self.slots.close)
            info = describe_this_process(f"in-process-{id(self):x}", self._queues, self.slots.count)
            registration = stack.enter_context(Registration(self._app, info, self._lease, {}, self._queues))
            selector = stack.enter_context(selectors.DefaultSelector())
            selector.register(self._waker, selectors.EVENT_READ, self._waker.clear)
            self._watchdog = stack.enter_context(closing(Watchdog(client.reporter)))
            trimmer = stack.enter_context(closing(Trimmer(client.store)))
            store, ring = client.store, self._waker.ring
            renewer = open_renewer(self._app, self._lease, ring, beside_user_code=True)
            stack.callback(renewer.close)
            fetcher = Fetcher(
                store, renewer, self._queues, selector, ring, has_server(store), self._seal_refusal
            )
            self._fetcher = fetcher
            stack.callback(fetcher.close)
            fetcher.on_claimed.append(trimmer.claimed)
            fetcher.on_settled += [trimmer.settled, self._on_settled]
            fetcher.on_outage.append(lambda error: self._tell("error", error))
            meter = metered(self._app, self._queues, fetcher)
            stack.enter_context(registration.guarding(fetcher))
            maintenance = Maintenance(client.store, self._lease, describer(info, fetcher), meter)
            stack.callback(lambda: maintenance.close(fetcher.is_up))
            maintenance.attach(fetcher)
            if port is not None:
                server = worker_port(self._app, port, host, meter, [fetcher], lambda: self._stop_at is None)
                self.metrics_port = stack.enter_context(server).port
            on_ready()
            while not self._turn():
                for key, _ in selector.select(self._wake_at() - time.monotonic()):
                    key.data()

    def _turn(self) -> bool:
        """Returns whether the worker has stopped."""
        self._is_rung = False
        now, fetcher = time.monotonic(), self._fetcher
        fetcher.tend(now)
        self._collect()
        self._enforce(now)
        fetcher.flush()
        if self._stop_at is not None:
            has_given_up = now >= self._stop_at + FAREWELL_SECONDS and not fetcher.is_sending
            return not self._out and (fetcher.is_settled or has_given_up)
        if fetcher.is_up and fetcher.claim_at <= now:
            self._claim()
        if self._gathering and now >= self._gathered_at + self._handler.batch_wait:
            self._deal_gathered()
        if self._suspect:
            self._isolate(self._suspect, now)
        elif self._has_worked and fetcher.is_drained and not self._out and not self._gathering:
            self._has_worked = False
            self._tell("drained")
        return False

    def _wake_at(self) -> float:
        now, fetcher = time.monotonic(), self._fetcher
        times = [
            now + (LOOK_SECONDS if self.slots.waiting or self._suspect else POLL_SECONDS),
            self._watchdog.wake_at(),
        ]
        if self.slots.done or (fetcher.unsettled and fetcher.is_up):
            return now
        if self._stop_at is not None:
            times.append(self._stop_at if self._out else math.inf)
        elif fetcher.is_up and self._capacity()[1]:
            times.append(fetcher.claim_at)
        if self._gathering:
            times.append(self._gathered_at + self._handler.batch_wait)
        return min(times)

    # Claiming

    def _capacity(self) -> tuple[int, int]:
        """How many jobs would start at once, and how many to claim."""
        isolated = self._isolated
        if self._suspect or (isolated and isolated in self._out and not isolated.taken_away):
            return 0, 0
        free = (self.slots.count - len(self._out)) * self._handler.batch_size - len(self._gathering)
        # A buffer is topped up by halves, and not a job at a time.
        room = free + self._buffer if free > 0 or -free <= self._buffer // 2 else 0
        return min(max(free, 0), MAX_BATCH_JOBS), min(max(room, 0), MAX_BATCH_JOBS)

    def _claim(self) -> None:
        free, wanted = self._capacity()
        claims = self._fetcher.claim(wanted, free, ()) if wanted else []
        hands, leased_at, dealt_at = [], self._fetcher.leased_at, time.monotonic()
        for claim in claims:
            if claim.losses and (refusal := self._catalog.refusal(claim)):
                self._fetcher.unsettled.append(self._verdicts.failed(claim, refusal))
            elif claim.losses >= LOSSES_BEFORE_ISOLATION:
                if self._suspect:
                    self._fetcher.unsettled.append(released(claim))
                else:
                    self._suspect = Hand([claim], leased_at, dealt_at)
            elif claim.losses or not self._handler.takes_batches:  # a suspect takes no others with it
                hands.append(Hand([claim], leased_at, dealt_at))
            else:
                self._gathered_at = self._gathered_at if self._gathering else leased_at
                self._gathering.append(claim)
                if len(self._gathering) == self._handler.batch_size:
                    self._deal_gathered()
        self._has_worked |= bool(claims)
        if hands:
            self._deal(hands)

    def _isolate(self, suspect: Hand, now: float) -> None:
        if not self._gathering and self._fetcher.is_settled and all(hand.taken_away for hand in self._out):
            self._suspect, self._isolated = None, suspect
            self._deal([suspect])
        elif now > suspect.leased_at + self._lease / 2:  # a long job must not keep every other slot empty
            self._suspect = None
            self._fetcher.unsettled += [released(claim, 2 * self._lease) for claim in suspect.claims]

    def _deal_gathered(self) -> None:
        claims, self._gathering = self._gathering, []
        leased_at, now = self._gathered_at, time.monotonic()
        if now > leased_at + self._lease / RENEWALS_PER_LEASE:  # the process may have been frozen meanwhile
            doubted = in_doubt(self._fetcher.source, claims, self._lease)
            self._fetcher.unsettled += [released(claim) for claim in claims if claim.id in doubted]
            claims, leased_at = [claim for claim in claims if claim.id not in doubted], now
        if claims:
            self._deal([Hand(claims, leased_at, now)])

    def _deal(self, hands: list[Hand]) -> None:
        self._out.update(hands)
        self.slots.waiting.extend(hands)
        self.slots.staff()

    # Settling

    def _collect(self) -> None:
        hands, unsettled = _take_all(self.slots.done), self._fetcher.unsettled
        self._out.difference_update(hands)
        is_heard = "completed" in self._listeners or "failed" in self._listeners
        for hand in hands:
            if hand.taken_away:
                unsettled += [outcome for outcome in hand.outcomes if outcome.id not in hand.taken_away]
            else:
                unsettled += hand.outcomes
            if is_heard:
                self._untold.update(
                    {(job.id, job.token): job for job in hand.jobs if job.id not in hand.taken_away}
                )
        if self._watchdog.wake_at() < math.inf:
            for claim in (claim for hand in hands for claim in hand.claims):
                self._watchdog.forget((claim.id, claim.token))
        if hands and not self._handler.takes_batches:
            work = WorkDone(len(hands), sum([hand.seconds for hand in hands]))
            self._buffer = next_buffer(self._buffer, work, self.slots.count)

    def _on_settled(self, outcomes: Sequence[Outcome], stale: list[str]) -> None:
        for outcome in outcomes if self._untold else ():
            job = self._untold.pop((outcome.id, outcome.token), None)
            if job and outcome.id not in stale and outcome.verdict in _EVENTS:
                job.note_settled(outcome)
                if outcome.verdict is Verdict.FAIL:
                    job.value = self._refusals.pop(job.id, job.value)
                self._tell(_EVENTS[outcome.verdict], job, job.value)

    def _seal_refusal(self, job_id: str, error: BaseException) -> bytes:
        if "failed" in self._listeners:
            self._refusals[job_id] = error
        return self._app.client.statuses.seal_error(job_id, error)

    def _enforce(self, now: float) -> None:
        notices = _take_all(self._fetcher.renewer.notices)
        if notices or self._stop_at is not None:
            self._fetcher.unsettled += map(released, self._gathering)
            self._fetcher.unsettled += map(released, self._suspect.claims if self._suspect else ())
            self._gathering, self._suspect = [], None
            self._take_back(leave=0)
        elif (waiting := self.slots.waiting.copy()) and now > waiting[0].dealt_at + AUDIT_SECONDS:
            self._take_back(leave=self.slots.count)  # they are behind slow jobs, and others may be free
        overdue = self._watchdog.take_overdue(now)
        is_time_up = self._stop_at is not None and now >= self._stop_at
        if not (notices or overdue or is_time_up):
            return
        running = {(job.id, job.token): (hand, job) for hand in self._out for job in hand.jobs}
        for lease, notice in notices:
            if lease in running:
                self._handle_notice(*running[lease], notice)
        for allowance in overdue:
            if found := running.get((allowance.job.id, allowance.job.token)):
                self._take_away(*found, partial(found[1].failed, allowance.error()))
        if is_time_up:
            for hand, job in running.values():
                self._take_away(hand, job, partial(released, job.claim))
            self._out.clear()

    def _take_back(self, leave: int) -> None:
        while len(self._out) > leave and (hand := self.slots.take(newest=True)):
            self._out.discard(hand)
            self._fetcher.unsettled += map(released, hand.claims)
            self._buffer = 0

    def _handle_notice(self, hand: Hand, job: BaseHeldJob, notice: Notice) -> None:
        if notice is Notice.LOST:  # its outcome will be refused, which is what ends its renewal
            self._take_away(hand, job, partial(released, job.claim))
        elif job.id not in hand.taken_away:
            job.is_cancelled = True
            if notice is Notice.TERMINATE:
                self._take_away(hand, job, partial(self._verdicts.cancelled, job.claim))

    def _take_away(self, hand: Hand, job: BaseHeldJob, verdict: Callable[[], Outcome]) -> None:
        """Settles a job that is still running. A thread cannot be stopped, and keeps its slot."""
        if job.id in hand.taken_away:
            return
        job.outcome = job.outcome or verdict()
        hand.taken_away |= {job.id}
        self._fetcher.unsettled.append(job.outcome)
        self._untold[job.id, job.token] = job
        if len(hand.taken_away) == len(hand.jobs):
            self.slots.interrupt(hand)

    # Called by the slots

    def _on_start(self, job: BaseHeldJob, now: float) -> None:
        if self._watchdog.watch(job.claim, now):
            self._wake()
        if "active" in self._listeners:
            self._tell("active", job)

    def _wake(self) -> None:
        if not self._is_rung:
            self._is_rung = True
            self._waker.ring()


def _take_all(items: deque[Item]) -> list[Item]:
    """What another thread appends meanwhile stays for the next turn."""
    return [items.popleft() for _ in range(len(items))]
