"""Holds an import in a temporary database, so that any size can be checked whole and put in order."""

from __future__ import annotations

import hashlib
import sqlite3
from collections.abc import Iterator

import msgspec

from chervil.operations.archive import EntryLine, JobLine, LimitsLine, refusal
from chervil.store.protocol import Store
from chervil.store.records import ENDED, MAX_BATCH_JOBS, JobRecord, State

_SCHEMA = """
    CREATE TABLE jobs (id TEXT PRIMARY KEY, line INTEGER, turn INTEGER, place REAL, unmet INTEGER, data BLOB);
    CREATE TABLE edges (parent TEXT, child TEXT, PRIMARY KEY (parent, child)) WITHOUT ROWID;
    CREATE INDEX edges_by_child ON edges (child);
    CREATE TABLE settings (is_limits INTEGER, data BLOB);
"""
# Jobs are restored in these turns, which gives each its old place in its queue and its group.
_ENDED, _ACTIVE, _IN_TASK_LINE, _WAITING, _LET_OUT, _IN_GROUP_LINE, _DELAYED, _PENDING = range(8)

_encode = msgspec.msgpack.Encoder().encode
_decode_job = msgspec.msgpack.Decoder(JobLine).decode
_decode_setting = msgspec.msgpack.Decoder(LimitsLine | EntryLine).decode


class Spool:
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
        """A job that changed during its export is there twice, and the later line stands."""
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
        """A job whose live parent was left out would run too soon."""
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
