"""The Redis store. Each method calls a Lua function of the same name; lua/layout.lua lists the keys."""

from __future__ import annotations

import logging
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Literal

from msgspec import DecodeError, msgpack, structs

from chervil.exceptions import InvalidOption
from chervil.store.common import TakenId, new_token, pages
from chervil.store.credentials import Credentials
from chervil.store.protocol import Listener, Risk, Store, StoreMissing, StoreOptions, Topic
from chervil.store.records import (
    MAX_BATCH_BYTES,
    MAX_BATCH_JOBS,
    STATES,
    Append,
    Change,
    Claim,
    ClaimedJob,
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
from chervil.store.redis import wire
from chervil.store.redis.address import Address, parse_url
from chervil.store.redis.connection import (
    RedisClient,
    RedisListener,
    evicts,
    read_info,
    setting_risks,
    version_risk,
)
from chervil.store.redis.functions import Functions, report
from chervil.store.redis.offers import RedisOffers
from chervil.store.replies import reply_channel

Counter = Callable[[str | None], dict[str, dict[State, int]]]
Position = tuple[str, list[bytes]]  # an index, and the score and member that were last seen in it

_RECORD_BYTES = 512  # a generous guess, without payload and options
_TREND = 8  # fewer long payloads in a claim say little about the next
_INDEX_COST = 20  # a round trip takes about as long as scanning this many jobs


log = logging.getLogger("chervil")

_NO_TRANSACTIONS = "A Redis store cannot join your transaction. Drop connection=, or use a SQL store."


class RedisStore(Store):
    def __init__(self, address: Address, options: StoreOptions) -> None:
        self._address = address
        self._options = options
        self._client = RedisClient(address, options)
        self._evicting_policy: bytes | None = None
        # How many jobs like the last fit one claim. Lua would decode all that it read beyond those in vain.
        self._likely_fit = MAX_BATCH_JOBS
        functions = Functions(self._client, options)
        self._call, self._call_once = functions.call, functions.call_once

    @property
    def location(self) -> str:
        return self._address.location

    @property
    def credentials(self) -> Credentials | None:
        """The provider in use, whether the URL or the options named it."""
        return self._address.login.provider

    def add(
        self, jobs: Sequence[NewJob], swaps: Sequence[Swap] = (), connection: object = None
    ) -> dict[int, str] | None:
        if connection is not None:
            raise InvalidOption(_NO_TRANSACTIONS)
        stamp = new_token()
        staged: wire.Staged = {}
        arguments: Sequence[Any]
        if len(jobs) == 1 and not swaps:
            verb, arguments = "add_one", wire.job_arguments(jobs[0], stamp, staged)
        else:
            # Swaps alone are how workers register, which they must be able to do on a full or lone primary.
            verb = "add" if jobs else "swap"
            arguments = [*wire.swap_arguments(swaps), *wire.run_arguments(jobs, stamp, staged)]
        reply = self._call_once(verb, arguments, stamp, staged if jobs else None)
        if not reply:
            return None if reply is None else {}
        return {position: _in_the_way(*obstacle) for position, obstacle in _pairs(reply)}

    async def add_within(self, jobs: Sequence[NewJob], connection: object) -> dict[int, str]:
        raise InvalidOption(_NO_TRANSACTIONS)

    def begin_claim(
        self,
        queues: Sequence[str],
        limit: int,
        lease: float,
        free_slots: int | None = None,
        unbuffered: Collection[str] = (),
    ) -> Claim:
        slots = limit if free_slots is None else free_slots
        return self._claim(queues, limit, lease, slots, unbuffered, new_token())

    def offers(self) -> RedisOffers:
        return RedisOffers(self._claim, partial(self._listen, "work"))

    def _claim(
        self,
        queues: Sequence[str],
        limit: int,
        lease: float,
        slots: int,
        unbuffered: Collection[str],
        token: int,
        *offer: object,
    ) -> Claim:
        wanted = min(limit, self._likely_fit)
        terms = (list(dict.fromkeys(queues)), wanted, lease, slots, dict.fromkeys(unbuffered, True), token)
        described, retry_in = self._call("claim", wire.pack(terms + offer))
        jobs, outside = wire.claimed_jobs(described, token)
        self._likely_fit = MAX_BATCH_JOBS
        if len(jobs) == wanted < limit:
            retry_in = 0

        def read() -> set[str]:
            gone = self._read_payloads(outside)
            if len(outside) >= _TREND:
                size = sum(len(job.payload) + len(job.options) + _RECORD_BYTES for job in jobs)
                self._likely_fit = max(_TREND, MAX_BATCH_BYTES * len(jobs) // size)
            return gone

        unread = Unread(list(outside.values()), read) if outside else None
        return Claim(jobs, None if retry_in is None else retry_in / wire.SECOND, unread)

    def settle(self, outcomes: Sequence[Outcome]) -> list[str]:
        stale = self._call("settle", *wire.outcome_arguments(outcomes)) if outcomes else ()
        return [job_id.decode() for job_id in stale]

    def renew(self, tokens: Mapping[str, int], lease: float) -> dict[str, Notice]:
        return {
            job_id.decode(): Notice(notice)
            for batch in pages(list(tokens.items()))
            for job_id, notice in _pairs(self._call("renew", *chain.from_iterable(batch), lease))
        }

    def listen(self, topic: Topic, *more: Topic) -> Listener:
        own = [f"jobs:{reply_channel()}"] if "jobs" in (topic, *more) else []
        return self._listen(topic, *more, *own)

    def _listen(self, topic: Topic, *more: str) -> Listener:
        return self._client.dial(
            lambda link: RedisListener(link, self._address, topic, self._options.timeout, more=more)
        )

    def close(self) -> None:
        self._client.close()

    def tick(self, lease: float, saw_outage: bool = False) -> bool:
        is_repairing, policy = self._call("audit", lease)
        if policy and policy != self._evicting_policy and not self._options.accept_risks:
            risk = evicts(f"Redis at {self.location}", policy.decode())
            log.error("%s Until then new jobs are refused, and stored ones still run.", risk)
        self._evicting_policy = policy
        return bool(self._call("tick", lease, int(saw_outage)) or is_repairing)

    def has_lapsed(self, queues: Sequence[str] | None = None) -> bool:
        return any(self._call("has_lapsed", *page) for page in ([()] if queues is None else pages(queues)))

    def get(self, ids: Sequence[str], watch: bool = False) -> list[JobRecord | None]:
        found: dict[str, JobRecord] = {}
        for unread in pages(ids):
            while unread:
                described, read = self._call("get", *unread, reply_channel() if watch else 0)
                found.update((record.id, record) for record in wire.job_records(described))
                unread = unread[read:]
        return [found.get(job_id) for job_id in ids]

    def get_small(self, ids: Sequence[str], most_bytes: int) -> list[JobRecord]:
        return wire.job_records(self._call("get_small", *ids, most_bytes))

    def find(self, query: Query, limit: int = 100, cursor: str | None = None) -> Page:
        return _find(self._call, self.count, query, limit, cursor)

    def dead_span(self, queue: str, after: str | None = None, until: str | None = None) -> Span:
        key = f"{State.FAILED}:{queue}"
        bounds = [(cursor and _decode_cursor(cursor)[1]) or [b"", b""] for cursor in (after, until)]
        count, digest, *cut = self._call("dead_span", key, *chain.from_iterable(bounds))
        return Span(count, digest.decode(), _encode_cursor((key, cut)) if cut else None)

    def in_use(self, field: Literal["cause", "workflow"], names: Sequence[str]) -> set[str]:
        return {name.decode() for batch in pages(names) for name in self._call("in_use", *batch, field)}

    def dependants(self, job_id: str) -> list[str]:
        ids: list[bytes] = []
        while len(ids) % MAX_BATCH_JOBS == 0 and (page := self._call("dependants", job_id, len(ids))):
            ids += page
        return [each.decode() for each in dict.fromkeys(ids)]

    def count(self, queue: str | None = None, cap: int | None = None) -> dict[str, dict[State, int]]:
        return {
            name: {state: number for state, number in zip(STATES, numbers, strict=True) if number}
            for batch in pages(self._queues() if queue is None else [queue])
            for name, numbers in zip(batch, self._call("count", *batch), strict=True)
            if any(numbers)
        }

    def longest_waits(self, queues: Sequence[str]) -> dict[str, float]:
        waits = {queue: self._call("longest_wait", queue) for queue in queues}
        return {queue: wait / wire.SECOND for queue, wait in waits.items() if wait is not None}

    def change(self, ids: Sequence[str], change: Change) -> list[str]:
        arguments = wire.change_arguments(change)
        return [
            job_id.decode()
            for batch in pages(ids)
            for job_id in self._call_once("change", (*batch, *arguments), new_token())
        ]

    def append(self, ids: Sequence[str], entry: Append, connection: object = None) -> list[str]:
        if connection is not None:
            raise InvalidOption(_NO_TRANSACTIONS)
        return self.change(ids, entry)

    async def append_within(self, ids: Sequence[str], entry: Append, connection: object) -> list[str]:
        raise InvalidOption(_NO_TRANSACTIONS)

    def terms(self, ids: Sequence[str]) -> list[Terms | None]:
        found = (packed for batch in pages(ids) for packed in self._call("terms", *batch))
        return [msgpack.decode(packed, type=Terms) if packed else None for packed in found]

    def restore(self, jobs: Sequence[SavedJob]) -> list[str]:
        staged: wire.Staged = {}
        stamp = new_token()
        arguments = wire.restore_arguments(jobs, stamp, staged)
        return [job_id.decode() for job_id in self._call_once("restore", arguments, stamp, staged)]

    def report_many(self, reports: Sequence[Report]) -> list[str]:
        arguments: list[Any] = []
        for each in reports:
            arguments += each.id, each.token, wire.optional(each.meta), len(each.entries)
            for entry in each.entries:
                arguments += entry.kind, wire.pack(entry.data), entry.attempt
        return [job_id.decode() for job_id in self._call("report", *arguments, new_token())]

    def read_log(
        self, of: Literal["job", "queue"], name: str, after: int = 0, limit: int = 100
    ) -> list[Entry]:
        key = f"log:{name}" if of == "job" else f"events:{name}"
        return [wire.log_entry(packed) for packed in self._call("read_log", key, after, limit)]

    def set_limits(self, scope: Scope, limits: Limits | None) -> None:
        packed_scope = wire.pack((scope.kind, scope.name, scope.key))
        self._call("set_limits", packed_scope, b"" if limits is None else wire.pack(limits))
        cursor = None if scope.kind in ("queue", "named") else b"0"
        while cursor is not None:
            cursor = self._call("widen", packed_scope, cursor)

    def limits(self, kind: str, name: str | None = None) -> dict[Scope, Limits]:
        found = {
            Scope(kind, *msgpack.decode(scope)): msgpack.decode(limits, type=Limits)
            for scope, limits, _ in self._scan_hash(f"limits:{kind}")
        }
        return {scope: limits for scope, limits in found.items() if name in (None, scope.name)}

    def entries(self, space: str, keys: Sequence[str] | None = None) -> dict[str, bytes]:
        if keys is None:
            return {
                key.decode(): value
                for key, entry, now in self._scan_hash(f"map:{space}")
                if (value := wire.map_value(entry, now)) is not None
            }
        return {
            key: value[1:]
            for batch in pages(keys)
            for key, value in zip(batch, self._call("read_entries", *batch, space), strict=True)
            if value
        }

    def now(self) -> float:
        return float(self._call("now") / wire.SECOND)

    def check(self) -> list[Risk]:
        info = self._client.attempt(lambda link, _: read_info(link))
        if too_old := version_risk(info):
            return [too_old]
        risks = list(setting_risks(info))
        try:
            self.now()  # proves the login, the permissions and the format
        except StoreMissing as missing:
            missing.risks = risks
            raise
        return risks

    def _read_payloads(self, jobs: dict[str, ClaimedJob]) -> set[str]:
        """Fills in long payloads, which Lua would be slow to copy. Returns the ids of jobs now gone."""
        payloads = self._client.ask("MGET", *(self._address.key_prefix + key for key in jobs))
        gone, lost = set(), []
        for job, payload in zip(jobs.values(), payloads, strict=True):
            if payload is None:
                (record,) = self.get([job.id])
                if record and record.created_at == job.created_at and (payload := record.payload) is None:
                    lost.append(Outcome(job.id, job.token, OutcomeKind.FAIL))
            if payload is None:
                gone.add(job.id)
            else:
                job.payload = payload
        if dead := sorted({each.id for each in lost} - set(self.settle(lost))):
            report(self.location, [(b"input", len(dead), *map(str.encode, dead))])
        return gone

    def _queues(self) -> list[str]:
        names: set[str] = set()
        cursor = None
        while cursor != b"0":
            cursor, found = self._call("list_queues", cursor or b"0")
            names.update(name.decode() for name, _ in _pairs(found))
        return sorted(names)

    def _scan_hash(self, key: str) -> Iterator[tuple[bytes, bytes, int]]:
        """Each field, its value, and the store's time when it was read."""
        cursor = None
        while cursor != b"0":
            now, cursor, found = self._call("scan_hash", key, cursor or b"0")
            yield from ((field, value, now) for field, value in _pairs(found))


def _in_the_way(job_id: bytes, queue: bytes | None = None) -> str:
    return job_id.decode() if queue is None else TakenId.by(queue.decode(), job_id.decode())


def _pairs(flat: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(flat[::2], flat[1::2], strict=True)


def _find(call: Callable[..., Any], count: Counter, query: Query, limit: int, cursor: str | None) -> Page:
    first_key, after = _decode_cursor(cursor) if cursor else ("", [])
    jobs: list[JobRecord] = []
    room = MAX_BATCH_JOBS
    for key, state in sorted(_indexes(query, count).items()):
        if key < first_key:
            continue
        start = after if key == first_key else []
        if room <= 0 or len(jobs) >= limit:
            return Page(jobs, _encode_cursor((key, start)))
        terms = (key, STATES.index(state) + 1, limit - len(jobs), room, structs.asdict(query))
        described, seen, last = call("scan", wire.pack(terms), *start)
        found = wire.job_records(described)
        if jobs and sum(map(_size_of, jobs + found)) > MAX_BATCH_BYTES:
            return Page(jobs, _encode_cursor((key, start)))
        jobs += found
        if last:
            return Page(jobs, _encode_cursor((key, last)))
        room -= seen + _INDEX_COST
    return Page(jobs, None)


def _indexes(query: Query, count: Counter) -> dict[str, State]:
    """The keys to scan, each with the state whose index it is, or is laid out like."""
    is_ordered = query.queue is not None and query.state is not None
    for kind, name in (("cause", query.cause), ("workflow", query.workflow), ("tag", query.tag)):
        if name is not None and not is_ordered:
            return {f"{kind}:{name}": State.ACTIVE}
    return {
        f"{state}:{queue}": state
        for queue, states in count(query.queue).items()
        for state in states
        if query.state in (None, state)
    }


def _size_of(job: JobRecord) -> int:
    return len(job.payload or b"") + len(job.options) + len(job.result or b"")


def _encode_cursor(position: Position) -> str:
    return urlsafe_b64encode(wire.pack(position)).decode()


def _decode_cursor(cursor: str) -> Position:
    try:
        key, after = msgpack.decode(urlsafe_b64decode(cursor), type=tuple[str, list[bytes]])
        if after:
            score, _ = after
            int(score)
    except (ValueError, DecodeError) as error:
        raise InvalidOption("This cursor did not come from this store. Search again without it.") from error
    return key, after


def open_url(url: str, options: StoreOptions) -> RedisStore:
    return RedisStore(parse_url(url, options.credentials), options)
