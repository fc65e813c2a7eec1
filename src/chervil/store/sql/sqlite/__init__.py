"""The store in a SQLite file."""

from __future__ import annotations

import os
from collections.abc import Callable
from urllib.parse import parse_qsl, unquote

from chervil.exceptions import ImproperlyConfigured
from chervil.store.protocol import StoreOptions
from chervil.store.sql.session import prefix_from
from chervil.store.sql.sqlite.database import MEMORY, SqliteDatabase
from chervil.store.sql.store import SqlStore


class SqliteStore(SqlStore[SqliteDatabase]):
    @property
    def clock(self) -> Callable[[], float]:
        """Gives Unix seconds. Replace it to move time in a test."""
        return self._database.clock

    @clock.setter
    def clock(self, clock: Callable[[], float]) -> None:
        self._database.clock = clock


def open_url(url: str, options: StoreOptions) -> SqliteStore:
    address, _, query = url.partition("://")[2].partition("?")
    if not address.startswith("/") or address == "/":
        raise ImproperlyConfigured(
            "A SQLite URL needs a path after three slashes: sqlite:///relative.db, "
            "sqlite:////absolute/path.db or sqlite:///:memory:."
        )
    parameters = dict(parse_qsl(query, keep_blank_values=True))
    if unknown := sorted(parameters.keys() - {"prefix"}):
        raise ImproperlyConfigured(
            f"The SQLite URL has the unknown parameter {unknown[0]!r}. The only one is prefix."
        )
    path = unquote(address[1:])
    path = path if path == MEMORY else os.path.abspath(path)
    return SqliteStore(SqliteDatabase(path, prefix_from(parameters), options))
