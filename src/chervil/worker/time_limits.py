"""How long a running job may go on, and how a soft limit interrupts it."""

from __future__ import annotations

import ctypes
import math
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import NoReturn

from chervil.client.options import shared_options
from chervil.exceptions import ChervilError, SoftTimeLimitExceeded, TimeLimitExceeded
from chervil.store.records import ClaimedJob


class TimeLimit:
    def __init__(self, job: ClaimedJob, now: float, time_limit: float | None, stall: float | None) -> None:
        self.job = job
        self._time_limit = time_limit or math.inf
        self._stall = stall or math.inf
        self._limit_at = now + self._time_limit
        self._stall_at = now + self._stall

    @classmethod
    def of(cls, job: ClaimedJob, now: float, default_limit: float | None = None) -> TimeLimit | None:
        """None if the job may run for ever."""
        limit, stall = default_limit, None
        if job.options:
            with suppress(ChervilError):  # whoever opens the job reports options that cannot be read
                options = shared_options(job.options)
                limit, stall = options.time_limit or limit, options.stall_timeout
        return cls(job, now, limit, stall) if limit or stall else None

    @property
    def ends_at(self) -> float:
        return min(self._limit_at, self._stall_at)

    def beat(self, now: float) -> None:
        self._stall_at = now + self._stall

    def error(self) -> TimeLimitExceeded:
        if self._stall_at < self._limit_at:
            return TimeLimitExceeded(
                f"The job stalled: it sent no heartbeat, progress, log or chunk for {self._stall:g} s."
            )
        return TimeLimitExceeded(f"The task ran past its time limit of {self._time_limit:g} s.")


@contextmanager
def on_main_thread(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> NoReturn:
        raise exceeded(seconds)

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@contextmanager
def on_any_thread(seconds: float) -> Iterator[None]:
    """The exception arrives when the thread next runs Python, so not during a blocking call."""
    thread = ctypes.c_ulong(threading.get_ident())
    first = threading.Lock()  # taken by the timer or by the task's end, whichever comes first

    def interrupt() -> None:
        if first.acquire(blocking=False):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SoftTimeLimitExceeded))

    timer = threading.Timer(seconds, interrupt)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if not first.acquire(blocking=False):
            timer.join()  # so that the exception lands here, and not in the next job


@asynccontextmanager
async def in_coroutine(seconds: float) -> AsyncIterator[None]:
    """The coroutine is cancelled, and the cancellation leaves it as the soft limit's exception."""
    import asyncio

    try:
        async with asyncio.timeout(seconds) as timeout:
            yield
    except TimeoutError as error:
        if timeout.expired():
            raise exceeded(seconds) from error.__cause__
        raise


def exceeded(seconds: float) -> SoftTimeLimitExceeded:
    return SoftTimeLimitExceeded(f"The task ran past its soft time limit of {seconds:g} s.")
