"""What a running job tells the world: that it is alive, its progress, lines of log and chunks of output."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, Literal

from chervil.client.options import shared_options
from chervil.client.status import StatusCodec
from chervil.exceptions import LeaseLost, PayloadTooLarge
from chervil.store.protocol import Store
from chervil.store.records import MAX_BATCH_JOBS, ClaimedJob, Entry

Kind = Literal["progress", "log", "chunk"]
PROGRESS_STATE = "PROGRESS"

_ENTRY_OVERHEAD = 64  # so that empty chunks count too
_REMEMBERED_JOBS = 4_096


def lease_lost(job_id: str) -> LeaseLost:
    return LeaseLost(
        f"Job {job_id} is no longer ours: it has ended, ran out of time or of its lease, or was removed. "
        "Stop working on it."
    )


def whole_log(store: Store, of: Literal["job", "queue"], name: str, after: int = 0) -> Iterator[Entry]:
    while entries := store.read_log(of, name, after, MAX_BATCH_JOBS):
        yield from entries
        after = entries[-1].id


class _Tally:
    """How much a job's log holds: the entries up to `read_to`, and what we have written since."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.read_to: int | None = None
        self.read_bytes = self.written_bytes = 0


class Reporter:
    def __init__(self, store: Callable[[], Store], statuses: StatusCodec, max_bytes: int) -> None:
        self.beat_listeners: list[Callable[[ClaimedJob], None]] = []
        self._store = store  # asked for on use, since a broker has none
        self._statuses = statuses
        self._max_bytes = max_bytes
        self._tally = lru_cache(_REMEMBERED_JOBS)(lambda job_id, token: _Tally())

    def beat(self, job: ClaimedJob) -> None:
        """Tells whoever enforces the job's `stall_timeout`, who is never further away than its worker."""
        if shared_options(job.options).stall_timeout:
            for listener in tuple(self.beat_listeners):
                listener(job)

    def write(self, job: ClaimedJob, kind: Kind, value: Any, is_only_writer: bool = True) -> None:
        self.beat(job)
        data = self._statuses.seal_entry(job.id, kind, value)
        meta = self._statuses.seal_meta(job.id, PROGRESS_STATE, value) if kind == "progress" else None
        entry = Entry(kind, data, job.id, job.retries + job.losses + 1)
        has_room = self._reserve(job, _size(entry), is_only_writer)
        if not has_room and kind != "progress":  # which can still be shown, without its history
            raise PayloadTooLarge(
                f"The chunks and logs of job {job.id} would pass {self._max_bytes:,} bytes. "
                "Write less, or raise max_stream_bytes."
            )
        if not self._store().report(job.id, job.token, meta, [entry] if has_room else []):
            raise lease_lost(job.id)

    def _reserve(self, job: ClaimedJob, size: int, is_only_writer: bool) -> bool:
        tally = self._tally(job.id, job.token)
        with tally.lock:
            if tally.read_to is None or not is_only_writer:
                tally.written_bytes = 0
                for entry in whole_log(self._store(), "job", job.id, tally.read_to or 0):
                    tally.read_to, tally.read_bytes = entry.id, tally.read_bytes + _size(entry)
                tally.read_to = tally.read_to or 0
            if tally.read_bytes + tally.written_bytes + size > self._max_bytes:
                return False
            tally.written_bytes += size
            return True


def _size(entry: Entry) -> int:
    return len(entry.data) + _ENTRY_OVERHEAD
