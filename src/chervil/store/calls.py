"""What the stores' clients share: tokens, retries, waiting on a socket, and the size of a batch."""

from __future__ import annotations

import fcntl
import os
import random
import select
import sys
import termios
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from chervil.exceptions import ChervilError, MessageRefused, OperationalError
from chervil.store.protocol import StoreOptions
from chervil.store.records import MAX_BATCH_BYTES, MAX_BATCH_JOBS, NewJob

Item = TypeVar("Item")
Error = TypeVar("Error", bound=BaseException)


class TakenId(str):
    """The id of a job that an add turned away for that id. `queue` is that of the job that has it.

    The store must say, since that job may be in the caller's transaction, or gone before it can be read.
    """

    queue: str

    @classmethod
    def by(cls, queue: str, job_id: str) -> TakenId:
        taken = cls(job_id)
        taken.queue = queue
        return taken


def is_foreign(in_the_way: str, job: NewJob) -> bool:
    """Whether `job` was turned away for an id that a job of another queue has."""
    return isinstance(in_the_way, TakenId) and in_the_way.queue != job.queue


def without_effect(error: Error) -> Error:
    """Marks the error of a call that is known to have written nothing."""
    vars(error)["_had_no_effect"] = True
    return error


def may_have_had_effect(error: BaseException) -> bool:
    """Whether the call that raised this may have been applied all the same."""
    if "_had_no_effect" in vars(error) or isinstance(error, MessageRefused):
        return False
    return isinstance(error, OperationalError) or not isinstance(error, ChervilError)


def new_token() -> int:
    """A random number that fits a Lua number exactly, and that no `random.seed` can repeat."""
    return int.from_bytes(os.urandom(6)) + 1


def pauses(options: StoreOptions) -> Iterator[float]:
    """How long to wait before each further try: nothing at first, since a connection may just be stale."""
    yield 0.0
    pause = options.backoff
    while True:
        yield pause * random.uniform(0.5, 1.0)
        pause = min(pause * 2, options.backoff_max)


def tries(options: StoreOptions, started: float) -> Iterator[float]:
    """Sleeps between the retries of a call begun at `started`, and yields the seconds left for each."""
    for pause in pauses(options):
        left = started + options.timeout - time.monotonic() - pause
        if left <= 0:
            return
        time.sleep(pause)
        yield left


def pages(items: Sequence[Item]) -> list[Sequence[Item]]:
    """Splits small `items`, in order, into runs that one call may carry."""
    return [items[start : start + MAX_BATCH_JOBS] for start in range(0, len(items), MAX_BATCH_JOBS)]


def batches(items: Sequence[Item], size_of: Callable[[Item], int]) -> Iterator[Sequence[Item]]:
    """As `pages`, for items that may be large."""
    for page in pages(items):
        parts = [page]
        while parts:
            part = parts.pop()
            if len(part) == 1 or sum(map(size_of, part)) <= MAX_BATCH_BYTES:
                yield part
            else:
                half = len(part) // 2
                parts += part[half:], part[:half]


# A proxy or a tunnel acknowledges bytes before the server has them, and nothing shows them move on from
# there. They are given the time that they would take at this many bytes a second, which is 2 Mbit/s.
_SLOWEST_RELAY = 250_000
_LOOKS = 4  # at the send buffer, within one patience


def wait_ready(descriptors: Sequence[int], events: int, seconds: float) -> list[int]:
    """Waits for the poll `events`, and returns the descriptors that are ready. All socket waits use this."""
    seconds = seconds if seconds > 0 else 0.0
    if not hasattr(select, "poll"):  # eventlet removes it; its own `select` takes descriptors above 1023
        reading, writing = (descriptors if events & each else () for each in (select.POLLIN, select.POLLOUT))
        readable, writable, _ = select.select(reading, writing, (), seconds)
        return readable + writable
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, events)
    return [descriptor for descriptor, _ in poller.poll(seconds * 1000)]


def wait_for_socket(descriptor: int, events: int, patience: float, request_size: Callable[[], int]) -> bool:
    """Waits for poll `events`. False once the peer has taken and sent nothing for `patience` seconds."""
    pause = max(patience, 0.0) / _LOOKS
    if wait_ready((descriptor,), events, pause):
        return True
    moved_at, unsent = time.monotonic() - pause, _unacknowledged(descriptor)
    relay_time = request_size() / _SLOWEST_RELAY
    while True:
        left = moved_at + patience + (0.0 if unsent else relay_time) - time.monotonic()
        if wait_ready((descriptor,), events, min(left, max(pause, 0.01))):
            return True
        before, unsent = unsent, _unacknowledged(descriptor)
        if unsent < before:
            moved_at = time.monotonic()
        elif left <= 0:
            return False


def _unacknowledged(descriptor: int) -> int:
    """The bytes in the socket's send buffer, which can hold many seconds of a slow link."""
    try:
        return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except OSError:  # only Linux answers this for a socket
        return 0
