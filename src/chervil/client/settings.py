"""`app.conf`: its defaults, the spellings that a setting may have, and the check of its values."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from copy import copy
from datetime import UTC, timedelta, tzinfo
from operator import itemgetter
from typing import Any, Protocol
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from chervil.client.celery_settings import ROWS, Support
from chervil.exceptions import ImproperlyConfigured
from chervil.utils.redaction import quoted

AUTO = "auto"  # Celery's word for a concurrency that follows the CPU quota, as our default does

DEFAULTS: dict[str, Any] = {
    **{name: row.defaults[name] for name, row in ROWS.items()},
    # Where jobs go
    "store_url": None,
    "store_listen_url": None,
    "store_default_sqlite": True,
    "store_create": True,
    "store_pool_size": 10,
    "store_timeout": 8.0,
    "store_reconnect_backoff": 0.05,
    "store_reconnect_backoff_max": 1.0,
    "store_accept_risks": False,
    "store_credential_provider": None,
    "redis_backend_credential_provider": None,  # Celery reads it, but does not list it among its settings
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


# The type of each setting that is not text, by its default or, where that is None, by name.
_TYPES: dict[str, type] = {
    **{name: type(value) for name, value in DEFAULTS.items() if not isinstance(value, str | None)},
    **dict.fromkeys(
        (
            *("task_reject_on_worker_lost", "task_acks_on_failure", "task_acks_on_timeout"),
            *("result_persistent", "broker_connection_retry_on_startup", "worker_log_color"),
        ),
        bool,
    ),
    **dict.fromkeys(
        (
            *("task_time_limit", "task_soft_time_limit", "task_default_priority", "task_queue_max_priority"),
            *("result_failure_expires", "result_chord_expires", "redis_max_connections", "redis_port"),
            *("redis_db", "redis_socket_connect_timeout", "broker_port", "broker_pool_acquire_timeout"),
            *("beat_cron_starting_deadline", "beat_remote_control_max_tick_age", "worker_eta_task_limit"),
            *("worker_concurrency", "worker_processes", "worker_max_tasks_per_child"),
            "worker_max_memory_per_child",
        ),
        float,
    ),
    **dict.fromkeys(("redis_backend_use_ssl", "mongodb_backend_settings", "database_table_names"), dict),
    "result_accept_content": tuple,
}
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def typed(key: str, value: Any, defaults: Mapping[str, Any]) -> Any:
    """Reads a setting that was given as text, as those from the environment are. Blank text is unset."""
    if not isinstance(value, str) or (kind := _TYPES.get(key)) is None:
        return value
    if not (text := value.strip()):
        return copy(defaults[key])
    if text.lower() == "none":
        return None
    if key == "worker_concurrency" and text.lower() == AUTO:
        return AUTO
    if kind is bool:
        if text.lower() not in _TRUTHS:
            raise ImproperlyConfigured(f"The setting {key} takes True or False, and is some other text.")
        return _TRUTHS[text.lower()]
    if kind is tuple and not text.startswith("["):
        return tuple(filter(None, map(str.strip, text.split(","))))
    readers: tuple[Callable[[str], Any], ...] = (json.loads,) if kind in (tuple, dict) else (int, float)
    for read in readers:
        with suppress(ValueError):
            return read(text)
    wanted = "JSON if it is text" if kind in (tuple, dict) else "a number"
    wanted += f" or {AUTO!r}" if key == "worker_concurrency" else ""
    raise ImproperlyConfigured(f"The setting {key} takes {wanted}, and is some other text.")


Loader = Callable[[], Mapping[str, Any]]

_CELERY_VARIABLES = {"broker_url": "CELERY_BROKER_URL", "result_backend": "CELERY_RESULT_BACKEND"}
_URLS = frozenset({"store_url", "broker_url", "broker_read_url", "broker_write_url", "result_backend"})


class Observer(Protocol):
    """The app, which is told when its settings load or change."""

    def before_settings_load(self) -> None: ...

    def after_settings_load(self) -> None: ...

    def after_setting_change(self, key: str) -> None: ...


class Settings(MutableMapping[str, Any]):
    """Settings by attribute or key, under their new or old names.

    From strongest to weakest: the command line, what is set directly, a loaded object, and the defaults.
    Unknown keys are kept, since applications store their own here.
    """

    revision: int  # rises with every change, so that what is derived from settings can be cached
    overrides: dict[str, Any]  # from the command line
    pinned: dict[str, Any]  # values that have been acted on for good, so that a change is refused
    _defaults: Mapping[str, Any]
    _observer: Observer | None
    _changes: dict[str, Any]
    _added: list[Loader]
    _loaded: dict[str, Any] | None
    _load: Loader

    def __init__(self, defaults: Mapping[str, Any], observer: Observer | None = None) -> None:
        vars(self).update(revision=0, overrides={}, _defaults=defaults, _observer=observer)
        vars(self).update(_changes={}, _added=[], _loaded=None, _load=dict, pinned={})

    def load_from(self, load: Loader) -> None:
        """`load` is called on first use, when frameworks such as Django have been set up."""
        vars(self).update(_load=load, _loaded=None, revision=self.revision + 1)

    def unload(self) -> None:
        self.load_from(self._load)

    def add_defaults(self, defaults: Mapping[str, Any] | Loader) -> None:
        self._added.append(lambda: read_object(defaults() if callable(defaults) else defaults))
        self.unload()

    def override(self, settings: Mapping[str, Any]) -> None:
        """Leaves out those that are None, as flags that were not given are."""
        given = {key: value for key, value in settings.items() if value is not None}
        self.overrides.update({key: typed(key, value, self._defaults) for key, value in given.items()})
        self.touch()

    def peek(self, key: str) -> Any:
        """The value as far as it is known without loading anything."""
        return self._changes.get(key, self._loaded and self._loaded.get(key))

    def pin(self, key: str) -> Any:
        """The value without loading anything, for a use that cannot be undone."""
        known = self[key] if self.is_loaded else self._changes.get(key, self._defaults[key])
        return self.pinned.setdefault(key, known)

    def before_loading(self, key: str) -> Any:
        """The value apart from the loaded object, for a setting that decides which object that is."""
        return (self._read(self._added) | self._changes | self.overrides)[key]

    def first(self, *keys: str) -> Any:
        """The value of the first of these settings that is not None."""
        return next((value for key in keys if (value := self.get(key)) is not None), None)

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    @property
    def changed(self) -> list[str]:
        """The keys that are unknown, or differ from their defaults."""
        return [key for key in self if key not in self._defaults or self[key] != self._defaults[key]]

    def touch(self) -> None:
        """Invalidates everything that was cached from the settings."""
        vars(self)["revision"] += 1

    @property
    def zone(self) -> tzinfo:
        zone = self["timezone"] or UTC
        try:
            return zone if isinstance(zone, tzinfo) else ZoneInfo(zone)
        except (ZoneInfoNotFoundError, ValueError) as error:
            raise ImproperlyConfigured(
                f"timezone is {quoted(zone)}. Use a name such as 'Europe/Berlin'."
            ) from error

    @property
    def naive_zone(self) -> tzinfo:
        """The zone of a naive `eta` or `expires`. Celery reads one as UTC, whatever its `timezone` is."""
        return UTC if self.is_celery else self.zone

    @property
    def is_celery(self) -> bool:
        """Whether these are the settings of a `Celery` app, and not of a `Chervil` one."""
        return self._defaults is CELERY_DEFAULTS

    def load(self) -> dict[str, Any]:
        if self._loaded is None and self._observer:
            self._observer.before_settings_load()
        while self._loaded is None:  # again if an observer names another source
            vars(self)["_loaded"] = self._read_all()
            if self._observer:
                self._observer.after_settings_load()
        return self._loaded

    def reload(self, keys: Iterable[str]) -> None:
        """Reads these again from their source, which has changed."""
        if self._loaded is not None:
            fresh = self._read_all()
            for key in keys:
                self._loaded.pop(key, None)
                if key in fresh:
                    self._loaded[key] = fresh[key]
            self.touch()

    def _read_all(self) -> dict[str, Any]:
        return self._read((self._load, *self._added))  # as in Celery, added "defaults" win

    def _read(self, loaders: Iterable[Loader]) -> dict[str, Any]:
        # Copies, since programs change these in place, as in `conf.beat_schedule["name"] = ...`.
        loaded = {key: copy(each) if type(each) is dict else each for key, each in self._defaults.items()}
        loaded["store_url"] = os.environ.get("CHERVIL_STORE_URL")
        for load in loaders:
            loaded |= {key: typed(key, value, self._defaults) for key, value in load().items()}
        return loaded

    def __getitem__(self, key: str) -> Any:
        key = NEW_NAMES.get(key, key)
        if key in _URLS:
            return _stripped(self._look_up(key))
        return self._look_up(key)

    def _look_up(self, key: str) -> Any:
        if key in self.overrides:
            return self.overrides[key]
        variable = _CELERY_VARIABLES.get(key)
        if variable and self["read_celery_environment"] and os.environ.get(variable, "").strip():
            return os.environ[variable]
        if key in self._changes:
            return self._changes[key]
        loaded = self._loaded or self.load()
        return self._changes[key] if key in self._changes else loaded[key]  # loading runs receivers

    def __setitem__(self, key: str, value: Any) -> None:
        key = NEW_NAMES.get(key, key)
        self._changes[key] = typed(key, value, self._defaults)
        self.touch()
        if self._observer:
            self._observer.after_setting_change(key)

    def __delitem__(self, key: str) -> None:
        del self._changes[NEW_NAMES.get(key, key)]
        self.touch()

    def __iter__(self) -> Iterator[str]:
        return iter(self.load() | self._changes | self.overrides)

    def __len__(self) -> int:
        return len(self.load() | self._changes | self.overrides)

    def __getattr__(self, key: str) -> Any:
        if not key.startswith("_"):
            try:
                return self[key]
            except KeyError as error:
                if not self.is_loaded or error.args != (key,):  # a mistake in the user's own module
                    raise
        raise AttributeError(f"There is no setting {key!r}.")

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def __delattr__(self, key: str) -> None:
        del self[key]


def _stripped(url: Any) -> Any:
    """A URL from a file or a secret often ends in a newline. A broker's may be a list, or have semicolons."""
    if isinstance(url, list | tuple):
        return type(url)(map(_stripped, url))
    return re.sub(r"\s*;\s*(?=[\w+]+://)", ";", url.strip()) if isinstance(url, str) else url


# Python calls `__getattr__` only after a failed look-up, which costs several times the read itself.
for _key in DEFAULTS:
    setattr(Settings, _key, property(itemgetter(_key)))


def is_refused(conf: Settings, name: str) -> bool:
    row = ROWS[name]
    if row.support is not Support.REFUSED:
        return False
    value, default = conf[name], row.defaults[name]
    return value is not None and value != default and bool(row.matters(conf))


def refused_settings(conf: Settings) -> list[str]:
    """A message for each of Celery's settings that is set and cannot be honoured."""
    return [
        f"The setting {name} cannot be honoured. {ROWS[name].note}" for name in ROWS if is_refused(conf, name)
    ]


def check_settings(conf: Settings) -> None:
    """Never shows a value, which may be a password."""
    if refused := refused_settings(conf):
        raise ImproperlyConfigured(" ".join(refused))
    for name, used in conf.pinned.items():
        if conf[name] != used:
            raise ImproperlyConfigured(
                f"The setting {name} came too late to be honoured. Pass it to the app's constructor."
            )
    if conf.unknown_call_options not in ("raise", "warn"):
        raise ImproperlyConfigured("The setting unknown_call_options takes 'raise' or 'warn'.")
