"""Many clients, threads and forks use one store at once."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from chervil.store import open_store
from chervil.store.records import Limits, Scope, State, Swap, Unique
from tests.support.stores import add, claim, drain, ids, job, keep_up, numbered, settle, start

THREADS = 4


@pytest.fixture(params=["sqlite", "redis", "postgres", "pgbouncer"])
def store_kind(request):
    return request.param


def at_once(*functions):
    barrier = threading.Barrier(len(functions))

    def call(function):
        barrier.wait()
        return function()

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(call, functions))


def test_clients_that_start_together_set_up_one_store(store, store_url):
    def add_through_a_new_client():
        with closing(open_store(store_url)) as client:
            add(client, job(str(threading.get_ident())))

    at_once(*[add_through_a_new_client] * THREADS)
    assert store.count() == {"q": {State.WAITING: THREADS}}


def test_stores_on_one_server_do_not_see_each_other(store, store_kind, new_store_url):
    store.set_limits(Scope("queue", "q"), Limits(paused=True))
    store.add([job("a", unique=Unique("key"))], [Swap("space", "key", b"value")])
    with closing(open_store(new_store_url(store_kind))) as other:
        assert (other.count(), other.entries("space")) == ({}, {})
        start(other, job("a", unique=Unique("key")))
    assert store.count() == {"q": {State.WAITING: 1}}


def test_each_job_goes_to_one_of_several_claimers(store):
    jobs = numbered("j", 400)
    add(store, *jobs)
    shares = at_once(*[lambda: drain(store, 7)] * THREADS)
    assert sorted(job_id for share in shares for job_id in share) == sorted(ids(jobs))


@pytest.mark.parametrize("scope", [Scope("queue", "q"), Scope("task", "task"), Scope("group", "q")], ids=repr)
def test_a_concurrency_limit_holds_among_several_claimers(store, scope):
    store.set_limits(scope, Limits(concurrency=3))
    add(store, *numbered("j", 40, group_key="k" if scope.kind == "group" else None))
    for _ in range(10):
        claimed = [each for share in at_once(*[lambda: claim(store, 2)] * THREADS) for each in share]
        assert 1 <= len(claimed) <= 3
        at_once(*(lambda each=each: settle(store, [each]) for each in claimed))


def test_one_of_several_racers_gets_a_key_or_a_swap(store):
    def add_keyed(key):
        return store.add([job(f"{key} {threading.get_ident()}", unique=Unique(key))])

    def swap(key):
        return store.add([], [Swap("space", key, b"%d" % threading.get_ident(), checked=True)])

    for key in map(str, range(10)):
        for race in (add_keyed, swap):
            assert at_once(*[lambda race=race, key=key: race(key)] * THREADS).count({}) == 1


@pytest.mark.parametrize("tie", ["edge", "line"])
def test_a_job_added_as_the_one_before_it_ends_is_not_stranded(store, tie):
    claimed = start(store, job("0", group_key="k"))
    for number in range(1, 30):
        links = {"parents": [claimed.id]} if tie == "edge" else {"group_key": "k"}
        following = job(str(number), **links)
        at_once(lambda ending=claimed: settle(store, [ending]), lambda new=following: add(store, new))
        keep_up(store)
        [claimed] = claim(store)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_fork_and_its_parent_both_use_the_store(store):
    add(store, job("before"))

    def add_many(prefix):
        for each in numbered(prefix, 50):
            add(store, each)
            assert ids(store.get([each.id])) == [each.id]
        store.close()

    child = multiprocessing.get_context("fork").Process(target=add_many, args=["child"])
    child.start()
    add_many("parent")
    child.join()
    assert child.exitcode == 0
    assert store.count() == {"q": {State.WAITING: 101}}
