"""How jobs and the rest travel to and from Lua. lua/jobs.lua describes a record.

Lua's MessagePack has no type for bytes, so those go as arguments of their own. Results go packed. Other
bytes that may be None go with "=" before them, and None goes as nothing.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct, msgpack, structs

from chervil.store.records import (
    ENDED,
    MAX_KEPT_PAYLOAD,
    NO_LINKS,
    STATES,
    Amend,
    Append,
    Cancel,
    Change,
    ClaimedJob,
    Delete,
    Edge,
    Entry,
    JobRecord,
    Links,
    NewJob,
    Notification,
    Outcome,
    OutcomeKind,
    Revive,
    Rewrite,
    SavedJob,
    State,
    Swap,
    Unique,
    When,
)
from chervil.store.replies import reply_channel

SECOND = 1e6

Arguments = list[Any]
Staged = dict[bytes, bytes]  # long payloads, by name
Described = tuple[list[bytes], list[bytes], list[Any]]  # ids, records, and annexes for those with more

_STATUS = struct.Struct(">B8xdd16xdI")  # state, at, started, created, outside
_CLAIMED_STATUS = struct.Struct(">41xdI")  # created, outside
_BYTES = 0xC6  # opens a byte string with a 32-bit length
_TERMS = struct.Struct(">dBd")  # token, kind, delay
_ENTRY = struct.Struct(">ddIII")  # id, at, attempt, and the lengths of kind and job id
_MAP_ENTRY = struct.Struct(">8xd")  # deadline
_LENGTH = struct.Struct(">I")
_HANDED = struct.Struct(">dI")  # token, and the length of the id

pack = msgpack.Encoder().encode
_split_record = msgpack.Decoder(tuple[bytes, bytes, bytes, bytes, bytes, bytes | None]).decode
_decode_data = msgpack.Decoder(bytes | None).decode
_NO_ANNEX: tuple[Any, ...] = ((), None, None)

_PAST = ("retries", "losses", "created_at", "due_at", "started_at", "ended_at", "pending", "cause", "awaits")


class _Spec(Struct, array_like=True, frozen=True, gc=False):
    queue: str
    name: str
    priority: int


class _NewExtra(Struct, omit_defaults=True, gc=False):
    """The `extra` of a new record. The fields of `Links` are in their own order.

    With over 15 fields it would be packed with a longer header, which Lua's fast path does not know.
    """

    delay: float | None = None
    eta: float | None = None
    lifo: bool = False
    is_watched: bool = False
    reply: int = 0
    parents: tuple[Edge, ...] = ()
    workflow: str | None = None
    group_key: str | None = None
    unique: Unique | None = None
    tags: tuple[str, ...] = ()


class _Extra(_NewExtra, gc=False):
    """All that Python reads of a record's `extra`."""

    retries: int = 0
    losses: int = 0
    pending: int = 0
    cause: str | None = None
    awaits: tuple[str, ...] = ()
    misfit: tuple[str, int] | None = None
    has_log: bool = False


_decode_spec = lru_cache(maxsize=1_024)(msgpack.Decoder(_Spec).decode)
_decode_extra = msgpack.Decoder(_Extra).decode
_NO_EXTRA = _Extra()


def optional(value: bytes | None) -> bytes:
    return b"" if value is None else b"=" + value


def run_arguments(jobs: Sequence[NewJob], stamp: int, staged: Staged) -> Arguments:
    """Packs consecutive jobs that share a head as that head, their count, and each one's id and payload."""
    arguments: Arguments = []
    shared, count_at = None, 0
    for job in jobs:
        payload = job.payload
        if len(payload) > MAX_KEPT_PAYLOAD:
            head, _, name = job_arguments(job, stamp, staged)
            arguments += head, 1, job.id, name
            shared = None
        elif (rest := structs.replace(job, id="", payload=b"")) == shared:
            arguments[count_at] += 1
            arguments += job.id, payload
        else:
            shared, count_at = rest, len(arguments) + 1
            arguments += _head(0, job), 1, job.id, payload
    return arguments


def job_arguments(job: NewJob, stamp: int, staged: Staged) -> tuple[bytes, str, bytes]:
    """A job's head, id and payload. A long payload goes into `staged`, and is replaced by its name there."""
    payload = job.payload
    if len(payload) <= MAX_KEPT_PAYLOAD:
        return _head(0, job), job.id, payload
    name = b"%d:%d" % (stamp, len(staged))
    staged[name] = payload
    return _head(len(payload), job), job.id, name


def _head(outside: int, job: NewJob) -> bytes:
    """A new record, from `outside` to just before the payload's length."""
    extra = b""
    if job.links or job.delay or job.lifo or job.watched or job.eta is not None:
        links, reply = structs.astuple(job.links or NO_LINKS), reply_channel() if job.watched else 0
        extra = pack(_NewExtra(job.delay or None, job.eta, job.lifo, job.watched, reply, *links))
    spec = pack((job.queue, job.name, job.priority, job.keep, job.keep_dead, job.rerun))
    options = job.options
    return _head_layout(len(spec), len(extra), len(options))(
        outside, _BYTES, len(spec), spec, _BYTES, len(extra), extra, _BYTES, len(options), options, _BYTES
    )


@lru_cache(maxsize=256)
def _head_layout(spec: int, extra: int, options: int) -> Callable[..., bytes]:
    return struct.Struct(f">IBI{spec}sBI{extra}sBI{options}sB").pack


def swap_arguments(swaps: Sequence[Swap]) -> Arguments:
    arguments: Arguments = [len(swaps)]
    for swap in swaps:
        terms = {"space": swap.space, "key": swap.key, "checked": swap.checked, "ttl": swap.ttl}
        terms["notifies"] = swap.notifies
        arguments += (pack(terms), optional(swap.value), optional(swap.expected))
    return arguments


def outcome_arguments(outcomes: Sequence[Outcome]) -> Arguments:
    arguments: Arguments = []
    for outcome in outcomes:
        terms = _TERMS.pack(outcome.token, outcome.kind, outcome.delay)
        if (outcome.rewrite or outcome.pauses) and outcome.kind >= OutcomeKind.RETRY:  # an ending has `stops`
            terms += _pack_rewrite(outcome.rewrite or Rewrite(), outcome.pauses)
        elif outcome.stops or outcome.entry:
            entry = outcome.entry
            fields = pack((outcome.stops, entry.kind) if entry else (outcome.stops,))
            terms += _LENGTH.pack(len(fields)) + fields + (pack(entry.data) if entry else b"")
        arguments += (outcome.id, terms, pack(outcome.result))
    return arguments


def _pack_rewrite(rewrite: Rewrite, pauses: Sequence[str]) -> bytes:
    fields: dict[str, Any] = structs.asdict(rewrite) | {"pauses": pauses}
    payload, options = optional(fields.pop("payload")), optional(fields.pop("options"))
    return b"".join(_LENGTH.pack(len(part)) + part for part in (pack(fields), payload, options))


def change_arguments(change: Change) -> Arguments:
    fields: dict[str, Any] = structs.asdict(change) | {"type": type(change).__name__}
    data = b""
    match change:
        case Cancel():
            data = pack(fields.pop("result"))
        case Amend() | Revive():
            data = optional(fields.pop("payload"))
        case Append():
            data = pack(fields.pop("data"))
        case Delete():
            fields["states"] = dict.fromkeys(change.states, True) or None
    return [pack(fields), data]


def claimed_jobs(described: Described, token: int) -> tuple[list[ClaimedJob], dict[str, ClaimedJob]]:
    """The jobs, and by key those whose payload has yet to be read."""
    ids, records, annexes = described
    parents = {annex[0]: annex[1] for annex in annexes}
    jobs, outside = [], {}
    for raw_id, record in zip(ids, records, strict=True):
        status, packed_spec, packed_extra, options, payload, _ = _split_record(record)
        spec = _decode_spec(packed_spec)
        created, is_outside = _CLAIMED_STATUS.unpack(status)
        job = ClaimedJob(raw_id.decode(), token, spec.queue, spec.name, payload, options, spec.priority)
        job.created_at = created / SECOND
        if packed_extra:
            extra = _decode_extra(packed_extra)
            job.retries, job.losses, job.has_log = extra.retries, extra.losses, extra.has_log
            job.links, job.misfit = _links(extra, parents.get(raw_id, ())), extra.misfit
        if is_outside:
            outside[f"payload:{payload.decode()}"] = job
        jobs.append(job)
    return jobs, outside


def job_records(described: Described) -> list[JobRecord]:
    ids, records, annexes = described
    annex_of = {annex[0]: annex[1:] for annex in annexes}
    return [
        _job_record(raw_id.decode(), record, *annex_of.get(raw_id, _NO_ANNEX))
        for raw_id, record in zip(ids, records, strict=True)
    ]


def _job_record(
    job_id: str, record: bytes, parents: Sequence[bytes], meta: bytes | None, outside_payload: bytes | None
) -> JobRecord:
    status, packed_spec, packed_extra, options, payload, result = _split_record(record)
    state_number, at, started, created, is_outside = _STATUS.unpack(status)
    state, spec = STATES[state_number - 1], _decode_spec(packed_spec)
    extra = _decode_extra(packed_extra) if packed_extra else _NO_EXTRA
    return JobRecord(
        id=job_id,
        queue=spec.queue,
        name=spec.name,
        state=state,
        payload=outside_payload if is_outside else payload,
        options=options,
        priority=spec.priority,
        retries=extra.retries,
        losses=extra.losses,
        created_at=created / SECOND,
        due_at=at / SECOND if state is State.DELAYED else None,
        started_at=started / SECOND or None,
        ended_at=at / SECOND if state in ENDED else None,
        result=result,
        meta=meta,
        pending=extra.pending,
        cause=extra.cause,
        links=None if extra is _NO_EXTRA else _links(extra, parents),
        awaits=extra.awaits if state is State.DELAYED else (),
    )


def _links(extra: _Extra, parents: Sequence[bytes]) -> Links | None:
    edges = tuple(Edge(member[1:].decode(), When(int(member[:1]))) for member in parents) if parents else ()
    links = Links(edges, extra.workflow, extra.group_key, extra.unique, extra.tags)
    return None if links == NO_LINKS else links


def log_entry(packed: bytes) -> Entry:
    entry_id, at, attempt, kind_length, id_length = _ENTRY.unpack_from(packed)
    id_start = _ENTRY.size + kind_length
    data_start = id_start + id_length
    kind, job_id = packed[_ENTRY.size : id_start].decode(), packed[id_start:data_start].decode()
    return Entry(kind, _decode_data(packed[data_start:]) or b"", job_id, attempt, int(entry_id), at / SECOND)


def map_value(entry: bytes, now: int) -> bytes | None:
    (deadline,) = _MAP_ENTRY.unpack_from(entry)
    return entry[_MAP_ENTRY.size + 1 :] if deadline > now else None


def add_notification(notification: Notification, message: bytes) -> None:
    kind, body = message[:1], message[1:]
    if kind == b"q":
        notification.queues.add(body.decode())
    elif kind == b"n":
        notification.notices = True
    elif kind == b"h":
        token, id_length = _HANDED.unpack_from(body)
        id_end = _HANDED.size + id_length
        described: Described = [body[_HANDED.size : id_end]], [body[id_end:]], []
        [notification.handed], _ = claimed_jobs(described, int(token))
    else:
        id_end = _LENGTH.size + _LENGTH.unpack_from(body)[0]
        job_id, record = body[_LENGTH.size : id_end].decode(), body[id_end:]
        notification.jobs[job_id] = _job_record(job_id, record, *_NO_ANNEX) if record else None


def restore_arguments(jobs: Sequence[SavedJob], stamp: int, staged: Staged) -> Arguments:
    arguments: Arguments = [stamp]
    for saved in jobs:
        record = saved.record
        past = structs.asdict(saved.terms) | {field: getattr(record, field) for field in _PAST}
        past |= {"state": STATES.index(record.state) + 1, "has_no_payload": record.payload is None}
        arguments += job_arguments(_new_job(saved), stamp, staged)
        arguments += (
            pack({field: value for field, value in past.items() if value}),  # to Lua, 0 is true
            pack(record.result),
            optional(record.meta),
            b"".join(map(_entry, saved.log)),
        )
    return arguments


def _new_job(saved: SavedJob) -> NewJob:
    record, terms = saved.record, saved.terms
    return NewJob(
        *(record.id, record.queue, record.name, record.payload or b"", record.options, record.priority),
        keep=terms.keep,
        keep_dead=terms.keep_dead,
        delay=terms.delay,
        lifo=terms.lifo,
        links=record.links,
    )


def _entry(entry: Entry) -> bytes:
    kind, data = entry.kind.encode(), pack(entry.data)
    return struct.pack(f">dII{len(kind)}sI", entry.at, entry.attempt, len(kind), kind, len(data)) + data
