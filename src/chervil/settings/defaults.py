"""Our own settings, those of Celery's whose default differs, and the few in which `Celery` differs."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from chervil.settings.table import ROWS

DEFAULTS: dict[str, Any] = {
    **{name: row.defaults[name] for name, row in ROWS.items()},
    # Where jobs go
    "store_url": None,
    "store_default_sqlite": True,
    "store_create": True,
    "store_pool_size": 10,
    "store_timeout": 8.0,
    "store_reconnect_backoff": 0.05,
    "store_reconnect_backoff_max": 1.0,
    "store_accept_risks": False,
    "read_celery_environment": False,
    # Tasks
    "name_main_after_app": False,
    "task_default_queue": "default",
    "task_acks_late": True,
    "priority_order": "higher_first",
    "unknown_call_options": "raise",
    "unknown_task_grace": timedelta(minutes=10),
    # Results
    "result_expires": timedelta(hours=1),
    "result_needs_backend": False,
    "dead_letter_expires": timedelta(days=14),
    "max_stream_bytes": 64 * 2**20,
    "queue_events_linger": timedelta(hours=1),
    # Payloads
    "max_payload_bytes": 10 * 2**20,
    "signing_keys": None,
    "verify_signatures": True,
    "encryption_keys": None,
    # Schedules
    "beat_grace": 10.0,
    "beat_max_loop_interval": 300.0,
    # Monitoring
    "metrics_prefix": "chervil",
    # Workers
    "worker_processes": None,
    "worker_pool_start_method": None,
    "worker_lease": 15.0,
    "worker_shutdown_timeout": 25.0,
    "worker_terminate_grace": 10.0,
    "worker_log_file": None,
    "worker_log_json": False,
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
