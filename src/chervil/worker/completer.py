"""Takes outcomes to their source in batches. One that is long or refused does not hold up the rest."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from chervil.exceptions import ChervilError, StoreError, StoreFull, StoreUnavailable
from chervil.store.calls import batches
from chervil.store.protocol import Source
from chervil.store.records import MAX_BATCH_BYTES, MAX_BATCH_JOBS, ClaimedJob, Outcome, Verdict
from chervil.worker.lease_renewer import NO_LEASE

log = logging.getLogger("chervil.worker")

SealError = Callable[[str, BaseException], bytes]  # for a job's id
# The first outcomes of a batch, as they were stored, and the stale ids. With none, the first was refused.
_Stored = tuple[Sequence[Outcome], list[str]]

_WORTH_A_THREAD = 32  # outcomes
_BYTES_WORTH_A_THREAD = 2**16
_LONG_BYTES = 2**18
_MOST_LONG_BYTES = 8 * MAX_BATCH_BYTES  # waiting to be sent
_TRIES = 3  # of one outcome, on a store that answers other calls
_MOST_REFUSED, _REFUSED_PAUSE_SECONDS = 100, 5.0


class _Lane:
    """Outcomes that are sent in order, one call at a time."""

    def __init__(self, name: str) -> None:
        self.outcomes: list[Outcome] = []
        self.limit = MAX_BATCH_JOBS  # halved by a call that fails, and doubled by one that works
        self.thread = ThreadPoolExecutor(1, f"chervil-{name}")
        self.batch: Sequence[Outcome] = ()
        self.call: Future[_Stored] | None = None


class Completer:
    """An outcome is kept until the source has it, so one that meets an outage is sent again.

    Long outcomes go to a server in a lane of their own. With `seal_error`, an outcome that the source
    refuses for good is replaced by a failure that says so.
    """

    def __init__(
        self,
        source: Source,
        on_settled: Callable[[Sequence[Outcome], list[str]], None],
        wake: Callable[[], None],
        has_server: bool,
        seal_error: SealError | None,
    ) -> None:
        self._source = source
        self._on_settled = on_settled
        self._wake = wake
        self._has_server = has_server
        self._seal_error = seal_error
        self._short, self._long = _Lane("settle"), _Lane("settle-long")
        self.outcomes = self._short.outcomes  # where new ones go
        self._refused: list[Outcome] = []  # even as failures
        self._retry_refused_at = 0.0

    @property
    def is_empty(self) -> bool:
        return not (self.outcomes or self._long.outcomes or self._refused)

    @property
    def is_sending_long(self) -> bool:
        return bool(self._long.outcomes)

    @property
    def is_full(self) -> bool:
        """Whether so much has been set aside that no more jobs should start."""
        waiting = self._long.outcomes[len(self._long.batch) :]
        return len(self._refused) >= _MOST_REFUSED or sum(map(outcome_size, waiting)) >= _MOST_LONG_BYTES

    def flush(self, may_overlap: bool) -> None:
        """With `may_overlap`, a server settles while we claim and deal, until a whole batch is held up."""
        if self._refused and time.monotonic() >= self._retry_refused_at:
            self.outcomes += self._refused
            self._refused = []
        self._flush_short(may_overlap and self._has_server)
        lane = self._long
        if lane.call and lane.call.done():
            self._finish_call(lane)
        if lane.outcomes and not lane.call:
            self._start_call(lane, next(batches(lane.outcomes[: lane.limit], outcome_size)))

    def await_any_of(self, jobs: Sequence[ClaimedJob]) -> None:
        """Finishes any call that has handed one of these jobs back."""
        for lane in (self._short, self._long):
            if lane.batch and not {each.id for each in lane.batch}.isdisjoint([job.id for job in jobs]):
                self._finish_call(lane)

    def close(self) -> None:
        for lane in (self._short, self._long):
            lane.thread.shutdown(wait=False)

    def _flush_short(self, may_overlap: bool) -> None:
        lane = self._short
        while lane.outcomes:
            if may_overlap and lane.call and not lane.call.done() and not self._is_backed_up():
                return
            self._finish_call(lane)
            batch = lane.outcomes[: lane.limit]
            size = sum(map(outcome_size, batch))
            if size >= _LONG_BYTES and self._has_server and self._set_long_aside():
                continue
            if size > MAX_BATCH_BYTES:
                batch = list(next(batches(batch, outcome_size)))
            if may_overlap and (len(batch) >= _WORTH_A_THREAD or size >= _BYTES_WORTH_A_THREAD):
                self._start_call(lane, batch)
            elif batch:
                self._settled(lane, *self._send(lane, batch))

    def _set_long_aside(self) -> bool:
        if long := [each for each in self.outcomes if outcome_size(each) >= _LONG_BYTES]:
            self._long.outcomes += long
            self.outcomes[:] = [each for each in self.outcomes if outcome_size(each) < _LONG_BYTES]
        return bool(long)

    def _is_backed_up(self) -> bool:
        waiting = self.outcomes[len(self._short.batch) :]
        return len(waiting) >= MAX_BATCH_JOBS or sum(map(outcome_size, waiting)) >= MAX_BATCH_BYTES

    def _start_call(self, lane: _Lane, batch: Sequence[Outcome]) -> None:
        lane.batch, lane.call = batch, lane.thread.submit(self._send, lane, batch)
        lane.call.add_done_callback(lambda _: self._wake())

    def _finish_call(self, lane: _Lane) -> None:
        if call := lane.call:
            lane.batch, lane.call = (), None
            self._settled(lane, *call.result())

    def _settled(self, lane: _Lane, stored: Sequence[Outcome], stale: list[str]) -> None:
        if not stored:
            self._refused.append(lane.outcomes.pop(0))
            self._retry_refused_at = time.monotonic() + _REFUSED_PAUSE_SECONDS
            return
        del lane.outcomes[: len(stored)]
        self._on_settled(stored, stale)
        if stale:
            log.warning(
                "%d outcomes came after their leases had ended, such as job %s's", len(stale), stale[0]
            )

    def _send(self, lane: _Lane, batch: Sequence[Outcome]) -> _Stored:
        """Stores as many of the first outcomes as it can. Raises if the trouble is the source's own."""
        tries = 0
        while True:
            try:
                stale = self._source.settle(batch)
            except ChervilError as error:
                lane.limit = max(1, len(batch) // 2)
                if not self._may_blame_outcomes(lane, error):
                    raise
                self._source.settle([Outcome(*NO_LEASE, Verdict.FAIL)])  # raises in an outage
                tries += len(batch) == 1
                if tries == _TRIES:
                    return self._fail_instead(batch[0], error)
                batch = batch[: lane.limit]
            else:
                lane.limit = min(2 * lane.limit, MAX_BATCH_JOBS)
                return batch, stale

    def _may_blame_outcomes(self, lane: _Lane, error: ChervilError) -> bool:
        if self._seal_error is None or isinstance(error, StoreFull):
            return False
        # A server may refuse a request that is too long for it by closing the connection.
        return lane is self._long or not isinstance(error, StoreUnavailable)

    def _fail_instead(self, outcome: Outcome, refusal: ChervilError) -> _Stored:
        assert self._seal_error is not None
        error = StoreError(
            f"The job ran, but the store refused its outcome of {outcome_size(outcome):,} bytes. {refusal}"
        )
        failure = Outcome(
            outcome.id,
            outcome.token,
            Verdict.FAIL,
            self._seal_error(outcome.id, error),
            seconds=outcome.seconds,
            sent=outcome.sent,
            account=(repr(error), None),
        )
        try:
            stale = self._source.settle([failure])
        except StoreUnavailable:
            raise
        except ChervilError:
            log.error("Job %s stays active, and its outcome will be sent again. %s", outcome.id, error)
            return (), []
        log.error("Job %s has failed. %s", outcome.id, error)
        return [failure], stale


def outcome_size(outcome: Outcome) -> int:
    size = len(outcome.result or b"")
    return size + len(outcome.rewrite.payload or b"") if outcome.rewrite else size
