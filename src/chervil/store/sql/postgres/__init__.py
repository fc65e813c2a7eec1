"""The store in a PostgreSQL database."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo, timeout_from_conninfo

from chervil.exceptions import ImproperlyConfigured, InvalidOption
from chervil.store.protocol import StoreOptions
from chervil.store.records import Claim, JobRecord, NewJob, Swap
from chervil.store.sql import SqlStore, reads
from chervil.store.sql.claims import Request
from chervil.store.sql.postgres import transaction
from chervil.store.sql.postgres.database import PostgresDatabase
from chervil.store.sql.postgres.fastpath import LoneClaim
from chervil.store.sql.session import Mode, prefix_from
from chervil.utils.redaction import redact_url


class PostgresStore(SqlStore[PostgresDatabase]):
    _is_idle = False  # whether the last claim found one job at most, and had room for more

    def _claim(self, request: Request) -> Claim:
        if self._is_idle and request.limit > 0:
            found, jobs = self._database.run(Mode.SINGLE, LoneClaim(request).attempt)
            retry_in = found.next_due if request.limit > 1 else None
            claim = Claim(jobs, retry_in) if jobs else self._lease(request, found)
        else:
            claim = super()._claim(request)
        self._is_idle = len(claim.jobs) < min(2, request.limit)
        self._database.sweeper.note_claimed(len(claim.jobs))
        return claim

    def get(self, ids: Sequence[str], watch: bool = False) -> list[JobRecord | None]:
        if watch:
            if records := self._read(lambda session: reads.get_latest(session, list(ids), if_watched=True)):
                return records
            self._database.watch(list(ids))
        return self._read(lambda session: reads.get_latest(session, list(ids)))

    @cached_property
    def _identity(self) -> transaction.Identity:
        return self._database.run(Mode.READ, transaction.identify)

    def _dialogue(self, jobs: Sequence[NewJob]) -> transaction.Dialogue:
        return transaction.dialogue(jobs, self._identity, self._database.prefix, self.location)

    def _add_on(self, connection: object, jobs: Sequence[NewJob], swaps: Sequence[Swap]) -> dict[int, str]:
        if swaps:
            raise InvalidOption("On PostgreSQL the shared map cannot be written within connection=.")
        return transaction.converse(self._dialogue(jobs), connection, self.location)

    async def _add_on_async(self, connection: Any, jobs: Sequence[NewJob]) -> dict[int, str]:
        if "_identity" not in vars(self):
            await asyncio.to_thread(lambda: self._identity)
        if hasattr(connection, "run_sync"):
            return await super()._add_on_async(connection, jobs)
        return await transaction.converse_async(self._dialogue(jobs), connection)


def open_url(url: str, options: StoreOptions) -> PostgresStore:
    address, _, query = url.partition("://")[2].partition("?")
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()} | {"prefix", "ssl"}
    # A pair with no value may be the tail of a password that holds a question mark.
    if unknown := [name for name, equals, _ in pairs if equals and name not in known and "@" not in query]:
        raise ImproperlyConfigured(
            f"The PostgreSQL URL has the unknown parameter {unknown[0]!r}. It takes prefix, and libpq's own."
        )
    prefix = prefix_from({name: unquote(value) for name, _, value in pairs})
    rest = "&".join("".join(pair) for pair in pairs if pair[0] != "prefix")
    try:
        settings = conninfo_to_dict(f"postgresql://{address}?{rest}")
    except psycopg.ProgrammingError:
        settings = None  # its message quotes the URL
    if settings is None or "@" in str(settings.get("host")) + str(settings.get("dbname")):
        raise ImproperlyConfigured(
            "The PostgreSQL URL is malformed. Write postgresql://user:password@host:port/database, "
            "and percent-encode any of @ / ? % in the password."
        )
    try:
        timeout_from_conninfo(settings)
    except psycopg.ProgrammingError as error:
        raise ImproperlyConfigured(f"The PostgreSQL URL has a {error}. Give a number of seconds.") from None
    conninfo = make_conninfo("", **{"application_name": "chervil", **settings, "client_encoding": "UTF8"})
    location = redact_url(f"postgresql://{address}{query and '?'}{query}")
    return PostgresStore(PostgresDatabase(conninfo, location, prefix, options))
