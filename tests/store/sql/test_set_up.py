"""Setting a store up, telling apps apart, and changing format."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from chervil.exceptions import ImproperlyConfigured, StoreError
from chervil.store import open_store
from chervil.store.protocol import StoreOptions
from chervil.store.records import FORMAT_VERSION, State, Unique
from chervil.store.sql import schema
from tests.support.stores import add, drain, job


@pytest.fixture
def sql(store_url):
    """Runs a statement from outside, in which {} is the store's prefix."""
    address, _, prefix = store_url.partition("?prefix=")
    if address.startswith("sqlite"):
        connection = sqlite3.connect(address.removeprefix("sqlite:///"), isolation_level=None)
    else:
        connection = psycopg.connect(address, autocommit=True)
    with closing(connection):
        yield lambda statement: connection.execute(statement.format(prefix or "chervil"))


def start_together(store_url, count):
    gate = threading.Barrier(count)

    def start(number):
        with closing(open_store(store_url)) as store:
            gate.wait()
            add(store, job(f"job{number}"))

    with ThreadPoolExecutor(count) as threads:
        list(threads.map(start, range(count)))


def test_there_is_a_migration_for_each_format():
    assert len(schema.MIGRATIONS) == FORMAT_VERSION


def test_ten_clients_can_set_a_store_up_at_once(store, store_url):
    start_together(store_url, 10)
    assert store.count() == {"q": {State.WAITING: 10}}


def test_newer_clients_migrate_once_and_an_older_one_then_refuses(store, store_url, sql, monkeypatch):
    add(store, job("old"))
    with monkeypatch.context() as newer:
        step = ("ALTER TABLE {jobs} ADD COLUMN colour <TEXT>",)  # fails if it runs twice
        newer.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, step])
        start_together(store_url, 5)
    assert sql("SELECT count(*) FROM {}_jobs WHERE colour IS NULL").fetchall() == [(6,)]
    store.close()
    with pytest.raises(StoreError, match=rf"format {FORMAT_VERSION + 1}.*Upgrade"):
        add(store, job("refused"))
    assert sql("SELECT count(*) FROM {}_jobs").fetchall() == [(6,)]


def test_a_client_that_may_not_create_creates_nothing(store, store_url, tmp_path):
    with closing(open_store(store_url, StoreOptions(create=False))) as reader:
        for _ in range(2):
            with pytest.raises(StoreError, match="no Chervil store"):
                reader.count()
        assert list(tmp_path.iterdir()) == []
        add(store, job("a"))
        assert reader.count() == {"q": {State.WAITING: 1}}


def test_prefixes_share_a_database_and_nothing_else(store, store_url):
    other_url = f"{store_url}_b" if "prefix=" in store_url else f"{store_url}?prefix=b"
    with closing(open_store(other_url)) as other:
        add(store, job("a", unique=Unique("key")))
        add(other, job("a"), job("b", unique=Unique("key")))
        assert (drain(store), drain(other)) == (["a"], ["a", "b"])


@pytest.mark.parametrize("prefix", ["", "Shop", "a-b", "1st", "a%20b", "x" * 41, "pg_x", "sqlite"])
def test_a_prefix_that_cannot_name_tables_is_refused(store_url, prefix):
    with pytest.raises(ImproperlyConfigured, match="prefix"):
        open_store(f"{store_url.partition('?')[0]}?prefix={prefix}")
