"""A Redis that is full, or that evicts."""

import uuid

import pytest

from chervil.exceptions import StoreFull, UnknownParent
from chervil.store.records import Delete, Notice, Swap
from tests.store.redis.workload import QUEUES, add_mixed_jobs
from tests.support.leftovers import leftovers
from tests.support.redis_topologies import command, info
from tests.support.servers import RedisServer
from tests.support.stores import LONG, add, claim, drain, ids, job, keep_up, numbered, settle


def configure(server, **settings):
    for name, value in settings.items():
        command(server, "CONFIG", "SET", name.replace("_", "-"), value)


def used_memory(server):
    return int(info(server)["used_memory"])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", []),
        ("--appendonly no", [("appendonly", False)]),
        ("--maxmemory-policy allkeys-lru", []),
        ("--maxmemory 1gb --maxmemory-policy volatile-lru", []),
        ("--maxmemory 1gb --maxmemory-policy allkeys-lru", [("allkeys-lru", True)]),
    ],
)
def test_check_names_the_settings_that_lose_jobs(connect, settings, expected):
    with RedisServer("--appendonly", "yes", "--rename-command", "CONFIG", "", *settings.split()) as server:
        found = connect(server.url).check()
    for risk, (setting, is_fatal) in zip(found, expected, strict=True):
        assert setting in risk.message
        assert risk.is_fatal == is_fatal


def test_check_says_when_it_may_not_look(server, connect):
    command(server, "ACL", "SETUSER", "default", "-config", "-info")
    [risk] = connect(server.url).check()
    assert "INFO" in risk.message
    assert not risk.is_fatal


@pytest.mark.parametrize("has_library", [True, False])
def test_a_full_redis_refuses_jobs_and_is_still_drained(server, connect, has_library):
    store = connect(server.url)
    added = add_mixed_jobs(store, "before")
    if not has_library:
        command(server, "FUNCTION", "FLUSH")
    configure(server, maxmemory=1)
    for payload in (b"short", bytes(5_000)):
        with pytest.raises(StoreFull, match="memory"):
            add(store, job("late", payload=payload))

    [first] = claim(store, 1)
    assert store.renew({first.id: first.token, "late": 1}, LONG) == {"late": Notice.LOST}
    assert store.report(first.id, first.token, b"half")
    assert store.add([], [Swap("workers", "one", b"alive")]) == {}
    settle(store, [first])
    assert sorted([first.id, *drain(store, queues=QUEUES)]) == sorted(added)
    keep_up(store)
    assert store.change(added, Delete()) == added


def test_live_work_has_no_ttl_and_outlasts_eviction(server, connect):
    store = connect(server.url)
    added = add_mixed_jobs(store, "live")
    leased = claim(store, 2)
    assert "expires=0" in info(server)["db0"]
    configure(server, maxmemory_policy="volatile-lru", maxmemory=used_memory(server) + 1_000_000)
    for number in range(60):
        command(server, "SET", f"cache{number}", bytes(50_000), "EX", 3_600)
    assert int(info(server)["evicted_keys"]) > 0
    settle(store, leased)
    assert sorted(ids(leased) + drain(store, queues=QUEUES)) == sorted(added)


def test_a_small_job_takes_under_500_bytes(server, connect):
    store, count = connect(server.url), 20_000
    store.now()
    before = used_memory(server)
    add(store, *(job(str(uuid.uuid4()), name="tasks.noop", payload=bytes(12)) for _ in range(count)))
    assert used_memory(server) - before < 500 * count
    assert len(drain(store)) == count
    assert used_memory(server) - before < 500 * count


def test_a_long_payload_that_is_turned_away_leaves_nothing(store, store_url):
    add(store, job("a"))
    before, long = leftovers(store_url), bytes(5_000)
    assert store.add([job("a", payload=long)]) == {0: "a"}
    assert store.add([job("b", payload=long)], [Swap("space", "key", b"new", True, b"old")]) is None
    assert leftovers(store_url) == before


def test_a_refused_call_leaves_only_what_expires(server, connect):
    store = connect(server.url)
    with pytest.raises(UnknownParent, match="'no one'"):
        store.add([*numbered("a", 2, payload=bytes(5_000)), job("b", parents=["no one"])])
    assert info(server)["db0"].startswith("keys=3,expires=2")
    assert store.count() == {}
