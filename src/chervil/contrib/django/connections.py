"""Keeps Django's connections from crossing a fork, or going stale between two jobs."""

from __future__ import annotations

import multiprocessing
import os
from contextlib import suppress
from typing import Any

from asgiref.sync import SyncToAsync
from django.core.cache import close_caches
from django.db import Error, connections

from chervil import signals
from chervil.task import Task

_running_coroutines: set[object] = set()


def close_before_forks() -> None:
    """Only this process's forks: a task that forks may be inside a transaction."""
    if multiprocessing.parent_process():  # a spawned child, which hears the worker's signals too
        return
    supervisor = os.getpid()

    def close() -> None:
        if os.getpid() == supervisor:
            for connection in connections.all(initialized_only=True):
                with suppress(Error):
                    connection.close()
                    if connection.settings_dict["OPTIONS"].get("pool"):
                        connection.close_pool()  # its threads would not survive
            close_caches()

    os.register_at_fork(before=close)


def close_around_tasks() -> None:
    """Connected late, so that these come after the project's own receivers, which may run queries."""
    signals.task_prerun.connect(_at_edge_of_task)
    signals.task_postrun.connect(_at_edge_of_task)


def _at_edge_of_task(signal: signals.Signal, sender: Task, task_id: str, **_: Any) -> None:
    if not sender.request.is_eager:
        at_edge_of_job(task_id, sender.is_async, signal is signals.task_prerun)


def at_edge_of_job(key: object, is_async: bool, is_start: bool) -> None:
    if not is_async:
        _release()
        return
    # Coroutines share the connections of the one thread on which Django runs their queries.
    _running_coroutines.discard(key)
    SyncToAsync.single_thread_executor.submit(_release, only_broken=bool(_running_coroutines))
    if is_start:
        _running_coroutines.add(key)


def _release(only_broken: bool = False) -> None:
    for connection in connections.all(initialized_only=True):
        if connection.connection is None or connection.in_atomic_block:  # as it is in a TestCase
            continue
        with suppress(Error):
            if only_broken:
                if connection.errors_occurred and not connection.is_usable():
                    connection.close()
            elif connection.settings_dict["CONN_HEALTH_CHECKS"]:  # only then is it safe to keep one
                connection.close_if_unusable_or_obsolete()
            else:
                connection.close()
    if not only_broken:
        close_caches()
