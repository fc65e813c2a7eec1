"""Where an in-process worker runs its handler: on threads, or as tasks of an event loop."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

from chervil.app.outcomes import released
from chervil.queues.held import BaseHeldJob
from chervil.store.records import ClaimedJob, Outcome
from chervil.worker.runner import Runner

if TYPE_CHECKING:
    import asyncio

_TURN_SECONDS = 0.005  # handlers that never wait give the event loop a turn this often


class Hand:
    """The jobs of one call of the handler."""

    jobs: list[BaseHeldJob] | tuple[()] = ()
    outcomes: list[Outcome]
    seconds = 0.0
    task: asyncio.Task[None] | None = None
    taken_away: frozenset[str] = frozenset()  # ids of the jobs that were settled over the handler's head

    def __init__(self, claims: list[ClaimedJob], leased_at: float, dealt_at: float) -> None:
        self.claims = claims
        self.leased_at = leased_at  # when the store last said that all of them are ours
        self.dealt_at = dealt_at


class Slots:
    """Hands go from `waiting` to `done`. Any thread may take one out of `waiting`, and then owns it."""

    def __init__(
        self,
        make_runner: Callable[..., Runner],
        count: int,
        lease: float,
        on_start: Callable[[BaseHeldJob, float], None],
        wake: Callable[[], None],
    ) -> None:
        self.count = count
        self.waiting: deque[Hand] = deque()
        self.done: deque[Hand] = deque()
        self._runner = make_runner(on_start=self._started)
        self._begun: dict[int, Hand] = {}
        self._lease = lease
        self._on_start = on_start
        self._wake = wake

    def staff(self) -> None:
        """Called when hands have been added to `waiting`."""
        raise NotImplementedError

    def interrupt(self, hand: Hand) -> None:
        """Stops the handler, if that can be done."""

    def close(self) -> None:
        """No more hands will come."""

    def take(self, newest: bool = False) -> Hand | None:
        try:
            return self.waiting.pop() if newest else self.waiting.popleft()
        except IndexError:
            return None

    def _begin(self, hand: Hand, now: float) -> bool:
        if now > hand.leased_at + self._lease:  # the lease may be gone
            hand.outcomes = [released(claim) for claim in hand.claims]
            return False
        for claim in hand.claims:
            self._begun[id(claim)] = hand
        return True

    def _started(self, job: BaseHeldJob) -> None:
        hand = self._begun[id(job.claim)]
        hand.jobs = [*hand.jobs, job]
        self._on_start(job, time.monotonic())

    def _end(self, hand: Hand, started: float) -> float:
        for claim in hand.claims:
            self._begun.pop(id(claim), None)
        now = time.monotonic()
        hand.seconds = seconds = now - started
        for outcome in hand.outcomes:
            outcome.seconds = seconds
        self.done.append(hand)
        if not self.waiting:  # until then, the pump looks by itself
            self._wake()
        return now


class ThreadSlots(Slots):
    _calls: SimpleQueue[bool] | None = None

    def staff(self) -> None:
        if self._calls is None:
            self._calls = SimpleQueue()
            for _ in range(self.count):
                serve = partial(copy_context().run, self._serve, self._calls)
                threading.Thread(target=serve, name="chervil-handler", daemon=True).start()
        for _ in range(min(len(self.waiting), self.count - self._calls.qsize())):
            self._calls.put(True)

    def close(self) -> None:
        for _ in range(self.count):
            if self._calls:
                self._calls.put(False)

    def _serve(self, calls: SimpleQueue[bool]) -> None:
        while calls.get():
            now = time.monotonic()
            while hand := self.take():
                if self._begin(hand, now):
                    hand.outcomes = self._runner.run_batch(hand.claims)
                now = self._end(hand, now)


class LoopSlots(Slots):
    loop: asyncio.AbstractEventLoop
    _tasks: set[asyncio.Task[None]]
    _is_own_loop = False

    def use(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """With no loop, it runs one on a thread."""
        import asyncio

        self._tasks = set()
        self.loop = loop or asyncio.new_event_loop()
        if loop is None:
            self._is_own_loop = True
            threading.Thread(target=self._run_own_loop, name="chervil-loop", daemon=True).start()

    def staff(self) -> None:
        self.loop.call_soon_threadsafe(self._spawn)

    def interrupt(self, hand: Hand) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(lambda: hand.task and hand.task.cancel())

    def close(self) -> None:
        if self._is_own_loop:
            self.loop.call_soon_threadsafe(self.loop.stop)

    def _run_own_loop(self) -> None:
        import asyncio

        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:  # which ends what is left on it
            runner.get_loop().run_forever()

    def _spawn(self) -> None:
        for _ in range(min(len(self.waiting), self.count - len(self._tasks))):
            self._tasks.add(self.loop.create_task(self._serve()))

    async def _serve(self) -> None:
        import asyncio

        task = asyncio.current_task()
        assert task is not None
        now = time.monotonic()
        yield_at = now + _TURN_SECONDS
        try:
            while not task.cancelling() and (hand := self.take()):
                if self._begin(hand, now):
                    hand.task = task
                    try:
                        hand.outcomes = await self._runner.arun_batch(hand.claims)
                    except asyncio.CancelledError:
                        said = {job.id: job.outcome for job in hand.jobs}
                        hand.outcomes = [said.get(claim.id) or released(claim) for claim in hand.claims]
                    hand.task = None
                    if hand.taken_away:  # we cancelled the handler, and not the slot
                        task.uncancel()
                if (now := self._end(hand, now)) > yield_at:
                    await asyncio.sleep(0)
                    now = time.monotonic()
                    yield_at = now + _TURN_SECONDS
        finally:
            self._tasks.discard(task)
