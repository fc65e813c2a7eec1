"""Batches of adds: merging the calls of coroutines, and telling each caller what a failed batch stored."""

from __future__ import annotations

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from chervil.exceptions import ChervilError, StoreUnavailable
from chervil.store.common import is_foreign, may_have_had_effect

if TYPE_CHECKING:
    import asyncio

Item = TypeVar("Item")
Refusals = dict[int, str]  # a job's id, by the position of each item that the store did not take

_LINGER_SECONDS = 5.0  # before an unused thread ends
_ATTRIBUTE = "_chervil_fates"


class _Call(NamedTuple):
    items: Sequence[Any]
    future: asyncio.Future[Refusals]


_Answer = tuple[_Call, Refusals | Exception]


class Batcher(Generic[Item]):
    """Lets coroutines write through the synchronous store. Concurrent calls are sent as one batch."""

    def __init__(self, write: Callable[[Sequence[Item]], Refusals]) -> None:
        self._write = write
        self._calls: SimpleQueue[_Call] = SimpleQueue()
        self._lock = threading.Lock()
        self._is_running = False

    async def write(self, items: Sequence[Item]) -> Refusals:
        import asyncio  # slow to import, and most programs never need it

        call = _Call(items, asyncio.get_running_loop().create_future())
        with self._lock:
            self._calls.put(call)
            if not self._is_running:
                threading.Thread(target=self._run, name="chervil-batcher", daemon=True).start()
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
        if fates_in(error) is None:
            note_failure(error, (), range(sum(len(call.items) for call in calls)))
        fates = fates_in(error)
        assert fates is not None
        is_outage = isinstance(error, StoreUnavailable)
        if is_outage:  # calls that queued up behind it have used their time too
            calls = calls + self._waiting()
        shares = split(error, fates, [len(call.items) for call in calls])
        answers: list[_Answer] = []
        for call, share in zip(calls, shares, strict=True):
            own = fates_in(share) if isinstance(share, Exception) else None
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


class Fates(NamedTuple):
    """Positions among the jobs of a failed call. The others were not stored."""

    stored: Sequence[int]  # or turned away as repeats
    uncertain: Sequence[int]
    refused: Mapping[int, str]  # the repeats, each with the job in its way


def fates_in(error: BaseException) -> Fates | None:
    return vars(error).get(_ATTRIBUTE)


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


def split(error: Exception, fates: Fates, sizes: Iterable[int]) -> list[dict[int, str] | Exception]:
    """For calls that were sent as one, each one's answer, or its own copy of the error."""
    stored, uncertain = set(fates.stored), set(fates.uncertain)
    answers: list[dict[int, str] | Exception] = []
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


def _copy(error: Exception) -> Exception:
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
