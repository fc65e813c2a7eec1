"""The store in a PostgreSQL database, and adding jobs within a caller's transaction.

That may stay open for any length of time, so such an add takes no lock of the app's, and touches no row that
workers use. Jobs with no relations are inserted as usual. Others are inserted as staged, and
`inserts.admit_staged` admits them after the commit. Nor does it notify: a `CommitWatcher` does.
"""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from typing import Any
from urllib.parse import unquote

import psycopg
from msgspec import Struct, json
from psycopg import pq
from psycopg.abc import ConnDict
from psycopg.conninfo import conninfo_to_dict, timeout_from_conninfo
from psycopg.rows import tuple_row

from chervil.exceptions import ImproperlyConfigured, InvalidOption
from chervil.store.common import TakenId, new_token
from chervil.store.protocol import StoreOptions
from chervil.store.records import MAX_KEPT_PAYLOAD, Append, Claim, JobRecord, NewJob, Notice, Report, Swap
from chervil.store.sql import SqlStore, inserts, maintenance, reads
from chervil.store.sql.claims import Request, Survey
from chervil.store.sql.places import last_place, waiting_in
from chervil.store.sql.postgres import fastpath
from chervil.store.sql.postgres.commits import CommitWatcher
from chervil.store.sql.postgres.connection import Connector
from chervil.store.sql.postgres.database import PostgresDatabase
from chervil.store.sql.postgres.fastpath import LoneClaim, Reports
from chervil.store.sql.postgres.session import PostgresSession, rewrite
from chervil.store.sql.schema import (
    BLOCKED,
    COMPLETED,
    DELAYED,
    GONE,
    STAGED,
    STAGED_ENTRIES,
    WAITING,
    Relations,
    encode,
    lock_id,
    queue_id,
)
from chervil.store.sql.session import (
    Mode,
    is_async,
    other_database,
    prefix_from,
    sqlalchemy_connection,
    unfit,
)
from chervil.utils.redaction import redact_url


def _listed(field: str) -> str:
    return f"[SELECT json_array_elements_text(document -> '{field}') FROM input]"


# Yields statements, each with a JSON text for its one parameter, and is sent the text that it selects.
Dialogue = Generator[tuple[str, str], str, dict[int, str]]
_SMALL_TABLE_BYTES = 2**17
_ACCEPTED = "a psycopg or asyncpg connection"
_INPUT = "WITH input AS (SELECT CAST(CAST(:document AS text) AS json) AS document)"
_IDENTITY = "concat(system_identifier, '/', current_database())"
_LOCATION = f"""
    SELECT {_IDENTITY}, quote_ident(nspname) FROM pg_control_system(), pg_namespace
    WHERE oid = (SELECT relnamespace FROM pg_class WHERE oid = '{{jobs}}'::regclass)"""
_IDENTIFY = f"{_INPUT} SELECT {_IDENTITY} FROM pg_control_system()"
_INSERT_LONG = f""",
    long AS (
        INSERT INTO {{payloads}} SELECT id, payload FROM given
        WHERE length(payload) > {MAX_KEPT_PAYLOAD} AND id IN (SELECT id FROM added))"""
_INSERT = f"""{_INPUT}, given AS (
        SELECT id, queue, name, decode(payload, 'hex') AS payload, decode(options, 'hex') AS options,
            priority, keep, keep_dead, delay, eta, watched, decode(ties, 'hex') AS ties, workflow, stamp
        FROM input, json_to_recordset(document -> 'jobs') AS job(
            id text, queue text, name text, payload text, options text, priority bigint, keep float8,
            keep_dead float8, delay float8, eta float8, watched boolean, ties text, workflow text,
            stamp bigint) <WHERE>),
    added AS (
        {fastpath.INSERT}, ties, workflow, line) SELECT {fastpath.COPIED}, stamp, <PLACING> FROM given
        ON CONFLICT (id) DO NOTHING RETURNING id){_INSERT_LONG}
    SELECT CAST(json_build_array(
        ARRAY(SELECT id FROM added), CAST(pg_current_xact_id() AS text),
        (SELECT json_agg(pg_relation_size(CAST(name AS regclass)))
            FROM input, json_array_elements_text(document -> 'tables') AS name)) AS text)"""
_QUEUES_LOG = f"EXISTS (SELECT FROM {{limits}} WHERE id AMONG {_listed('queues')} AND events)"
# This inserts nothing if an id is taken or a queue keeps a log.
_INSERT_FAST = (
    _INSERT.replace("<PLACING>", f"{fastpath.PLACING}, NULL, NULL, NULL")
    .replace("<LEVELS>", "given")
    .replace(
        "<WHERE>",
        f"WHERE NOT ({_QUEUES_LOG} OR EXISTS (SELECT FROM {{jobs}} WHERE id AMONG {_listed('ids')}))",
    )
)
# Setting a statement up costs more than one row does, so a short job that is due now has a smaller one.
_PLACE_OF_ONE = last_place(waiting_in("given.queue", "-given.priority"))
_INSERT_ONE = (
    _INSERT.replace("<PLACING>", f"{WAITING}, -priority, {_PLACE_OF_ONE}, NULL, NULL, NULL")
    .replace("<WHERE>", f"WHERE NOT {fastpath.logs_events('job.queue')}")
    .replace(_INSERT_LONG, "")
)
_LAST_STAGED = last_place(f"line = '{STAGED}'")
_INSERT_STAGED = _INSERT.replace(
    "<PLACING>", f"{BLOCKED}, 0, {_LAST_STAGED}, ties, workflow, '{STAGED}'"
).replace("<WHERE>", "")
_INSERT_ENTRY = _INSERT.replace(
    "<PLACING>", f"{GONE}, 0, {last_place(f'line = {STAGED_ENTRIES!r}')}, NULL, NULL, '{STAGED_ENTRIES}'"
).replace("<WHERE>", "")


class PostgresStore(SqlStore[PostgresDatabase]):
    _is_idle = False  # whether the last claim found one job at most, and had room for more

    def __init__(self, database: PostgresDatabase) -> None:
        super().__init__(database)
        self._reports = Reports(database.prefix)
        self._commits = CommitWatcher(database)
        self._known: weakref.WeakSet[object] = weakref.WeakSet()  # callers' connections to this database
        # The caller's driver prepares our statements without our planner settings, so a plan that was made
        # for small tables scans them whole. This comment changes as they grow, which brings a new plan.
        self._size_comment = ""

    def add(
        self, jobs: Sequence[NewJob], swaps: Sequence[Swap] = (), connection: object = None
    ) -> dict[int, str] | None:
        may_be_keyed = not swaps and connection is None and any(map(_links_of, jobs))
        if may_be_keyed and all(map(fastpath.needs_at_most_a_key, jobs)):
            refused = self._database.add_keyed(jobs)
            if refused is not None:
                return refused
        return super().add(jobs, swaps, connection)

    def _report(self, reports: Sequence[Report], stamp: int) -> list[str]:
        left = self._database.run(Mode.SINGLE, lambda session: self._reports.write(session, reports, stamp))
        return super()._report(left, stamp) if left else []

    def renew(self, tokens: Mapping[str, int], lease: float) -> dict[str, Notice]:
        notices = super().renew(tokens, lease)
        if tokens:
            self._database.renew_skipped(tokens, lease)
        return notices

    def close(self) -> None:
        self._commits.close()
        super().close()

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

    def _lease(self, request: Request, found: Survey) -> Claim:
        """Where only due jobs need the general path, one worker moves them, and none waits for its turn."""
        needs_turn = found.has_limits or found.has_lines or found.has_line_limits or found.has_staged
        if found.due and request.limit > 0 and not needs_turn and set(found.due) <= set(found.ready):
            self._database.run(Mode.SHARED, partial(self._make_due_jobs_ready, queues=found.due))
            found.due = []
        return super()._lease(request, found)

    def _make_due_jobs_ready(self, session: PostgresSession, queues: Sequence[str]) -> None:
        turns = session.take_free_turns(list(map(queue_id, queues)))
        if ours := [queue for queue in queues if queue_id(queue) in turns]:
            self._apply(session, lambda work: maintenance.move_on(work, DELAYED, ours))

    def get(self, ids: Sequence[str], watch: bool = False) -> list[JobRecord | None]:
        if watch:
            if records := self._read(lambda session: reads.get_latest(session, list(ids), if_watched=True)):
                return records
            self._database.watch(list(ids))
        return self._read(lambda session: reads.get_latest(session, list(ids)))

    @cached_property
    def _identity(self) -> Identity:
        return self._database.run(Mode.READ, identify)

    async def _load_identity(self) -> None:
        """Its first reading blocks, so that is done off the event loop."""
        if "_identity" not in vars(self):
            await asyncio.to_thread(lambda: self._identity)

    def _statement(self, sql: str, **document: object) -> tuple[str, str]:
        prefix = f"{self._identity.schema}.{self._database.prefix}"
        return _rewritten(sql, prefix) + self._size_comment, json.encode(document).decode()

    def _insert(
        self, sql: str, woken: set[str], **document: object
    ) -> Generator[tuple[str, str], str, set[str]]:
        tables = [f"{self._identity.schema}.{self._database.prefix}_{name}" for name in ("jobs", "holds")]
        added, transaction, sizes = _decode_added((yield self._statement(sql, tables=tables, **document)))
        self._size_comment = f" /* {[(size // _SMALL_TABLE_BYTES).bit_length() for size in sizes]} */"
        self._commits.notify_after(transaction, woken)
        return added

    def _check_database(self, connection: object) -> Generator[tuple[str, str], str, None]:
        if connection not in self._known:
            if (yield self._statement(_IDENTIFY)) != self._identity.database:
                raise other_database(self.location)
            with suppress(TypeError):  # it takes no weak reference
                self._known.add(connection)

    def _entry_dialogue(self, ids: Sequence[str], entry: Append, connection: object) -> Dialogue:
        """Stages the entry for the jobs that have not ended, and returns their ids by position."""
        yield from self._check_database(connection)
        stored = _decode_look((yield self._statement(_LOOK, ids=ids, keys=[])))[0] or {}
        if live := [job_id for job_id in ids if job_id in stored and stored[job_id].state < COMPLETED]:
            queues, stamp = {stored[job_id].queue for job_id in live}, new_token()
            holder = NewJob(f"chervil.entry:{stamp:x}", min(queues), "", b"", encode((live, entry)))
            yield from self._insert(_INSERT_ENTRY, queues, jobs=[_row(holder, stamp, False)])
        return dict(enumerate(live))

    def _append_on(self, connection: object, ids: Sequence[str], entry: Append) -> list[str]:
        return list(converse(partial(self._entry_dialogue, ids, entry), connection, self.location).values())

    async def append_within(self, ids: Sequence[str], entry: Append, connection: Any) -> list[str]:
        await self._load_identity()
        if hasattr(connection, "run_sync") or not is_async(connection):
            return await super().append_within(ids, entry, connection)
        return list((await converse_async(self._entry_dialogue(ids, entry, connection), connection)).values())

    def _dialogue(self, jobs: Sequence[NewJob], connection: object) -> Dialogue:
        """`connection` is the driver's own."""
        queues = {job.queue for job in jobs}
        insert = partial(self._insert, woken=queues)
        yield from self._check_database(connection)
        stamp, ids = new_token(), inserts.ids_around(jobs)
        if inserts.fit_fastpath(jobs) and len(set(ids)) == len(ids):
            plain = [_row(job, stamp, False) for job in jobs]
            is_simple = len(jobs) == 1 and _is_short_and_due(jobs[0])
            sql = _INSERT_ONE if is_simple else _INSERT_FAST
            added = yield from insert(sql, jobs=plain, ids=ids, queues=list(map(queue_id, queues)))
            if added:
                return {position: job.id for position, job in enumerate(jobs) if job.id not in added}
        keys = list(filter(None, map(_exclusive_key, jobs)))
        stored, holders = _decode_look((yield self._statement(_LOOK, ids=ids, keys=keys)))
        stored = stored or {}
        replaced = {job.id for job in jobs if job.id in stored}
        refused = _screen(jobs, stored, holders or {})
        rows = {
            position: _row(job, stamp, job.id in replaced)
            for position, job in enumerate(jobs)
            if position not in refused
        }
        added = yield from insert(_INSERT_STAGED, jobs=list(rows.values()))
        return refused | {
            position: jobs[position].id for position, row in rows.items() if row["id"] not in added
        }

    def _add_on(self, connection: object, jobs: Sequence[NewJob], swaps: Sequence[Swap]) -> dict[int, str]:
        if swaps:
            raise InvalidOption("On PostgreSQL the shared map cannot be written within connection=.")
        return converse(partial(self._dialogue, jobs), connection, self.location)

    async def _add_on_async(self, connection: Any, jobs: Sequence[NewJob]) -> dict[int, str]:
        await self._load_identity()
        if hasattr(connection, "run_sync"):
            return await super()._add_on_async(connection, jobs)
        return await converse_async(self._dialogue(jobs, connection), connection)


def open_url(url: str, options: StoreOptions) -> PostgresStore:
    settings, prefix = _read_url(url, "The PostgreSQL URL")
    direct = None
    if options.listen_url:
        if not options.listen_url.startswith("postgres"):
            raise ImproperlyConfigured(
                "store_listen_url must be a postgresql:// URL of the store's database."
            )
        own, _ = _read_url(options.listen_url, "store_listen_url")
        direct = Connector(own, None if own.get("password") else options.credentials)
    location = redact_url(f"postgresql://{url.partition('://')[2].removesuffix('?')}")
    connector = Connector(settings, options.credentials)
    return PostgresStore(PostgresDatabase(connector, direct, location, prefix, options))


def _read_url(url: str, what: str) -> tuple[ConnDict, str]:
    """Returns libpq's settings, and the prefix of the tables."""
    address, _, query = url.partition("://")[2].partition("?")
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()} | {"prefix", "ssl"}
    # A pair with no value may be the tail of a password that holds a question mark.
    if unknown := [name for name, equals, _ in pairs if equals and name not in known and "@" not in query]:
        raise ImproperlyConfigured(
            f"{what} has the unknown parameter {unknown[0]!r}. It takes prefix, and libpq's own."
        )
    prefix = prefix_from({name: unquote(value) for name, _, value in pairs})
    rest = "&".join("".join(pair) for pair in pairs if pair[0] != "prefix")
    try:
        settings = conninfo_to_dict(f"postgresql://{address}?{rest}")
    except psycopg.ProgrammingError:
        settings = None  # its message quotes the URL
    if settings is None or "@" in str(settings.get("host")) + str(settings.get("dbname")):
        raise ImproperlyConfigured(
            f"{what} is malformed. Write postgresql://user:password@host:port/database, "
            "and percent-encode any of @ / ? % in the password."
        )
    try:
        timeout_from_conninfo(settings)
    except psycopg.ProgrammingError as error:
        raise ImproperlyConfigured(f"{what} has a {error}. Give a number of seconds.") from None
    defaults = {"application_name": "chervil"}
    # libpq would settle for a standby that is listed first, as the old primary is after a failover.
    has_several_hosts = "," in f"{settings.get('host')}{settings.get('hostaddr')}"
    if has_several_hosts and "PGTARGETSESSIONATTRS" not in os.environ:
        defaults["target_session_attrs"] = "read-write"
    return {**defaults, **settings, "client_encoding": "UTF8"}, prefix


_LOOK = f"""{_INPUT} SELECT CAST(json_build_array(
    (SELECT json_object_agg(id, json_build_array(state, line, keep > 0 OR workflow IS NOT NULL, queue))
        FROM {{jobs}} WHERE id AMONG {_listed("ids")}),
    (SELECT json_object_agg(id, holder) FROM {{holds}}
        WHERE id AMONG {_listed("keys")} AND (visit_at IS NULL OR visit_at > :now))) AS text)"""


class Identity(Struct):
    database: str  # the cluster's id and the database's name
    schema: str  # the caller's search path may differ from ours


def identify(session: PostgresSession) -> Identity:
    return Identity(*session.read(_LOCATION)[0])


class _Stored(Struct, array_like=True):
    state: int
    line: str | None
    is_kept: bool
    queue: str


_decode_look = json.Decoder(tuple[dict[str, _Stored] | None, dict[str, str] | None]).decode
_decode_added = json.Decoder(tuple[set[str], str, list[int]]).decode
_links_of = attrgetter("links")
_rewritten = lru_cache(maxsize=64)(rewrite)


def _is_short_and_due(job: NewJob) -> bool:
    return len(job.payload) <= MAX_KEPT_PAYLOAD and not (job.delay or job.eta)


def _exclusive_key(job: NewJob) -> str | None:
    """The job's unique key, if a holder simply turns the job away."""
    unique = job.links and job.links.unique
    if unique and inserts.turns_away(unique):
        return lock_id(job, Relations(), unique.key)
    return None


def _screen(jobs: Sequence[NewJob], stored: dict[str, _Stored], holders: dict[str, str]) -> dict[int, str]:
    """The jobs whose id or unique key is known to be taken, by position."""
    refused: dict[int, str] = {}
    for position, job in enumerate(jobs):
        for edge in job.links.parents if job.links else ():
            parent = stored.get(edge.parent)
            inserts.check_parent(
                parent.is_kept if parent and parent.state != GONE else None, edge.parent, job.id
            )
        old, key = stored.get(job.id), _exclusive_key(job)
        if old and not (job.rerun and COMPLETED <= old.state < GONE and old.line is None):
            refused[position] = TakenId.by(old.queue, job.id)
        elif key in holders:
            refused[position] = holders[key]
        else:
            is_kept = bool(job.keep or (job.links and job.links.workflow))
            stored[job.id] = _Stored(BLOCKED, STAGED, is_kept, job.queue)
            if key is not None:
                holders[key] = job.id
    return refused


def _row(job: NewJob, stamp: int, replaces: bool) -> dict[str, object]:
    relations = inserts.relations_of(job)
    row = dict(zip(fastpath.NEW, fastpath.new_rows([job])[0], strict=True))
    if replaces:
        # Removing the ended job here would lock its row, so this one waits under another id.
        relations.replaces, row["id"] = job.id, f"{job.id}~{stamp:x}"
    row.update(
        payload=job.payload.hex(), options=job.options.hex(), ties=encode(relations).hex(), stamp=stamp
    )
    return row | {"workflow": job.links and job.links.workflow}


def _for_psycopg(sql: str) -> str:
    return sql.replace("%", "%%").replace(":document", "%s")


def converse(dialogue: Callable[[object], Dialogue], connection: Any, location: str) -> dict[int, str]:
    alchemy = sqlalchemy_connection(connection, "postgresql", location)
    if alchemy is None and not isinstance(connection, psycopg.Connection):
        raise unfit(connection, location, _ACCEPTED)
    steps = dialogue(connection if alchemy is None else alchemy.connection.driver_connection)

    def ask(sql: str, document: str) -> Any:
        if alchemy is not None:
            from sqlalchemy import text

            return alchemy.scalar(text(sql), {"document": document})
        with psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
            return cursor.execute(_for_psycopg(sql).encode(), [document]).fetchall()[0][0]

    try:
        step = next(steps)
        while True:
            step = steps.send(ask(*step))
    except StopIteration as end:
        return dict(end.value)


async def converse_async(steps: Dialogue, connection: Any) -> dict[int, str]:
    async def ask(sql: str, document: str) -> Any:
        if not isinstance(connection, psycopg.AsyncConnection):
            return await connection.fetchval(sql.replace(":document", "$1"), document)
        async with psycopg.AsyncCursor(connection, row_factory=tuple_row) as cursor:
            await cursor.execute(_for_psycopg(sql).encode(), [document])
            return (await cursor.fetchall())[0][0]

    try:
        step = next(steps)
        while True:
            step = steps.send(await ask(*step))
    except StopIteration as end:
        return dict(end.value)
