"""Once every job has ended and expired, no key or row is left of any mechanism."""

import pytest

from chervil.store.records import (
    MAX_BATCH_JOBS,
    Cancel,
    Delete,
    Entry,
    Limits,
    OutcomeKind,
    Scope,
    Swap,
    Unique,
    UniqueMode,
)
from tests.support.leftovers import leftovers
from tests.support.stores import LONG, SHORT, add, claim, drain, ids, job, numbered, settle, start, tick_until

BRIEF = {"keep": SHORT, "keep_dead": SHORT}


@pytest.fixture(params=["sqlite", "redis", "postgres", "pgbouncer"])
def store_kind(request):
    return request.param


@pytest.fixture
def drain_to_nothing(store, store_url):
    def drain_to_nothing():
        assert leftovers(store_url) != []
        tick_until(store, lambda: not drain(store) and not leftovers(store_url), lambda: leftovers(store_url))

    return drain_to_nothing


def jobs_of_every_kind():
    return [
        job("plain", **BRIEF),
        job("long", payload=bytes(200_000), **BRIEF),
        job("tagged", tags=("red", "blue"), **BRIEF),
        job("delayed", delay=SHORT, **BRIEF),
        *(job(mode.name, unique=Unique(mode.name, mode, SHORT), **BRIEF) for mode in UniqueMode),
        *numbered("keyed", 3, group_key="k", **BRIEF),
        *numbered("member", 3, workflow="flow", **BRIEF),
        job("body", parents=["member0", "member1", "member2"], workflow="flow", **BRIEF),
        job("child", parents=["plain", "delayed", "body"], **BRIEF),
    ]


@pytest.mark.parametrize("verdict", list(OutcomeKind))
def test_nothing_is_left_after_any_verdict(store, drain_to_nothing, verdict):
    add(store, *jobs_of_every_kind())
    claimed = claim(store)
    for each in claimed:
        store.report(each.id, each.token, b"meta", [Entry("progress")])
    store.get(ids(claimed), watch=True)
    settle(store, claimed, verdict)
    drain_to_nothing()


@pytest.mark.parametrize("change", [Cancel(), Delete()])
@pytest.mark.parametrize("step", [1, -1], ids=["parents first", "children first"])
def test_nothing_is_left_after_a_change(store, drain_to_nothing, change, step):
    jobs = jobs_of_every_kind()
    add(store, *jobs)
    store.change(ids(jobs)[::step], change)
    drain_to_nothing()


def test_nothing_is_left_after_leases_run_out(store, drain_to_nothing):
    add(store, *jobs_of_every_kind())
    claim(store, lease=SHORT)
    drain_to_nothing()


def test_nothing_is_left_of_jobs_that_were_turned_away_or_replaced(store, drain_to_nothing):
    add(store, *jobs_of_every_kind())
    assert len(store.add(jobs_of_every_kind())) == len(jobs_of_every_kind())
    drain(store)
    store.add(jobs_of_every_kind())
    drain_to_nothing()


def test_nothing_is_left_of_limits_rates_events_and_the_map(store, drain_to_nothing):
    scopes = [Scope("queue", "q"), Scope("task", "task"), Scope("group", "q"), Scope("group", "q", "k")]
    for scope in scopes:
        store.set_limits(scope, Limits(concurrency=3, rate=100, events=scope.kind == "queue"))
    store.add(jobs_of_every_kind(), [Swap("space", "key", b"value", ttl=SHORT)])
    drain(store)
    for scope in scopes:
        store.set_limits(scope, None)
    drain_to_nothing()


def test_nothing_is_left_of_a_wide_fan_out(store, drain_to_nothing):
    parent = start(store, job("parent", keep=LONG))
    add(store, *numbered("child", MAX_BATCH_JOBS + 200, parents=["parent"], **BRIEF))
    settle(store, [parent], result=None)
    drain_to_nothing()
