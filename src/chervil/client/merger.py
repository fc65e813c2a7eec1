"""Lets coroutines add jobs through the synchronous store: calls that meet are sent as one batch."""

from __future__ import annotations

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from chervil.exceptions import StoreUnavailable
from chervil.store.records import MAX_BATCH_JOBS, NewJob

Refusals = dict[int, str]

_LINGER_SECONDS = 5.0  # before an unused thread ends


class _Call(NamedTuple):
    jobs: Sequence[NewJob]
    future: asyncio.Future[Refusals]


_Answer = tuple[_Call, Refusals | Exception]


class Merger:
    def __init__(self, add: Callable[[Sequence[NewJob]], Refusals]) -> None:
        self._add = add
        self._calls: SimpleQueue[_Call] = SimpleQueue()
        self._lock = threading.Lock()
        self._is_running = False

    async def add(self, jobs: Sequence[NewJob]) -> Refusals:
        # A missing parent refuses a whole batch, so such jobs travel alone, as do batches that are full.
        if len(jobs) >= MAX_BATCH_JOBS or any(job.links and job.links.parents for job in jobs):
            return await asyncio.to_thread(self._add, jobs)
        call = _Call(jobs, asyncio.get_running_loop().create_future())
        with self._lock:
            self._calls.put(call)
            if not self._is_running:
                threading.Thread(target=self._run, name="chervil-merger", daemon=True).start()
                self._is_running = True
        return await call.future

    def _run(self) -> None:
        while True:
            try:
                first = self._calls.get(timeout=_LINGER_SECONDS)
            except Empty:
                with self._lock:
                    if self._calls.empty():
                        self._is_running = False
                        return
            else:
                _deliver(self._send([first, *self._waiting()]))

    def _waiting(self) -> list[_Call]:
        return [self._calls.get() for _ in range(self._calls.qsize())]

    def _send(self, calls: list[_Call]) -> list[_Answer]:
        try:
            refused = self._add([job for call in calls for job in call.jobs])
        except Exception as error:
            # Calls that queued up behind an outage have used their time too.
            late = self._waiting() if isinstance(error, StoreUnavailable) else []
            return [(call, error) for call in calls + late]
        answers: list[_Answer] = []
        start = 0
        for call in calls:
            own = range(start, start + len(call.jobs)) if refused else ()
            answers.append((call, {index - start: refused[index] for index in own if index in refused}))
            start += len(call.jobs)
        return answers


def _deliver(answers: list[_Answer]) -> None:
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[_Answer]] = defaultdict(list)
    for answer in answers:
        by_loop[answer[0].future.get_loop()].append(answer)
    for loop, its_answers in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed, and nobody is waiting
            loop.call_soon_threadsafe(_resolve, its_answers)


def _resolve(answers: list[_Answer]) -> None:
    for call, answer in answers:
        if call.future.cancelled():
            continue
        if isinstance(answer, Exception):
            call.future.set_exception(answer)
        else:
            call.future.set_result(answer)
