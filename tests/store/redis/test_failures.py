"""Servers that restart, forget, fail over and hand their keys on."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count

import pytest

from chervil.exceptions import StoreError, StoreUnavailable
from chervil.store.records import Entry, State
from tests.store.redis.workload import QUEUES, add_mixed_jobs, assert_works
from tests.support.proxy import Proxy
from tests.support.redis_topologies import Cluster, command, info, replicated, sentinel_for
from tests.support.servers import HOST, RedisServer, free_port
from tests.support.stores import LONG, add, claim, drain, ids, job, numbered, settle, start, states
from tests.support.waiting import wait_until

PATIENT = 30.0


@contextmanager
def under_load(step):
    """Calls `step` with new names, in a thread, from before the block until after it. Raises its errors."""
    should_stop, done = threading.Event(), []

    def work():
        for number in count():
            if should_stop.is_set():
                return
            done.append(step(f"round{number}"))

    def wait_for_more():
        goal = len(done) + 3
        wait_until(lambda: len(done) >= goal or working.done(), timeout=2 * PATIENT)

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        try:
            wait_for_more()
            yield done
            wait_for_more()
        finally:
            should_stop.set()
        working.result()


def add_and_drain(store):
    def step(name):
        added = add_mixed_jobs(store, name)
        assert sorted(drain(store, queues=QUEUES)) == sorted(added)

    return step


def errors(server, code):
    return int(info(server).get(f"errorstat_{code}", "count=0").removeprefix("count="))


def test_a_flushed_library_is_loaded_again(server, connect):
    with under_load(add_and_drain(connect(server.url))):
        for _ in range(5):
            command(server, "SCRIPT", "FLUSH")
            command(server, "FUNCTION", "FLUSH")
            wait_until(lambda: command(server, "FUNCTION", "LIST"))


def test_a_crashed_server_is_waited_for_while_it_loads_and_has_every_job(connect):
    slow_loading = ["--key-load-delay", 50_000, "--loading-process-events-interval-bytes", 1_024]
    with RedisServer("--appendonly", "yes", "--appendfsync", "always", *slow_loading) as server:
        store = connect(server.url, timeout=PATIENT, backoff_max=0.02)
        add(store, *numbered("long", 10, payload=bytes(range(256)) * 8))
        command(server, "CONFIG", "SET", "rdbcompression", "no")
        command(server, "BGREWRITEAOF")
        wait_until(lambda: info(server)["aof_rewrite_in_progress"] == "0")
        leased = claim(store, 2)
        server.kill()
        with ThreadPoolExecutor(1) as pool:
            settling = pool.submit(settle, store, leased)
            server.start()
            settling.result()
        assert errors(server, "LOADING") > 0
        assert len(drain(store)) == 8


def test_a_primary_that_became_a_replica_is_left_for_the_new_one(connect):
    with replicated() as (old, new), Proxy(old.port) as proxy:
        store = connect(proxy.url_for(f"{old.url}?replicas=1"))
        added = add_mixed_jobs(store, "before")
        command(new, "REPLICAOF", "NO", "ONE")
        command(old, "REPLICAOF", HOST, new.port)
        proxy.repoint(new.port)
        assert sorted(drain(store, queues=QUEUES)) == sorted(added)
        assert errors(old, "READONLY") == 1


def test_a_sentinel_failover_loses_no_job_that_waited_for_the_replica(connect):
    with replicated() as (primary, replica), sentinel_for(primary, "main") as sentinel:
        url = f"redis+sentinel://{HOST}:{free_port()},{HOST}:{sentinel.port}/main/2"
        producer = connect(f"{url}?replicas=1", timeout=PATIENT)
        worker = connect(url, timeout=PATIENT, backoff_max=0.1)
        leased = start(worker, job("leased"))
        with closing(RedisServer("--replicaof", HOST, replica.port)) as next_replica:
            with under_load(lambda name: add_mixed_jobs(producer, name)) as rounds:
                primary.kill()
                settle(worker, [leased])
                next_replica.start()
            assert sorted(drain(worker, queues=QUEUES)) == sorted(each for added in rounds for each in added)
            assert_works(worker)


def test_a_primary_that_is_demoted_just_before_the_wait_is_left_for_the_new_one(connect):
    class DemotingProxy(Proxy):
        def _chunks(self, link, source):
            for chunk in super()._chunks(link, source):
                if source is link.client and b"\r\nWAIT\r\n" in chunk and not demotions:
                    demotions.append(command(new, "REPLICAOF", "NO", "ONE"))
                    command(old, "REPLICAOF", HOST, new.port)
                    self.repoint(new.port)
                yield chunk

    demotions = []
    with replicated() as (old, new), DemotingProxy(old.port) as proxy:
        store = connect(f"{proxy.url_for(old.url)}?replicas=1", timeout=PATIENT)
        add(store, job("a"))
        assert (len(demotions), drain(store)) == (1, ["a"])


def test_a_library_that_is_flushed_just_after_its_loading_is_loaded_again(server, connect):
    class FlushingProxy(Proxy):
        def _chunks(self, link, source):
            for chunk in super()._chunks(link, source):
                if source is link.client and b"\r\nFCALL\r\n" in chunk and len(flushes) < 2:
                    flushes.append(command(server, "FUNCTION", "FLUSH"))
                yield chunk

    flushes = []
    with FlushingProxy(server.port) as proxy:
        store = connect(proxy.url_for(server.url))
        add(store, job("a"))
        assert (len(flushes), drain(store)) == (2, ["a"])


def test_an_unknown_sentinel_service_is_named_though_the_last_tries_time_out(connect):
    with RedisServer("--sentinel") as sentinel:
        store = connect(f"redis+sentinel://{HOST}:{sentinel.port}/typo", timeout=3, backoff_max=0.1)
        freeze = threading.Timer(2, sentinel.process.send_signal, [signal.SIGSTOP])
        freeze.start()
        try:
            with pytest.raises(StoreUnavailable, match=r"no primary.*'typo'"):
                store.now()
        finally:
            freeze.join()
            sentinel.kill()


def test_an_add_that_reaches_too_few_replicas_raises(server, connect):
    store = connect(f"{server.url}?replicas=1", timeout=1)
    with pytest.raises(StoreUnavailable):
        add(store, job("a"))
    assert store.count() == {"q": {State.WAITING: 1}}


def test_a_cluster_moves_the_slot_in_mid_run(connect):
    with Cluster() as cluster:
        store = connect(cluster.url, timeout=PATIENT, backoff_max=0.05)
        with closing(store.listen("work")) as listener:
            with under_load(add_and_drain(store)), cluster.moving_slot_of("{chervil}") as source:
                wait_until(lambda: errors(source, "ASK") >= 3, message="calls to be turned away")
            add(store, job("after", queue="moved"))
            wait_until(lambda: "moved" in listener.read().queues)
        assert command(source, "DBSIZE") == 0
        with pytest.raises(StoreError, match=r"redis\+cluster://"):
            connect(source.url).now()


@pytest.fixture
def proxy(redis_server):
    with Proxy(redis_server.port) as proxy:
        yield proxy


def test_a_claim_whose_reply_was_lost_gets_the_same_jobs(store, store_url, proxy, connect):
    add(store, job("low"), *numbered("high", 3, priority=1), job("left"))
    proxy.swallow_next_reply(b"_claim")
    claimed = connect(proxy.url_for(store_url)).claim(["q"], 4, LONG).jobs
    assert (proxy.swallowed, ids(claimed)) == (1, ["high0", "high1", "high2", "low"])
    assert states(store, "left") == [State.WAITING]
    settle(store, claimed)


def test_a_resent_claim_keeps_the_start_that_its_rate_was_charged_for(store, store_url, proxy, connect):
    add(store, job("a"))
    client = connect(proxy.url_for(store_url))
    attempt, first_starts = client._client._try, []

    def look_before_a_resend(timeout, exchange, is_resend, args):
        if is_resend:
            first_starts.append(store.get(["a"])[0].started_at)
        return attempt(timeout, exchange, is_resend, args)

    client.now()
    client._client._try = look_before_a_resend
    proxy.swallow_next_reply(b"_claim")
    assert ids(client.claim(["q"], 1, LONG).jobs) == ["a"]
    assert first_starts == [store.get(["a"])[0].started_at]


def test_a_report_whose_reply_was_lost_is_logged_once(store, store_url, proxy, connect):
    leased = start(store, job("a"))
    proxy.swallow_next_reply(b"_report")
    assert connect(proxy.url_for(store_url)).report("a", leased.token, None, [Entry("chunk", b"x")])
    assert (proxy.swallowed, len(store.read_log("job", "a"))) == (1, 1)


def test_a_listener_keeps_a_quiet_connection_and_drops_a_silent_one(store_url, proxy, connect, redis_server):
    def pings():
        return info(redis_server).get("cmdstat_ping", "").partition(",")[0]

    with closing(connect(proxy.url_for(store_url), timeout=1).listen("work")) as listener:
        for _ in range(2):
            before = pings()
            wait_until(lambda before=before: listener.read() and pings() != before)
        proxy.black_hole()
        with pytest.raises(StoreUnavailable, match="silent"):
            wait_until(lambda: not listener.read())
