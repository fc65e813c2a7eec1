"""The line of a turn stands for one place in its owner's line."""

from chervil.store.records import Limits, Scope, turn_key
from tests.support.stores import add, claim, drain, ids, job, numbered

FIRST, SECOND = turn_key("1", "shop:7"), turn_key("2", "shop:7")


def test_a_turn_lets_out_one_job_whatever_the_concurrency(store):
    store.set_limits(Scope("group", "q"), Limits(concurrency=3))
    add(store, *numbered("a", 3, group_key=FIRST), *numbered("b", 3, group_key=SECOND))
    assert ids(claim(store)) == ["a0", "b0"]


def test_a_turn_follows_its_owners_limits_and_not_the_default(store):
    store.set_limits(Scope("group", "q"), Limits())
    store.set_limits(Scope("group", "q", "shop:7"), Limits(concurrency=1))
    add(store, *numbered("a", 3, group_key=FIRST), *numbered("free", 3, group_key=turn_key("3", "other")))
    assert sorted(ids(claim(store))) == ["a0", "free0", "free1", "free2"]


def test_turns_share_their_owners_rate(store):
    store.set_limits(Scope("group", "q", "shop:7"), Limits(rate=0.001))
    add(store, job("a", group_key=FIRST), job("b", group_key=SECOND), job("c", group_key="shop:7"))
    assert drain(store) == ["a"]


def test_a_rate_that_is_set_later_holds_too(store):
    add(store, job("a", group_key=FIRST), job("b", group_key=SECOND))
    store.set_limits(Scope("group", "q", "shop:7"), Limits(concurrency=2, rate=0.001))
    assert drain(store) == ["a"]
