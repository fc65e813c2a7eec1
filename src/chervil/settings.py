"""An app's configuration, `app.conf`, with its defaults and the few in which `Celery` differs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from datetime import UTC, timedelta, tzinfo
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from chervil.exceptions import ImproperlyConfigured

DEFAULTS: dict[str, Any] = {
    # Where jobs go
    "store_url": None,
    "store_default_sqlite": True,
    "store_create": True,
    "store_pool_size": 10,
    "store_timeout": 8.0,
    "store_reconnect_backoff": 0.05,
    "store_reconnect_backoff_max": 1.0,
    "store_accept_risks": False,
    "broker_url": None,
    "result_backend": None,
    "read_celery_environment": False,
    # Tasks
    "imports": (),
    "include": (),
    "name_main_after_app": False,
    "task_default_queue": "default",
    "task_default_priority": None,
    "task_default_rate_limit": None,
    "task_queues": None,
    "task_routes": None,
    "task_acks_late": True,
    "task_time_limit": None,
    "task_soft_time_limit": None,
    "task_track_started": False,
    "task_always_eager": False,
    "task_eager_propagates": False,
    "priority_order": "higher_first",
    "unknown_call_options": "raise",
    "unknown_task_grace": timedelta(minutes=10),
    "timezone": None,
    # Results
    "task_ignore_result": False,
    "result_expires": timedelta(hours=1),
    "result_needs_backend": False,
    "dead_letter_expires": timedelta(days=14),
    "max_stream_bytes": 64 * 2**20,
    "queue_events_linger": timedelta(hours=1),
    # Payloads
    "task_serializer": "json",
    "result_serializer": "json",
    "task_compression": None,
    "result_compression": None,
    "accept_content": ("json",),
    "result_accept_content": None,
    "max_payload_bytes": 10 * 2**20,
    "signing_keys": None,
    "verify_signatures": True,
    "encryption_keys": None,
    # Schedules
    "beat_schedule": None,
    "beat_grace": 10.0,
    "beat_cron_starting_deadline": None,
    "beat_max_loop_interval": 300.0,
    "beat_schedule_filename": "celerybeat-schedule",
    # Monitoring
    "metrics_prefix": "chervil",
    # Workers
    "worker_pool": "prefork",
    "worker_concurrency": None,
    "worker_processes": None,
    "worker_pool_start_method": None,
    "worker_max_tasks_per_child": None,
    "worker_lease": 15.0,
    "worker_shutdown_timeout": 25.0,
    "worker_hijack_root_logger": True,
    "worker_log_json": False,
    "worker_log_format": "[%(asctime)s: %(levelname)s/%(processName)s] %(message)s",
    "worker_task_log_format": (
        "[%(asctime)s: %(levelname)s/%(processName)s] %(task_name)s[%(task_id)s]: %(message)s"
    ),
}

CELERY_DEFAULTS: dict[str, Any] = DEFAULTS | {
    "task_default_queue": "celery",
    "store_default_sqlite": False,
    "result_expires": timedelta(days=1),
    "result_needs_backend": True,
    "priority_order": None,
    "worker_shutdown_timeout": None,
    "unknown_call_options": "warn",
    "name_main_after_app": True,
    "read_celery_environment": True,
}

_CELERY_VARIABLES = {"broker_url": "CELERY_BROKER_URL", "result_backend": "CELERY_RESULT_BACKEND"}


class Settings(MutableMapping[str, Any]):
    """Settings by attribute or key. What is set directly wins over a loaded object, and that over defaults.

    Unknown keys are kept, since applications store their own here.
    """

    revision: int  # rises with every change, so that what is derived from settings can be cached
    _defaults: Mapping[str, Any]
    _changes: dict[str, Any]
    _loaded: dict[str, Any] | None
    _load: Callable[[], Mapping[str, Any]]

    def __init__(self, defaults: Mapping[str, Any]) -> None:
        vars(self).update(revision=0, _defaults=defaults, _changes={}, _loaded=None, _load=dict)

    def load_from(self, load: Callable[[], Mapping[str, Any]]) -> None:
        """`load` is called on first use, when frameworks such as Django have been set up."""
        vars(self).update(_load=load, _loaded=None, revision=self.revision + 1)

    @property
    def zone(self) -> tzinfo:
        zone = self["timezone"] or UTC
        try:
            return zone if isinstance(zone, tzinfo) else ZoneInfo(zone)
        except (ZoneInfoNotFoundError, ValueError) as error:
            raise ImproperlyConfigured(
                f"timezone is {zone!r}. Use a name such as 'Europe/Berlin'."
            ) from error

    def _base(self) -> dict[str, Any]:
        if self._loaded is None:
            environment = {"store_url": os.environ.get("CHERVIL_STORE_URL")}
            vars(self)["_loaded"] = {**self._defaults, **environment, **self._load()}
        assert self._loaded is not None
        return self._loaded

    def __getitem__(self, key: str) -> Any:
        variable = _CELERY_VARIABLES.get(key)
        if variable and self["read_celery_environment"] and os.environ.get(variable):
            return os.environ[variable]
        return self._changes[key] if key in self._changes else self._base()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._changes[key] = value
        vars(self)["revision"] += 1

    def __delitem__(self, key: str) -> None:
        del self._changes[key]
        vars(self)["revision"] += 1

    def __iter__(self) -> Iterator[str]:
        return iter(self._base() | self._changes)

    def __len__(self) -> int:
        return len(self._base() | self._changes)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self:
            raise AttributeError(f"There is no setting {key!r}.")
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def __delattr__(self, key: str) -> None:
        del self[key]


def read_object(source: object, namespace: str | None = None) -> dict[str, Any]:
    """The settings in a mapping, module, class or instance: with a namespace, those named `NAMESPACE_*`."""
    prefix = f"{namespace.rstrip('_').lower()}_" if namespace else ""
    keys = source if isinstance(source, Mapping) else dir(source)
    return {
        key.lower().removeprefix(prefix): source[key] if isinstance(source, Mapping) else getattr(source, key)
        for key in keys
        if key.lower().startswith(prefix) and not key.startswith("_")
    }
