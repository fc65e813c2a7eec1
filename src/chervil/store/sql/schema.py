"""The tables, and how a store is set up or brought up to date.

One index orders all jobs by (queue, state, rank, at). What those two mean depends on the state:

    state     rank                               at
    waiting   minus its priority                 its place in the queue
    delayed   0                                  when it is due
    blocked   0                                  its place in `line`, if it is in one
    active    0                                  when its lease ends
    ended     1 if something else keeps it, or 0 when it expires
"""

from __future__ import annotations

from collections.abc import Mapping

from chervil.exceptions import StoreError
from chervil.store.sql.session import Session

# Capitals in angle brackets are the dialect's to fill in.
_FIRST = (
    """CREATE TABLE {status} (
        format bigint PRIMARY KEY, ticked_at float8 NOT NULL, reap_from float8 NOT NULL)""",
    "INSERT INTO {status} VALUES (0, 0, 0)",
    """CREATE TABLE {jobs} (
        seq <SERIAL>,
        rank bigint NOT NULL,
        at float8 NOT NULL,
        state bigint NOT NULL,
        priority bigint NOT NULL,
        keep float8 NOT NULL,
        keep_dead float8 NOT NULL,
        created_at float8 NOT NULL,
        stamp bigint NOT NULL,
        size bigint NOT NULL,
        retries bigint NOT NULL DEFAULT 0,
        losses bigint NOT NULL DEFAULT 0,
        place float8,
        started_at float8,
        ended_at float8,
        token bigint,
        watched boolean NOT NULL DEFAULT <WATCHED>,
        id <TEXT> NOT NULL <KEY>,
        queue <TEXT> NOT NULL,
        name <TEXT> NOT NULL,
        line <TEXT>,
        workflow <TEXT>,
        cause <TEXT>,
        ties <BYTES>,
        options <BYTES> NOT NULL,
        payload <BYTES>,
        meta <BYTES>,
        result <BYTES>) <BUSY>""",
    "CREATE INDEX {jobs_in_order} ON {jobs} (queue, state, rank, at<THEN_SEQ>)",
    "CREATE INDEX {jobs_in_line} ON {jobs} (line, at<THEN_SEQ>) WHERE line IS NOT NULL",
    "CREATE INDEX {jobs_by_workflow} ON {jobs} (workflow<THEN_SEQ>) WHERE workflow IS NOT NULL",
    "CREATE INDEX {jobs_by_cause} ON {jobs} (cause<THEN_SEQ>) WHERE cause IS NOT NULL",
    "CREATE TABLE {payloads} (id <TEXT> PRIMARY KEY, payload <BYTES> NOT NULL) <BUSY>",
    "CREATE TABLE {tags} (tag <TEXT>, id <TEXT>, PRIMARY KEY (tag, id)) <NARROW>",
    """CREATE TABLE {edges} (
        parent <TEXT>, child <TEXT>, needs bigint NOT NULL, PRIMARY KEY (parent, child)) <NARROW>""",
    "CREATE TABLE {holds} (id <TEXT> PRIMARY KEY, holder <TEXT> NOT NULL, visit_at float8) <NARROW>",
    "CREATE INDEX {holds_to_visit} ON {holds} (visit_at) WHERE visit_at IS NOT NULL",
    """CREATE TABLE {lines} (
        id <TEXT> PRIMARY KEY, blocked bigint NOT NULL, let_out bigint NOT NULL,
        unclaimed bigint NOT NULL, paid_until float8 NOT NULL, visit_at float8) <NARROW>""",
    "CREATE INDEX {lines_to_visit} ON {lines} (visit_at) WHERE visit_at IS NOT NULL",
    """CREATE TABLE {workflows} (
        id <TEXT> PRIMARY KEY, members bigint NOT NULL, live bigint NOT NULL, dead bigint NOT NULL,
        keep float8 NOT NULL, keep_dead float8 NOT NULL, ended_at float8 NOT NULL,
        visit_at float8) <NARROW>""",
    "CREATE INDEX {workflows_to_visit} ON {workflows} (visit_at) WHERE visit_at IS NOT NULL",
    """CREATE TABLE {limits} (
        id <TEXT> PRIMARY KEY, concurrency bigint, rate float8,
        paused boolean NOT NULL, events boolean NOT NULL) <NARROW>""",
    """CREATE TABLE {logs} (
        log <TEXT> NOT NULL, number bigint NOT NULL, at float8 NOT NULL, attempt bigint NOT NULL,
        kind <TEXT> NOT NULL, job_id <TEXT> NOT NULL, data <BYTES> NOT NULL,
        PRIMARY KEY (log, number)) <BUSY>""",
    """CREATE TABLE {entries} (
        space <TEXT> NOT NULL, key <TEXT> NOT NULL, stamp bigint NOT NULL, visit_at float8,
        value <BYTES> NOT NULL, PRIMARY KEY (space, key)) <BUSY>""",
    "CREATE INDEX {entries_to_visit} ON {entries} (visit_at) WHERE visit_at IS NOT NULL",
)

# The statements at index n take a store from format n to n + 1, so there are `FORMAT_VERSION` of them.
MIGRATIONS: list[tuple[str, ...]] = [_FIRST]


def stored_format(session: Session, exists: str, location: str) -> int:
    """The store's format, or 0 if the query `exists` finds no status table. A newer one is refused."""
    if not session.read(exists):
        return 0
    found: int = session.read("SELECT format FROM {status}")[0][0]
    if found > len(MIGRATIONS):
        raise StoreError(
            f"The store at {location} has format {found}, and this version of Chervil reads up to "
            f"{len(MIGRATIONS)}. Upgrade Chervil."
        )
    return found


def migrate(session: Session, found: int, words: Mapping[str, str]) -> None:
    """Takes the store from the format `found` to ours. The caller holds the app's lock."""
    for version, statements in enumerate(MIGRATIONS[found:], found + 1):
        for statement in statements:
            for word, meaning in words.items():
                statement = statement.replace(f"<{word}>", meaning)
            session.write(statement)
        session.write("UPDATE {status} SET format = :version", version=version)


def not_set_up(location: str) -> StoreError:
    return StoreError(
        f"There is no Chervil store at {location}, or it needs an upgrade. Check the URL and its prefix; "
        "a worker or an enqueue sets the store up."
    )
