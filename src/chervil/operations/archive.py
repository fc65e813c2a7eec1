"""The export format, and the buffer that orders an import.

An export is JSON Lines: a header, then limits, jobs and map entries, then an end. It is a stored format.
"""

from __future__ import annotations

import codecs
import hashlib
import sqlite3
from collections.abc import Iterator
from functools import partial
from typing import IO

import msgspec
from msgspec import Struct

from chervil.exceptions import ChervilError, DecodeError
from chervil.store.protocol import Store
from chervil.store.records import (
    ENDED,
    FOREVER,
    MAX_BATCH_JOBS,
    MAX_KEPT_PAYLOAD,
    MAX_PRIORITY,
    JobRecord,
    Limits,
    Links,
    SavedJob,
    Scope,
    State,
    UniqueMode,
)
from chervil.utils import units

VERSION = 1
MAX_LINE_BYTES = 512 * 2**20
# The parts of the shared map that are the user's, and not some process's passing state.
SPACES = ("schedule-entries", "schedules", "groups", "staged", "staging")
encode = msgspec.json.Encoder().encode
_WHOLE = "Export again or, if lines were taken out on purpose, pass --partial"
_LATEST = 253_402_300_800.0  # the end of the year 9999


_SCHEMA = """
    CREATE TABLE jobs (id TEXT PRIMARY KEY, line INTEGER, turn INTEGER, place REAL, unmet INTEGER, data BLOB);
    CREATE TABLE edges (parent TEXT, child TEXT, PRIMARY KEY (parent, child)) WITHOUT ROWID;
    CREATE INDEX edges_by_child ON edges (child);
    CREATE TABLE settings (is_limits INTEGER, data BLOB);
"""
# Jobs are restored in these turns, which gives each its old place in its queue and its group.
_ENDED, _ACTIVE, _IN_TASK_LINE, _WAITING, _LET_OUT, _IN_GROUP_LINE, _DELAYED, _PENDING = range(8)

_encode = msgspec.msgpack.Encoder().encode
# Of the parents that a job waits for, how many are not live jobs in the file.
_UNEXPLAINED = f"""
    SELECT line, unmet - (
        SELECT count(*) FROM edges CROSS JOIN jobs AS parents ON parents.id = parent
        WHERE child = job.id AND parents.turn <> {_ENDED})
    FROM jobs AS job WHERE id = ?"""
_COUNT_PENDING_PARENTS = f"""
    UPDATE jobs SET unmet = (
        SELECT count(*) FROM edges CROSS JOIN jobs AS parents ON parents.id = parent
        WHERE child = jobs.id AND parents.turn = {_PENDING})
    WHERE turn = {_PENDING}"""


class Header(Struct, tag="chervil-export"):
    version: int
    source: str = ""
    at: float = 0.0


class JobLine(SavedJob, tag="job", forbid_unknown_fields=True):
    pass


class LimitsLine(Struct, tag="limits", omit_defaults=True, forbid_unknown_fields=True):
    scope: Scope
    concurrency: int | None = None
    rate: float | None = None
    paused: bool = False

    @property
    def limits(self) -> Limits:
        return Limits(self.concurrency, self.rate, self.paused)


class EntryLine(Struct, tag="entry", forbid_unknown_fields=True):
    space: str
    key: str
    value: bytes


class End(Struct, tag="end"):
    jobs: int


Line = Header | JobLine | LimitsLine | EntryLine | End
_decode = msgspec.json.Decoder(Line).decode


def refusal(number: int, problem: object) -> DecodeError:
    return DecodeError(f"Line {number}: {str(problem).rstrip('.')}. Nothing was imported.")


def read(file: IO[bytes], is_partial: bool = False) -> Iterator[tuple[int, JobLine | LimitsLine | EntryLine]]:
    """Yields each checked line with its number. Unless `is_partial`, the export must be complete."""
    number, jobs, is_open, has_begun = 0, 0, False, False
    for number, text in enumerate(iter(partial(file.readline, MAX_LINE_BYTES), b""), 1):
        if not (text := text.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        line = _parse(number, text)
        if isinstance(line, Header):
            if is_open and not is_partial:
                raise refusal(number, f"another export begins before the first has ended. {_WHOLE}")
            jobs, is_open, has_begun = 0, True, True
        elif not is_open and not is_partial:
            raise refusal(
                number, f'this is outside an export, whose first line is "chervil-export". {_WHOLE}'
            )
        elif isinstance(line, End):
            if line.jobs != jobs and not is_partial:
                raise refusal(number, f"{line.jobs:,} jobs were exported, but {jobs:,} are here. {_WHOLE}")
            is_open = False
        else:
            jobs += isinstance(line, JobLine)
            yield number, line
    if not has_begun and not is_partial:
        raise refusal(1, "the file is empty. Export again")
    if is_open and not is_partial:
        raise refusal(number, f"the file stops before the export's end. {_WHOLE}")


def _parse(number: int, text: bytes) -> Line:
    try:
        line: Line = _decode(text)
        _check(line)
    except ChervilError as error:
        raise refusal(number, error) from error
    except msgspec.ValidationError as error:
        raise refusal(
            number, f"{error}. Each line must be one object, as `chervil export` writes it"
        ) from error
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise refusal(
            number, f"{error}. An export is UTF-8 text with one JSON object on each line"
        ) from error
    return line


def _check(line: Line) -> None:
    match line:
        case Header() if line.version != VERSION:
            raise DecodeError(f"this export has version {line.version}, not {VERSION}. Upgrade Chervil")
        case JobLine():
            _check_job(line)
        case LimitsLine(scope=scope):
            if scope.kind not in ("queue", "task", "group"):
                raise DecodeError(f"limits are of a queue, a task or a group, not {scope.kind!r:.80}")
            _check_names(name=scope.name, key=scope.key)
            if line.concurrency is not None:
                units.whole_number("concurrency", line.concurrency, 0)
            units.per_second("rate", line.rate)
        case EntryLine():
            if line.space not in SPACES:
                raise DecodeError(f"space is one of {', '.join(SPACES)}, not {line.space!r:.80}")
            _check_names(key=line.key)


def _check_job(job: JobLine) -> None:
    record, terms, links = job.record, job.terms, job.record.links or Links()
    unique = links.unique
    _check_names(id=record.id, queue=record.queue, name=record.name, cause=record.cause)
    _check_names(workflow=links.workflow, group_key=links.group_key, key_name=terms.key_name)
    for name in (*links.tags, *(edge.parent for edge in links.parents), *([unique.key] if unique else ())):
        units.name("A tag, parent or unique key", name)
    units.whole_number("priority", record.priority, -MAX_PRIORITY, MAX_PRIORITY)
    for field in ("retries", "losses", "pending"):
        units.whole_number(field, getattr(record, field), 0)
    for field in ("created_at", "due_at", "started_at", "ended_at"):
        _check_time(field, getattr(record, field), 1)
    for field in ("keep", "keep_dead", "delay", "eta", "key_until"):
        _check_time(field, getattr(terms, field), -FOREVER if field == "eta" else 0)
    for entry in job.log:
        units.name("A log entry's kind", entry.kind)
        units.whole_number("A log entry's attempt", entry.attempt, 0)
        _check_time("A log entry's time", entry.at, 1)
    parents = {edge.parent for edge in links.parents}
    is_completed = record.state is State.COMPLETED
    for is_wrong, problem in (
        ((record.state in ENDED) != (record.ended_at is not None), "ended_at does not fit its state"),
        ((record.state is State.DELAYED) != (record.due_at is not None), "due_at does not fit its state"),
        (record.payload is None and not is_completed, "it has no payload"),
        (
            is_completed and len(record.payload or b"") > MAX_KEPT_PAYLOAD,
            "success would have dropped its payload",
        ),
        (len(parents) < len(links.parents) or record.id in parents, "a parent is repeated, or is itself"),
        (unique and unique.mode is UniqueMode.THROTTLE and not unique.window, "its throttle has no window"),
    ):
        if is_wrong:
            raise DecodeError(f"job {record.id!r:.80} is {record.state}, but {problem}")


def _check_names(**names: str | None) -> None:
    for field, name in names.items():
        if name is not None:
            units.name(field, name)


def _check_time(field: str, seconds: float | None, least: float) -> None:
    if seconds is not None and not least <= seconds <= _LATEST:
        raise DecodeError(f"{field} takes seconds from {least:.0f} to {_LATEST:.0f}, not {seconds!r}")


_decode_job = msgspec.msgpack.Decoder(JobLine).decode
_decode_setting = msgspec.msgpack.Decoder(LimitsLine | EntryLine).decode


class ImportBuffer:
    """Holds an export in a temporary SQLite database, to check it whole and sort it before importing."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # on disk once it is large, and gone when closed
        self._db.executescript(_SCHEMA)
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def close(self) -> None:
        self._db.close()

    def put(self, number: int, line: JobLine | LimitsLine | EntryLine) -> None:
        """Adds a line. A job that changed during the export appears twice, and the later line wins."""
        self._hash.update(data := _encode(line))
        if not isinstance(line, JobLine):
            self._db.execute("INSERT INTO settings VALUES (?, ?)", (isinstance(line, LimitsLine), data))
            return
        record, turn = line.record, _turn(line)
        row = record.id, number, turn, line.terms.line_place or 0.0, record.pending, data
        self._db.execute("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?)", row)
        if turn == _PENDING and record.links:
            edges = [(edge.parent, record.id) for edge in record.links.parents]
            self._db.executemany("INSERT OR IGNORE INTO edges VALUES (?, ?)", edges)

    def check_parents(self, store: Store) -> None:
        """Refuses a job whose unfinished parent is missing, since that job would run too soon."""
        absent = self._db.execute("SELECT parent, child FROM edges WHERE parent NOT IN (SELECT id FROM jobs)")
        while edges := absent.fetchmany(MAX_BATCH_JOBS):
            for (parent, child), stored in zip(edges, store.terms([each for each, _ in edges]), strict=True):
                number, unexplained = self._db.execute(_UNEXPLAINED, (child,)).fetchone()
                if stored is None and unexplained > 0:
                    raise refusal(
                        number,
                        f"job {child!r:.80} waits for {parent!r:.80}, which is not in the file or store. "
                        "Export their queues together",
                    )

    def sort(self) -> None:
        """Gives each job that waits for parents a turn after all of theirs."""
        db = self._db
        db.execute(_COUNT_PENDING_PARENTS)
        db.execute("CREATE INDEX in_order ON jobs (turn, unmet, place, line)")
        turn = _PENDING + 1
        while db.execute(f"UPDATE jobs SET turn = ? WHERE turn = {_PENDING} AND unmet = 0", (turn,)).rowcount:
            freed = "SELECT child FROM jobs CROSS JOIN edges ON parent = id WHERE turn = ?"
            db.executemany(
                "UPDATE jobs SET unmet = unmet - 1 WHERE id = ?", db.execute(freed, (turn,)).fetchall()
            )
            turn += 1
        if stuck := db.execute(f"SELECT line, id FROM jobs WHERE turn = {_PENDING}").fetchone():
            raise refusal(stuck[0], f"job {stuck[1]!r:.80} depends on jobs that wait for each other")

    def count(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM jobs").fetchone()[0])

    def jobs(self, skip: int) -> Iterator[JobLine]:
        rows = self._db.execute(
            "SELECT data FROM jobs ORDER BY turn, unmet, place, line LIMIT -1 OFFSET ?", (skip,)
        )
        return (_decode_job(data) for (data,) in rows)

    def cancelling(self) -> list[JobRecord]:
        """The running jobs that had been asked to stop."""
        rows = self._db.execute(f"SELECT data FROM jobs WHERE turn = {_ACTIVE}")
        return [job.record for (data,) in rows if (job := _decode_job(data)).terms.is_cancelling]

    def settings(self, are_limits: bool) -> Iterator[LimitsLine | EntryLine]:
        rows = self._db.execute("SELECT data FROM settings WHERE is_limits = ? ORDER BY rowid", (are_limits,))
        return (_decode_setting(data) for (data,) in rows)


def _turn(job: JobLine) -> int:
    record, terms = job.record, job.terms
    match record.state:
        case state if state in ENDED:
            return _ENDED
        case State.ACTIVE:
            return _ACTIVE
        case State.WAITING:
            return _WAITING
        case State.DELAYED:
            return _LET_OUT if terms.is_let_out else _DELAYED
    return _PENDING if record.pending else _IN_TASK_LINE if terms.line_place is None else _IN_GROUP_LINE
