"""Hands back a job that has started, so that its next run knows of this one."""

from __future__ import annotations

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from chervil.app.outcomes import released
from chervil.broker.protocol import Message
from chervil.client.options import JobOptions
from chervil.contrib.celery import records
from chervil.exceptions import ChervilError
from chervil.store.records import ClaimedJob, Outcome, Rewrite, SourceKind
from chervil.worker.message_adapter import requeued


def redelivered(job: ClaimedJob, delay: float = 0.0) -> Outcome:
    if job.source == SourceKind.BROKER:
        return requeued(job, delay)
    options = replace(JobOptions.decode(job.options), redelivered=True)
    return replace(released(job, delay), rewrite=Rewrite(options=options.encode()))


def interrupted(job: ClaimedJob, delay: float = 0.0) -> Outcome:
    """Marks only a job that may have reported to a chord, since a marked message loses its place."""
    with suppress(ChervilError):  # one that cannot be read has not run
        is_record = job.source == SourceKind.STORE
        if _may_lead_on(records.message_of(job) if is_record else Message.from_envelope(job.payload)):
            return redelivered(job, delay)
    return released(job, delay)


def _may_lead_on(message: Message) -> bool:
    """This runs in the supervisor, which reads no body but plain JSON."""
    with suppress(msgspec.DecodeError, RecursionError):
        match msgspec.json.decode(message.body):
            case [_, _, dict(following)]:
                return bool(following.get("chord") or following.get("chain"))
    return True
