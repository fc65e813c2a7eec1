"""The `Store` protocol over a SQL database. `sqlite` and `postgres` each supply a `session.Database`.

Jobs with no relations take the fast path, which is a few set-based statements. What those decline goes to
the general path, which loads rows in bulk (`unit_of_work`), runs the `moves` on them as objects, and
writes them back in bulk.
"""

from __future__ import annotations

import math
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Generic, Literal, TypeVar

from chervil.exceptions import InvalidOption
from chervil.store.common import new_token
from chervil.store.protocol import Listener, Risk, Store, Topic
from chervil.store.records import (
    MAX_BATCH_JOBS,
    Append,
    Change,
    Claim,
    Entry,
    JobRecord,
    Limits,
    NewJob,
    Notice,
    Outcome,
    OutcomeKind,
    Page,
    Query,
    Report,
    SavedJob,
    Scope,
    Span,
    State,
    Swap,
    Terms,
    Unread,
)
from chervil.store.sql import actions, claims, groups, inserts, leases, maintenance, moves, reads
from chervil.store.sql.claims import GeneralClaim
from chervil.store.sql.schema import queue_id
from chervil.store.sql.session import Database, Declined, Mode, Result, Session, is_async, other_database
from chervil.store.sql.unit_of_work import UnitOfWork

Dialect = TypeVar("Dialect", bound=Database)

_SLOW_TRY_SECONDS = 1.0
_COMPLETE = OutcomeKind.COMPLETE  # an enum's members are slow to look up


def _only_completes(outcome: Outcome) -> bool:
    return outcome.kind == _COMPLETE and not outcome.stops


class SqlStore(Store, Generic[Dialect]):
    def __init__(self, database: Dialect) -> None:
        self._database = database
        # Tokens of recent claims whose jobs all have relations. Their settles skip the fast path, which
        # would only decline them. That makes a drain of keyed jobs on SQLite about 15% faster.
        self._general_tokens: deque[int] = deque(maxlen=16)
        self._group_tokens: deque[int] = deque(maxlen=16)  # of those, the ones with only group keys
        self._likely_weight = 0

    @property
    def location(self) -> str:
        return self._database.location

    def _begin(self, session: Session, ids: Iterable[str] = (), are_ending: bool = False) -> UnitOfWork:
        work = UnitOfWork(session, ids, are_ending)
        if session.has_staged:
            if session.is_shared:
                raise Declined  # they can touch any row
            inserts.admit_staged(work)
        return work

    def _apply(
        self, session: Session, move: Callable[[UnitOfWork], Result], ids: Iterable[str] = ()
    ) -> Result:
        work = self._begin(session, ids)
        result = move(work)
        moves.finish(work)
        return result

    def _general(
        self,
        move: Callable[[UnitOfWork], Result],
        ids: Sequence[str] = (),
        values: Iterable[bytes | None] = (),
        once: bool = False,
        is_shared: bool = False,
    ) -> Result:
        """Runs `move` on the general path, with `ids` loaded. See `Database.run_general` for the rest."""
        return self._database.run_general(
            lambda session: self._apply(session, move, ids), values, once, is_shared
        )

    def _read(self, read: Callable[[Session], Result]) -> Result:
        return self._database.run(Mode.READ, read)

    def add(
        self, jobs: Sequence[NewJob], swaps: Sequence[Swap] = (), connection: object = None
    ) -> dict[int, str] | None:
        if connection is not None:
            if is_async(connection):
                raise InvalidOption(
                    "connection= is asynchronous, so the enqueue must be awaited too: use aapply_async, "
                    "adelay_many or an async queue (on a store, add_within)."
                )
            return self._add_on(connection, jobs, swaps)
        if not swaps and (not jobs or self._database.add_fast(jobs)):
            return {}
        stamp, ids = new_token(), inserts.ids_around(jobs)
        values = (value for job in jobs for value in (job.payload, job.options))
        is_shared = not any(swap.checked for swap in swaps)
        return self._general(lambda work: inserts.add(work, jobs, swaps, stamp), ids, values, True, is_shared)

    async def add_within(self, jobs: Sequence[NewJob], connection: object) -> dict[int, str]:
        if not is_async(connection):
            raise InvalidOption(
                f"An awaited enqueue needs an asynchronous connection=, not a {type(connection).__name__}. "
                "Pass one from asyncpg, psycopg or SQLAlchemy, or use apply_async."
            )
        return await self._add_on_async(connection, jobs)

    async def _add_on_async(self, connection: Any, jobs: Sequence[NewJob]) -> dict[int, str]:
        if not hasattr(connection, "run_sync"):
            raise other_database(self.location)
        return dict(await connection.run_sync(self._add_on, jobs, ()))

    @abstractmethod
    def _add_on(
        self, connection: object, jobs: Sequence[NewJob], swaps: Sequence[Swap]
    ) -> dict[int, str] | None:
        """Adds within the transaction of a synchronous connection."""

    def begin_claim(
        self,
        queues: Sequence[str],
        limit: int,
        lease: float,
        free_slots: int | None = None,
        unbuffered: Collection[str] = (),
    ) -> Claim:
        request = self._request(queues, limit, lease, free_slots, unbuffered)
        return self._claimed(request, self._claim(request), limit)

    def _request(
        self,
        queues: Sequence[str],
        limit: int,
        lease: float,
        free_slots: int | None,
        unbuffered: Collection[str],
    ) -> claims.Request:
        wanted = min(limit, MAX_BATCH_JOBS)
        slots = wanted if free_slots is None else max(0, free_slots)
        return claims.Request(
            list(dict.fromkeys(queues)), wanted, lease, new_token(), slots, unbuffered, self._likely_weight
        )

    def _claimed(self, request: claims.Request, claim: Claim, limit: int) -> Claim:
        self._likely_weight = request.likely_weight
        if claim.jobs and all(job.links for job in claim.jobs):
            self._general_tokens.append(request.token)
            if all(groups.has_only_a_key(job.links) for job in claim.jobs):
                self._group_tokens.append(request.token)
        if claim.jobs and len(claim.jobs) == request.limit < limit:
            claim.retry_in = 0.0
        # Long payloads are read after the commit, so that no lock is held while they travel.
        if long := [job for job in claim.jobs if job.payload is None]:
            claim.unread = Unread(
                long, lambda: self._read(lambda each: claims.load_long_payloads(each, long))
            )
        return claim

    def _claim(self, request: claims.Request) -> Claim:
        return self._lease(request, self._read(lambda session: claims.survey(session, request.queues)))

    def _lease(self, request: claims.Request, found: claims.Survey) -> Claim:
        if request.limit <= 0 or not (found.ready or found.due or found.has_staged):
            return Claim([], found.next_due)
        tried, tried_at = Claim([]), math.inf

        def unless_made(
            session: Session, lease: Callable[[Session], Claim], turns: Sequence[str] = ()
        ) -> Claim:
            # If only the reply to the last try's commit was lost, its jobs are ours already.
            nonlocal tried, tried_at
            session.lock_queues(request.queues, turns)
            if not (tried.jobs and claims.is_leased(session, tried.jobs[0])):
                if time.monotonic() - tried_at > _SLOW_TRY_SECONDS:  # it may have been too much for the link
                    request.limit = max(1, request.limit // 4)
                tried_at = time.monotonic()
                tried = lease(session)
            return tried

        def fast_claim(session: Session) -> Claim:
            return claims.claim_fast(session, request, found)

        def general_claim(session: Session) -> Claim:
            return GeneralClaim(self._begin(session), request).run(found.due)

        if found.fits_fastpath:
            with suppress(Declined):
                return self._database.run(Mode.FAST, lambda session: unless_made(session, fast_claim))
        # A queue's budget and the order of its lines need one claim at a time.
        turns = list(map(queue_id, request.queues))
        return self._database.run_general(
            lambda session: unless_made(session, general_claim, turns), (), once=False, is_shared=True
        )

    def _for_fastpath(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        general = set(self._general_tokens.copy())
        return [each for each in outcomes if each.token not in general and _only_completes(each)]

    def settle(self, outcomes: Sequence[Outcome]) -> list[str]:
        fast, grouped = self._for_fastpath(outcomes), set(self._group_tokens.copy())
        if fast and len({each.id for each in outcomes}) == len(outcomes):
            done = []
            with suppress(Declined):
                done = self._database.complete_fast(fast)
            if len(done) == len(outcomes):
                return []
            completed = set(done)
            outcomes = [each for each in outcomes if each.id not in completed]
        ids = [each.id for each in outcomes]
        values = (
            value
            for each in outcomes
            for value in (each.result, each.rewrite.payload if each.rewrite else None)
        )
        if not ids:
            return []
        are_grouped = all(
            each.token in grouped and _only_completes(each) and not each.entry for each in outcomes
        )

        def settle(session: Session) -> list[str]:
            if are_grouped and groups.complete(session, outcomes):
                return []
            work = self._begin(session, ids, all(each.kind < OutcomeKind.RETRY for each in outcomes))
            stale = leases.settle(work, outcomes)
            moves.finish(work)
            return stale

        return self._database.run_general(settle, values, once=False, is_shared=True)

    def renew(self, tokens: Mapping[str, int], lease: float) -> dict[str, Notice]:
        if not tokens:
            return {}
        return self._database.run(Mode.RENEWAL, lambda session: leases.renew(session, tokens, lease))

    def tick(self, lease: float, saw_outage: bool = False) -> bool:
        chores = self._read(lambda session: maintenance.find_chores(session, lease, saw_outage))
        # Noting every tick would make each of a fleet's idle workers write all the time.
        if chores.silence > lease / 20:
            self._database.run(Mode.SINGLE, lambda session: maintenance.note_tick(session, lease))

        def do_chores(session: Session) -> bool:
            work = self._begin(session)
            return maintenance.tick(work, chores) | moves.finish(work) | session.has_staged

        return bool(chores) and self._database.run(Mode.GENERAL, do_chores)

    def has_lapsed(self, queues: Sequence[str] | None = None) -> bool:
        return self._read(lambda session: maintenance.has_lapsed(session, queues))

    def get(self, ids: Sequence[str], watch: bool = False) -> list[JobRecord | None]:
        return self._read(lambda session: reads.get(session, list(ids)))

    def get_small(self, ids: Sequence[str], most_bytes: int) -> list[JobRecord]:
        return self._read(lambda session: reads.get_small(session, list(ids), most_bytes))

    def find(self, query: Query, limit: int = 100, cursor: str | None = None) -> Page:
        return self._read(lambda session: reads.find(session, query, max(1, limit), cursor))

    def dead_span(self, queue: str, after: str | None = None, until: str | None = None) -> Span:
        return self._read(lambda session: reads.dead_span(session, queue, after, until))

    def in_use(self, field: Literal["cause", "workflow"], names: Sequence[str]) -> set[str]:
        return self._read(lambda session: reads.in_use(session, field, list(names)))

    def dependants(self, job_id: str) -> list[str]:
        query = "SELECT child FROM {edges} WHERE parent = :parent"
        return [child for (child,) in self._read(lambda session: session.read(query, parent=job_id))]

    def count(self, queue: str | None = None, cap: int | None = None) -> dict[str, dict[State, int]]:
        return self._read(lambda session: reads.count(session, queue, cap))

    def longest_waits(self, queues: Sequence[str]) -> dict[str, float]:
        return self._read(lambda session: reads.longest_waits(session, list(queues)))

    def change(self, ids: Sequence[str], change: Change) -> list[str]:
        return self._general(lambda work: actions.change(work, ids, change), ids, once=True)

    def append(self, ids: Sequence[str], entry: Append, connection: object = None) -> list[str]:
        if connection is None:
            return self._general(lambda work: leases.append(work, ids, entry), ids, [entry.data], True, True)
        if is_async(connection):
            raise InvalidOption("connection= is asynchronous, so the signal must be awaited too.")
        return self._append_on(connection, ids, entry)

    async def append_within(self, ids: Sequence[str], entry: Append, connection: Any) -> list[str]:
        if not is_async(connection):
            raise InvalidOption(
                f"An awaited signal needs an asynchronous connection=, not a {type(connection).__name__}."
            )
        if not hasattr(connection, "run_sync"):
            raise other_database(self.location)
        return list(await connection.run_sync(self._append_on, ids, entry))

    @abstractmethod
    def _append_on(self, connection: object, ids: Sequence[str], entry: Append) -> list[str]:
        """Appends within the transaction of a synchronous connection."""

    def terms(self, ids: Sequence[str]) -> list[Terms | None]:
        return self._read(lambda session: actions.terms(UnitOfWork(session), list(ids)))

    def restore(self, jobs: Sequence[SavedJob]) -> list[str]:
        values = (
            value
            for job in jobs
            for value in (job.record.payload, job.record.result, job.record.meta, *(e.data for e in job.log))
        )
        return self._general(lambda work: actions.restore(work, jobs), (), values, once=True)

    def report_many(self, reports: Sequence[Report]) -> list[str]:
        return self._report(reports, new_token())

    def _report(self, reports: Sequence[Report], stamp: int) -> list[str]:
        ids = [each.id for each in reports]
        values = (value for each in reports for value in (each.meta, *(entry.data for entry in each.entries)))
        return self._general(
            lambda work: [each.id for each in reports if not leases.report(work, each, stamp)],
            ids,
            values,
            is_shared=True,
        )

    def read_log(
        self, of: Literal["job", "queue"], name: str, after: int = 0, limit: int = 100
    ) -> list[Entry]:
        return self._read(lambda session: reads.read_log(session, f"{of}:{name}", after, max(0, limit)))

    def set_limits(self, scope: Scope, limits: Limits | None) -> None:
        self._general(lambda work: actions.set_limits(work, scope, limits))

    def limits(self, kind: str, name: str | None = None) -> dict[Scope, Limits]:
        return self._read(lambda session: reads.limits(session, kind, name))

    def entries(self, space: str, keys: Sequence[str] | None = None) -> dict[str, bytes]:
        return self._read(lambda session: reads.entries(session, space, keys))

    def now(self) -> float:
        return self._read(lambda session: session.now)

    def listen(self, topic: Topic, *more: Topic) -> Listener:
        return self._database.listen(topic, *more)

    def check(self) -> list[Risk]:
        return self._database.check()

    def close(self) -> None:
        self._database.close()
