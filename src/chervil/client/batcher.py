"""Lets concurrent calls share one trip to the store, and tells each caller what a failed batch stored."""

from __future__ import annotations

import copy
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from chervil.exceptions import ChervilError, StoreUnavailable
from chervil.store.common import is_foreign, may_have_had_effect, reset_after_fork, store_calls_in_progress
from chervil.store.records import MAX_BATCH_BYTES, MAX_BATCH_JOBS

if TYPE_CHECKING:
    import asyncio

Item = TypeVar("Item")
Value = TypeVar("Value")

LARGE_BYTES = 256 * 1_024  # a larger call gains nothing from a batch, and would delay the others in it
OVERDUE_SECONDS = 0.5  # calls stop waiting behind a trip that has taken this long
_IDLE_SECONDS = 5.0  # before an unused thread ends
_LONGEST_PAUSE, _MOST_PAUSES = 0.002, 4  # before a batch
_CROWD, _CROWD_SECONDS = 4, 0.1  # for this long after this many calls have met, no thread goes alone
_ATTRIBUTE = "_chervil_fates"


class _Call:
    """A waiting caller. A coroutine's `done` is a future, and a thread's is a lock that is held till then."""

    __slots__ = ("answer", "done", "items", "size")
    answer: dict[int, Any] | BaseException

    def __init__(self, items: Sequence[Any], size: int, done: Any) -> None:
        self.items, self.size, self.done = items, size, done

    def result(self) -> dict[int, Any]:
        if isinstance(self.answer, BaseException):
            raise self.answer
        return self.answer


class Batcher(Generic[Item, Value]):
    """Batches the concurrent calls of threads and coroutines. `send` answers by the positions of its items.

    A thread that finds no trip in progress makes its own. Calls that arrive meanwhile go together on the
    batcher's thread, so an interrupt or a time limit in one caller never reaches another's items.
    Callers that left together tend to return together, and then the first of them waits for the rest.

    A batch is closed only within `turn`, so calls can join it while it waits for other processes' writes.

    No lock guards the state, since a signal handler may call at any moment. A race costs one more trip,
    and a wake-up that an interrupt has lost is made up for within `OVERDUE_SECONDS`.
    """

    def __init__(
        self,
        send: Callable[[Sequence[Item]], dict[int, Value]],
        size_of: Callable[[Item], int] = lambda _: 0,
        turn: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._send, self._size_of, self._turn = send, size_of, turn
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        self._calls: deque[_Call] = deque()
        self._overdue_at = 0.0  # of the trip in progress, which this also identifies; 0 if there is none
        self._leader = 0  # the thread that makes that trip, if it is a caller's
        self._callers, self._pause = 0, 0.0  # as of the last batch
        self._crowded_until = 0.0
        self._idle_threads: list[threading.Lock] = []  # releasing one wakes its thread
        self._watching_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()

    def call(self, items: Sequence[Item]) -> dict[int, Value]:
        size = self._size_of(items[0]) if len(items) == 1 else sum(map(self._size_of, items))
        if size > LARGE_BYTES or len(items) >= MAX_BATCH_JOBS:
            return self._send(items)
        if (now := time.monotonic()) < self._overdue_at or now < self._crowded_until:
            return self._wait_for_batch(items, size) if self._may_wait() else self._send(items)
        trip = now + OVERDUE_SECONDS
        try:
            self._overdue_at, self._leader = trip, threading.get_ident()
            return self._send(items)
        finally:
            if self._overdue_at == trip:
                self._overdue_at = 0.0
            if self._calls:
                self._dispatch()

    async def acall(self, items: Sequence[Item]) -> dict[int, Value]:
        import asyncio  # it is slow to import

        size = sum(map(self._size_of, items))
        if size > LARGE_BYTES or len(items) >= MAX_BATCH_JOBS:
            return await asyncio.to_thread(self._send, items)
        loop = asyncio.get_running_loop()
        call = _Call(items, size, loop.create_future())
        self._calls.append(call)
        if loop in self._watching_loops:
            self._dispatch()
        else:
            self._watch(loop)
        await call.done
        return call.result()

    def _may_wait(self) -> bool:
        """A signal handler or a finalizer must not wait for what the code that it interrupted holds."""
        return not (self._leader == threading.get_ident() or store_calls_in_progress() or sys.is_finalizing())

    def _wait_for_batch(self, items: Sequence[Item], size: int) -> dict[int, Value]:
        call = _Call(items, size, _held_lock())
        try:
            self._calls.append(call)
            self._dispatch()
            while not call.done.acquire(timeout=OVERDUE_SECONDS):
                self._dispatch()
        except BaseException:
            with suppress(ValueError):  # it is on its way
                self._calls.remove(call)
            raise
        return call.result()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        """Keeps a loop's calls from waiting behind an overdue trip, with one timer for them all."""
        if self._calls:
            self._watching_loops.add(loop)
            loop.call_later(OVERDUE_SECONDS, self._watch, loop)
            self._dispatch()
        else:
            self._watching_loops.discard(loop)

    def _dispatch(self) -> None:
        """Has the waiting calls sent, unless a trip is in progress, whose end will see to them."""
        if not self._calls or (now := time.monotonic()) < self._overdue_at:
            return
        self._overdue_at, self._leader = now + OVERDUE_SECONDS, 0
        try:
            self._idle_threads.pop().release()
        except IndexError:
            try:
                threading.Thread(target=self._run, name="chervil-batcher", daemon=True).start()
            except RuntimeError:  # the process is exiting, or may have no more threads
                self._drain()

    def _run(self) -> None:
        while True:
            self._drain()
            wake = _held_lock()
            self._idle_threads.append(wake)
            if not wake.acquire(timeout=_IDLE_SECONDS):
                with suppress(ValueError):  # it was woken just now
                    self._idle_threads.remove(wake)
                    return

    def _drain(self) -> None:
        if time.monotonic() < self._crowded_until:
            self._gather()
        while True:
            trip = self._overdue_at = time.monotonic() + OVERDUE_SECONDS
            with self._turn():
                started = time.monotonic()
                if calls := self._take():
                    self._answer(calls)
            now, self._callers = time.monotonic(), len(calls) + len(self._calls)
            if self._callers >= _CROWD:
                self._crowded_until = now + _CROWD_SECONDS
            if self._callers > 1 and self._overdue_at == trip:
                self._pause = min((now - started) / 8, _LONGEST_PAUSE)
                _deliver(calls)
                self._gather()
                calls = []
            if self._overdue_at == trip:  # before the delivery, so that a lone caller leads its next call
                self._overdue_at = 0.0
            _deliver(calls)
            if self._overdue_at or not self._calls:
                return

    def _gather(self) -> None:
        """Pauses while callers keep arriving, for at most half a trip.

        Otherwise they would form two groups that take turns, and each call would wait for two trips.
        """
        for _ in range(_MOST_PAUSES):
            before = len(self._calls)
            time.sleep(self._pause)
            if not before < len(self._calls) < self._callers:
                return

    def _take(self) -> list[_Call]:
        calls: list[_Call] = []
        count = size = 0
        with suppress(IndexError):
            while True:
                call = self._calls.popleft()
                count, size = count + len(call.items), size + call.size
                if count > MAX_BATCH_JOBS or size > MAX_BATCH_BYTES:
                    self._calls.appendleft(call)
                    break
                calls.append(call)
        return calls

    def _answer(self, calls: list[_Call]) -> None:
        try:
            answers = self._send([item for call in calls for item in call.items])
        except BaseException as error:
            self._share(error, calls)
            return
        start = 0
        for call in calls:
            own = range(start, start + len(call.items)) if answers else ()
            call.answer = {index - start: answers[index] for index in own if index in answers}
            start += len(call.items)

    def _share(self, error: BaseException, calls: list[_Call]) -> None:
        """Tells each call what became of its own items."""
        if fates_in(error) is None:
            note_failure(error, (), range(sum(len(call.items) for call in calls)))
        fates = fates_in(error)
        assert fates is not None
        may_be_anothers = len(calls) > 1 and not isinstance(error, StoreUnavailable)
        for call, share in zip(calls, split(error, fates, [len(call.items) for call in calls]), strict=True):
            call.answer = share
            own = fates_in(share) if isinstance(share, BaseException) else None
            if may_be_anothers and own and not (own.stored or own.uncertain):
                self._answer([call])


def _held_lock() -> threading.Lock:
    """Made at the time of use, so that it is gevent's or eventlet's if they have patched `threading`."""
    lock = threading.Lock()
    lock.acquire()
    return lock


def _deliver(calls: list[_Call]) -> None:
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for call in calls:
        if hasattr(call.done, "release"):
            call.done.release()
        else:
            by_loop[call.done.get_loop()].append(call.done)
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed, and nobody is waiting
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(None)


def send_each_id_once(
    items: Sequence[Item], ids: Sequence[str], send: Callable[[list[Item]], Collection[str]]
) -> dict[int, str]:
    """Gives the stale items by position. `send` answers with ids, so a repeated id needs another call."""
    stale: dict[int, str] = {}
    start = 0
    while start < len(items):
        positions: dict[str, int] = {}
        while (end := start + len(positions)) < len(items) and ids[end] not in positions:
            positions[ids[end]] = end
        try:
            stale |= {positions[each]: each for each in send(list(items[start:end]))}
        except BaseException as error:
            note_failure(error, range(start), range(start, end), stale)
            raise
        start = end
    return stale


class Fates(NamedTuple):
    """Positions among the jobs of a failed call. The others were not stored."""

    stored: Sequence[int]  # or turned away as repeats
    uncertain: Sequence[int]
    refused: Mapping[int, str]  # the repeats, each with the job in its way


def fates_in(error: BaseException) -> Fates | None:
    return vars(error).get(_ATTRIBUTE)


def stored_before(error: BaseException, items: Sequence[Item]) -> list[Item]:
    """Those of a failed call's items that are known to have gone in."""
    return [items[index] for index in fates.stored] if (fates := fates_in(error)) else []


def forget_fates(error: BaseException) -> BaseException:
    """For an error whose positions are about other jobs than the caller's."""
    vars(error).pop(_ATTRIBUTE, None)
    return error


def note_failure(
    error: BaseException,
    stored: Iterable[int],
    failed: range = range(0),
    refused: Mapping[int, str] | None = None,
) -> None:
    """Notes that the `stored` positions went in, and that the part of the call at `failed` then raised."""
    part = fates_in(error) or Fates((), range(len(failed)) if may_have_had_effect(error) else (), {})
    vars(error)[_ATTRIBUTE] = Fates(
        [*stored, *(failed[index] for index in part.stored)],
        [failed[index] for index in part.uncertain],
        refused or {},
    )


def split(error: BaseException, fates: Fates, sizes: Iterable[int]) -> list[dict[int, str] | BaseException]:
    """For calls that were sent as one, each one's answer, or its own copy of the error."""
    stored, uncertain = set(fates.stored), set(fates.uncertain)
    answers: list[dict[int, str] | BaseException] = []
    start = 0
    for size in sizes:
        own = range(start, start + size)
        refused = {index - start: fates.refused[index] for index in own if index in fates.refused}
        if stored.issuperset(own):
            answers.append(refused)
        else:
            twin = _copy(error)
            vars(twin)[_ATTRIBUTE] = Fates(
                [index - start for index in own if index in stored],
                [index - start for index in own if index in uncertain],
                refused,
            )
            answers.append(twin)
        start += size
    return answers


def _copy(error: BaseException) -> BaseException:
    with suppress(Exception):  # a constructor need not take its own `args`
        twin = copy.copy(error)
        twin.__cause__ = error.__cause__
        return twin.with_traceback(error.__traceback__)
    return error


class BulkAdd:
    """Surrounds a bulk call, and gives whatever it raises the attributes `stored` and `uncertain`."""

    jobs: Sequence[Any] = ()  # once all are built
    refused: Mapping[int, str] | None = None  # once all are sent

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        jobs, everything = self.jobs, range(len(self.jobs))
        if not jobs:
            forget_fates(error)  # it came from the caller's iterator
        if fates_in(error) is None:
            if self.refused is None:
                note_failure(error, (), everything)
            else:
                note_failure(error, everything, refused=self.refused)
        fates: Fates = vars(error).pop(_ATTRIBUTE)
        holders = {index: fates.refused.get(index, jobs[index].id) for index in fates.stored}
        stored = {index: str(each) for index, each in holders.items() if not is_foreign(each, jobs[index])}
        uncertain = {index: jobs[index].id for index in fates.uncertain}
        vars(error).update(stored=stored, uncertain=uncertain)
        if stored or uncertain:
            _append(
                error,
                f"Of the call's {len(jobs):,} jobs, {len(stored):,} were stored and {len(uncertain):,} may "
                "have been. This error's `stored` and `uncertain` have their ids, by position.",
            )


def _append(error: BaseException, sentence: str) -> None:
    if isinstance(error, ChervilError) and error.args == (str(error),):
        error.args = (f"{error} {sentence}",)
    else:
        error.add_note(sentence)
