"""The faults that other tests rely on really happen."""

import psycopg
import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.proxy import Proxy
from tests.support.servers import PostgresServer, RedisServer


def connect(url):
    client = redis.Redis.from_url(url, socket_timeout=20, retry=Retry(NoBackoff(), 0))
    client.ping()
    return client


@pytest.fixture
def proxy(redis_server):
    with Proxy(redis_server.port) as proxy:
        yield proxy


def test_a_killed_redis_comes_back_with_its_data():
    with RedisServer("--appendonly", "yes", "--appendfsync", "always") as server:
        connect(server.url).set("key", "kept")
        server.kill()
        with pytest.raises(redis.ConnectionError):
            connect(server.url)
        server.restart()
        assert connect(server.url).get("key") == b"kept"


def test_a_killed_postgres_comes_back_with_its_data():
    with PostgresServer() as server:
        with psycopg.connect(server.url, autocommit=True) as connection:
            connection.execute("CREATE TABLE kept AS SELECT 7")
            server.kill()
        server.restart()
        assert "automatic recovery" in server.log
        with psycopg.connect(server.url) as connection:
            assert connection.execute("TABLE kept").fetchall() == [(7,)]


def test_pgbouncer_leads_to_postgres(pgbouncer, postgres_server):
    with psycopg.connect(pgbouncer.url) as connection:
        assert connection.execute("SELECT inet_server_port()").fetchone() == (postgres_server.port,)


def test_a_swallowed_reply_follows_a_request_that_arrived(proxy, redis_server):
    client = connect(proxy.url_for(redis_server.url))
    proxy.swallow_next_reply(containing=b"swallowed")
    assert client.ping()
    with pytest.raises(redis.ConnectionError):
        client.incr("swallowed")
    assert (client.getdel("swallowed"), proxy.swallowed) == (b"1", 1)


def test_a_black_hole_silences_only_open_connections(proxy, redis_server):
    client = connect(proxy.url_for(redis_server.url))
    silenced = client.connection_pool.get_connection()
    proxy.black_hole()
    silenced.send_command("PING")
    assert client.ping()
    assert not silenced.can_read(timeout=0.1)


def test_after_a_reset_clients_reach_the_new_target(proxy, redis_server):
    connection = connect(proxy.url_for(redis_server.url)).connection_pool.get_connection()
    with RedisServer() as other:
        proxy.repoint(other.port)
        proxy.reset()
        with pytest.raises(redis.ConnectionError):
            connection.read_response()
        assert connect(proxy.url_for(redis_server.url)).info()["tcp_port"] == other.port
