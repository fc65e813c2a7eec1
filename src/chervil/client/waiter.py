"""One thread that waits for jobs to end, on behalf of every thread and coroutine in the process."""

from __future__ import annotations

import logging
import math
import selectors
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue

from chervil.exceptions import StoreUnavailable, TimeoutError
from chervil.store.calls import pages
from chervil.store.protocol import Listener, Store
from chervil.store.records import ENDED, JobRecord, State
from chervil.threads import Bell

log = logging.getLogger(__name__)

Records = dict[str, JobRecord | None]

POLL_SECONDS = 1.0  # hints can be lost
PATIENCE_SECONDS = 5.0  # before a wait is worth a word
LINGER_SECONDS = 30.0  # before an unused thread gives up its connection


class Watch:
    """A wait for some jobs. Its future gives their ended records, with None for one that is gone."""

    def __init__(self, ids: Sequence[str], timeout: float | None, exist: bool, until_failure: bool) -> None:
        self.future: Future[Records] = Future()
        self.pending = set(ids)
        # An id that was never seen may belong to a job that is yet to be added.
        self.seen = set(ids) if exist else set()
        self.ended: Records = {}
        self.timeout = timeout
        self.until_failure = until_failure
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.impatient_at = time.monotonic() + PATIENCE_SECONDS

    def observe(self, job_id: str, record: JobRecord | None) -> None:
        if record is not None and record.state not in ENDED:
            self.seen.add(job_id)
        elif record is not None or job_id in self.seen:
            self.pending.discard(job_id)
            self.ended[job_id] = record
            has_failed = record is None or record.state is not State.COMPLETED
            if not self.pending or (has_failed and self.until_failure):
                with suppress(InvalidStateError):
                    self.future.set_result(dict(self.ended))

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def timed_out(self) -> TimeoutError:
        return TimeoutError(f"The job did not end within {self.timeout:g} s. It may still run: wait again.")


class Waiter:
    def __init__(self, store: Store, on_long_wait: Callable[[JobRecord], None]) -> None:
        self._store = store
        self._on_long_wait = on_long_wait
        self._arrivals: SimpleQueue[Watch] = SimpleQueue()
        self._bell = Bell()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_closing = False
        # The rest belongs to the thread.
        self._watches: set[Watch] = set()
        self._by_id: dict[str, set[Watch]] = {}
        self._listener: Listener | None = None
        self._outage: StoreUnavailable | None = None

    def submit(self, watch: Watch) -> None:
        with self._lock:
            self._arrivals.put(watch)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="chervil-waiter", daemon=True)
                self._thread.start()
        self._bell.ring()

    def close(self) -> None:
        """Waits that are under way go on; the thread ends after the last."""
        self._is_closing = True
        self._bell.ring()
        if (thread := self._thread) and not self._watches:
            thread.join(POLL_SECONDS)

    def _run(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._bell, selectors.EVENT_READ)
            poll_at = used_at = time.monotonic()
            while not self._retire(selector, used_at):
                wake_at = min([poll_at, *(watch.deadline for watch in self._watches)])
                ready = [key.fileobj for key, _ in selector.select(wake_at - time.monotonic())]
                now = time.monotonic()
                if is_polling := now >= poll_at:
                    poll_at = now + POLL_SECONDS
                stale = self._admit() if self._bell in ready else set()
                if self._watches:
                    used_at = now
                try:
                    self._refresh(selector, stale, is_polling, has_hints=self._listener in ready)
                except Exception as error:
                    self._stumble(selector, error)
                self._sweep()

    def _retire(self, selector: selectors.BaseSelector, used_at: float) -> bool:
        if self._watches or not (self._is_closing or time.monotonic() - used_at > LINGER_SECONDS):
            return False
        with self._lock:
            if not self._arrivals.empty():
                return False
            self._stop_listening(selector)
            self._thread = None
            return True

    def _admit(self) -> set[str]:
        self._bell.clear()
        ids: set[str] = set()
        while not self._arrivals.empty():
            watch = self._arrivals.get()
            self._watches.add(watch)
            ids |= watch.pending
            for job_id in watch.pending:
                self._by_id.setdefault(job_id, set()).add(watch)
        return ids

    def _refresh(
        self, selector: selectors.BaseSelector, stale: set[str], is_polling: bool, has_hints: bool
    ) -> None:
        if self._listener is None:
            if not self._watches:
                return
            # Listen first and read second, so that no ending falls between the two.
            self._listener = self._store.listen("jobs")
            selector.register(self._listener, selectors.EVENT_READ)
            is_polling = True
        elif has_hints or is_polling:
            hints = self._listener.read()
            is_polling |= hints.anything
            for job_id in hints.jobs.keys() & self._by_id.keys():
                # For a wait that has just begun, the hint may be about an earlier job with its id.
                if (record := hints.jobs[job_id]) and job_id not in stale:
                    self._observe(job_id, record)
                else:
                    stale.add(job_id)
        self._read(self._by_id if is_polling else stale)
        self._outage = None

    def _read(self, job_ids: Iterable[str]) -> None:
        for page in pages(list(job_ids)):
            for job_id, record in zip(page, self._store.get(page, watch=True), strict=True):
                self._observe(job_id, record)

    def _observe(self, job_id: str, record: JobRecord | None) -> None:
        watches = self._by_id[job_id]
        for watch in list(watches):
            watch.observe(job_id, record)
            if job_id not in watch.pending:
                watches.remove(watch)
            elif (
                record is not None and record.state is State.WAITING and time.monotonic() > watch.impatient_at
            ):
                watch.impatient_at = math.inf
                self._on_long_wait(record)
        if not watches:
            del self._by_id[job_id]

    def _stumble(self, selector: selectors.BaseSelector, error: Exception) -> None:
        """A wait outlasts an outage, since the job does. Any other error is the caller's to see."""
        self._stop_listening(selector)
        if not isinstance(error, StoreUnavailable):
            for watch in self._watches:
                watch.fail(error)
            return
        if self._outage is None and self._watches:
            log.warning("Still waiting for a result. %s", error)
        self._outage = error

    def _stop_listening(self, selector: selectors.BaseSelector) -> None:
        if listener := self._listener:
            self._listener = None
            selector.unregister(listener)
            listener.close()

    def _sweep(self) -> None:
        now = time.monotonic()
        for watch in [each for each in self._watches if now >= each.deadline or each.future.done()]:
            if not watch.future.done():
                error = watch.timed_out()
                error.__cause__ = self._outage
                watch.fail(error)
            self._watches.remove(watch)
            for job_id in watch.pending:
                self._by_id[job_id].remove(watch)
                if not self._by_id[job_id]:
                    del self._by_id[job_id]
