"""A job's attempts and their last lines, from a log that may have a million entries.

A store reads a log only forwards, from an id. So the end of each attempt is found by bisection, and only
what comes just before it is read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice, takewhile

from msgspec import Struct

from chervil.client.history import is_durable
from chervil.client.streams import whole_log
from chervil.operations.display import DisplayValue, Failure, RecordDecoder
from chervil.store.protocol import Store
from chervil.store.records import SIGNAL, Entry, JobRecord, attempt_number

MAX_LOG_LINES = 200  # of the latest attempt that has any
MAX_EARLIER_LINES = 20  # of each of the others, unless the whole log is short
LINE_CHARACTERS = 2_000

_READ_WHOLE = 5_000
_MAX_SKIPS = 10  # past that many long attempts, only the end of the log is read
_MAX_TRACEBACKS = 10  # also the most attempts whose lines are shown
_ENDINGS = ("retry", "lost")


class Attempt(Struct, frozen=True):
    """An earlier attempt, which failed or was lost."""

    number: int  # unlike the job's retries, it goes on rising after a retry by hand
    ended_at: float
    was_lost: bool
    error: Failure | None
    was_retried_by_hand: bool = False


class LogLine(Struct, frozen=True):
    at: float
    kind: str  # "log", "progress" or "chunk"
    attempt: int
    content: DisplayValue
    follows_gap: bool = False  # lines before it are left out


class _Run(Struct):
    """The entries of one attempt."""

    number: int
    stored_number: int  # a retry by hand starts again at 1
    lines: list[Entry] = []
    ending: Entry | None = None


class JobLog:
    def __init__(self, store: Store, record: JobRecord) -> None:
        self._store = store
        self._record = record
        self._after_gaps: set[int] = set()  # the ids of the entries before which some were not read
        self.entries = list(islice(whole_log(store, "job", record.id), _READ_WHOLE))
        if len(self.entries) == _READ_WHOLE:
            self._read_endings()
        self._runs = self._split()

    def attempts(self, decoder: RecordDecoder) -> list[Attempt]:
        record, ended = self._record, [(run, run.ending) for run in self._runs if run.ending]
        later = [run.stored_number for run in self._runs[1:]] + [attempt_number(record)]
        by_hand = {
            run.number for run, after in zip(self._runs, later, strict=False) if after <= run.stored_number
        }
        return [
            Attempt(
                run.number,
                ending.at,
                ending.kind == "lost",
                decoder.error(record.id, ending.data, len(ended) - index <= _MAX_TRACEBACKS)
                if ending.data
                else None,
                run.number in by_hand,
            )
            for index, (run, ending) in enumerate(ended)
        ]

    def lines(self, decoder: RecordDecoder) -> list[LogLine]:
        runs, shown = [run for run in self._runs if run.lines], []
        is_short = sum(len(run.lines) for run in runs) <= MAX_LOG_LINES
        is_gap = not is_short and len(runs) > _MAX_TRACEBACKS
        for run in runs if is_short else runs[-_MAX_TRACEBACKS:]:
            kept = _last(run.lines, MAX_LOG_LINES if is_short or run is runs[-1] else MAX_EARLIER_LINES)
            for entry in run.lines:
                is_gap |= entry.id in self._after_gaps or entry.id not in kept
                if entry.id in kept:
                    content = decoder.entry(self._record, entry, LINE_CHARACTERS)
                    shown.append(LogLine(entry.at, entry.kind, run.number, content, is_gap))
                    is_gap = False
        return shown

    def _split(self) -> list[_Run]:
        runs: list[_Run] = []
        for entry in self.entries:
            if is_durable(entry) and not entry.kind.startswith(SIGNAL):
                continue
            if not runs:
                runs.append(_Run(entry.attempt, entry.attempt))
            elif (last := runs[-1]).ending or entry.attempt != last.stored_number:
                step = entry.attempt - last.stored_number
                runs.append(_Run(last.number + (step if step > 0 else entry.attempt), entry.attempt))
            if entry.kind in _ENDINGS:
                runs[-1].ending = entry
            else:
                runs[-1].lines.append(entry)
        return runs

    def _read_endings(self) -> None:
        started = self._record.started_at or 0.0  # tells apart two attempts that have one number

        def attempt_of(entry: Entry) -> object:
            return entry.attempt, entry.at >= started

        for _ in range(_MAX_SKIPS):
            if not (following := self._next(self.entries[-1].id)):
                return
            self._read_up_to(self._last_like(following, attempt_of))
        self._read_up_to(self._last_like(self.entries[-1], lambda entry: None))

    def _next(self, after: int) -> Entry | None:
        return next(iter(self._store.read_log("job", self._record.id, after, 1)), None)

    def _last_like(self, entry: Entry, kind_of: Callable[[Entry], object]) -> int:
        """The id of an entry that is like this one, while the next is not."""
        low, stride, high = entry.id, MAX_LOG_LINES, None
        while high is None or low < high:
            after = low + stride if high is None else (low + high - 1) // 2
            if (found := self._next(after)) and kind_of(found) == kind_of(entry):
                low, stride = found.id, stride * 4
            else:
                high = after
        return low

    def _read_up_to(self, last: int) -> None:
        """Ids need not be consecutive, so it reaches further back until it has enough."""
        floor, reach = self.entries[-1].id, MAX_LOG_LINES + 1
        while len(found := list(self._between(max(last - reach, floor), last))) <= MAX_LOG_LINES:
            if last - reach <= floor:
                break
            reach *= 4
        if found and (first := self._next(floor)) and first.id < found[0].id:
            self._after_gaps.add(found[0].id)
        self.entries += found

    def _between(self, after: int, last: int) -> Iterator[Entry]:
        entries = whole_log(self._store, "job", self._record.id, after)
        return takewhile(lambda entry: entry.id <= last, entries)


def _last(lines: list[Entry], count: int) -> set[int]:
    """Ids. A flood of progress or chunks leaves half of the room to what the job logged."""
    logged = [entry.id for entry in lines if entry.kind == "log"][-count // 2 :]
    kept = set(logged)
    rest = (entry.id for entry in reversed(lines) if entry.id not in logged)
    return kept.union(islice(rest, count - len(kept)))
