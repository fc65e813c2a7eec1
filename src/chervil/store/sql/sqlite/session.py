"""The engine's SQL on one SQLite connection, and the statements for plain jobs."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from operator import countOf, itemgetter
from typing import Any

from msgspec import json

from chervil.store.protocol import Topic
from chervil.store.records import MAX_KEPT_PAYLOAD, NewJob, Outcome
from chervil.store.sql.rows import COMPLETED, DELAYED, WAITING, queue_id
from chervil.store.sql.session import Bulk, Declined, Row, with_prefix

Announcement = tuple[Topic, Collection[str], Collection[str], bool]

_PLAIN = (
    "id, queue, name, payload, options, priority, keep, keep_dead, size, state, rank, at, created_at, stamp"
)
_INSERT = f"INSERT INTO {{jobs}} ({_PLAIN}) VALUES ({', '.join('?' * 14)})"
# With no row of limits that logs events, the subquery gives the stamp; with one, NULL, which is refused.
_INSERT_ALONE = f"""
    INSERT INTO {{jobs}} ({_PLAIN}) VALUES ({"?, " * 13}
        (SELECT ? WHERE NOT EXISTS (SELECT 1 FROM {{limits}} WHERE id = ? AND events)))"""
_INSERT_PAYLOADS = Bulk("insert", "payloads", ("id", "payload"))
_HELD = "id = ? AND token = ? AND ties IS NULL"
_UNLIMITED = "AND NOT EXISTS (SELECT 1 FROM {limits} WHERE id = 'queue:' || queue)"
_KEEP = f"""
    UPDATE {{jobs}}
    SET state = {COMPLETED}, result = ?, ended_at = ?, at = ? + keep, token = NULL, place = NULL
    WHERE {_HELD} AND keep > 0"""
_DROP = f"DELETE FROM {{jobs}} WHERE {_HELD} AND (? OR keep = 0)"


@lru_cache(maxsize=1024)
def translate(statement: str, prefix: str) -> str:
    sql = re.sub(r"FOR UPDATE( OF \w+)?( SKIP LOCKED)?", "", statement)
    sql = re.sub(r"AMONG (:\w+)", r"IN (SELECT value FROM json_each(\1))", sql)
    sql = re.sub(r"AMONG \[(.*?)\]", r"IN (\1)", sql, flags=re.DOTALL)
    return with_prefix(sql.replace("EACH(", "json_each(").replace("HANDLE", "seq"), prefix)


@lru_cache(maxsize=1024)
def _render(bulk: Bulk, prefix: str, nulls: tuple[int, ...]) -> tuple[str, Callable[[Row], Row]]:
    """The statement with NULL for the columns at `nulls`, and what picks its parameters from a row."""
    numbered = bulk.render(
        lambda column: "NULL" if (index := bulk.columns.index(column)) in nulls else f"?{index}"
    )
    indexes = [int(index) for index in re.findall(r"\?(\d+)", numbered)]
    pick = itemgetter(*indexes) if len(indexes) > 1 else itemgetter(slice(indexes[0], indexes[0] + 1))
    return with_prefix(re.sub(r"\?\d+", "?", numbered), prefix), pick


class SqliteSession:
    has_staged = False  # a caller's transaction holds the write lock, and can do the whole of an add

    def __init__(self, cursor: sqlite3.Cursor, prefix: str, now: float) -> None:
        self._cursor, self._prefix = cursor, prefix
        self.now = now
        self.announcements: list[Announcement] = []

    def read(self, sql: str, **params: Any) -> list[Row]:
        for name, value in params.items():
            if type(value) is list:
                params[name] = json.encode(value).decode()
        params["now"] = self.now
        self._cursor.execute(translate(sql, self._prefix), params)
        return self._cursor.fetchall()

    def read_each(self, sql: str, each: Sequence[dict[str, object]]) -> list[list[Row]]:
        return [self.read(sql, **params) for params in each]

    def write(self, sql: str, **params: object) -> None:
        self.read(sql, **params)

    def write_many(self, bulk: Bulk, rows: Sequence[Row]) -> None:
        if not rows:
            return
        # sqlite3 takes several times as long to bind None as a number, since it looks for an adapter.
        nulls = tuple(
            index
            for index, value in enumerate(rows[0])
            if value is None and countOf(map(itemgetter(index), rows), None) == len(rows)
        )
        sql, pick = _render(bulk, self._prefix, nulls)
        self._cursor.executemany(sql, list(map(pick, rows)))

    def announce(self, topic: Topic, queues: Collection[str], jobs: Collection[str], notices: bool) -> None:
        if queues or jobs or notices:
            self.announcements.append((topic, queues, jobs, notices))

    def _plain_rows(self, jobs: Sequence[NewJob], stamp: int, place: float) -> list[Row]:
        now, rows = self.now, []
        for job in jobs:
            size = len(job.payload)
            state, rank, at = WAITING, -job.priority, place
            if (job.delay or job.eta) and (due := max(now + job.delay, job.eta or 0.0)) > now:
                state, rank, at = DELAYED, 0, due
            payload = job.payload if size <= MAX_KEPT_PAYLOAD else None
            rows.append(
                (
                    job.id, job.queue, job.name, payload, job.options, job.priority,
                    job.keep, job.keep_dead, size, state, rank, at, now, stamp,
                )
            )  # fmt: skip
        return rows

    def add_alone(self, job: NewJob, stamp: int, place: float) -> None:
        """Adds one short job with one statement, which needs no transaction around it."""
        (row,) = self._plain_rows([job], stamp, place)
        self._cursor.execute(translate(_INSERT_ALONE, self._prefix), (*row, queue_id(job.queue)))
        self.announcements.append(("work", (job.queue,), (), False))

    def add_plain(self, jobs: Sequence[NewJob], stamp: int, place: float) -> None:
        queues = {job.queue for job in jobs}
        if self.read(
            "SELECT 1 FROM {limits} WHERE id AMONG :ids AND events", ids=list(map(queue_id, queues))
        ):
            raise Declined
        self._cursor.executemany(translate(_INSERT, self._prefix), self._plain_rows(jobs, stamp, place))
        long = [(job.id, job.payload) for job in jobs if len(job.payload) > MAX_KEPT_PAYLOAD]
        self.write_many(_INSERT_PAYLOADS, long)
        self.announce("work", queues, (), False)

    def complete_plain(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        ((has_limits, has_long_payloads),) = self.read(
            """SELECT EXISTS (SELECT 1 FROM {limits} WHERE id >= 'queue:' AND id < 'queue;'),
                EXISTS (SELECT 1 FROM {payloads})"""
        )
        keep, drop = (
            translate(f"{sql} {_UNLIMITED}" if has_limits else sql, self._prefix) for sql in (_KEEP, _DROP)
        )
        execute, now = self._cursor.execute, self.now
        done, declined = [], []
        for outcome in outcomes:
            job_id, token, result = outcome.id, outcome.token, outcome.result
            is_kept = result is not None and execute(keep, (result, now, now, job_id, token)).rowcount
            if is_kept or execute(drop, (job_id, token, int(result is None))).rowcount:
                done.append(job_id)
            else:
                declined.append(outcome)
        if has_long_payloads:
            self.write("DELETE FROM {payloads} WHERE id AMONG :ids", ids=done)
        self.announce("jobs", (), done, False)
        return declined
