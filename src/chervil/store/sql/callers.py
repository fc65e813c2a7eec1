"""Telling what kind of connection a caller has passed, without importing any library that it has not."""

from __future__ import annotations

import sys
from typing import Any

from chervil.exceptions import InvalidOption

_ASYNC = (
    "asyncpg.Connection",
    "asyncpg.pool.PoolConnectionProxy",
    "psycopg.AsyncConnection",
    "sqlalchemy.ext.asyncio.AsyncConnection",
    "sqlalchemy.ext.asyncio.AsyncSession",
)


def is_a(connection: object, *class_paths: str) -> bool:
    for path in class_paths:
        module, _, name = path.rpartition(".")
        if isinstance(connection, getattr(sys.modules.get(module), name, ())):
            return True
    return False


def is_async(connection: object) -> bool:
    return is_a(connection, *_ASYNC)


def sqlalchemy_connection(connection: Any, dialect: str, location: str) -> Any:
    """The SQLAlchemy `Connection` that this is or has, in a transaction; or None for anything else."""
    if is_a(connection, "sqlalchemy.orm.Session", "sqlalchemy.orm.scoped_session"):
        connection = connection.connection()
    if not is_a(connection, "sqlalchemy.Connection"):
        return None
    if connection.dialect.name != dialect:
        raise other_database(location)
    if not connection.in_transaction():
        connection.begin()
    return connection


def other_database(location: str) -> InvalidOption:
    return InvalidOption(
        f"connection= leads to another database than the store, {location}. "
        "Pass a connection to the store's database, or enqueue after your commit."
    )


def unfit(connection: object, location: str, accepted: str) -> InvalidOption:
    kind = type(connection)
    return InvalidOption(
        f"connection= is a {kind.__module__}.{kind.__qualname__}, which cannot write to {location}. "
        f"Pass {accepted}, or a SQLAlchemy connection or session."
    )
