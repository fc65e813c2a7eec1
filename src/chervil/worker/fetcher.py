"""The worker's link to one source of jobs: claims, settles, listens, and rides out an outage."""

from __future__ import annotations

import logging
import selectors
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from chervil.app.outcomes import released
from chervil.exceptions import OperationalError, StoreError
from chervil.store.protocol import Listener, Source, Store
from chervil.store.records import MAX_BATCH_JOBS, Claim, ClaimedJob, Hints, Outcome, Unread
from chervil.utils.threads import PeriodicThread
from chervil.worker.completer import Completer, SealError
from chervil.worker.lease_renewer import LeaseRenewer

log = logging.getLogger("chervil.worker")

POLL_SECONDS = 1.0  # hints can be lost
_HINT_WAIT_SECONDS = 0.002
_RECONNECT_PAUSE_SECONDS = 0.5
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.1, 2.0


class Fetcher:
    """Its calls block the supervisor, but a source that fails is left alone until a thread finds it well."""

    def __init__(
        self,
        source: Source,
        renewer: LeaseRenewer,
        queues: Sequence[str],
        selector: selectors.BaseSelector,
        wake: Callable[[], None],
        has_server: bool = False,  # a store's, which works on several calls at once
        seal_error: SealError | None = None,
    ) -> None:
        self.source = source
        self.renewer = renewer
        self._completer = Completer(source, self._settled, wake, has_server, seal_error)
        self._downloads = Downloads(wake)
        self._begin_claim = cast(Store, source).begin_claim if has_server else source.claim
        self.unsettled = self._completer.outcomes
        self.claim_at = 0.0  # when there may next be something to claim
        self.leased_at = 0.0  # when the source last said that the jobs of the last claim are ours
        self.is_drained = False  # whether the last claim found all that there was
        self.has_lapsed: Callable[[Sequence[str]], bool] | None = None  # if set, such jobs are waited for
        self._had_none_lapsed = False
        self.settled_count = 0
        self.tended_at = time.monotonic()  # shows that the worker's loop is turning
        self.on_claimed: list[Callable[[list[ClaimedJob]], None]] = []  # may take jobs out, and settle them
        self.on_hints: list[Callable[[Hints], None]] = []
        self.on_settled: list[Callable[[Sequence[Outcome], list[str]], None]] = []  # with the stale ids
        self.on_outage: list[Callable[[OperationalError], None]] = []
        self._queues = deque(queues)
        self._selector = selector
        self._wake = wake
        self._listener: Listener | None = None
        self._check_listener_at = 0.0
        self._hint_wait = 0.0
        self._prober: PeriodicThread | None = None
        self._new_listener: Listener | None = None
        self._rest = _FIRST_REST_SECONDS
        self._claim_limit = MAX_BATCH_JOBS  # halved by a claim that is slow or fails
        self._is_held_back = False
        self._listen(source.listen("work"))
        with suppress(OperationalError):  # the keeper has said so, and keeps trying
            renewer.connect()

    @property
    def is_up(self) -> bool:
        return self._listener is not None

    @property
    def is_settled(self) -> bool:
        return self._completer.is_empty and not self._downloads.pending

    @property
    def is_sending(self) -> bool:
        """Whether a long value is on its way, which a worker that is stopping should wait for."""
        return self.is_up and (self._completer.is_sending_long or bool(self._downloads.pending))

    def claim(self, limit: int, free_slots: int, unbuffered: Collection[str]) -> list[ClaimedJob]:
        if not self._queues:
            self.claim_at, self.is_drained = time.monotonic() + POLL_SECONDS, True
            return []
        if not self._may_claim():
            self.claim_at, self.is_drained, self._is_held_back = time.monotonic() + POLL_SECONDS, False, True
            return []
        self._queues.rotate(-1)  # each queue in turn is served first
        limit = min(limit, self._claim_limit)
        try:
            claim = self._lease(limit, free_slots, unbuffered)
        except OperationalError as error:
            self._claim_limit = max(1, limit // 2)
            self._lose(error)
            return []
        self._rest = _FIRST_REST_SECONDS
        try:
            self._completer.await_any_of(claim.jobs)  # watchers must hear first that a job went back
        except OperationalError as error:
            self._lose(error)
        for on_claimed in self.on_claimed:
            on_claimed(claim.jobs)
        wait = 0.0 if len(claim.jobs) == limit else POLL_SECONDS if claim.retry_in is None else claim.retry_in
        # The head of the queue may be a job that waits for a free slot. The next outcome brings us back.
        if not claim.jobs and not free_slots and not wait:
            wait = POLL_SECONDS
        self.claim_at = time.monotonic() + min(wait, POLL_SECONDS)
        self.is_drained = not claim.jobs and bool(free_slots) and bool(wait) and not self._downloads.pending
        if self.is_drained and self.has_lapsed:
            self._await_lapsed(self.has_lapsed)
        return claim.jobs

    def _await_lapsed(self, has_lapsed: Callable[[Sequence[str]], bool]) -> None:
        """An empty claim counts only after no lease was found lapsed, or one just taken back is missed."""
        had_none = self._had_none_lapsed
        self.is_drained = self._had_none_lapsed = False
        with suppress(OperationalError):  # the next claim meets it too
            self._had_none_lapsed = not has_lapsed(list(self._queues))
        if self._had_none_lapsed and had_none:
            self.is_drained = True
        elif self._had_none_lapsed:
            self.look_again()

    def _may_claim(self) -> bool:
        return self.renewer.is_renewing and not self._completer.is_full

    def _lease(self, limit: int, free_slots: int, unbuffered: Collection[str]) -> Claim:
        lease, leased_at, unsettled = self.renewer.lease, time.monotonic(), len(self.unsettled)
        downloads = self._downloads
        if downloads.pending and (download := downloads.take_arrived(before=leased_at)):
            claim, leased_at = download.claim(), download.leased_at
        else:
            if downloads.pending:  # its jobs are owed the next slots, or they might travel in vain
                limit = free_slots = min(limit, free_slots - downloads.job_count)
                if limit <= 0 or downloads.is_full:
                    return Claim([])
            claim = self._begin_claim(list(self._queues), limit, lease, free_slots, unbuffered)
            self.renewer.hold(claim.jobs)
            claim = downloads.without_slow_jobs(claim, leased_at)
        received, self.leased_at = self.renewer.receive(claim, leased_at, self.unsettled)
        if len(self.unsettled) > unsettled:
            self._wake()
        if self.leased_at > leased_at:  # it was slow enough for its leases to need confirming
            self._claim_limit = max(1, len(claim.jobs) // 2)
        else:
            self._claim_limit = min(2 * self._claim_limit, MAX_BATCH_JOBS)
        return received

    def _tend_downloads(self, now: float) -> None:
        if self._downloads.note_arrivals():
            self.look_again()
        if download := self._downloads.take_arrived(before=now - POLL_SECONDS):  # no slot has come for it
            self.unsettled += map(released, download.jobs)

    def flush(self, may_overlap: bool = False) -> None:
        """Settles `unsettled`. For a long outcome, or with `may_overlap`, it may return first and wake us."""
        if not self._completer.is_empty and self.is_up:
            try:
                self._completer.flush(may_overlap)
            except OperationalError as error:
                self._lose(error)

    def _settled(self, batch: Sequence[Outcome], stale: list[str]) -> None:
        self.renewer.let_go(batch)
        self.settled_count += len(batch)
        for on_settled in self.on_settled:
            on_settled(batch, stale)
        # An ending can make other jobs ready. A hint says so sooner, where hints are known to arrive.
        self.is_drained = False
        self.claim_at = min(self.claim_at, time.monotonic() + self._hint_wait)

    def serve(self, queues: Sequence[str], listen_anew: bool = False) -> None:
        self._queues = deque(queues)
        self.look_again()
        if listen_anew and self.is_up:
            self._stop_listening()
            try:
                self._listen(self.source.listen("work"))
            except OperationalError as error:
                self._lose(error)

    def look_again(self) -> None:
        self.claim_at, self.is_drained = 0.0, False

    def tend(self, now: float) -> None:
        self.tended_at = now
        if self._downloads.pending:
            self._tend_downloads(now)
        if self._is_held_back and self._may_claim():
            self._is_held_back = False
            self.look_again()
        if self._prober and (listener := self._new_listener):
            self._prober.close()
            self._prober = self._new_listener = None
            self._rest = min(2 * self._rest, _LONGEST_REST_SECONDS)  # until a claim works
            self._listen(listener)
            self.renewer.hurry()
            log.warning("Connected to %s again", self.source.location)
        elif now >= self._check_listener_at:
            self._read_hints()

    def close(self) -> None:
        if self._prober:
            self._prober.close()
        self._stop_listening()
        self._completer.close()
        self._downloads.close()
        self.renewer.close()

    def _read_hints(self) -> None:
        if self._listener is None:
            return
        self._check_listener_at = time.monotonic() + POLL_SECONDS
        try:
            hints = self._listener.read()
        except OperationalError as error:
            self._lose(error)
            return
        if hints.anything or not hints.queues.isdisjoint(self._queues):
            self.look_again()
            self._hint_wait = _HINT_WAIT_SECONDS
        if hints.notices:
            self.renewer.hurry()
        for on_hints in self.on_hints:
            on_hints(hints)

    def _listen(self, listener: Listener) -> None:
        self._listener = listener
        self._selector.register(listener, selectors.EVENT_READ, self._read_hints)
        self.look_again()

    def _stop_listening(self) -> None:
        if listener := self._listener:
            self._listener = None
            self._selector.unregister(listener)
            listener.close()

    def _lose(self, error: OperationalError) -> None:
        if isinstance(error, StoreError):
            log.error("%s refused a call, and the worker will keep trying. %s", self.source.location, error)
        else:
            log.warning("Lost the connection, and will keep trying. %s", error)
        self._stop_listening()
        self._prober = PeriodicThread("reconnect", self._probe, _RECONNECT_PAUSE_SECONDS)
        for on_outage in self.on_outage:
            on_outage(error)

    def _probe(self) -> float:
        # The pause comes first, or a source that listens but refuses writes would be hammered.
        time.sleep(self._rest)
        if self._new_listener is None:
            self._new_listener = self.source.listen("work")
            self._wake()
        return POLL_SECONDS


_PATIENCE_SECONDS = 0.5  # a read that ends within this keeps its jobs' place in the claim's order
_MOST_AT_ONCE = 4


@dataclass
class Download:
    jobs: list[ClaimedJob]
    leased_at: float
    call: Future[Collection[str]]
    arrived_at: float | None = None

    def claim(self) -> Claim:
        return Claim(self.jobs, 0.0, Unread(self.jobs, self.call.result))


class Downloads:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.pending: list[Download] = []
        self._wake = wake
        self._threads = ThreadPoolExecutor(_MOST_AT_ONCE, "chervil-download")

    @property
    def job_count(self) -> int:
        return sum(len(download.jobs) for download in self.pending)

    @property
    def is_full(self) -> bool:
        return len(self.pending) >= _MOST_AT_ONCE

    def without_slow_jobs(self, claim: Claim, leased_at: float) -> Claim:
        """A claim that can be completed with no wait. Jobs that are slow to arrive stay `pending`."""
        if claim.unread is None:
            return claim
        call = self._threads.submit(claim.unread.read)
        if wait([call], _PATIENCE_SECONDS).done:
            return Claim(claim.jobs, claim.retry_in, Unread(claim.unread.jobs, call.result))
        self.pending.append(Download(claim.unread.jobs, leased_at, call))
        call.add_done_callback(lambda _: self._wake())
        slow = {job.id for job in claim.unread.jobs}
        return Claim([job for job in claim.jobs if job.id not in slow], 0.0)

    def note_arrivals(self) -> bool:
        arrivals = [each for each in self.pending if each.arrived_at is None and each.call.done()]
        for download in arrivals:
            download.arrived_at = time.monotonic()
        return bool(arrivals)

    def take_arrived(self, before: float) -> Download | None:
        for position, download in enumerate(self.pending):
            if download.arrived_at is not None and download.arrived_at <= before:
                return self.pending.pop(position)
        return None

    def close(self) -> None:
        self._threads.shutdown(wait=False)
