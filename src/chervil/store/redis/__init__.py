"""The Redis store."""

from __future__ import annotations

from chervil.store.protocol import Store, StoreOptions
from chervil.store.redis.address import parse_url
from chervil.store.redis.store import RedisStore


def open_url(url: str, options: StoreOptions) -> Store:
    return RedisStore(parse_url(url), options)
