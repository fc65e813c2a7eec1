"""Places in queues and lines.

A place is the time at which it was taken, negated for the front of a queue. It is never less than the
places already taken there, so order holds when the clock steps back.
"""

from __future__ import annotations

from typing import Any

from chervil.store.records import NewJob
from chervil.store.sql.rows import WAITING, Job, Keyed
from chervil.store.sql.session import Session
from chervil.store.sql.tables import Cache

_STEP = 2.0**-21  # a double tells Unix times apart by this much until the year 2106
_RANK_WIDTH = 11


def last_place(where: str, now: str = ":now") -> str:
    """SQL for the latest place of the jobs `where` selects, or `now`. A new row may share it: `seq` decides.

    The bound keeps the search away from the dead rows that a busy queue leaves in PostgreSQL's index.
    """
    return f"coalesce((SELECT at FROM {{jobs}} WHERE {where} AND at > {now} ORDER BY at DESC LIMIT 1), {now})"


def waiting_in(queue: str, rank: str) -> str:
    return f"queue = {queue} AND state = {WAITING} AND rank = {rank}"


_IN_LEVEL = waiting_in(
    f"substr(ids.value, {_RANK_WIDTH + 1})", f"CAST(substr(ids.value, 1, {_RANK_WIDTH}) AS bigint)"
)
_IN_LINE = "line = ids.value"
_LAST = "SELECT ids.value, (SELECT {at} FROM {{jobs}} WHERE {where} LIMIT 1) FROM EACH(:ids) AS ids"
_BACK = "AND at >= :since ORDER BY at DESC"


class _End(Keyed):
    place: float | None = None


class Places:
    """Gives out one call's places. The ends that it is told to expect are read with the call's other rows."""

    def __init__(self, session: Session, peers: list[Cache[Any]]) -> None:
        def ends(at: str, where: str) -> Cache[_End]:
            return Cache(session, _End, peers, _LAST.format(at=at, where=where))

        self._backs = ends("at", f"{_IN_LEVEL} {_BACK}")
        self._fronts = ends("-at", f"{_IN_LEVEL} AND at < 0 ORDER BY at")
        self._lines = ends("at", f"{_IN_LINE} {_BACK}")
        self._last = 0.0

    def expect_queue(self, job: Job | NewJob) -> None:
        self._backs.wanted.add(_level(job))

    def expect_line(self, line_id: str) -> None:
        self._lines.wanted.add(line_id)

    def in_queue(self, job: Job, at_front: bool, now: float) -> float:
        level = _level(job)
        return (
            -self._after(self._fronts.get(level), now)
            if at_front
            else self._after(self._backs.get(level), now)
        )

    def in_line(self, line_id: str, now: float) -> float:
        return self._after(self._lines.get(line_id), now)

    def _after(self, end: _End | None, now: float) -> float:
        self._last = max(now, max(self._last, (end and end.place) or 0.0) + _STEP)
        return self._last


def _level(job: Job | NewJob) -> str:
    return f"{-job.priority:0{_RANK_WIDTH}d}{job.queue}"
