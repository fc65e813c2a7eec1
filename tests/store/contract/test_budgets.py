"""Pause, concurrency and rates shrink what a claim gives."""

import pytest

from chervil.store.records import Delete, Limits, OutcomeKind, Scope, State
from tests.support.stores import (
    LONG,
    SHORT,
    add,
    assert_not_before,
    claim,
    drain,
    ids,
    job,
    numbered,
    settle,
    start,
    states,
    wait_past,
)
from tests.support.waiting import wait_until

QUEUE, TASK, EVERY_KEY = Scope("queue", "q"), Scope("task", "task"), Scope("group", "q")
HOURLY = Limits(rate=1 / LONG)

for_each_kind_of_rate = pytest.mark.parametrize(
    ("scope", "links"),
    [(QUEUE, {}), (TASK, {}), (EVERY_KEY, {"group_key": "k"})],
    ids=["queue", "task", "key"],
)


def test_limits_are_read_back_replaced_and_removed(store):
    key, other = Scope("group", "q", "a:b"), Scope("group", "q:a", "b")
    store.set_limits(QUEUE, Limits(concurrency=9))
    limits = {QUEUE: Limits(None, 1 / 3, True, True), EVERY_KEY: Limits(), key: Limits(2), other: Limits(3)}
    for scope, value in limits.items():
        store.set_limits(scope, value)
    assert store.limits("queue") == {QUEUE: limits[QUEUE]}
    assert store.limits("group") == {scope: limits[scope] for scope in (EVERY_KEY, key, other)}
    assert store.limits("task") == store.limits("queue", "other") == {}
    store.set_limits(EVERY_KEY, None)
    assert store.limits("group", "q") == {key: limits[key]}


def test_a_paused_queue_takes_jobs_and_outcomes_but_gives_nothing(store):
    active = start(store, job("active"))
    store.set_limits(QUEUE, Limits(paused=True))
    add(store, job("a"), job("other", queue="other"))
    settle(store, [active])
    claimed = store.claim(["q", "other"], 10, LONG)
    assert (ids(claimed.jobs), claimed.retry_in) == (["other"], None)
    assert states(store, "a") == [State.WAITING]
    store.set_limits(QUEUE, None)
    assert ids(claim(store)) == ["a"]


def test_queue_concurrency_counts_every_active_job(store):
    earlier = start(store, job("earlier"))
    store.set_limits(QUEUE, Limits(concurrency=3))
    add(store, *numbered("j", 6))
    j0, j1 = claim(store)
    assert claim(store) == []
    settle(store, [earlier])
    settle(store, [j0], OutcomeKind.RETRY, delay=LONG)
    store.change([j1.id], Delete())
    assert ids(claim(store)) == ["j2", "j3", "j4"]


def test_key_task_and_queue_limits_all_apply(store):
    store.set_limits(QUEUE, Limits(concurrency=4))
    store.set_limits(TASK, Limits(concurrency=2))
    add(store, *numbered("k", 3, group_key="k"), *numbered("task", 3), *numbered("free", 3, name="free"))
    assert ids(claim(store)) == ["k0", "task0", "free0", "free1"]


@for_each_kind_of_rate
def test_a_slow_rate_allows_one_start_and_says_when_the_next_is(store, scope, links):
    store.set_limits(scope, HOURLY)
    add(store, *numbered("j", 3, **links))
    assert drain(store) == ["j0"]
    claimed = store.claim(["q"], 10, LONG)
    assert claimed.jobs == []
    assert LONG / 2 < claimed.retry_in <= LONG + 0.002


@for_each_kind_of_rate
def test_a_rate_outlasts_the_jobs_that_were_charged_to_it(store, scope, links):
    store.set_limits(scope, HOURLY)
    settle(store, [start(store, job("first", **links))], result=None)
    add(store, job("second", **links))
    assert claim(store) == []


@for_each_kind_of_rate
def test_starts_are_paced_in_order_with_no_credit_for_idle_time(store, scope, links):
    rate, burst = 100, 10
    store.set_limits(scope, Limits(rate=rate))
    jobs = numbered("j", 30, **links)
    add(store, *jobs)
    wait_past(store, SHORT * 3)
    began, started = store.now(), []

    def start_more():
        started.extend(claim(store))
        assert_not_before(store, began + (len(started) - burst) / rate)
        return len(started) == len(jobs)

    wait_until(start_more)
    assert ids(started) == ids(jobs)
    assert {(each.retries, each.losses) for each in started} == {(0, 0)}


def test_a_burst_is_a_tenth_of_a_seconds_worth(store):
    store.set_limits(QUEUE, Limits(rate=50))
    add(store, *numbered("j", 20))
    assert len(store.claim(["q"], 20, LONG).jobs) == 5


def test_a_job_that_its_lines_rate_refuses_is_delayed_and_keeps_its_place(store):
    store.set_limits(EVERY_KEY, Limits(concurrency=1, rate=HOURLY.rate))
    add(store, *numbered("a", 3, group_key="a"), job("b0", group_key="b"), job("plain"))
    assert drain(store) == ["a0", "b0", "plain"]
    assert states(store, "a1", "a2") == [State.DELAYED, State.BLOCKED]


def test_a_tasks_rate_blocks_no_other_task(store):
    store.set_limits(TASK, HOURLY)
    add(store, *numbered("j", 50), job("free", name="free"))
    assert ids(claim(store)) == ["j0", "free"]


def test_a_queues_rate_is_charged_only_for_jobs_that_start(store):
    store.set_limits(QUEUE, HOURLY)
    assert claim(store) == []
    add(store, job("once", name="once"))
    assert store.claim(["q"], 10, LONG, free_slots=0, unbuffered={"once"}).jobs == []
    assert ids(claim(store)) == ["once"]


@pytest.mark.parametrize("has_waited_for_its_task", [False, True])
def test_a_job_that_waits_for_its_keys_rate_takes_no_place_in_its_task(store, has_waited_for_its_task):
    store.set_limits(TASK, Limits(concurrency=1))
    store.set_limits(EVERY_KEY, Limits(concurrency=2, rate=HOURLY.rate))
    add(store, job("first"))
    if not has_waited_for_its_task:
        drain(store)
    add(store, job("a0", group_key="a"), job("a1", group_key="a"), job("b0", group_key="b"))
    assert drain(store)[-2:] == ["a0", "b0"]
