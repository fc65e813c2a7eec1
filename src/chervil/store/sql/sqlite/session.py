"""The engine's SQL on one SQLite connection."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from msgspec import json

from chervil.store.protocol import Topic
from chervil.store.sql.session import Bulk, Read, Row, with_prefix

_RUN_SIZES = (64, 8)  # each is one more statement to compile and cache
SHORTEST_RUN = _RUN_SIZES[-1]

Announcement = tuple[Topic, Collection[str], Collection[str], bool]


def runs(columns: tuple[str, ...], rows: Sequence[Row]) -> Iterator[tuple[str, Sequence[object]]]:
    """Splits a multiple of `SHORTEST_RUN` rows. Gives each run as a table `given`, and its parameters.

    Binding a value costs about as much as SQLite's own work on it, so what all rows share is bound once.
    """
    shared: dict[str, object] = {}
    varying: dict[str, Row] = {}
    for name, values in zip(columns, zip(*rows, strict=True), strict=True):
        # The first column always stands in the table, which would otherwise have no rows.
        if varying and values[0] == values[-1] and values.count(values[0]) == len(rows):
            shared[name] = values[0]
        elif type(values[0]) is bytes:
            # sqlite3 looks for an adapter for bytes, which takes longer than this copy.
            varying[name] = tuple([value and bytearray(value) for value in values])
        else:
            varying[name] = values
    flat = list(chain.from_iterable(zip(*varying.values(), strict=True)))
    start = 0
    for size in _RUN_SIZES:
        table, step = _given(tuple(shared), tuple(varying), size), size * len(varying)
        while start + step <= len(flat):
            yield table, [*shared.values(), *flat[start : start + step]]
            start += step


@lru_cache(maxsize=1024)
def _given(shared: tuple[str, ...], varying: tuple[str, ...], size: int) -> str:
    selected = [f"? AS {name}" for name in shared]
    selected += [f"column{number} AS {name}" for number, name in enumerate(varying, 1)]
    row = f"({', '.join('?' * len(varying))})"
    return f"(SELECT {', '.join(selected)} FROM (VALUES {', '.join([row] * size)})) AS given"


@lru_cache(maxsize=1024)
def _translate(statement: str, prefix: str, given: str = "") -> str:
    sql = re.sub(r"FOR UPDATE( OF \w+)?( SKIP LOCKED)?", "", statement)
    sql = re.sub(r"AMONG (:\w+)", r"IN (SELECT value FROM json_each(\1))", sql)
    sql = re.sub(r"AMONG \[(.*?)\]", r"IN (\1)", sql, flags=re.DOTALL)
    # After an error we roll the whole call back, so SQLite need not keep a journal for each statement.
    sql = re.sub(r"^\s*(INSERT|UPDATE) ", r"\1 OR FAIL ", sql)
    if given:
        sql = sql.replace("GIVEN", given)
    else:  # for one row, a temporary table would double the cost
        sql = re.sub(r"given\.(\w+)", r":\1", sql).replace("FROM GIVEN", "")
    return with_prefix(sql.replace("EACH(", "json_each(").replace("HANDLE", "seq"), prefix)


@lru_cache(maxsize=256)
def _render(bulk: Bulk) -> str:
    if bulk.verb == "delete":
        key, given = ", ".join(bulk.key), ", ".join(f"given.{column}" for column in bulk.key)
        return f"DELETE FROM {{{bulk.table}}} WHERE ({key}) IN (SELECT {given} FROM GIVEN)"
    return bulk.render("GIVEN", " AND ".join(f"target.{column} = given.{column}" for column in bulk.key))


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
        return self.execute(sql, params).fetchall()

    def read_all(self, reads: Sequence[Read]) -> list[list[Row]]:
        return [self.read(sql, **params) for sql, params in reads]

    def write(self, sql: str, **params: object) -> None:
        self.read(sql, **params)

    def write_many(self, bulk: Bulk, rows: Sequence[Row]) -> None:
        self.write_over(_render(bulk), bulk.columns, rows)

    def write_over(self, sql: str, columns: tuple[str, ...], rows: Sequence[Row]) -> int:
        """`sql` takes `rows` FROM GIVEN, and calls their columns given.name. Returns how many it changed."""
        changed = 0
        if in_runs := len(rows) - len(rows) % SHORTEST_RUN:
            for given, values in runs(columns, rows[:in_runs]):
                changed += self.execute(sql, values, given).rowcount
        for row in rows[in_runs:]:
            changed += self.execute(sql, dict(zip(columns, row, strict=True))).rowcount
        return changed

    def execute(
        self, sql: str, values: Sequence[object] | Mapping[str, object], given: str = ""
    ) -> sqlite3.Cursor:
        self._cursor.execute(_translate(sql, self._prefix, given), values)
        return self._cursor

    def announce(self, topic: Topic, queues: Collection[str], jobs: Collection[str], notices: bool) -> None:
        if queues or jobs or notices:
            self.announcements.append((topic, queues, jobs, notices))
