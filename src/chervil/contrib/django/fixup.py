"""Ties an app to its Django project, and closes Django's connections around forks and jobs.

Django is imported inside functions, since a settings module may import the app, or Django be missing.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
import warnings
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from chervil import signals
from chervil.app.task import Task
from chervil.contrib.django.task import DjangoTask
from chervil.exceptions import FixupWarning, ImproperlyConfigured
from chervil.telemetry.hooks import handler_edge

if TYPE_CHECKING:
    from chervil.app import Chervil

_running_coroutines: set[object] = set()


def install(app: Chervil) -> None:
    if "django" not in sys.modules and find_spec("django") is None:
        warnings.warn("DJANGO_SETTINGS_MODULE is set, but Django is not installed.", FixupWarning, 3)
        return
    if app.task_cls is Task:
        app.task_cls = DjangoTask
    app.default_packages = _installed_apps
    signals.import_modules.connect(_set_up_and_check)
    signals.celeryd_init.connect(_require_apps)
    signals.beat_init.connect(_require_apps)
    signals.worker_init.connect(_worker_starts)
    signals.worker_process_init.connect(close_around_tasks)
    handler_edge.connect(_around_handler)


def set_up() -> None:
    import django
    from django.apps import apps

    if not (apps.ready or apps.loading):
        django.setup()


def _installed_apps() -> list[str]:
    from django.apps import apps

    set_up()
    return [config.name for config in apps.get_app_configs()]


def _set_up_and_check(**_: Any) -> None:
    from django.apps import apps
    from django.core.checks import run_checks

    set_up()
    if apps.ready and not os.environ.get("CELERY_SKIP_CHECKS"):
        run_checks()  # which imports the URLs, and so any task that only a view imports


def _require_apps(**_: Any) -> None:
    """Stops the process if `django.setup()` failed earlier. The apps then count as loading for ever."""
    from django.apps import apps

    if not apps.ready:
        raise ImproperlyConfigured("django.setup() failed earlier, so the project's apps are not loaded")


def _worker_starts(sender: Any, **_: Any) -> None:
    if sender.app.conf.result_backend == "django-db" and sender.app.client.keeps_records:
        from chervil.contrib.django.results import RowWriter

        RowWriter(sender.app).connect()
    close_before_forks()


def _around_handler(sender: Any, call: int, is_start: bool, **_: Any) -> None:
    _around_job(call, sender.is_async, is_start)


def close_before_forks() -> None:
    """Closes connections when the supervisor forks, but not when a task does: it may be in a transaction."""
    from django.core.cache import close_caches
    from django.db import Error, connections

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


def close_around_tasks(**_: Any) -> None:
    """Connects the receivers that close connections: late, so that they follow the project's own."""
    signals.task_prerun.connect(_around_task)
    signals.task_postrun.connect(_around_task)


def _around_task(signal: signals.Signal, sender: Task, task_id: str, **_: Any) -> None:
    if not sender.request.is_eager:
        _around_job(task_id, sender.is_async, signal is signals.task_prerun)


def _around_job(key: object, is_async: bool, is_start: bool) -> None:
    from asgiref.sync import SyncToAsync

    if not is_async:
        _close_connections()
        return
    # Coroutines share the connections of the one thread on which Django runs their queries.
    _running_coroutines.discard(key)
    SyncToAsync.single_thread_executor.submit(_close_connections, only_broken=bool(_running_coroutines))
    if is_start:
        _running_coroutines.add(key)


def _close_connections(only_broken: bool = False) -> None:
    from django.core.cache import close_caches
    from django.db import Error, connections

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
