"""The tables, their rows as Python holds them, and how a store is set up or brought up to date.

One index orders all jobs by (queue, state, rank, at). What those two mean depends on the state:

    state     rank                               at
    waiting   minus its priority                 its place in the queue
    delayed   0                                  when it is due
    blocked   0                                  its place in `line`, if it is in one
    active    0                                  when its lease ends
    ended     1 if something else keeps it, or 0 when it expires
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import ClassVar

from msgspec import Struct, msgpack

from chervil.exceptions import StoreError
from chervil.store.protocol import Risk, StoreMissing
from chervil.store.records import MAX_BATCH_JOBS, NO_LINKS, Links, NewJob, Scope, burst_of, uses_in
from chervil.store.sql.session import Bulk, Session

# GONE is a removed job whose edges have not all fired. Nothing shows it, but its id stays taken.
WAITING, DELAYED, BLOCKED, ACTIVE, COMPLETED, FAILED, CANCELLED, GONE = range(8)

# How an ending looks to dependants. AVERTED means cancelled because an awaited failure never came.
SUCCEEDED, UNSUCCESSFUL, AVERTED = range(3)

# Where a job stands with one of its lines. Before it joins, and after it leaves, it is OUTSIDE.
# Once out, it is LET_OUT while the line waits to hear of its claim, and otherwise PASSED.
OUTSIDE, IN_LINE, LET_OUT, PASSED = range(4)

# The store's own lines: of ended jobs with edges left to fire, and of jobs from callers' transactions.
FIRING = "firing"
STAGED = "staged"
STAGED_ENTRIES = "staged entries"  # of rows that are no jobs: each is an `Append` from such a transaction
ANY_STAGED = f"EXISTS (SELECT 1 FROM {{jobs}} WHERE line IN ('{STAGED}', '{STAGED_ENTRIES}'))"
encode = msgpack.Encoder().encode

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

INSERT_LOGS = Bulk("insert", "logs", ("log", "number", "at", "attempt", "kind", "job_id", "data"))
PUT_ENTRIES = Bulk("upsert", "entries", ("space", "key", "stamp", "value"), ("space", "key"))  # no expiry


class Relations(Struct, array_like=True, gc=False):
    """A job's links and rarer state, in one column. A job with none has NULL, and takes the fast path."""

    links: Links | None = None
    pending: int = 0
    has_dependants: bool = False
    in_group: int = OUTSIDE
    in_task: int = OUTSIDE
    ending: int | None = None  # kept while it has dependants, or if AVERTED
    notice: int = 0
    cancel_result: bytes | None = None  # what it ends with, if it comes back with a notice
    logged: int = 0
    report_stamp: int = 0  # of the latest call that logged, so that its resend logs nothing
    key_name: str | None = None  # the name under which it holds its unique key, if it has changed since
    follows: str | None = None  # the holder of its unique key that it waits for
    replaces: str | None = None  # while staged under another id, its own
    # These three last until the job is first ready.
    delay: float = 0.0
    eta: float | None = None
    lifo: bool = False
    has_readers: bool = False  # see `unit_of_work.Readers`
    lapse: tuple[float, float] | None = None  # the end of a lease that had run out, and when a tick spared it
    stopped_by: str | None = None  # the job whose outcome stops this one, or its dependants
    signals: int = 0
    last_signal: int = 0  # the number of its log entry
    passed_on: int = 0  # the latest `Append.number`

    @property
    def awaits(self) -> tuple[str, ...]:
        """Of a delayed job. It is kept in `cancel_result`, since 0.1.0 drops the fields that it lacks."""
        return tuple(msgpack.decode(self.cancel_result)) if self.cancel_result else ()

    @awaits.setter
    def awaits(self, kinds: tuple[str, ...] | None) -> None:
        self.cancel_result = encode(kinds) if kinds else None

    @property
    def concerns_lines(self) -> bool:
        """Whether a line or a named limit must hear of the job's claim."""
        if self.links and self.links.tags and uses_in(self.links.tags):
            return True
        return self.in_group == LET_OUT or self.in_task != OUTSIDE


NO_RELATIONS = Relations()
decode_relations = msgpack.Decoder(Relations).decode


def has_only_a_log(blob: str) -> str:
    """SQL for whether `ties` says nothing but what a report or a retry has logged.

    It compares the bytes on either side of those two numbers. `blob` formats hex as the dialect's literal.
    """
    before, _, after = encode(Relations(logged=1, report_stamp=2)).partition(b"\x01\x02")
    return f"""substr(ties, 1, {len(before)}) = {blob.format(before.hex())}
        AND substr(ties, length(ties) - {len(after) - 1}) = {blob.format(after.hex())}"""


class Job(Struct, gc=False, eq=False):
    """A job without its bulky columns. `result` is only ever written."""

    relations: Relations
    id: str
    queue: str
    name: str
    state: int
    rank: int
    at: float
    priority: int
    size: int
    place: float | None = None  # in its queue; None sends it to the back
    retries: int = 0
    losses: int = 0
    ended_at: float | None = None
    started_at: float | None = None
    token: int | None = None
    line: str | None = None
    cause: str | None = None
    keep: float = 0.0
    keep_dead: float = 0.0
    stamp: int = 0
    seq: int = 0
    watched: bool = True
    result: bytes | None = None

    @property
    def links(self) -> Links:
        return self.relations.links or NO_LINKS

    @property
    def attempt(self) -> int:
        """The number of its current or next run, from 1."""
        return self.retries + self.losses + 1

    @property
    def ending(self) -> int:
        if self.relations.ending is not None:
            return self.relations.ending
        return SUCCEEDED if self.state == COMPLETED else UNSUCCESSFUL


JOB_FIELDS = ("ties", *Job.__struct_fields__[1:-1])  # the column `ties` holds the relations
JOB_COLUMNS = ", ".join(f"job.{column}" for column in JOB_FIELDS)


class Keyed(Struct, gc=False):
    table: ClassVar[str]
    id: str


class Line(Keyed):
    """A group's or a task's line. A queue with a rate has one too, for `paid_until` alone."""

    table = "lines"
    blocked: int = 0
    let_out: int = 0
    unclaimed: int = 0  # of those let out
    paid_until: float = 0.0  # when the rate has caught up with the starts so far
    visit_at: float | None = None


class UniqueLock(Keyed):
    """A unique key, held until `visit_at` at the latest."""

    table = "holds"
    holder: str = ""
    visit_at: float | None = None


class Workflow(Keyed):
    table = "workflows"
    members: int = 0
    live: int = 0
    dead: int = 0
    keep: float = 0.0
    keep_dead: float = 0.0
    ended_at: float = 0.0
    visit_at: float | None = None


class Limit(Keyed):
    table = "limits"
    concurrency: int | None = None
    rate: float | None = None
    paused: bool = False
    events: bool = False
    burst: int | None = None
    is_quota: bool = False

    @property
    def capacity(self) -> float:
        """What the rate allows at once, or with no rate the concurrency."""
        return burst_of(self.rate, self.burst) if self.rate else self.concurrency or 0


# Format 1 has no column for a burst. It is the `concurrency` of a second row, whose id is the first's after
# BURST, and it counts while both have the same rate. That row's `paused` is `is_quota`. A burst's debt is
# likewise kept in a line of its own, where a 0.1.0 worker cannot forgive it.
BURST = "burst:"
LIMITS = f"""
    SELECT id, concurrency, rate, paused, events,
        (SELECT concurrency FROM {{limits}} WHERE id = '{BURST}' || own.id AND rate = own.rate),
        (SELECT paused FROM {{limits}} WHERE id = '{BURST}' || own.id)
    FROM {{limits}} AS own"""


def queue_id(queue: str) -> str:
    return f"queue:{queue}"


def task_id(name: str) -> str:
    return f"task:{name}"


@lru_cache(maxsize=4096)  # a move asks for it several times
def group_id(queue: str, key: str | None) -> str:
    """A group's id starts with that of its queue's default, which the length keeps unambiguous."""
    return f"group:{len(queue)}:{queue}" if key is None else f"group:{len(queue)}:{queue}:{key}"


def lock_id(job: Job | NewJob, relations: Relations, key: str) -> str:
    name = relations.key_name or job.name
    return f"{len(job.queue)}:{job.queue}:{len(name)}:{name}:{key}"


def id_of(scope: Scope) -> str:
    return group_id(scope.name, scope.key) if scope.kind == "group" else f"{scope.kind}:{scope.name}"


def scope_of(scope_id: str) -> Scope:
    kind, _, rest = scope_id.partition(":")
    if kind != "group":
        return Scope(kind, rest)
    digits, _, rest = rest.partition(":")
    length = int(digits)
    return Scope(kind, rest[:length], rest[length + 1 :] if len(rest) > length else None)


def any_limits_of(kind: str) -> str:
    """SQL for whether any scope of this kind has limits."""
    return f"EXISTS (SELECT 1 FROM {{limits}} WHERE id >= '{kind}:' AND id < '{kind};')"


def anyone_in(line: str) -> str:
    """SQL for whether any job waits in one of the store's own lines."""
    return f"EXISTS (SELECT 1 FROM {{jobs}} WHERE line = '{line}')"


def first_in(line: str) -> str:
    """SQL for a batch of the jobs in one of the store's own lines, locked."""
    return f"""
        SELECT {JOB_COLUMNS} FROM {{jobs}} AS job WHERE line = '{line}'
        ORDER BY at, seq LIMIT {MAX_BATCH_JOBS} FOR UPDATE"""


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


def not_set_up(location: str, obstacle: str | None, risks: Sequence[Risk] = ()) -> StoreError:
    """`obstacle` says why the store could not be created there."""
    if obstacle:
        return StoreError(f"There is no Chervil store at {location}, and none can be created: {obstacle}.")
    missing = StoreMissing(
        f"There is no Chervil store at {location}, or it needs an upgrade. Check the URL and its prefix; "
        "a worker or an enqueue sets the store up."
    )
    missing.risks = risks
    return missing
