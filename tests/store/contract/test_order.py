"""Priority, LIFO and delay: only runnable jobs are in the ready index, and a claim takes its head."""

import pytest

from chervil.store.records import MAX_PRIORITY, OutcomeKind, Rewrite, State
from tests.support.stores import (
    LONG,
    SHORT,
    add,
    assert_not_before,
    claim,
    drain,
    ids,
    job,
    keep_up,
    numbered,
    record,
    run,
    settle,
    start,
    states,
    wait_past,
)
from tests.support.waiting import wait_until


def test_jobs_run_in_the_order_added_whatever_their_ids(store):
    jobs = numbered("j", 300)[::-1]
    add(store, *jobs[:290])
    for each in jobs[290:]:
        add(store, each)
    assert ids(claim(store, 7)) == ids(jobs[:7])
    assert drain(store, 100) == ids(jobs[7:])


def test_higher_priority_runs_first_over_the_whole_range(store):
    priorities = [0, -1, MAX_PRIORITY - 1, -MAX_PRIORITY, 1, MAX_PRIORITY, 1 - MAX_PRIORITY]
    for copy in "ba":
        add(store, *(job(f"{copy}{priority}", priority=priority) for priority in priorities))
    expected = [f"{copy}{priority}" for priority in sorted(priorities, reverse=True) for copy in "ba"]
    assert ids(claim(store)) == expected


def test_lifo_goes_ahead_within_its_priority_only(store):
    add(store, job("urgent", priority=1), job("plain"), job("x", lifo=True), job("y", lifo=True))
    add(store, job("low", priority=-1, lifo=True), job("z", lifo=True), job("last"))
    assert ids(claim(store)) == ["urgent", "z", "y", "x", "plain", "last", "low"]


def test_queues_take_turns(store):
    add(store, *numbered("a", 5, queue="a", priority=9), *numbered("b", 3, queue="b"), job("unserved"))
    assert ids(claim(store, 4, ["b", "empty", "a"])) == ["b0", "a0", "b1", "a1"]
    assert ids(claim(store, 9, ["a", "b"])) == ["a2", "b2", "a3", "a4"]


def test_a_short_queue_leaves_its_share_to_the_others(store):
    add(store, job("a0", queue="a"), *numbered("b", 9, queue="b"))
    assert ids(claim(store, 6, ["a", "b"])) == ["a0", "b0", "b1", "b2", "b3", "b4"]


def test_a_delayed_job_waits_in_the_store(store):
    eta = store.now() + LONG
    add(store, job("delay", delay=LONG), job("eta", eta=eta), job("past", eta=store.now() - 1))
    by_delay, by_eta, past = store.get(["delay", "eta", "past"])
    assert by_delay.state == by_eta.state == State.DELAYED
    assert by_delay.due_at == pytest.approx(by_delay.created_at + LONG, abs=0.002)
    assert by_eta.due_at == pytest.approx(eta, abs=0.002)
    assert (past.state, past.due_at) == (State.WAITING, None)
    assert ids(claim(store)) == ["past"]


def test_a_claim_makes_due_jobs_ready_but_never_early(store):
    due = store.now() + SHORT
    add(store, job("a", delay=SHORT))
    wait_until(lambda: claim(store))
    assert_not_before(store, due)
    assert record(store, "a").due_at is None


def test_a_tick_makes_due_jobs_ready(store):
    add(store, job("soon", delay=SHORT), job("other", queue="other", delay=SHORT), job("late", delay=LONG))
    wait_past(store, SHORT)
    keep_up(store)
    assert states(store, "soon", "other", "late") == [State.WAITING, State.WAITING, State.DELAYED]


def test_due_jobs_join_their_priority_soonest_first(store):
    add(store, job("plain"), job("sooner", delay=SHORT), job("urgent", delay=SHORT * 2, priority=1))
    add(store, job("later", delay=SHORT * 2))
    wait_past(store, SHORT * 2)
    assert ids(claim(store)) == ["urgent", "plain", "sooner", "later"]


def test_jobs_due_together_keep_the_order_in_which_they_were_added(store):
    jobs = numbered("j", 12, delay=SHORT)[::-1]
    add(store, *jobs)
    wait_past(store, SHORT)
    assert ids(claim(store)) == ids(jobs)


def test_a_short_claim_says_when_to_come_back(store):
    assert store.claim(["q"], 5, LONG).retry_in is None
    add(store, job("elsewhere", queue="other", delay=LONG / 4))
    assert store.claim(["q"], 5, LONG).retry_in is None
    add(store, job("late", delay=LONG * 2), job("soon", delay=LONG), job("now"))
    claimed = store.claim(["q"], 5, LONG)
    assert ids(claimed.jobs) == ["now"]
    assert LONG / 2 < claimed.retry_in <= LONG + 0.002


def test_a_retry_is_counted_and_goes_to_the_back_of_its_priority(store):
    add(store, job("a", lifo=True), job("b"), job("low", priority=-1))
    settle(store, claim(store, 1), OutcomeKind.RETRY, b"error")
    found = record(store, "a")
    assert (found.state, found.result, found.ended_at) == (State.WAITING, b"error", None)
    assert [(each.id, each.retries) for each in claim(store)] == [("b", 0), ("a", 1), ("low", 0)]


@pytest.mark.parametrize(("verdict", "losses"), [(OutcomeKind.RELEASE, 0), (OutcomeKind.LOSE, 1)])
def test_a_job_that_is_handed_back_gets_its_old_place(store, verdict, losses):
    add(store, job("z"), job("y"), job("x"))
    settle(store, claim(store, 2)[::-1], verdict, None)
    again = [(each.id, each.retries, each.losses) for each in claim(store)]
    assert again == [("z", 0, losses), ("y", 0, losses), ("x", 0, 0)]


@pytest.mark.parametrize("verdict", [OutcomeKind.RETRY, OutcomeKind.RELEASE])
def test_a_job_can_come_back_with_a_delay(store, verdict):
    before = store.now()
    run(store, job("a"), verdict, delay=LONG)
    found = record(store, "a")
    assert found.state == State.DELAYED
    assert before - 0.002 <= found.due_at - LONG <= store.now() + 0.002
    assert claim(store) == []


def test_a_first_delay_is_not_served_twice(store):
    add(store, job("a", delay=SHORT))
    settle(store, wait_until(lambda: claim(store)), OutcomeKind.RETRY)
    assert states(store, "a") == [State.WAITING]


@pytest.mark.parametrize("verdict", [OutcomeKind.RETRY, OutcomeKind.RELEASE])
def test_a_rewrite_replaces_the_fields_that_it_gives(store, verdict):
    claimed = start(store, job("a", options=b"options", priority=2))
    settle(store, [claimed], verdict, rewrite=Rewrite(name="new", payload=b""))
    [same] = claim(store)
    assert (same.name, same.payload, same.options, same.priority) == ("new", b"", b"options", 2)

    add(store, job("low", queue="other", priority=-1), job("high", queue="other", priority=1))
    settle(store, [same], verdict, rewrite=Rewrite(options=b"changed", queue="other", priority=0))
    assert store.count() == {"other": {State.WAITING: 3}}
    _, moved, _ = claim(store, queues=["other"])
    assert (moved.id, moved.queue, moved.name, moved.options) == ("a", "other", "new", b"changed")
