"""One attempt's steps and waits: each is replayed from the job's log, or else run and written to it.

The methods serve sync and async code alike, as `client/sync_async.py` describes. `client/history.py` lists
the entries. asyncio is imported on use, since it is slow to import.
"""

from __future__ import annotations

import heapq
import inspect
import itertools
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from chervil import coroutines
from chervil.client.actions import has_parked, workflow_of
from chervil.client.backend import Backend, status_codec
from chervil.client.history import (
    FORGET,
    MAX_STEPS,
    SLEEP,
    STEP,
    TIMEOUT,
    WAIT,
    WOKE,
    History,
    open_shared,
    parts_of,
)
from chervil.client.options import JobOptions, takes_repeats
from chervil.client.settings import Settings
from chervil.client.status import StatusCodec
from chervil.client.streams import whole_log
from chervil.client.sync_async import AWAITED, Calls
from chervil.client.waiter import POLL_SECONDS
from chervil.codec.serializers import PICKLE_NAMES
from chervil.codec.typed import Converter, annotations_of, converter_for
from chervil.exceptions import (
    DecodeError,
    InvalidOption,
    LeaseLost,
    Parked,
    Snooze,
    StoreUnavailable,
    TooManySteps,
    WaitTimeout,
)
from chervil.store.records import FOREVER, SIGNAL, ClaimedJob, Entry, attempt_number
from chervil.utils import units
from chervil.utils.redaction import quoted

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

log = logging.getLogger("chervil.worker")

_SETTLING_TURNS = 6  # of the event loop, in which a value passes through nested `gather` calls
_NEWER_WORKER_SECONDS = 10.0  # between offers of a job whose signal needs a key that this worker lacks
_tickets = itertools.count()  # break ties in a journal's line
_running_step: ContextVar[tuple[Journal, str] | None] = ContextVar("running_step", default=None)


class Log(Protocol):
    """Where a job's entries are kept."""

    @property
    def statuses(self) -> StatusCodec: ...

    def now(self) -> float: ...

    async def read(self, calls: Calls, after: int) -> Sequence[Entry]: ...

    async def write(self, calls: Calls, entry: Entry) -> None: ...


class StoredLog:
    """Outlasts an outage, as the lease does, so that a finished step is not lost to one."""

    def __init__(self, client: Backend, job: ClaimedJob) -> None:
        self.statuses, self.now = client.statuses, job.now
        self._client, self._job = client, job

    async def read(self, calls: Calls, after: int) -> Sequence[Entry]:
        job, store = self._job, self._client.store
        entries: list[Entry] = await self._insist(
            calls, lambda: calls.run(list, whole_log(store, "job", job.id, after))
        )
        if takes_repeats(job.links):
            # A repeat has given it new arguments if it has a new `created_at`, and the old steps are void.
            return [each for each in entries if each.at >= job.created_at or each.kind.startswith(SIGNAL)]
        return entries

    async def write(self, calls: Calls, entry: Entry) -> None:
        await self._insist(calls, lambda: self._client.reporter.append(calls, self._job, entry))

    async def _insist(self, calls: Calls, call: Callable[[], Awaitable[Any]]) -> Any:
        while True:
            try:
                return await call()
            except StoreUnavailable as error:
                log.warning("Job %s[%s] waits for the store. %s", self._job.name, self._job.id, error)
            await calls.sleep(Future(), POLL_SECONDS)


class MemoryLog:
    """An eager call's, which its attempts share. Its clock leaps, since an eager call does not wait."""

    def __init__(self, conf: Settings) -> None:
        self._conf = conf
        self.entries: list[Entry] = []
        self.skipped = 0.0

    @cached_property
    def statuses(self) -> StatusCodec:
        return status_codec(self._conf)

    def now(self) -> float:
        return units.now() + self.skipped

    def add(self, entry: Entry) -> None:
        entry.id, entry.at = len(self.entries) + 1, self.now()
        self.entries.append(entry)

    async def read(self, calls: Calls, after: int) -> Sequence[Entry]:
        return self.entries[after:]

    async def write(self, calls: Calls, entry: Entry) -> None:
        self.add(entry)


class Attempt(Protocol):
    """A task's request, or a handler's job."""

    parked: Parked | None


class _Wait(NamedTuple):
    awaited: str  # the kind of the entry that ends it
    deadline: float
    seen: int | None  # how far the log had been read when its signal was not there


class Journal:
    def __init__(self, conf: Settings, stored: Log, job: ClaimedJob, attempt: Attempt) -> None:
        self._log, self._statuses, self._job, self._attempt = stored, stored.statuses, job, attempt
        self._conf = conf
        self._converts = conf.result_serializer not in PICKLE_NAMES
        self._number = attempt_number(job)
        self._history = History()
        self._is_loaded = not job.has_log
        self._loading: asyncio.Future[None] | None = None
        self._lock = threading.Lock()
        self._uses: Counter[str] = Counter()
        self._keys: set[str] = set()
        self._unreached: set[str] = set()  # the waits at which this attempt has parked before
        self._waits: dict[str, _Wait] = {}
        self._over: BaseException | None = None  # why no more steps may start, besides parking
        self._busy = 0  # calls that are running a step, reading or writing
        self._idle: Future[None] | None = None
        self._line: list[tuple[float, int, asyncio.Future[None]]] = []
        self._releasing: asyncio.Task[None] | None = None

    async def step(
        self, calls: Calls, name: str, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        if not callable(function):
            raise InvalidOption(f"A step takes a function and then its arguments, not {quoted(function)}.")
        converter = _converter_of(function) if self._converts else None
        try:
            key = self._begin(name)
            with self._working():
                await self._load(calls)
                if entry := self._history.entries.get(STEP + key):
                    await self._take_turn(calls, entry.id)
                else:
                    value = await self._run(calls, key, function, args, kwargs)
                    entry = await self._write(calls, STEP + key, value, converter)
        except Parked:
            if not self._outer_step():
                await self._others_end(calls)  # a `TaskGroup` would cancel them
            raise
        # Decoded on the first run too, so that every run sees the same types.
        return converter.load(self._open(entry)) if converter else self._open(entry)

    async def sleep(self, calls: Calls, name: str, duration: units.Duration) -> None:
        await self._wait(calls, SLEEP, name, units.seconds("duration", duration))

    async def wait_for(self, calls: Calls, name: str, timeout: units.Duration | None) -> Any:
        return await self._wait(
            calls, WAIT, name, FOREVER if timeout is None else units.seconds("timeout", timeout)
        )

    async def is_replaying(self, calls: Calls) -> bool:
        """Whether the code is on its way back to where it parked, and so has reported all this before."""
        await self._load(calls)
        return bool(self._unreached)

    async def end(self, calls: Calls, error: BaseException) -> None:
        """For an attempt that has raised. Steps in flight are stored, since their work is under way."""
        self._over = self._over or LeaseLost(f"This attempt at job {self._job.id} has ended.")
        await self._others_end(calls)
        causes = (*getattr(error, "exceptions", ()), error, error.__cause__, getattr(error, "exc", None))
        for key in {each.step for each in causes if isinstance(each, WaitTimeout)} & self._keys:
            with suppress(LeaseLost):
                await self._log.write(calls, Entry(FORGET + key))  # so that a retry waits anew

    def _begin(self, name: str) -> str:
        if stop := self._attempt.parked or self._over:
            raise stop
        name = units.name("The name of a step or signal", name)
        if outer := self._outer_step():  # a replay skips these, so they must not use up the numbers of others
            name = f"{outer}/{name}"
        with self._lock:
            if len(self._keys) >= MAX_STEPS:
                raise TooManySteps(
                    f"Job {self._job.id} has reached the limit of {MAX_STEPS:,} steps, sleeps and waits. "
                    "Do more in each step, or go on in a new job with replace()."
                )
            key = name
            while key in self._keys:
                self._uses[name] += 1
                key = f"{name}#{self._uses[name] + 1}"
            self._keys.add(key)
        return key

    def _outer_step(self) -> str | None:
        running = _running_step.get()
        return running[1] if running and running[0] is self else None

    async def _run(
        self, calls: Calls, key: str, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        self._unreached.clear()
        token = _running_step.set((self, key))
        try:
            if inspect.iscoroutinefunction(function):
                value = function(*args, **kwargs)
            else:
                value = await calls.run(function, *args, **kwargs)
            if not inspect.isawaitable(value):
                return value
            if calls is AWAITED:
                return await value
            if coroutines.running_loop():
                getattr(value, "close", bool)()
                raise InvalidOption(f"The step {key!r} is a coroutine, so use: await self.astep(...)")
            return coroutines.wait_for(_awaited(value))
        finally:
            _running_step.reset(token)

    # Waiting

    async def _wait(self, calls: Calls, word: str, name: str, seconds: float) -> Any:
        if outer := self._outer_step():
            raise InvalidOption(f"The step {outer!r} cannot sleep or wait. Do that between steps.")
        name, key = units.name("The name of a step or signal", name), ""
        try:
            key = self._begin(name)
            while True:
                with self._working():
                    if ending := await self._look(calls, word, name, key, min(seconds, FOREVER)):
                        break
                left = self._waits[key].deadline - self._log.now()
                if await self._others_end(calls, min(left, POLL_SECONDS)):
                    raise self._park()
        except Parked:
            await self._others_end(calls)
            raise
        finally:
            self._waits.pop(key, None)
        if ending.kind.startswith(TIMEOUT):
            timeout = WaitTimeout(f"The signal {name!r} did not come within {units.duration(seconds)}.")
            timeout.step = key
            raise timeout
        return self._signal_taken_by(ending) if word == WAIT else None

    async def _look(self, calls: Calls, word: str, name: str, key: str, seconds: float) -> Entry | None:
        """Returns the entry that ends the wait, or else notes the wait in `_waits`."""
        is_stale, now, history = self._is_loaded, self._log.now(), self._history
        await self._load(calls)
        self._unreached.discard(key)
        if ending := history.entries.get(WOKE + key) or history.entries.get(TIMEOUT + key):
            await self._take_turn(calls, ending.id)
            return ending
        began = history.entries.get(word + key)
        deadline = self._open(began) if began else now + seconds
        if word == WAIT:
            latest = deadline if began else math.inf
            if (position := self._take(name, latest)) is None and is_stale:
                await self._read(calls)
                position = self._take(name, latest)
            if position is not None:
                return await self._write(calls, WOKE + key, [name, position])
        seen = history.read_to
        if deadline <= now:
            return await self._write(calls, (TIMEOUT if word == WAIT else WOKE) + key, None)
        if not began:
            history.entries[word + key] = await self._write(calls, word + key, deadline)
        self._waits[key] = (
            _Wait(SIGNAL + name, deadline, seen) if word == WAIT else _Wait(SLEEP + key, deadline, None)
        )
        return None

    def _take(self, name: str, latest: float) -> int | None:
        """Takes the first signal of this name, if it came in time. A late one is left for the next wait."""
        with self._lock:
            untaken = self._history.untaken[name]
            while untaken and (entry := self._history.signals[name][untaken[0]]).at <= latest:
                position = untaken.popleft()
                try:
                    self._open_signal(entry)
                except DecodeError as error:  # whoever lacks the keys must not be able to fail the job
                    grace = units.seconds("unknown_task_grace", self._conf.unknown_task_grace)
                    if error.is_retryable and self._log.now() < entry.at + grace:
                        self._attempt.parked = Snooze(_NEWER_WORKER_SECONDS)
                        raise self._attempt.parked from error
                    log.error("Job %s ignores a signal %r. %s", self._job.id, name, error)
                else:
                    return position
        return None

    def _signal_taken_by(self, ending: Entry) -> Any:
        name, position = self._open(ending)
        return self._open_signal(self._history.signals[name][position])

    def _park(self) -> Parked:
        if self._attempt.parked is None:
            waits = list(self._waits.values())
            deadline = min(each.deadline for each in waits)
            parked = Parked(max(deadline - self._log.now(), 0.0))
            parked.deadline = deadline  # an outage or a leap of the clock may come before the delay starts
            parked.awaits = tuple(dict.fromkeys(each.awaited for each in waits))
            parked.seen = min((each.seen for each in waits if each.seen is not None), default=None)
            self._attempt.parked = parked
        return self._attempt.parked

    # The log

    async def _load(self, calls: Calls) -> None:
        if self._is_loaded:
            return
        if calls is not AWAITED:
            await self._read(calls)
            return
        import asyncio

        self._loading = self._loading or asyncio.ensure_future(self._read(calls))
        await asyncio.shield(self._loading)

    async def _read(self, calls: Calls) -> None:
        entries = await self._log.read(calls, self._history.read_to)
        with self._lock:
            self._history.extend(entries)
            self._history.drop_taken_signals(self._statuses, self._job.id)
            if not self._is_loaded:
                own = (
                    parts_of(kind)
                    for kind, each in self._history.entries.items()
                    if each.attempt == self._number
                )
                self._unreached = {key for word, key in own if word in (SLEEP, WAIT)}
            self._is_loaded = True

    async def _write(self, calls: Calls, kind: str, value: Any, converter: Converter | None = None) -> Entry:
        try:
            data = self._statuses.seal_entry(
                self._job.id, kind, converter.dump(value) if converter else value
            )
        except (TypeError, ValueError) as error:
            error.add_note(
                f"This is the value of the step {parts_of(kind)[1]!r}. "
                "A dataclass or a model needs a return annotation on the step's function."
            )
            raise
        entry = Entry(kind, data, self._job.id, self._number)
        try:
            await self._log.write(calls, entry)
        except LeaseLost as lost:
            self._over = lost  # so that code which swallows it runs no more steps
            raise
        if self._line:
            await self._take_turn(calls, math.inf)
        return entry

    def _open(self, entry: Entry) -> Any:
        return self._statuses.open_entry(self._job.id, entry.kind, entry.data)

    def _open_signal(self, entry: Entry) -> Any:
        return open_shared(self._statuses, entry, self._job.id, workflow_of(self._job))

    # Concurrent steps

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock:
            self._busy += 1
        try:
            yield
        finally:
            with self._lock:
                self._busy -= 1
                if self._idle and not self._busy:
                    self._idle.set_result(None)
                    self._idle = None

    async def _others_end(self, calls: Calls, at_most: float = FOREVER) -> bool:
        """Waits until no step is in flight, nor about to start. Threads are their owner's to wait for."""
        if calls is not AWAITED:
            return True
        import asyncio

        until = time.monotonic() + at_most
        while True:
            for _ in range(2 * _SETTLING_TURNS):
                if not self._busy:
                    await asyncio.sleep(0)
            with self._lock:
                if not self._busy:
                    return True
                if (idle := self._idle) is None:
                    idle = self._idle = Future()
            if (left := until - time.monotonic()) <= 0:
                return False
            await calls.sleep(idle, left)

    async def _take_turn(self, calls: Calls, position: float) -> None:
        """Has concurrent steps return in the order in which they were stored.

        Branches then reach their next steps in the order of the first run, so a name that they share gets
        the same numbers.
        """
        if calls is not AWAITED:
            return
        import asyncio

        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._line, (position, next(_tickets), turn))
        if self._releasing is None or self._releasing.done():
            self._releasing = asyncio.create_task(self._release())
        await turn

    async def _release(self) -> None:
        import asyncio

        await asyncio.sleep(0)
        while self._line:
            if not (turn := heapq.heappop(self._line)[2]).done():
                turn.set_result(None)
            for _ in range(_SETTLING_TURNS):
                await asyncio.sleep(0)


def has_expired(client: Backend, job: ClaimedJob, options: JobOptions) -> bool:
    """`expires` is about a job's start, so it no longer applies to one that has slept or waited."""
    return options.has_expired(job) and not (job.has_log and has_parked(client, job.id))


async def _awaited(value: Awaitable[T]) -> T:
    return await value


def _converter_of(function: Callable[..., Any]) -> Converter | None:
    """By its return annotation. Only lasting functions are cached, so that no closure is kept alive."""
    function = getattr(function, "func", function)
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return converter_for(
            function if isinstance(function, type) else annotations_of(function).get("return")
        )
    if function.__name__ == "<lambda>":
        return None
    return (_returned_by if "<locals>" in function.__qualname__ else _cached)(function)


def _returned_by(function: Callable[..., Any]) -> Converter | None:
    return converter_for(annotations_of(function).get("return"))


_cached = lru_cache(1_024)(_returned_by)
