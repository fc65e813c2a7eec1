"""How many connections a producer, a waiter and a worker keep, as the server counts them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
import redis

from chervil.client import batcher
from chervil.store import common
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

OTHERS = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""


@pytest.fixture(params=["redis", "postgres"])
def counted(request):
    """A store's URL, and a function that counts the connections to it."""
    if request.param == "redis":
        with RedisServer() as server, closing(redis.Redis.from_url(server.url)) as client:
            yield server.url, lambda: len(client.client_list()) - 1
    else:
        url = request.getfixturevalue("postgres_server").new_database()
        with psycopg.connect(url, autocommit=True) as connection:
            yield url, lambda: connection.execute(OTHERS).fetchone()[0]


def from_threads(call):
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(call, range(200)))


def test_a_producer_keeps_one_a_waiter_two_and_a_worker_three(project, counted, monkeypatch):
    monkeypatch.setattr(common, "SPARE_SECONDS", 0.1)
    monkeypatch.setattr(batcher, "OVERDUE_SECONDS", 60.0)
    url, count = counted
    core = project.load("core", url)
    from_threads(lambda _: core.app.client.store.count())  # these share no trip
    assert count() > 1
    wait_until(lambda: count() == 1)

    results = from_threads(lambda number: core.add.delay(number, 1))
    wait_until(lambda: count() == 1)

    project.worker("-c", "2")
    assert from_threads(lambda number: results[number].get(30)) == list(range(1, 201))
    wait_until(lambda: count() == 2 + 3)
