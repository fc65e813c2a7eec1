"""The general path's unit of work: it loads rows in bulk, and writes back in bulk what has changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from chervil.store.records import MAX_BATCH_JOBS, MAX_KEPT_PAYLOAD, STATES, Entry, NewJob
from chervil.store.sql.caches import Cache, Writes
from chervil.store.sql.places import Places
from chervil.store.sql.schema import (
    COMPLETED,
    GONE,
    INSERT_LOGS,
    JOB_COLUMNS,
    JOB_FIELDS,
    LIMITS,
    NO_RELATIONS,
    PUT_ENTRIES,
    WAITING,
    Job,
    Limit,
    Line,
    Relations,
    UniqueLock,
    Workflow,
    decode_relations,
    encode,
    group_id,
    lock_id,
    queue_id,
    task_id,
)
from chervil.store.sql.session import Bulk, Row, Session

QUEUE_LOG_LENGTH = 10_000

_ENDS = """
    SELECT logs.value, (SELECT number FROM {logs} WHERE log = logs.value ORDER BY number DESC LIMIT 1)
    FROM EACH(:logs) AS logs"""
_LOCK_LIMITS = "SELECT id FROM {limits} WHERE id AMONG :ids ORDER BY id FOR UPDATE"
_TRIM = "DELETE FROM {logs} WHERE log = :log AND number <= :oldest"

_STILL_READ = f"""
    SELECT lists.value FROM EACH(:lists) AS lists WHERE EXISTS (
        SELECT 1 FROM {{entries}} AS reader CROSS JOIN {{jobs}} AS job
        WHERE reader.space = lists.value AND job.id = reader.key AND job.state < {COMPLETED})"""

_CHANGING = JOB_FIELDS[: JOB_FIELDS.index("keep")]
_changing = attrgetter(*_CHANGING[1:])
_FIXED = ("keep", "keep_dead", "stamp", "created_at", "workflow", "options", "payload")
_INSERT_JOBS = Bulk("insert", "jobs", (*_CHANGING, *_FIXED))
_UPDATE_JOBS = Bulk("update", "jobs", (*_CHANGING, "result"), key=("id",), optional=("result",))
_DELETE_JOBS = Bulk("delete", "jobs", ("id",), key=("id",))
_LOAD_JOBS = f"SELECT {JOB_COLUMNS} FROM {{jobs}} AS job WHERE id AMONG :ids ORDER BY id FOR UPDATE"
_LOAD_DEPENDANTS = _LOAD_JOBS.replace(
    ":ids", "[SELECT child FROM {edges} WHERE parent AMONG :parents LIMIT :count]"
)
# A child that ends early drops its edges without locking their parents.
_EDGES = "SELECT parent, child, needs FROM {edges} WHERE parent AMONG :parents LIMIT :count FOR UPDATE"
_SET = {
    column: Bulk("update", "jobs", ("id", column), key=("id",))
    for column in ("payload", "options", "result", "meta", "watched", "created_at")
}


class Logs:
    def __init__(self, session: Session, limits: Cache[Limit]) -> None:
        self._session, self._limits = session, limits
        self.entered: list[tuple[str, int, str]] = []  # a queue, a state, and the job that entered it
        self._of_jobs: defaultdict[str, list[Row]] = defaultdict(list)
        self._of_queues: defaultdict[str, list[Entry]] = defaultdict(list)
        self._dropped: list[str] = []

    def add(self, job: Job, kind: str, data: bytes, attempt: int, at: float) -> None:
        job.relations.logged += 1
        self._of_jobs[job.id].append((f"job:{job.id}", job.relations.logged, at, attempt, kind, job.id, data))

    def add_event(self, queue: str, entry: Entry) -> None:
        if self._has_events(queue):
            self._of_queues[queue].append(entry)

    def drop(self, job: Job) -> None:
        self._of_jobs.pop(job.id, None)
        self._dropped.append(f"job:{job.id}")

    def save(self) -> list[str]:
        """Returns the queues whose logs have grown."""
        queues = {queue for queue, _, _ in self.entered}
        self._limits.wanted.update(map(queue_id, queues))
        if any(map(self._has_events, queues)):
            for queue, state, job_id in self.entered:
                self.add_event(queue, Entry(STATES[state].value, job_id=job_id))
        if self._dropped:
            self._session.write("DELETE FROM {logs} WHERE log AMONG :logs", logs=self._dropped)
        self._session.write_many(INSERT_LOGS, [row for rows in self._of_jobs.values() for row in rows])
        if self._of_queues:
            self._save_events()
        return list(self._of_queues)

    def _has_events(self, queue: str) -> bool:
        limit = self._limits.get(queue_id(queue))
        return limit is not None and limit.events

    def _save_events(self) -> None:
        session, rows, logs = self._session, [], list(map(queue_id, self._of_queues))
        if session.is_shared:  # a queue's limits stand in for its log, which has no row to lock
            session.wait_for_locks(in_order=True)
            session.write(_LOCK_LIMITS, ids=logs)
        ends: dict[str, int | None] = dict(session.read(_ENDS, logs=logs))
        for queue, entries in self._of_queues.items():
            log = queue_id(queue)
            last = ends[log] or 0
            rows += [
                (log, number, session.now, entry.attempt, entry.kind, entry.job_id, entry.data)
                for number, entry in enumerate(entries, last + 1)
            ]
            session.write(_TRIM, log=log, oldest=last + len(entries) - QUEUE_LOG_LENGTH)
        session.write_many(INSERT_LOGS, rows)


class Readers:
    """The jobs that may still read a job or a workflow (the `kind`), and so put off its expiry.

    They are listed in the shared map. A reader stays on its list: expiry checks whether it has ended.
    """

    def __init__(self, session: Session, kind: str) -> None:
        self._session, self._prefix = session, f"readers of {kind}:"
        self._added: defaultdict[str, set[str]] = defaultdict(set)
        self._dropped: list[str] = []

    def add(self, read_id: str, reader: Job) -> None:
        self._added[read_id].add(reader.id)

    def drop(self, read_id: str) -> None:
        self._added.pop(read_id, None)
        self._dropped.append(self._prefix + read_id)

    def still_read(self, ids: Iterable[str]) -> set[str]:
        lists = [self._prefix + read_id for read_id in ids]
        rows = self._session.read(_STILL_READ, lists=lists) if lists else []
        return {name.removeprefix(self._prefix) for (name,) in rows}

    def save(self) -> None:
        if self._dropped:
            self._session.write("DELETE FROM {entries} WHERE space AMONG :lists", lists=self._dropped)
            self._dropped = []
        if self._added:
            rows = [(self._prefix + key, each, 0, b"") for key, ids in self._added.items() for each in ids]
            self._session.write_many(PUT_ENTRIES, rows)
            self._added.clear()


class UnitOfWork:
    """Call `save` before a query that must see the changes so far, and `close` at the end."""

    def __init__(self, session: Session, ids: Iterable[str] = (), are_ending: bool = False) -> None:
        """Loads `ids` first, so that on a server they share a trip with the lock and the clock.

        If they `are_ending`, their edges and dependants come in that trip too.
        """
        self.session = session
        self.jobs: dict[str, Job | None] = {}
        self.changed: dict[str, Job] = {}
        self._caches: list[Cache[Any]] = []
        # Rows are locked in this order. Limits need no lock: a call that changes them runs alone.
        self.lines = Cache(session, Line, self._caches, locks=session.is_shared)
        self.unique_locks = Cache(session, UniqueLock, self._caches, locks=session.is_shared)
        self.workflows = Cache(session, Workflow, self._caches, locks=session.is_shared)
        self.limits = Cache(session, Limit, self._caches, f"{LIMITS} WHERE id AMONG :ids")
        self.usages: dict[str, Any] = {}  # of named limits, which `named_limits` reads and writes
        self.usages_to_review: set[str] = set()
        self.places = Places(session, self._caches)
        self.logs = Logs(session, self.limits)
        self.edges = Writes("edges", ("parent", "child", "needs"), ("parent", "child"))
        self.job_readers, self.workflow_readers = Readers(session, "job"), Readers(session, "workflow")
        self.firing: dict[str, Job] = {}  # ended, with edges yet to fire
        self.edge_budget = MAX_BATCH_JOBS
        self.lines_to_check: set[str] = set()  # lines that may have room, or be empty
        self.woken: set[str] = set()  # queues that may have more to claim
        self.has_notices = False
        self.tags = Writes("tags", ("tag", "id"), ("tag", "id"))
        self._payloads = Writes("payloads", ("id", "payload"), ("id",))
        self._new: dict[str, Row] = {}
        self._deleted: list[Row] = []
        self._columns: defaultdict[str, dict[str, object]] = defaultdict(dict)
        self._announced: set[str] = set()
        self._edges_ahead: list[Row] | None = None
        if are_ending and session.is_shared:
            self._load_with_dependants(list(ids))
        self.load(ids)
        self.now = session.now

    def _load_with_dependants(self, ids: list[str]) -> None:
        params = {"ids": ids, "parents": ids, "count": self.edge_budget + 1}
        reads = [(sql, params) for sql in (_LOAD_JOBS, _LOAD_DEPENDANTS, _EDGES)]
        jobs, dependants, edges = self.session.read_all(reads)
        self.adopt(jobs + dependants)
        self._edges_ahead = edges if len(edges) <= self.edge_budget else None

    def edges_to_fire(self) -> list[Row]:
        """The edges of the jobs in `firing`, locked. At most one more than the budget is read."""
        ahead, self._edges_ahead = self._edges_ahead, None
        if ahead is not None:
            return [edge for edge in ahead if edge[0] in self.firing]
        self.edges.save(self.session)
        return self.session.read(_EDGES, parents=list(self.firing), count=self.edge_budget + 1)

    def load(self, ids: Iterable[str]) -> None:
        """Puts these jobs in `jobs`, locked; None stands for one that is not stored."""
        if missing := [job_id for job_id in ids if job_id not in self.jobs]:
            rows = self.session.read(_LOAD_JOBS, ids=missing)
            self.adopt(rows)
            for job_id in missing:
                self.jobs.setdefault(job_id, None)

    def find(self, job_id: str) -> Job | None:
        """The job, unless it has been removed."""
        if job_id not in self.jobs:
            self.load([job_id])
        job = self.jobs[job_id]
        return None if job is None or job.state == GONE else job

    def adopt(self, rows: Iterable[Row]) -> list[Job]:
        """The jobs for rows of `JOB_COLUMNS`. One that is already held keeps its changes."""
        jobs = []
        for row in rows:
            job = self.jobs.get(row[1])
            if job is None:
                job = self.jobs[row[1]] = Job(*row)
                job.relations = Relations() if row[0] is None else decode_relations(row[0])
                if job.state == WAITING:
                    job.place = job.at
                self.expect(job, job.relations)
            jobs.append(job)
        self.limits.wanted.update(map(queue_id, {job.queue for job in jobs}))
        return jobs

    def expect(self, job: Job | NewJob, relations: Relations) -> None:
        """Notes the rows that moving this job may need, so that they are loaded together."""
        if relations.in_task:
            self.lines.wanted.add(task_id(job.name))
        if (links := relations.links) is None:
            return
        if links.group_key is not None or links.workflow is not None or isinstance(job, NewJob):
            self.places.expect_queue(job)  # it, or a job that it holds up, is likely to be made ready
        if links.group_key is not None:
            line = group_id(job.queue, links.group_key)
            if not relations.in_group:
                self.places.expect_line(line)
            self.lines.wanted.add(line)
            self.limits.wanted.update((line, group_id(job.queue, None)))
        if links.unique is not None:
            self.unique_locks.wanted.add(lock_id(job, relations, links.unique.key))
        if links.workflow is not None:
            self.workflows.wanted.add(links.workflow)

    def insert(self, job: Job, payload: bytes | None, options: bytes, created_at: float) -> None:
        self.jobs[job.id] = self.changed[job.id] = job
        links = job.links
        fixed = (job.keep, job.keep_dead, job.stamp, created_at, links.workflow, options)
        self._new[job.id] = (*fixed, None if payload is None else self._place_payload(job, payload))
        for tag in links.tags:
            self.tags.put[tag, job.id] = (tag, job.id)

    def delete(self, job: Job) -> None:
        self.jobs[job.id] = None
        self.changed.pop(job.id, None)
        for values in self._columns.values():
            values.pop(job.id, None)
        if self._new.pop(job.id, None) is None:
            self._deleted.append((job.id,))

    def drop_contents(self, job: Job) -> None:
        """Drops what other tables hold for a job."""
        self.drop_long_payload(job)
        for tag in job.links.tags:
            self.tags.drop(tag, job.id)
        if job.relations.has_readers:
            self.job_readers.drop(job.id)
        if job.relations.logged:
            self.logs.drop(job)

    def drop_long_payload(self, job: Job) -> None:
        if job.size > MAX_KEPT_PAYLOAD:
            self._payloads.drop(job.id)

    def set_payload(self, job: Job, payload: bytes) -> None:
        self.drop_long_payload(job)
        self.set_column(job, "payload", self._place_payload(job, payload))

    def _place_payload(self, job: Job, payload: bytes) -> bytes | None:
        """What the job's own row holds. A long payload lives apart, where no move rewrites it."""
        job.size = len(payload)
        if job.size <= MAX_KEPT_PAYLOAD:
            return payload
        self._payloads.put[job.id,] = (job.id, payload)
        return None

    def set_column(self, job: Job, column: str, value: bytes | float | None) -> None:
        self.changed[job.id] = job
        self._columns[column][job.id] = value

    def watch(self, job: Job) -> None:
        job.watched = self._columns["watched"][job.id] = True

    def enter(self, job: Job, state: int, at: float, rank: int = 0) -> None:
        if state != job.state:
            self.logs.entered.append((job.queue, state, job.id))
        job.state, job.rank, job.at = state, rank, at
        self.changed[job.id] = job

    def log(self, job: Job, kind: str, data: bytes, attempt: int, at: float | None = None) -> None:
        self.logs.add(job, kind, data, attempt, at or self.now)
        self.changed[job.id] = job
        self.announce(job)

    def announce(self, job: Job) -> None:
        if job.watched:
            self._announced.add(job.id)

    def save(self) -> None:
        session = self.session
        if self._deleted:
            session.write_many(_DELETE_JOBS, self._deleted)
            self._deleted = []
        if self.changed:
            self._save_jobs()
        for column, values in self._columns.items():
            session.write_many(_SET[column], list(values.items()))
        self._columns.clear()
        for writes in (self.edges, self.tags, self._payloads):
            writes.save(session)
        self.job_readers.save()

    def _save_jobs(self) -> None:
        inserts, updates = [], []
        for job in self.changed.values():
            relations = None if job.relations == NO_RELATIONS else encode(job.relations)
            if fixed := self._new.get(job.id):
                inserts.append((relations, *_changing(job), *fixed))
            else:
                updates.append((relations, *_changing(job), job.result))
                job.result = None
        self.changed, self._new = {}, {}
        self.session.write_many(_INSERT_JOBS, inserts)
        self.session.write_many(_UPDATE_JOBS, updates)

    def close(self) -> None:
        logged_queues = self.logs.save()
        self.save()
        for rows in self._caches:
            rows.save()
        self.workflow_readers.save()
        self.session.announce("work", self.woken, (), self.has_notices)
        self.session.announce("jobs", logged_queues, self._announced, False)
