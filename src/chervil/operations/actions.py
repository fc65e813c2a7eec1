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

SLICE_SECONDS = 1.0

_MAX_SUSPENDED = 8

_Batches = Iterator[list[JobRecord]]


class Progress(Struct, frozen=True):
    """How far an action on a filter has got."""

    changed: int  # so far, in this call
    cursor: str | None  # to go on from; None when all is done


def apply(app: Chervil, action: Action, ids: Sequence[str], terminate: bool = False) -> list[str]:
    """Applies `action` to jobs, and returns the ids that changed. `terminate` also stops running jobs."""
    return actions.apply(app, action, [units.name("A job's id", job_id) for job_id in ids], terminate)


def start_cursor(app: Chervil) -> str:
    """Returns a cursor for now. An action from it skips the jobs that are added or end later."""
    return f"{app.client.store.now()!r}_0"


def count_matching(app: Chervil, action: Action, wanted: Filter, cursor: str) -> Iterator[int]:
    """Yields a running count of the jobs that an action from this cursor would choose."""
    began, count = _read_cursor(cursor)[0], 0
    for page in Scan(app, wanted, None, action.states, began):
        count += sum(actions.predates(job, began) for job in page)
        yield count


def apply_to_matching(
    app: Chervil, action: Action, wanted: Filter, cursor: str | None = None, terminate: bool = False
) -> Iterator[Progress]:
    """Applies `action` to the jobs that match, one batch for each step of the iteration.

    Jobs that are added or end after it began are left alone. Pass a `Progress.cursor` to resume: this process
    remembers which jobs it chose, and another process chooses again among those that are left.
    """
    began, step = _read_cursor(cursor or start_cursor(app))
    suspended, key = app.client.attached(_SuspendedActions, _SuspendedActions), (action, wanted, began)
    report_at, strides = time.monotonic() + SLICE_SECONDS, suspended.take(key)
    if strides is None and step:
        report_at = math.inf  # the next call may reach yet another process, so this one must get somewhere
    strides = strides or _choose(app, action, wanted, began)
    count = 0
    while (stride := next(strides, None)) is not None:
        count += len(actions.act(app, action, stride, terminate))
        if stride or time.monotonic() >= report_at:
            step += 1
            suspended.put(key, strides)
            yield Progress(count, f"{began!r}_{step}")
            report_at = time.monotonic() + SLICE_SECONDS
            strides = suspended.take(key) or _choose(app, action, wanted, began)
    yield Progress(count, None)


def apply_for_a_while(
    app: Chervil, action: Action, wanted: Filter, cursor: str | None = None, terminate: bool = False
) -> Progress:
    """Runs `apply_to_matching` for about a second, for a caller that must answer soon."""
    deadline = time.monotonic() + SLICE_SECONDS
    for progress in apply_to_matching(app, action, wanted, cursor, terminate):
        if progress.cursor is None or time.monotonic() >= deadline:
            break
    return progress


def _choose(app: Chervil, action: Action, wanted: Filter, began: float) -> _Batches:
    scan = Scan(app, wanted, None, action.states, began)

    def is_chosen(job: JobRecord) -> bool:
        # A job that has run since and is delayed again may be one that this action promoted.
        has_run_since = action is Action.PROMOTE and (job.started_at or 0.0) > began
        return actions.predates(job, began) and not has_run_since and scan.matches(job)

    def found() -> _Batches:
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


class _SuspendedActions:
    """The latest unfinished actions, kept so that they can resume. One thread at a time takes each."""

    def __init__(self) -> None:
        self._actions: dict[object, _Batches] = {}
        self._lock = threading.Lock()

    def take(self, key: object) -> _Batches | None:
        with self._lock:
            return self._actions.pop(key, None)

    def put(self, key: object, strides: _Batches) -> None:
        with self._lock:
            self._actions[key] = strides
            if len(self._actions) > _MAX_SUSPENDED:
                del self._actions[next(iter(self._actions))]

    def close(self) -> None:
        self._actions.clear()
