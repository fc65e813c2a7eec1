"""Lets coroutines write through the synchronous store: calls that meet are sent as one batch."""

from __future__ import annotations

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from chervil.client import failures
from chervil.exceptions import StoreUnavailable

Item = TypeVar("Item")
Refusals = dict[int, str]  # a job's id, by the position of each item that the store did not take

_LINGER_SECONDS = 5.0  # before an unused thread ends


class _Call(NamedTuple):
    items: Sequence[Any]
    future: asyncio.Future[Refusals]


_Answer = tuple[_Call, Refusals | Exception]


class Batcher(Generic[Item]):
    def __init__(self, write: Callable[[Sequence[Item]], Refusals]) -> None:
        self._write = write
        self._calls: SimpleQueue[_Call] = SimpleQueue()
        self._lock = threading.Lock()
        self._is_running = False

    async def write(self, items: Sequence[Item]) -> Refusals:
        call = _Call(items, asyncio.get_running_loop().create_future())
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
            refused = self._write([item for call in calls for item in call.items])
        except Exception as error:
            return self._share(error, calls)
        answers: list[_Answer] = []
        start = 0
        for call in calls:
            own = range(start, start + len(call.items)) if refused else ()
            answers.append((call, {index - start: refused[index] for index in own if index in refused}))
            start += len(call.items)
        return answers

    def _share(self, error: Exception, calls: list[_Call]) -> list[_Answer]:
        """Tells each call what became of its own items."""
        if failures.fates_in(error) is None:
            failures.note_failure(error, (), range(sum(len(call.items) for call in calls)))
        fates = failures.fates_in(error)
        assert fates is not None
        is_outage = isinstance(error, StoreUnavailable)
        if is_outage:  # calls that queued up behind it have used their time too
            calls = calls + self._waiting()
        shares = failures.split(error, fates, [len(call.items) for call in calls])
        answers: list[_Answer] = []
        for call, share in zip(calls, shares, strict=True):
            own = failures.fates_in(share) if isinstance(share, Exception) else None
            if own and not (own.stored or own.uncertain or is_outage) and len(calls) > 1:
                answers += self._send([call])  # the refusal may have been of another call's item
            else:
                answers.append((call, share))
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
