"""A message stays with a live worker and leaves a dead one, also over slow links and lost replies."""

import time
from contextlib import closing

import pytest
import redis

from chervil.broker.results import EncodedResult
from chervil.exceptions import OperationalError
from chervil.protocol import ResultMessage
from tests.support.brokers import MemcachedServer
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

PATIENCE = 30


def test_on_redis_a_dead_workers_message_returns_though_every_worker_is_a_newcomer(new_fleet):
    lease = 0.3
    with RedisServer() as server:
        fleet = new_fleet(broker=server.url)
        t = fleet.producer()
        transport = t.app.client.broker.transport
        t.add.delay(1, 2)

        def visit():
            with closing(transport.consumer([fleet.queue], lease)) as consumer:
                consumer.maintain([])
                found = consumer.fetch([fleet.queue], 1, 1)
            time.sleep(1.2 * lease)
            return [delivery.losses for delivery in found]

        # The first takes it and dies. The second cannot tell that from an outage, and leaves it a lease.
        assert [visit() for _ in range(3)] == [[0], [], [1]]


def test_on_redis_a_burst_waits_for_a_dead_workers_message(new_fleet):
    with RedisServer() as server:
        fleet = new_fleet(broker=server.url, worker_lease=1)
        t = fleet.producer()
        t.mark.delay("orphan")
        with closing(t.app.client.broker.transport.consumer([fleet.queue], 0.01)) as dead:
            assert dead.fetch([fleet.queue], 1, 1)
        assert fleet.launch("chervil", "worker", "-c", 1, "--burst").wait() == 0
        assert fleet.keys("end") == ["orphan"]


def test_on_redis_a_worker_that_cannot_renew_says_so_and_takes_nothing(new_fleet):
    with RedisServer() as server, redis.Redis.from_url(server.url) as client:
        fleet = new_fleet(broker=server.url)
        t, worker = fleet.producer(), fleet.worker("-c", 1)
        client.execute_command("ACL", "SETUSER", "default", "-hmget")  # which only the renewals' chores use
        worker.wait_for_log("cannot be renewed")
        result = t.mark.delay("waiting")
        surely_seen = time.time() + 0.3
        wait_until(lambda: time.time() > surely_seen)
        assert not fleet.ledger("start")
        client.execute_command("ACL", "SETUSER", "default", "+hmget")
        assert result.get(timeout=PATIENCE) == "waiting"


def test_on_redis_a_message_is_renewed_though_the_renewal_connection_cannot_be_opened(new_fleet):
    with RedisServer() as server, redis.Redis.from_url(server.url) as client:
        fleet = new_fleet(broker=server.url, worker_lease=1)
        t = fleet.producer()
        transport = t.app.client.broker.transport
        t.add.delay(1, 1)
        with closing(transport.consumer([fleet.queue], 1)) as consumer:
            [delivery] = consumer.fetch([fleet.queue], 1, 1)
            first_deadline = client.zscore("chervil.leases", delivery.receipt)
            client.config_set("maxclients", 1)
            with pytest.raises(OperationalError):
                consumer.maintain([delivery])
            assert client.zscore("chervil.leases", delivery.receipt) > first_deadline


def test_on_redis_a_call_whose_reply_is_lost_is_sent_once(new_fleet, redis_server):
    with Proxy(redis_server.port) as proxy:
        fleet = new_fleet(broker=proxy.url_for(redis_server.url))
        t = fleet.producer()
        t.add.delay(0, 0)
        proxy.swallow_next_reply(b"LPUSH")
        t.add.delay_many([(1, 1)] * 10)
        assert (proxy.swallowed, t.app.client.broker.transport.size(fleet.queue)) == (1, 11)


def test_a_message_that_takes_longer_than_the_timeout_to_send_is_sent_once(new_fleet, server):
    with Proxy(server.port, bandwidth=1_000_000) as proxy:
        fleet = new_fleet(broker=proxy.url_for(server.url), store_timeout=1)
        t = fleet.producer()
        t.echo.delay("x" * 1_200_000)
        assert t.app.client.broker.transport.purge(fleet.queue) == 1


def test_a_result_that_takes_longer_than_the_timeout_to_send_reaches_memcached(new_fleet):
    with MemcachedServer() as server, Proxy(server.port, bandwidth=700_000) as proxy:
        slow = new_fleet(backend=proxy.url_for(server.url), store_timeout=1)
        backend = slow.producer().app.client.broker.backend
        backend.write(
            [EncodedResult("slow", backend.encode(ResultMessage("slow", "SUCCESS", "x" * 900_000)))]
        )
        assert slow.producer(backend=server.url).app.AsyncResult("slow").state == "SUCCESS"
