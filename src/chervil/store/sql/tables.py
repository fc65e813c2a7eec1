"""Rows of the small tables, cached until a call saves them in bulk, and places in queues and lines.

A place is the time at which it was taken, negated for the front of a queue. It is never less than the
places already taken there, so order holds when the clock steps back.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, Generic, TypeVar

from msgspec.structs import astuple

from chervil.store.records import NewJob
from chervil.store.sql.schema import WAITING, Job, Keyed
from chervil.store.sql.session import Bulk, Row, Session

Kept = TypeVar("Kept", bound=Keyed)

_FEW = 16  # rows that cost less to load, even if nothing comes to use them, than a trip to the server

_STEP = 2.0**-21  # a double tells Unix times apart by this much until the year 2106
_RANK_WIDTH = 11
_BACK = "AND at >= :since ORDER BY at DESC LIMIT 1"


@cache
def _statements(table: str, columns: tuple[str, ...], key: tuple[str, ...]) -> tuple[Bulk, Bulk]:
    verb = "insert" if columns == key else "upsert"
    return Bulk(verb, table, columns, key), Bulk("delete", table, key, key)  # type: ignore[arg-type]


class Writes:
    """Rows to put in a table or drop from it, by key. The last write to a key wins."""

    def __init__(self, table: str, columns: tuple[str, ...], key: tuple[str, ...]) -> None:
        self._put, self._drop = _statements(table, columns, key)
        self.put: dict[Row, Row] = {}
        self.dropped: list[Row] = []

    def drop(self, *key: object) -> None:
        self.put.pop(key, None)
        self.dropped.append(key)

    def save(self, session: Session) -> None:
        if self.dropped:
            session.write_many(self._drop, self.dropped)
            self.dropped = []
        if self.put:
            session.write_many(self._put, list(self.put.values()))
            self.put = {}


@cache
def _selection(table: str, columns: tuple[str, ...]) -> str:
    return f"SELECT {', '.join(columns)} FROM {{{table}}} WHERE id AMONG :ids"


class Cache(Generic[Kept]):
    """Rows of one table. A miss loads all that is `wanted` here, and in `peers` that want only a few."""

    def __init__(self, session: Session, kind: type[Kept], peers: list[Cache[Any]], select: str = "") -> None:
        self._session, self._kind, self._peers = session, kind, peers
        self._select = select or _selection(kind.table, kind.__struct_fields__)
        self._rows: dict[str, Kept | None] = {}
        self.wanted: set[str] = set()
        self.changed: dict[str, Kept | None] = {}
        peers.append(self)

    def get(self, key: str) -> Kept | None:
        if key not in self._rows:
            self.wanted.add(key)
            self._load([peer for peer in self._peers if peer is self or 0 < len(peer.wanted) <= _FEW])
        return self._rows[key]

    def put(self, row: Kept) -> None:
        self._rows[row.id] = self.changed[row.id] = row

    def _load(self, caches: Sequence[Cache[Any]]) -> None:
        asked = {each: keys for each in caches if (keys := list(each.wanted.difference(each._rows)))}
        now = self._session.now  # the call's, where :now may be the statement's
        reads = [(each._select, {"ids": keys, "since": now}) for each, keys in asked.items()]
        found = self._session.read_all(reads)
        for (each, keys), rows in zip(asked.items(), found, strict=True):
            each._rows |= dict.fromkeys(keys) | {row[0]: each._kind(*row) for row in rows}
            each.wanted.clear()

    def edit(self, key: str) -> Kept:
        """The row, new if need be, marked for saving."""
        row = self._rows[key] = self.changed[key] = self.get(key) or self._kind(key)
        return row

    def drop(self, key: str) -> None:
        self._rows[key] = self.changed[key] = None

    def save(self) -> None:
        if not self.changed:
            return
        put, drop = _statements(self._kind.table, self._kind.__struct_fields__, ("id",))
        if dropped := [(key,) for key, row in self.changed.items() if row is None]:
            self._session.write_many(drop, dropped)
        if kept := [astuple(row) for row in self.changed.values() if row is not None]:
            self._session.write_many(put, kept)
        self.changed = {}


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
# One statement serves both kinds of id: a line's starts with a letter, and a level's with a number.
_BACKS = f"""
    SELECT ids.value, CASE WHEN substr(ids.value, 1, 1) IN ('0', '-')
        THEN (SELECT at FROM {{jobs}} WHERE {_IN_LEVEL} {_BACK})
        ELSE (SELECT at FROM {{jobs}} WHERE line = ids.value {_BACK}) END
    FROM EACH(:ids) AS ids"""
_FRONTS = f"""
    SELECT ids.value, (SELECT -at FROM {{jobs}} WHERE {_IN_LEVEL} AND at < 0 ORDER BY at LIMIT 1)
    FROM EACH(:ids) AS ids"""


class _End(Keyed):
    place: float | None = None


class Places:
    """Gives out one call's places. The last places of expected queues and lines are read in one trip."""

    def __init__(self, session: Session, peers: list[Cache[Any]]) -> None:
        self._backs = Cache(session, _End, peers, _BACKS)
        self._fronts = Cache(session, _End, peers, _FRONTS)
        self._last = 0.0

    def expect_queue(self, job: Job | NewJob) -> None:
        self._backs.wanted.add(_level(job.queue, job.priority))

    def expect_line(self, line_id: str) -> None:
        self._backs.wanted.add(line_id)

    def in_queue(self, job: Job, at_front: bool, now: float) -> float:
        if at_front:
            return -self._after(self._fronts.get(_level(job.queue, job.priority)), now)
        return self._after(self._backs.get(_level(job.queue, job.priority)), now)

    def in_line(self, line_id: str, now: float) -> float:
        return self._after(self._backs.get(line_id), now)

    def _after(self, end: _End | None, now: float) -> float:
        taken = (end and end.place) or 0.0
        place = (taken if taken > self._last else self._last) + _STEP  # `max` is slower, for every job
        self._last = place if place > now else now
        return self._last


@lru_cache(maxsize=1024)
def _level(queue: str, priority: int) -> str:
    """Names the waiting jobs of one queue and priority."""
    return f"{-priority:0{_RANK_WIDTH}d}{queue}"
