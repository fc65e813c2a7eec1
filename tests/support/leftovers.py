"""What a store holds, read behind its back, to show that nothing is left once all has expired."""

import sqlite3
from contextlib import closing
from urllib.parse import parse_qsl, urlencode, urlsplit

# Rows shown of each table. Tests sift these, so there must be room for all that a test can leave.
SAMPLE = 1_000
RECEIPTS = "chervil.receipts"  # they outlast any test; `receipts_in` counts them


def leftovers(store_url):
    """Describes every key, or some rows of every table, but for the store's own status and receipts.

    Limits, and map entries with no time to live, stay until they are removed, so they are listed too.
    """
    url, server_url, prefix = _parts(store_url)
    if url.scheme == "sqlite":
        with closing(sqlite3.connect(url.path[1:])) as connection:
            return _rows(connection, prefix, "SELECT name FROM sqlite_master WHERE type = 'table'")
    if url.scheme.startswith("postgres"):
        import psycopg

        with psycopg.connect(server_url, autocommit=True) as connection:
            return _rows(connection, prefix, "SELECT tablename FROM pg_tables")
    return _keys(server_url, prefix)


def receipts_in(store_url):
    """How many receipts a Redis or PostgreSQL store holds."""
    url, server_url, prefix = _parts(store_url)
    if url.scheme.startswith("postgres"):
        import psycopg

        with psycopg.connect(server_url, autocommit=True) as connection:
            return connection.execute(f"SELECT FROM {prefix}_entries WHERE space = '{RECEIPTS}'").rowcount
    import redis

    with redis.Redis.from_url(server_url) as client:
        return sum(field.startswith(b"sender:") for field in client.hkeys(f"{{{prefix}}}:store"))


def _parts(store_url):
    url = urlsplit(store_url)
    parameters = dict(parse_qsl(url.query))
    prefix = parameters.pop("prefix", "chervil")
    return url, url._replace(query=urlencode(parameters)).geturl(), prefix


def _rows(connection, prefix, listing):
    tables = {name for (name,) in connection.execute(listing) if name.startswith(f"{prefix}_")}
    status = f"{prefix}_status"
    assert status in tables, f"There is no store with the prefix {prefix!r}"
    return [
        f"{table}: {row}"
        for table in sorted(tables - {status})
        for row in connection.execute(f'SELECT * FROM "{table}" LIMIT {SAMPLE}')
        if row[0] != RECEIPTS
    ]


def _keys(server_url, prefix):
    import redis

    with redis.Redis.from_url(server_url) as client:
        keys = {key.decode(errors="replace") for key in client.scan_iter(f"{{{prefix}}}:*", count=10_000)}
    return sorted(keys - {f"{{{prefix}}}:store"})
