"""What an operator does to jobs: to some by id, or to all that match a filter."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator, Sequence

from msgspec import Struct

from chervil.app import Chervil
from chervil.client import actions
from chervil.client.actions import Action as Action
from chervil.exceptions import InvalidOption
from chervil.operations.find import Filter, Scan
from chervil.store.records import JobRecord, State
from chervil.utils import units

STINT_SECONDS = 1.0

_MOST_PAUSED = 8

_Strides = Iterator[list[JobRecord]]


class Progress(Struct, frozen=True):
    changed: int  # so far, in this call
    cursor: str | None  # to go on from; None when all is done


def apply(app: Chervil, action: Action, ids: Sequence[str], terminate: bool = False) -> list[str]:
    """Returns the ids of the jobs that changed. With `terminate`, cancelling stops a running job."""
    return actions.apply(app, action, [units.name("A job's id", job_id) for job_id in ids], terminate)


def start_cursor(app: Chervil) -> str:
    """Marks this moment. An action from this cursor leaves alone the jobs that are added or end later."""
    return f"{app.client.store.now()!r}_0"


def count_matching(app: Chervil, action: Action, wanted: Filter, cursor: str) -> Iterator[int]:
    """Yields the number so far of the jobs that an action from this cursor would choose."""
    began, count = _read_cursor(cursor)[0], 0
    for page in Scan(app, wanted, None, action.states, began):
        count += sum(actions.predates(job, began) for job in page)
        yield count


def apply_to_matching(
    app: Chervil, action: Action, wanted: Filter, cursor: str | None = None, terminate: bool = False
) -> Iterator[Progress]:
    """Works a stride at a time, as it is iterated. Jobs that are added or end after it began are left alone.

    This process keeps its choice of jobs for whoever goes on from a cursor. Another process chooses
    again, among the jobs that are left.
    """
    began, step = _read_cursor(cursor or start_cursor(app))
    paused, key = app.client.attached(_Paused, _Paused), (action, wanted, began)
    report_at, strides = time.monotonic() + STINT_SECONDS, paused.take(key)
    if strides is None and step:
        report_at = math.inf  # the next call may reach yet another process, so this one must get somewhere
    strides = strides or _choose(app, action, wanted, began)
    count = 0
    while (stride := next(strides, None)) is not None:
        count += len(actions.act(app, action, stride, terminate))
        if stride or time.monotonic() >= report_at:
            step += 1
            paused.put(key, strides)
            yield Progress(count, f"{began!r}_{step}")
            report_at = time.monotonic() + STINT_SECONDS
            strides = paused.take(key) or _choose(app, action, wanted, began)
    yield Progress(count, None)


def apply_for_a_while(
    app: Chervil, action: Action, wanted: Filter, cursor: str | None = None, terminate: bool = False
) -> Progress:
    """One stint of `apply_to_matching`, for a caller that must answer soon."""
    deadline = time.monotonic() + STINT_SECONDS
    for progress in apply_to_matching(app, action, wanted, cursor, terminate):
        if progress.cursor is None or time.monotonic() >= deadline:
            break
    return progress


def _choose(app: Chervil, action: Action, wanted: Filter, began: float) -> _Strides:
    scan = Scan(app, wanted, None, action.states, began)

    def is_chosen(job: JobRecord) -> bool:
        # A job that has run since and is delayed again may be one that this action promoted.
        has_run_since = action is Action.PROMOTE and (job.started_at or 0.0) > began
        return actions.predates(job, began) and not has_run_since and scan.matches(job)

    def found() -> _Strides:
        if State.ACTIVE in action.states:  # these too, before a retry takes one back to a state already read
            yield from Scan(app, wanted, None, [State.ACTIVE], began)
        yield from scan

    return actions.strides(app.client, action, found(), is_chosen)


def _read_cursor(cursor: str) -> tuple[float, int]:
    began, _, step = cursor.partition("_")
    try:
        return float(began), int(step)
    except ValueError as error:
        raise InvalidOption("This cursor is not from an action. Start again without one.") from error


class _Paused:
    """The latest actions that are between two strides. Only one thread at a time has each."""

    def __init__(self) -> None:
        self._actions: dict[object, _Strides] = {}
        self._lock = threading.Lock()

    def take(self, key: object) -> _Strides | None:
        with self._lock:
            return self._actions.pop(key, None)

    def put(self, key: object, strides: _Strides) -> None:
        with self._lock:
            self._actions[key] = strides
            if len(self._actions) > _MOST_PAUSED:
                del self._actions[next(iter(self._actions))]

    def close(self) -> None:
        self._actions.clear()
