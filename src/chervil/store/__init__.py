"""Stores keep job records. `open_store` picks one by its URL."""

from __future__ import annotations

from importlib import import_module

from chervil.exceptions import ImproperlyConfigured, MissingExtra
from chervil.store.protocol import Store, StoreOptions

_SQLITE = ("chervil.store.sql.sqlite", None)
_POSTGRES = ("chervil.store.sql.postgres", "postgres")
_REDIS = ("chervil.store.redis", "redis")
_MODULE_AND_EXTRA = {
    "sqlite": _SQLITE,
    "postgres": _POSTGRES,
    "postgresql": _POSTGRES,
    **dict.fromkeys(("redis", "rediss", "valkey", "valkeys"), _REDIS),
    "django": ("chervil.contrib.django.store", "django"),
}


def open_store(url: str, options: StoreOptions | None = None) -> Store:
    """Checks the URL and returns its store, without connecting."""
    url = url.strip()
    scheme, separator, _ = url.partition("://")
    family = scheme.partition("+")[0].lower()
    if not separator or family not in _MODULE_AND_EXTRA:
        # Only the scheme is quoted: the rest may hold a password.
        problem = (
            f"has the unknown scheme {scheme!r}" if separator else "has no scheme" if url else "is empty"
        )
        raise ImproperlyConfigured(
            f"The store URL {problem}. Use sqlite:///jobs.db, redis://host/0 or postgresql://host/database."
        )
    module_name, extra = _MODULE_AND_EXTRA[family]
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if extra is None:
            raise
        raise MissingExtra.naming(f"A {family}:// store", extra) from error
    options = options or StoreOptions()
    store: Store = module.open_url(url, options)
    if not is_in_memory(store):  # which stands in for any store in a test
        _refuse_unused(store, options)
    return store


def _refuse_unused(store: Store, options: StoreOptions) -> None:
    if options.listen_url and not store.location.startswith("postgres"):
        raise ImproperlyConfigured(
            f"store_listen_url is for PostgreSQL, and the store is {store.location}. Remove it."
        )
    if options.credentials and not has_server(store):
        raise ImproperlyConfigured(
            f"store_credential_provider is for a server, and the store is {store.location}. Remove it."
        )


def has_server(store: Store) -> bool:
    return not store.location.startswith("sqlite:")


def is_in_memory(store: Store) -> bool:
    return store.location.partition("?")[0] == "sqlite:///:memory:"
