"""Ties an app to the Django project around it. Django itself is imported only when it is needed."""

from __future__ import annotations

import os
import sys
import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from chervil import signals
from chervil.contrib.django.task import DjangoTask
from chervil.exceptions import FixupWarning, ImproperlyConfigured
from chervil.task import Task
from chervil.telemetry.hooks import handler_edge

if TYPE_CHECKING:
    from chervil.app import Chervil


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
    signals.worker_process_init.connect(_child_starts)
    handler_edge.connect(_at_edge_of_handler)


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
    """After a failed `django.setup()` the apps count as loading for ever, so `set_up` does not try again."""
    from django.apps import apps

    if not apps.ready:
        raise ImproperlyConfigured("django.setup() failed earlier, so the project's apps are not loaded")


def _worker_starts(sender: Any, **_: Any) -> None:
    from chervil.contrib.django import connections

    if sender.app.conf.result_backend == "django-db" and not sender.app.conf.sends_messages:
        from chervil.contrib.django.rows import RowWriter

        RowWriter(sender.app).connect()
    connections.close_before_forks()


def _at_edge_of_handler(sender: Any, call: int, is_start: bool, **_: Any) -> None:
    from chervil.contrib.django import connections

    connections.at_edge_of_job(call, sender.is_async, is_start)


def _child_starts(**_: Any) -> None:
    from chervil.contrib.django import connections

    connections.close_around_tasks()
