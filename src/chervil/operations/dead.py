"""Dead letters, grouped by their error."""

from __future__ import annotations

import time

from msgspec import Struct

from chervil.app import Chervil
from chervil.operations.opening import Failure, Opener
from chervil.operations.searching import SEARCH_SECONDS, Filter, Scan
from chervil.store.records import JobRecord, State


class ErrorGroup(Struct, kw_only=True):
    id: str  # as `Filter.error_group`, it finds this group and no other job
    signature: str
    example: Failure
    example_id: str
    count: int = 0
    names: list[str] = []
    queues: list[str] = []
    first_at: float
    last_at: float


class DeadLetters(Struct):
    groups: list[ErrorGroup]  # the largest first
    read: int
    is_whole: bool  # otherwise the groups are those of each queue's latest dead letters


def dead_letters(app: Chervil, queue: str | None = None, seconds: float = SEARCH_SECONDS) -> DeadLetters:
    """Reads for about `seconds`. Queues take turns, so that a flood in one does not hide the others."""
    deadline, opener = time.monotonic() + seconds, Opener.of(app)
    counts = app.client.store.count(queue, cap=1)
    scans = [
        Scan(app, Filter(state=State.FAILED, queue=name)) for name in counts if State.FAILED in counts[name]
    ]
    groups: dict[str, ErrorGroup] = {}
    while scans and (not groups or time.monotonic() < deadline):
        if (scan := scans.pop(0)).is_done:
            continue
        for record in scan.step():
            if failure := opener.failure(record):
                _count(groups, record, failure)
        if not scan.is_done:
            scans.append(scan)
    ordered = sorted(groups.values(), key=lambda group: (-group.count, group.signature))
    return DeadLetters(ordered, sum(group.count for group in ordered), not scans)


def _count(groups: dict[str, ErrorGroup], record: JobRecord, failure: Failure) -> None:
    at = record.ended_at or record.created_at
    if (key := failure.group_id) not in groups:
        groups[key] = ErrorGroup(
            id=key,
            signature=failure.signature,
            example=failure,
            example_id=record.id,
            first_at=at,
            last_at=at,
        )
    group = groups[key]
    group.count += 1
    group.first_at, group.last_at = min(group.first_at, at), max(group.last_at, at)
    for seen, value in ((group.names, record.name), (group.queues, record.queue)):
        if value not in seen:
            seen.append(value)
