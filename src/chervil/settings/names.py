"""The spellings that a setting may have, and how to find settings in a user's object."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from chervil.settings.defaults import DEFAULTS

# How names began before Celery 4.
_OLD_SECTIONS = {
    "task_": "celery_",
    "worker_": "celeryd_",
    "beat_": "celerybeat_",
    "broker_": "broker_",
}
_RENAMED = {
    "celery_max_cached_results": "result_cache_max",
    "celery_task_result_expires": "result_expires",
    "celery_result_dburi": "database_url",
    "celery_result_engine_options": "database_engine_options",
    "celery_result_db_short_lived_sessions": "database_short_lived_sessions",
    "celery_result_db_tablenames": "database_table_names",
    "celery_message_compression": "task_compression",
    "celery_eager_propagates_exceptions": "task_eager_propagates",
    "celery_send_task_sent_event": "task_send_sent_event",
    "celery_disable_rate_limits": "worker_disable_rate_limits",
    "celery_enable_remote_control": "worker_enable_remote_control",
    "celery_redirect_stdouts": "worker_redirect_stdouts",
    "celery_redirect_stdouts_level": "worker_redirect_stdouts_level",
    "celery_send_events": "worker_send_task_events",
    "celeryd_task_time_limit": "task_time_limit",
    "celeryd_task_soft_time_limit": "task_soft_time_limit",
    "celeryd_worker_lost_wait": "worker_lost_wait",
}


def _spellings() -> Iterator[tuple[str, str]]:
    for name in DEFAULTS:
        section = name[: name.find("_") + 1]
        if section in _OLD_SECTIONS:
            yield _OLD_SECTIONS[section] + name.removeprefix(section), name
    yield from _RENAMED.items()
    for name in DEFAULTS:
        yield from ((f"celery_{name}", name), (f"chervil_{name}", name))


NEW_NAMES = {spelling.upper(): name for spelling, name in _spellings()}


def read_object(source: object, namespace: str | None = None) -> dict[str, Any]:
    """The settings in a mapping, module, class or instance. `NAMESPACE_*` wins over other spellings."""

    def value(key: str) -> Any:
        return source[key] if isinstance(source, Mapping) else getattr(source, key)

    keys = [key for key in (source if isinstance(source, Mapping) else dir(source)) if key[:1] != "_"]
    found = {"timezone": value("TIME_ZONE")} if "TIME_ZONE" in keys else {}  # Django's
    found |= {NEW_NAMES[key]: value(key) for key in keys if key in NEW_NAMES}
    found |= {key: value(key) for key in keys if key in DEFAULTS or not (namespace or key in NEW_NAMES)}
    if namespace:
        prefix = f"{namespace.rstrip('_').lower()}_"
        found |= {key[len(prefix) :].lower(): value(key) for key in keys if key.lower().startswith(prefix)}
    return found
