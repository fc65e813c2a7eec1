"""`django://ALIAS`: the project's own database as the store, where an enqueue joins `atomic()`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast
from urllib.parse import quote, urlencode

from django.db import DEFAULT_DB_ALIAS, connections

from chervil.client.large_workflows import MANIFESTS
from chervil.exceptions import ImproperlyConfigured, InvalidOption
from chervil.store import open_store
from chervil.store.protocol import Store, StoreOptions
from chervil.store.records import SIGNAL, Append, NewJob, Swap


class JoiningStore:
    """A SQL store, whose `add` uses this thread's Django connection while that is in a transaction."""

    def __init__(self, store: Store, alias: str, plain_url: str) -> None:
        self.plain_url = plain_url  # for a process that has no Django settings
        self._store = store
        self._alias = alias

    def add(
        self, jobs: Sequence[NewJob], swaps: Sequence[Swap] = (), connection: object = None
    ) -> dict[int, str] | None:
        database = connections[self._alias]
        if not (connection is database or (connection is None and _must_join(database, jobs, swaps))):
            return self._store.add(jobs, swaps, connection)
        with _joining(database):
            return self._store.add(jobs, swaps, database.connection)

    def append(self, ids: Sequence[str], entry: Append, connection: object = None) -> list[str]:
        database = connections[self._alias]
        is_signal = entry.kind.startswith(SIGNAL)
        must_join = database.in_atomic_block and (is_signal or database.vendor == "sqlite")
        if not (connection is database or (connection is None and must_join)):
            return self._store.append(ids, entry, connection)
        with _joining(database):
            return self._store.append(ids, entry, database.connection)

    def is_in_transaction(self) -> bool:
        """Whether an `add` on this thread would join its transaction, and so cannot be made on another."""
        return bool(connections[self._alias].in_atomic_block)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)


def _joining(database: Any) -> Any:
    """Makes Django's connection ready for a write of ours, and returns the block to make it in."""
    database.validate_no_broken_transaction()
    database.ensure_connection()
    return database.wrap_database_errors


def _must_join(database: Any, jobs: Sequence[NewJob], swaps: Sequence[Swap]) -> bool:
    if not database.in_atomic_block:
        return False
    if database.vendor == "sqlite":  # every write, since the transaction may hold the only write lock
        return True
    if any(swap.space == MANIFESTS for swap in swaps):  # it would outlive a rollback
        raise InvalidOption(
            "On PostgreSQL a workflow of over 1,000 steps cannot join atomic(). Send it from on_commit()."
        )
    return bool(jobs)


def open_url(url: str, options: StoreOptions) -> Store:
    alias, _, query = url.partition("://")[2].partition("?")
    alias = alias or DEFAULT_DB_ALIAS
    if alias not in connections:
        raise ImproperlyConfigured(f"A django:// URL takes a key of DATABASES: {', '.join(connections)}.")
    database = connections[alias]
    if database.vendor == "postgresql":
        address = _postgres_url(database.settings_dict, query)
    elif database.vendor != "sqlite":
        raise ImproperlyConfigured(
            f"The database {alias!r} is {database.display_name}, and a store needs PostgreSQL or SQLite. "
            "Name a store of its own, and use delay_on_commit."
        )
    elif database.is_in_memory_db():  # a test database, which no second connection can share
        return open_store(f"sqlite:///:memory:?{query}", options)
    else:
        address = f"sqlite:///{quote(str(database.settings_dict['NAME']))}?{query}"
    return cast("Store", JoiningStore(open_store(address, options), alias, address))


def _postgres_url(settings: Mapping[str, Any], query: str) -> str:
    from psycopg import pq

    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    given = {key: value for key, value in settings["OPTIONS"].items() if key in known}
    given |= {key: settings[key.upper()] for key in ("host", "port")}
    if role := settings["OPTIONS"].get("assume_role"):
        given["options"] = f"{given.get('options', '')} -c role={role}"
    user, password, name = (quote(settings[key] or "", safe="") for key in ("USER", "PASSWORD", "NAME"))
    parameters = urlencode({key: value for key, value in given.items() if value}, quote_via=quote)
    login = f"{user}:{password}@" if password else user and f"{user}@"
    return f"postgresql://{login}/{name}?{'&'.join(filter(None, [parameters, query]))}"
