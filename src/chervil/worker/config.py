"""What a worker is to do: its flags and its app's settings, checked and worked out once."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from chervil import units
from chervil.exceptions import ImproperlyConfigured
from chervil.routes import queue_name
from chervil.settings import Settings

if TYPE_CHECKING:
    from chervil.app import Chervil

POOLS = ("prefork", "threads", "solo")
START_METHODS = ("fork", "spawn")
COROUTINES_PER_CHILD = 100


class Flags(Struct, kw_only=True):
    """What the command line said. None leaves the choice to the settings."""

    queues: Sequence[str] = ()
    hostname: str | None = None
    pool: str | None = None
    concurrency: int | None = None
    processes: int | None = None
    start_method: str | None = None
    shutdown_timeout: float | None = None
    max_tasks_per_child: int | None = None
    burst: bool = False
    beat: bool = False
    accept_store_risks: bool = False
    loglevel: str = "WARNING"
    metrics_port: int | None = None
    metrics_host: str | None = None


class WorkerConfig(Struct, frozen=True, kw_only=True):
    name: str
    queues: tuple[str, ...]
    pool: str
    slots: tuple[int, ...]  # for each child, the most jobs at once; only "threads" runs several sync ones
    start_method: str
    lease: float
    shutdown_timeout: float | None
    max_tasks_per_child: int | None
    burst: bool
    accept_store_risks: bool
    loglevel: str


def configure(app: Chervil, flags: Flags) -> WorkerConfig:
    conf = app.conf
    pool = _one_of("The pool", flags.pool or conf.worker_pool, POOLS)
    start_method = flags.start_method or conf.worker_pool_start_method
    shutdown_timeout = (
        conf.worker_shutdown_timeout if flags.shutdown_timeout is None else flags.shutdown_timeout
    )
    return WorkerConfig(
        name=_node_name(flags.hostname),
        queues=_queues(app, flags.queues),
        pool=pool,
        slots=_slots(
            app,
            pool,
            _count("The concurrency", flags.concurrency or conf.worker_concurrency),
            _count("The number of processes", flags.processes or conf.worker_processes),
        ),
        # Forking is unsafe on macOS once its system frameworks are loaded.
        start_method=_one_of(
            "The start method",
            start_method or ("fork" if sys.platform == "linux" else "spawn"),
            START_METHODS,
        ),
        lease=lease_seconds(conf),
        shutdown_timeout=None if shutdown_timeout is None else units.seconds("The timeout", shutdown_timeout),
        max_tasks_per_child=_count(
            "max_tasks_per_child", flags.max_tasks_per_child or conf.worker_max_tasks_per_child
        ),
        burst=flags.burst,
        accept_store_risks=flags.accept_store_risks or conf.store_accept_risks,
        loglevel=flags.loglevel,
    )


def lease_seconds(conf: Settings) -> float:
    lease = units.seconds("worker_lease", conf.worker_lease)
    if lease < 1:
        raise ImproperlyConfigured(
            f"worker_lease must be 1 s or more, to outlast a hiccup. It is {lease:g} s."
        )
    return lease


def _queues(app: Chervil, asked: Sequence[str]) -> tuple[str, ...]:
    queues = asked or [app.conf.task_default_queue, *(app.conf.task_queues or ()), *app.handlers]
    return tuple(dict.fromkeys(units.name("A queue's name", queue_name(queue)) for queue in queues))


def _slots(app: Chervil, pool: str, concurrency: int | None, processes: int | None) -> tuple[int, ...]:
    kinds = {task.is_async for task in app.tasks.values()}
    kinds |= {handler.needs_loop for handler in app.handlers.values()}
    coroutines = max([COROUTINES_PER_CHILD, *(handler.batch_size for handler in app.handlers.values())])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if pool == "solo":
        if (concurrency or 1) > 1 or (processes or 1) > 1:
            raise ImproperlyConfigured(
                "The solo pool runs one job at a time. Drop -c, or choose another pool."
            )
        return (1,)
    if pool == "threads":
        processes = processes or 1
        concurrency = concurrency or max(cores, processes)
    elif concurrency is None:
        return (coroutines if True in kinds else 1,) * (processes or cores)
    elif processes is None:
        processes = min(cores, concurrency) if kinds == {True} else concurrency
    elif True not in kinds:
        concurrency = min(concurrency, processes)
    processes = min(processes, concurrency)
    each, extra = divmod(concurrency, processes)
    return tuple(each + (index < extra) for index in range(processes))


def _node_name(pattern: str | None) -> str:
    """As in Celery, %h is the host, %n its first label and %d its domain."""
    host = socket.gethostname()
    first, _, domain = host.partition(".")
    name = pattern if pattern and "@" in pattern else f"chervil@{pattern or '%h'}"
    return name.replace("%h", host).replace("%n", first).replace("%d", domain)


def _count(what: str, value: object) -> int | None:
    return units.whole_number(what, value, 1) if value else None


def _one_of(what: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ImproperlyConfigured(f"{what} must be one of {', '.join(choices)}, not {value!r}.")
    return value
