"""Sends `before_task_publish` and `after_task_publish`, and counts the jobs that a process has sent."""

from __future__ import annotations

import contextvars
import os
import reprlib
import socket
import threading
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from datetime import datetime
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Protocol, cast
from uuid import NAMESPACE_OID, uuid5

from msgspec.structs import astuple, replace

from chervil import signals
from chervil.client.options import JobOptions
from chervil.signals import after_task_publish
from chervil.store.records import NewJob
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.client.plan import BasePlan, Job
    from chervil.codec import Codec

_TEXT_HEADERS = ("shadow", "root_id", "parent_id", "argsrepr", "kwargsrepr")

# A program may name a queue after each customer, and must not grow for ever because of it.
MAX_QUEUES = 1_000
OTHER_QUEUES = ""

_unconfirmed: dict[str, Publication] = {}


class Outgoing(Protocol):
    """A job record or a message that is about to be sent."""

    id: str
    queue: str
    keep: float


class _AnnouncedJob(NewJob, gc=True, weakref=True):
    """Its publication is remembered for as long as it lives."""


class Publication:
    """One call, as the receivers would see it in a message of Celery's."""

    def __init__(
        self,
        name: str,
        job_id: str,
        queue: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: JobOptions,
        retries: int = 0,
    ) -> None:
        self._name = name
        self._options = options
        # A tracer opens a span in one signal and closes it in the other. Each call has a context of its
        # own, so that those of one batch do not nest, and one that fails leaves nothing open.
        self._context = contextvars.copy_context()
        self._standard = _standard_headers(name, job_id, args, kwargs, options, retries)
        self._headers = (options.headers or {}) | deepcopy(self._standard)
        self._properties = {"correlation_id": job_id, "reply_to": "", "priority": options.priority}
        self.kwargs = dict(kwargs)
        body = args, self.kwargs, dict.fromkeys(("callbacks", "errbacks", "chain", "chord"))
        self._about = {"body": body, "exchange": "", "routing_key": queue, "headers": self._headers}

    def before(self) -> JobOptions:
        """The call's options, with what the receivers have done to its headers."""
        self._send(signals.before_task_publish, properties=self._properties, declare=[], retry_policy=None)
        headers, standard = self._headers, self._standard
        changed = {key: headers.get(key) for key in standard if headers.get(key) != standard[key]}
        fields: dict[str, Any] = {
            key: changed[key] and str(changed[key]) for key in _TEXT_HEADERS if key in changed
        }
        if "timelimit" in changed:
            hard, soft = (
                units.time_limit("timelimit", each) for each in changed["timelimit"] or (None, None)
            )
            fields |= {"time_limit": hard, "soft_time_limit": soft}
        if "expires" in changed:
            fields["expires"] = changed["expires"] and datetime.fromisoformat(changed["expires"]).timestamp()
            fields["lifetime"] = None
        own = {key: value for key, value in headers.items() if key not in standard}
        hidden = {key: value for key, value in (self._options.headers or {}).items() if key in standard}
        return replace(self._options, headers=own | hidden or None, **fields)

    def after(self) -> None:
        self._send(signals.after_task_publish)

    def _send(self, signal: signals.Signal, **more: Any) -> None:
        self._context.run(signal.send, self._name, **self._about, **more)


@cache
def origin() -> str:
    """What Celery calls a process that sends."""
    return f"gen{os.getpid()}@{socket.gethostname()}"


@lru_cache(128)
def reply_address(sender: str) -> str:
    """A message's `reply_to`, unless results come back through a queue. In Celery too, it is then unused."""
    return str(uuid5(NAMESPACE_OID, sender))


os.register_at_fork(after_in_child=origin.cache_clear)


def announced_job(
    plan: BasePlan[Job], codec: Codec, job_id: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Job:
    options = JobOptions.decode(plan.options)
    if not options.is_task_call or plan.name.startswith("chervil."):
        return plan.build(codec, job_id, args, kwargs)
    call = Publication(plan.name, job_id, plan.queue, args, kwargs, options)
    job = plan.with_options(call.before()).build(codec, job_id, args, call.kwargs)
    if isinstance(job, NewJob):
        job = cast("Job", _AnnouncedJob(*astuple(job)))
    _unconfirmed[job_id] = call
    weakref.finalize(job, _forget, job_id, call)  # it may never be stored
    return job


def confirm(jobs: Sequence[Outgoing], refused: Mapping[int, str]) -> None:
    for position, job in enumerate(jobs):
        if position not in refused and (call := _unconfirmed.pop(job.id, None)):
            call.after()


def _forget(job_id: str, call: Publication) -> None:
    if _unconfirmed.get(job_id) is call:
        _unconfirmed.pop(job_id, None)


def _standard_headers(
    name: str, job_id: str, args: Sequence[Any], kwargs: Mapping[str, Any], options: JobOptions, retries: int
) -> dict[str, Any]:
    eta, expires = units.moment(options.eta), units.moment(options.expires)
    return {
        "lang": "py",
        "task": name,
        "id": job_id,
        "shadow": options.shadow,
        "eta": eta and eta.isoformat(),
        "expires": expires and expires.isoformat(),
        "group": options.group,
        "group_index": options.group_index,
        "retries": retries,
        "timelimit": [options.time_limit, options.soft_time_limit],
        "root_id": options.root_id or job_id,
        "parent_id": options.parent_id,
        "argsrepr": options.argsrepr or reprlib.repr(tuple(args)),
        "kwargsrepr": options.kwargsrepr or reprlib.repr(kwargs),
        "origin": origin(),
        "ignore_result": bool(options.ignore_result),
    }


class Published:
    """The number of jobs that this process has sent, by queue."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.counts: dict[str, int] = {}
        self._lock = threading.RLock()  # a signal handler may send a job

    def note(self, jobs: Sequence[Outgoing], refused: dict[int, str] | None) -> dict[int, str]:
        """Counts the jobs that were not refused, and confirms them to receivers. Returns `refused`."""
        if after_task_publish.receivers:
            confirm(jobs, refused or {})
        if len(jobs) == 1 and not refused:
            self._add(jobs[0].queue, 1)
            return {}
        counts = Counter([job.queue for job in jobs])
        counts.subtract(jobs[position].queue for position in refused or ())
        self.merge(counts)
        return refused or {}

    def merge(self, counts: Mapping[str, int]) -> None:
        for queue, count in counts.items():
            self._add(queue, count)

    def take(self) -> dict[str, int]:
        with self._lock:
            counts, self.counts = self.counts, {}
        return counts

    def _add(self, queue: str, count: int) -> None:
        with self._lock:
            counts = self.counts
            if queue not in counts and len(counts) >= MAX_QUEUES:
                queue = OTHER_QUEUES
            counts[queue] = counts.get(queue, 0) + count
