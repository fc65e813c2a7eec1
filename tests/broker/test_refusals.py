"""What a broker or a result backend refuses for good fails one task, and stops no worker."""

import pytest
import redis
import sqlalchemy

from chervil import exceptions
from chervil.broker.dead_letters import oldest_letters
from chervil.exceptions import InvalidOption, MessageRefused, ResultRefused, StoreError
from tests.apps.wire import Refused
from tests.support.brokers import MemcachedServer
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

PATIENCE = 30


@pytest.fixture
def own_redis():
    with RedisServer() as server, redis.Redis.from_url(server.url) as server.client:
        yield server


def check_that_a_large_result_fails_its_task_alone(fleet, size):
    t, worker = fleet.producer(), fleet.worker("-c", 1)
    results = t.repeat.delay_many([("x", 1), ("x", size), ("x", 2)])
    chained = (t.repeat.s("x", size) | t.mark.s()).on_error(t.on_error.s("large")).delay()
    small, large, later = (
        t.app.AsyncResult(each).get(timeout=PATIENCE, propagate=False) for each in results.ids
    )
    assert (small, type(large), later) == ("x", exceptions.ResultRefused, "xx")
    with pytest.raises(exceptions.ResultRefused):
        t.app.AsyncResult(chained.id).get(timeout=PATIENCE)
    assert fleet.wait_for("errback")[0].error == "ResultRefused"
    wait_until(lambda: t.app.client.broker.transport.size(f"{fleet.queue}.dead") == 2)
    assert not fleet.ledger("start")
    assert "Lost" not in worker.log
    return t


def test_a_result_too_large_for_memcached(new_fleet):
    with MemcachedServer("-I", "512k") as server:
        t = check_that_a_large_result_fails_its_task_alone(new_fleet(backend=server.url), 600_000)
        with pytest.raises(ResultRefused):
            t.chord([t.repeat.s("x", 600_000), t.add.s(1, 1)], t.echo.s()).delay().get(timeout=PATIENCE)


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_result_that_a_table_does_not_take(new_fleet, request, tmp_path, database):
    if database == "sqlite":
        url, blob = f"sqlite:///{tmp_path / 'results.db'}", "BLOB"
    else:
        url = request.getfixturevalue("postgres_server").new_database().replace(":", "+psycopg:", 1)
        blob = "BYTEA"
    engine = sqlalchemy.create_engine(url)
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE TABLE celery_taskmeta (id INTEGER PRIMARY KEY, task_id TEXT UNIQUE, status TEXT, "
            f"result {blob} CHECK (length(result) < 5000), date_done TIMESTAMP, traceback TEXT)"
        )
        if database == "postgres":
            connection.exec_driver_sql("CREATE SEQUENCE task_id_sequence")
    engine.dispose()
    check_that_a_large_result_fails_its_task_alone(new_fleet(backend=f"db+{url}"), 10_000)


def test_an_id_that_the_backend_cannot_keep_is_refused_at_the_call(new_fleet):
    fleet = new_fleet()
    with MemcachedServer() as memcached:
        for backend in ("db+sqlite://", memcached.url):
            t = fleet.producer(backend=backend)
            with pytest.raises(InvalidOption, match="cannot keep"):
                t.add.apply_async((1, 1), task_id="x" * 300)
            t.add.apply_async((1, 1), task_id="x" * 300, ignore_result=True)
            assert t.app.client.broker.transport.purge(fleet.queue) == 1


def test_on_redis_a_key_of_another_type_stops_nothing(new_fleet, own_redis):
    fleet = new_fleet(broker=own_redis.url, backend=own_redis.url)
    for key in ("taken", f"{fleet.queue}.dead", "celery-task-meta-clash"):
        own_redis.client.hset(key, "someone", "else's")
    t, worker = fleet.producer(), fleet.worker("-c", 1)
    with pytest.raises(MessageRefused, match="WRONGTYPE"):
        t.add.apply_async((1, 1), queue="taken")
    with pytest.raises(Refused):
        t.fail.delay().get(timeout=PATIENCE)
    assert t.add.apply_async((1, 2), task_id="clash").get(timeout=PATIENCE) == 3

    lost = t.add.s(1).set(queue="taken")
    with pytest.raises(MessageRefused, match="WRONGTYPE"):
        t.app.AsyncResult((t.add.s(1, 1) | lost | t.add.s(1)).delay().id).get(timeout=PATIENCE)
    for member in (t.add.s(1, 1) | t.group([lost.clone(), lost.clone()])).delay().results:
        assert isinstance(member.get(timeout=PATIENCE, propagate=False), MessageRefused)
    with pytest.raises(MessageRefused, match="WRONGTYPE"):
        t.chord([t.add.s(1, 1)], t.echo.s().set(queue="taken")).delay().get(timeout=PATIENCE)
    wait_until(lambda: len(oldest_letters(t.app.client.broker, "taken", 9)) == 4)
    assert "Lost" not in worker.log


def test_on_redis_a_denied_key_or_channel_stops_nothing(new_fleet, own_redis):
    fleet = new_fleet(broker=own_redis.url, backend=own_redis.url)
    keys = [f"~{fleet.queue}*", "~unacked*", "~chervil.*", "~_kombu.*", "~celery-task-meta-*-*"]
    own_redis.client.execute_command("ACL", "SETUSER", "worker", "on", ">word", "+@all", "&/0.*", *keys)
    url = own_redis.url.replace("//", "//worker:word@")
    t, worker = fleet.producer(), fleet.worker("-c", 1, broker=url, backend=url)
    t.add.apply_async((1, 1), task_id="denied")
    with pytest.raises(MessageRefused, match="NOPERM"):
        (t.add.s(1, 1) | t.add.s(1).set(queue="denied")).delay().get(timeout=PATIENCE)
    assert t.add.delay(1, 2).get(timeout=PATIENCE) == 3
    assert [letter.id for letter in oldest_letters(t.app.client.broker, fleet.queue, 9)].count("denied") == 1
    assert "Lost" not in worker.log

    # With no result allowed at all, tasks are not failed one after another.
    own_redis.client.execute_command("ACL", "SETUSER", "worker", "resetkeys", *keys[:-1])
    waiting = t.add.delay(2, 2)
    worker.wait_for_log("takes no other")
    own_redis.client.execute_command("ACL", "SETUSER", "worker", keys[-1])
    assert waiting.get(timeout=PATIENCE) == 4


def test_an_evicting_redis_is_refused_by_producers_and_starting_workers(new_fleet, own_redis):
    fleet = new_fleet(broker=own_redis.url)
    t, running = fleet.producer(), fleet.worker("-c", 1)
    t.add.delay(1, 1)
    own_redis.client.config_set("maxmemory", "100mb", "maxmemory-policy", "allkeys-lru")
    with pytest.raises(StoreError, match="noeviction"):
        wait_until(lambda: not t.add.delay(1, 1), timeout=5)
    running.wait_for_log("noeviction")
    status, log = fleet.command("worker", "--burst")
    assert status != 0
    assert "noeviction" in log
    assert fleet.producer(store_accept_risks=True).add.delay(1, 2).get(timeout=PATIENCE) == 3
