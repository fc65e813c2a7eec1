"""A job with all that it takes to put it into another store."""

from __future__ import annotations

from msgspec import Struct

from chervil.store.records import Entry, JobRecord


class Terms(Struct, kw_only=True, omit_defaults=True, gc=False):
    """What a store knows about a job beyond its record."""

    keep: float
    keep_dead: float
    # These three matter only to a job that has not yet been ready.
    delay: float = 0.0
    eta: float | None = None
    lifo: bool = False
    is_let_out: bool = False  # of its group's line, where it keeps its place
    line_place: float | None = None  # while it waits in its group's line; lower goes first
    holds_key: bool = False
    is_key_taken: bool = False  # by another job
    key_until: float | None = None  # None is for as long as the job lives
    key_name: str | None = None  # the name under which it took the key, if that has changed since
    is_averted: bool = False  # cancelled for want of a failure
    is_cancelling: bool = False  # it is running, and was asked to stop; `restore` does not read this
    has_log: bool = False


class SavedJob(Struct, omit_defaults=True, gc=False):
    record: JobRecord
    terms: Terms
    log: list[Entry] = []

    @property
    def size(self) -> int:
        record = self.record
        parts = (
            record.payload,
            record.options,
            record.result,
            record.meta,
            *(each.data for each in self.log),
        )
        return sum(len(part) for part in parts if part)
