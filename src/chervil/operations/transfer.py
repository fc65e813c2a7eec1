"""Moves a store's contents through a file. Payloads stay sealed, so neither side needs the app's keys."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from typing import IO

from msgspec import Struct

from chervil.app import Chervil
from chervil.beat.storage import new_revision
from chervil.client import actions
from chervil.client.backend import Backend
from chervil.client.streams import whole_log
from chervil.operations.archive import (
    SPACES,
    VERSION,
    End,
    EntryLine,
    Header,
    ImportBuffer,
    JobLine,
    LimitsLine,
    Line,
    encode,
    read,
)
from chervil.store.protocol import Store
from chervil.store.records import MAX_BATCH_BYTES, MAX_BATCH_JOBS, JobRecord, Limits, Query, State, Swap
from chervil.utils import units

_IMPORTS = "imports"  # how far each file has got, so that a job which has run and gone is not brought back
_REMEMBERED_SECONDS = 14 * 86_400.0
_STRIDE = 500  # jobs in one call

OnProgress = Callable[[int, int], object]  # the jobs done, and those in all


class Imported(Struct):
    added: int
    skipped: int  # their ids were taken, or an earlier import of the same file had added them


def export_store(
    app: Chervil, file: IO[bytes], queues: Collection[str] = (), on_progress: OnProgress = max
) -> int:
    """Writes an export, and returns the number of jobs. With `queues`, only their jobs and limits."""
    store, written = app.client.store, 0

    def write(lines: Iterable[Line]) -> None:
        file.writelines(encode(line) + b"\n" for line in lines)

    counts = {queue: states for queue, states in store.count().items() if not queues or queue in queues}
    total = sum(number for states in counts.values() for number in states.values())
    write([Header(VERSION, store.location, store.now())])
    write(_limits(store, queues))
    for state in State:
        for queue in sorted(counts):
            for job in _jobs(app.client, Query(queue=queue, state=state)):
                write([job])
                if (written := written + 1) % _STRIDE == 0:
                    on_progress(written, total)
    for space in () if queues else SPACES:
        write(EntryLine(space, key, value) for key, value in store.entries(space).items())
    write([End(written)])
    return written


def _limits(store: Store, queues: Collection[str]) -> Iterator[LimitsLine]:
    for kind in ("queue", "group", "task"):
        for scope, limits in store.limits(kind).items():
            line = LimitsLine(scope, limits.concurrency, limits.rate, limits.paused)
            is_wanted = not queues or kind == "task" or scope.name in queues
            if is_wanted and (kind != "queue" or line.limits != Limits()):
                yield line


def _jobs(client: Backend, query: Query) -> Iterator[JobLine]:
    store = client.store
    for page in client.scan_pages(query, _STRIDE):
        for record, terms in zip(page, store.terms([each.id for each in page]), strict=True):
            if terms is not None:
                log = list(whole_log(store, "job", record.id)) if terms.has_log else []
                yield JobLine(record, terms, log)


def import_store(
    app: Chervil,
    file: IO[bytes],
    *,
    is_partial: bool = False,
    again: bool = False,
    on_progress: OnProgress = max,
) -> Imported:
    """Adds an export to the store. It checks the whole file first, and replaces nothing.

    Importing the same file again resumes where it stopped, or with `again` starts over.
    """
    store = app.client.store
    with closing(ImportBuffer()) as buffer:
        for number, line in read(file, is_partial):
            buffer.put(number, line)
        buffer.check_parents(store)
        buffer.sort()
        _restore_settings(app, buffer.settings(are_limits=True))
        total, added, key = buffer.count(), 0, buffer.digest
        done = 0 if again else int(store.entries(_IMPORTS, [key]).get(key, 0))
        for batch in _batches(buffer.jobs(skip=done)):
            added += len(store.restore(batch))
            done += len(batch)
            if done == total:  # their dependants are stored by now
                _cancel(app.client, buffer.cancelling())
            store.add([], [Swap(_IMPORTS, key, b"%d" % done, ttl=_REMEMBERED_SECONDS)])
            on_progress(done, total)
        _restore_settings(app, buffer.settings(are_limits=False))
    return Imported(added, total - added)


def _cancel(client: Backend, saved: list[JobRecord]) -> None:
    """Cancels the imported jobs that were being cancelled, but not other jobs that have their ids."""
    pairs = zip(saved, client.records([each.id for each in saved]), strict=True)
    ids = [old.id for old, new in pairs if new and abs(new.created_at - old.created_at) < 1e-5]
    actions.cancel(client, ids, terminate=False)


def _batches(jobs: Iterable[JobLine]) -> Iterator[list[JobLine]]:
    batch: list[JobLine] = []
    size = parts = 0
    for job in jobs:
        record = job.record
        if record.state is State.ACTIVE:  # as if its worker had died, which at-most-once must know
            record.losses += 1
        own_size, own_parts = job.size, 2 + len(job.log) + (len(record.links.parents) if record.links else 0)
        if batch and (size + own_size > MAX_BATCH_BYTES or parts + own_parts > MAX_BATCH_JOBS):
            yield batch
            batch, size, parts = [], 0, 0
        batch.append(job)
        size, parts = size + own_size, parts + own_parts
    if batch:
        yield batch


def _restore_settings(app: Chervil, lines: Iterable[LimitsLine | EntryLine]) -> None:
    store = app.client.store
    known = {scope for kind in ("queue", "group", "task") for scope in store.limits(kind)}
    for line in lines:
        if isinstance(line, EntryLine):
            ttl = (
                units.time_limit("result_expires", app.conf.result_expires)
                if line.space == "groups"
                else None
            )
            store.add([], [Swap(line.space, line.key, line.value, checked=True, ttl=ttl), new_revision()])
        elif line.scope not in known:
            store.set_limits(line.scope, line.limits)
