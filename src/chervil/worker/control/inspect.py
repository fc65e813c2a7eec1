"""The commands that only read, and the shapes of Celery's replies, with secrets hidden."""

from __future__ import annotations

import os
import platform
import re
import resource
import socket
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import msgspec

from chervil import __version__
from chervil.broker.protocol.control import Clock, shown
from chervil.broker.routing import Exchange, QueueSpec
from chervil.client.worker_registry import JobStack, WorkerInfo
from chervil.store.records import ClaimedJob
from chervil.utils.redaction import HIDDEN, is_secret
from chervil.worker.catalog import BUILT_IN_PREFIXES
from chervil.worker.control import WorkerContext
from chervil.worker.control.commands import Revocations
from chervil.worker.stack_requests import request_stack

# Applications keep settings of their own in `app.conf`, so this errs on the side of hiding.
_SENSITIVE_NAME = re.compile(r"key(?!prefix)|pass|pwd|salt|dsn|signature|auth|login", re.IGNORECASE)
_DEEPEST = 8


def request_of(
    job: ClaimedJob, call: dict[str, Any], hostname: str, pid: int | None, started_at: float | None
) -> dict[str, Any]:
    delivery = {
        "exchange": "",
        "routing_key": job.queue,
        "priority": job.priority,
        "redelivered": bool(job.losses),
    }
    return {
        "id": job.id,
        "name": call["name"],
        "type": job.name,
        "args": call["args"],
        "kwargs": call["kwargs"],
        "hostname": hostname,
        "time_start": started_at,
        "acknowledged": False,  # never before it has ended
        "worker_pid": pid if started_at else None,
        "delivery_info": delivery,
    }


def stack_answer(worker: WorkerInfo, stack: JobStack | None) -> dict[str, Any]:
    return {"worker_id": worker.id, "stack": msgspec.to_builtins(stack)} if stack else {}


def queue_of(spec: QueueSpec) -> dict[str, Any]:
    exchange, key = spec.bindings[0] if spec.bindings else (Exchange(spec.name), spec.name)
    return {
        "name": spec.name,
        "exchange": {"name": exchange.name, "type": exchange.type, "durable": exchange.durable},
        "routing_key": key,
        "queue_arguments": setting(spec.arguments) or None,
        "durable": spec.durable,
        "auto_delete": spec.auto_delete,
        **dict.fromkeys(("exclusive", "no_ack"), False),
        **dict.fromkeys(("binding_arguments", "consumer_arguments", "alias")),
    }


def setting(value: object, name: str = "", depth: int = 0) -> Any:
    """As JSON data. An object of the application's is only named, since its `repr` is its own code."""
    if value is None or isinstance(value, bool):
        return value
    if is_secret(name) or (_SENSITIVE_NAME.search(name) and "routing_key" not in name):
        return HIDDEN
    match value:
        case int() | float():
            return value
        case str():
            return shown(value)
        case timedelta():
            return value.total_seconds()
        case Mapping() if depth < _DEEPEST:
            return {shown(str(key)): setting(each, str(key), depth + 1) for key, each in value.items()}
        case list() | tuple() | set() | frozenset() if depth < _DEEPEST:
            return [setting(each, "", depth + 1) for each in value]
    return f"<{type(value).__name__}>"


_TASK_INFO = ("exchange", "routing_key", "rate_limit")
_TASK_OPTIONS = frozenset(
    {*_TASK_INFO, "queue", "priority", "serializer", "time_limit", "soft_time_limit", "max_retries"}
    | {"default_retry_delay", "ignore_result", "acks_late", "concurrency_limit", "__doc__"}
)

Held = tuple[ClaimedJob, int | None, float | None]  # with its child's pid, and when it started if it has


class InspectCommands:
    def __init__(self, parts: WorkerContext, clock: Clock, revocations: Revocations) -> None:
        self._parts = parts
        self._clock = clock
        self._revocations = revocations

    def ping(self, **_: Any) -> dict[str, str]:
        """The main loop answers, so that one which is stuck fails a health check."""
        return self._parts.on_loop(lambda: {"ok": "pong"})

    def active(self, safe: bool | None = None, **_: Any) -> list[dict[str, Any]]:
        return [self._request(held, safe) for held in self._held() if held[2]]

    def reserved(self, **_: Any) -> list[dict[str, Any]]:
        return [self._request(held) for held in self._held() if not held[2]]

    def scheduled(self, **_: Any) -> list[dict[str, Any]]:
        """Delayed jobs wait in the store or the broker, and never in a worker."""
        return []

    def query_task(self, ids: str | list[str], **_: Any) -> dict[str, list[Any]]:
        wanted = {ids} if isinstance(ids, str) else set(ids)
        found = (held for held in self._held() if held[0].id in wanted)
        return {held[0].id: ["active" if held[2] else "reserved", self._request(held)] for held in found}

    def stack(self, task_id: str, **_: Any) -> dict[str, Any]:
        """Where a job that runs here is in its code. The loop goes on while the child is asked."""

        def connect() -> tuple[socket.socket, int, int] | None:
            for child in self._parts.pool.children.values():
                if child.pid and child.has_started and any(held == task_id for held, _ in child.held):
                    # A copy, since the loop closes its own if the child dies.
                    return child.channel.stack_socket.dup(), child.pid, child.dump_target
            return None

        if (found := self._parts.on_loop(connect)) is None:
            return {}
        with found[0]:
            return stack_answer(self._parts.info, request_stack(*found, task_id))

    def registered(
        self, taskinfoitems: list[str] | None = None, builtins: bool = False, **_: Any
    ) -> list[str]:
        lines = []
        for name, task in sorted(self._parts.app.tasks.items()):
            values = {
                item: getattr(task, item, None)
                for item in taskinfoitems or _TASK_INFO
                if item in _TASK_OPTIONS
            }
            info = " ".join(f"{item}={setting(each)}" for item, each in values.items() if each is not None)
            if builtins or not name.startswith(BUILT_IN_PREFIXES):
                lines.append(f"{name} [{info}]" if info else name)
        return lines

    def active_queues(self, **_: Any) -> list[dict[str, Any]]:
        return [queue_of(self._parts.sources[-1].describe(queue)) for queue in self._parts.info.queues]

    def revoked(self, **_: Any) -> list[str]:
        return self._revocations.ids()

    def clock(self, **_: Any) -> dict[str, int]:
        return {"clock": self._clock.value}

    def conf(self, with_defaults: bool = False, **_: Any) -> dict[str, Any]:
        app, missing = self._parts.app, object()
        return {
            name: setting(value, name)
            for name, value in app.conf.items()
            if with_defaults or value is not app.defaults.get(name, missing)
        }

    def report(self, **_: Any) -> dict[str, str]:
        lines = [
            f"software -> chervil:{__version__} py:{platform.python_version()}",
            f"platform -> system:{platform.system()} arch:{platform.machine()}",
            *(f"source   -> {fetcher.source.location}" for fetcher in self._parts.loop.fetchers),
            "",
            *(f"{name}: {value!r}" for name, value in sorted(self.conf().items())),
        ]
        return {"ok": "\n".join(lines)}

    def stats(self, **_: Any) -> dict[str, Any]:
        parts, usage = self._parts, resource.getrusage(resource.RUSAGE_SELF)
        source = urlsplit(parts.loop.fetchers[-1].source.location.partition(";")[0])
        return parts.on_loop(self._pool_stats) | {
            "pid": os.getpid(),
            "clock": str(self._clock.value),
            "uptime": round(time.time() - parts.info.started_at),
            "broker": {
                "transport": source.scheme,
                "hostname": source.hostname,
                "virtual_host": source.path[1:],
            },
            "sources": [fetcher.source.location for fetcher in parts.loop.fetchers],
            "rusage": {name[3:]: getattr(usage, name) for name in dir(usage) if name.startswith("ru_")},
        }

    def _pool_stats(self) -> dict[str, Any]:
        parts = self._parts
        children = parts.pool.children.values()
        pool = {
            "implementation": f"chervil:{parts.config.pool}",
            "max-concurrency": parts.info.concurrency,
            "processes": [child.pid for child in children if child.pid],
            "max-tasks-per-child": parts.config.max_tasks_per_child or "N/A",
        }
        total = {
            name: count
            for name, count in parts.catalog.dispatched.items()
            if count and name in parts.catalog.limits
        }
        return {"total": total, "pool": pool, "prefetch_count": sum(len(child.held) for child in children)}

    def _held(self) -> list[Held]:
        def look() -> list[Held]:
            found: list[Held] = []
            now = time.time()
            for child in self._parts.pool.children.values():
                self._parts.pool.outcomes += child.collect()
                started = len(child.held) - child.channel.unstarted()
                found += [
                    (job, child.pid, child.running_since.get(lease, now) if place < started else None)
                    for place, (lease, job) in enumerate(child.held.items())
                ]
            return found

        return self._parts.on_loop(look)

    def _request(self, held: Held, safe: bool | None = None) -> dict[str, Any]:
        job, pid, started_at = held
        call = self._parts.call_of(job) | ({} if safe else self._parts.arguments_of(job))
        return request_of(job, call, self._parts.config.name, pid, started_at)
