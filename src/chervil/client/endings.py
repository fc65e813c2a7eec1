"""The jobs that tell a Celery app of a job which ended without its tracer, so that its chord hears of it.

They are made here, since a command or a dashboard that cancels a job may have neither the app nor Celery.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from chervil.client.backend import Backend
from chervil.client.options import JobOptions
from chervil.client.plan import retention
from chervil.exceptions import DecodeError, UnknownParent
from chervil.store.records import ENDED, MAX_PRIORITY, Edge, JobRecord, Links, NewJob, When

ENDING = "chervil.ending"


def expect_endings(client: Backend, ids: Sequence[str]) -> None:
    """Adds a job for each live one of a Celery app, to run if it fails or is cancelled, and only once."""
    for job in client.records(ids):
        if job and job.state not in ENDED and is_celerys(job):
            ending = NewJob(f"{job.id}:ending", job.queue, ENDING, client.codec.seal(([job.id], {})))
            keep_dead = retention(client.conf, "dead_letter_expires")
            ending.keep, ending.keep_dead, ending.priority = 0.0, keep_dead, MAX_PRIORITY
            ending.links = Links(parents=(Edge(job.id, When.FAILURE),))
            with suppress(UnknownParent):  # it has succeeded, and left no record
                client.add([ending])


def is_celerys(job: JobRecord) -> bool:
    """Whether Celery's own code wrote it. Such a record says how its payload holds the message's body."""
    with suppress(DecodeError):
        properties = JobOptions.decode(job.options).properties or {}
        return "body" in properties and "delivery_info" in properties
    return False
