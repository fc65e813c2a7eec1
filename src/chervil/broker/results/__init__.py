"""Result stores in Celery's format. `open_backend` picks one by its URL."""

from __future__ import annotations

from chervil.broker.results.base import Context, ResultBackend
from chervil.exceptions import ImproperlyConfigured
from chervil.utils.imports import require

# By the start of the URL: the module, its class, and the extra that it needs.
BACKENDS = {
    **dict.fromkeys(
        ("redis", "rediss", "sentinel", "socket"), (f"{__name__}.redis", "RedisBackend", "redis")
    ),
    "rpc": (f"{__name__}.rpc", "RpcBackend", "amqp"),
    "db": (f"{__name__}.sql", "SqlBackend", "sqlalchemy"),
    "cache": (f"{__name__}.memcached", "MemcachedBackend", "memcached"),
    "mongodb": (f"{__name__}.mongodb", "MongoBackend", "mongodb"),
    "django-db": ("chervil.contrib.django.results", "DjangoBackend", "django"),
}


def open_backend(context: Context) -> ResultBackend | None:
    """Checks the URL and returns its store, without connecting. None if results are not kept."""
    if context.url in ("", "disabled"):
        return None
    family = context.url.partition(":")[0].partition("+")[0].lower()
    if family not in BACKENDS:
        raise ImproperlyConfigured(
            f"There is no result backend called {family[:20]!r}. "
            "Use redis://, rpc://, db+postgresql:// or another db+ URL, "
            "cache+memcached://, mongodb:// or django-db."
        )
    module, name, extra = BACKENDS[family]
    backend: ResultBackend = getattr(require(module, f"A {family} result backend", extra), name)(context)
    return backend
