"""Order holds when the store's clock steps back, between calls of different processes.

Redis orders by a counter. A server's clock cannot be moved here, so its jobs move a minute ahead instead.
"""

from contextlib import closing
from urllib.parse import parse_qs, urlsplit

import psycopg
import pytest

from chervil.store import open_store
from chervil.store.records import OutcomeKind, Unique
from tests.support.stores import add, claim, drain, job, run, settle


@pytest.fixture(params=["sqlite", "postgres"])
def store_kind(request):
    return request.param


@pytest.fixture
def stepped(store, store_kind, store_url):
    """Steps the clock back, and returns the store as another process has it."""
    with closing(open_store(store_url)) as other:

        def step():
            if store_kind == "sqlite":
                other.clock = lambda: store.clock() - 60
                return other
            [prefix] = parse_qs(urlsplit(store_url).query)["prefix"]
            with psycopg.connect(store_url.partition("?")[0]) as connection:
                connection.execute(f"UPDATE {prefix}_jobs SET at = at + sign(at) * 60")
            return other

        yield step


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("tie", ["none", "key", "group", "tag"])
def test_new_jobs_go_behind_those_that_are_there(store, stepped, tie, size):
    def new(job_id):
        ties = {"key": {"unique": Unique(job_id)}, "group": {"group_key": "k"}, "tag": {"tags": ("t",)}}
        return job(job_id, priority=3, **ties.get(tie, {}))

    add(store, new("a"), new("b"))
    later = stepped()
    add(later, *map(new, "cd"[:size]))
    add(later, new("e"))
    assert drain(later) == [*"abcd"[: 2 + size], "e"]


def test_lifo_still_goes_first(store, stepped):
    add(store, job("a"), job("b", lifo=True))
    later = stepped()
    add(later, job("c", lifo=True))
    assert drain(later) == ["c", "b", "a"]


def test_retried_and_released_dependants_go_to_the_back(store, stepped):
    add(store, job("retried"), job("parent"), job("child", parents=["parent"]), job("waiting"))
    retried, parent = claim(store, 2)
    later = stepped()
    settle(later, [retried], OutcomeKind.RETRY)
    settle(later, [parent])
    assert drain(later) == ["waiting", "retried", "child"]


def test_a_log_keeps_its_order(store, stepped):
    run(store, job("a"), OutcomeKind.RETRY, result=b"first")
    later = stepped()
    settle(later, claim(later), OutcomeKind.RETRY, b"second")
    assert [entry.data for entry in later.read_log("job", "a")] == [b"first", b"second"]
