"""A claim holds a job until a deadline, under a token that nobody else has."""

import pytest

from chervil.store.records import Entry, Notice, Outcome, OutcomeKind, State
from tests.support.stores import (
    LONG,
    SHORT,
    TICK_LEASE,
    add,
    assert_not_before,
    claim,
    ids,
    job,
    keep_up,
    numbered,
    record,
    run,
    settle,
    start,
    states,
    tick_until,
    wait_past,
)


def wait_until_taken_back(store, job_id):
    tick_until(store, lambda: record(store, job_id).state != State.ACTIVE)


def test_an_active_job_is_not_claimed_again(store):
    start(store, job("a"))
    assert claim(store) == []


@pytest.mark.parametrize("verdict", list(OutcomeKind))
def test_a_stale_token_changes_nothing(store, verdict):
    stale = start(store, job("a"))
    settle(store, [stale], OutcomeKind.RELEASE, None)
    outcome = Outcome("a", stale.token, verdict, b"stale")
    assert store.settle([outcome]) == ["a"]
    [current] = claim(store)
    before = record(store, "a")
    assert store.settle([outcome]) == ["a"]
    assert store.renew({"a": stale.token}, LONG) == {"a": Notice.LOST}
    assert store.report("a", stale.token, b"stale", [Entry("log")]) is False
    assert (record(store, "a"), store.read_log("job", "a")) == (before, [])
    settle(store, [current])


def test_stale_outcomes_do_not_hold_up_the_rest_of_their_batch(store):
    add(store, job("a"), job("b"))
    a, b = claim(store)
    outcomes = [("unknown", a.token), ("a", a.token + 1), ("b", b.token)]
    stale = store.settle([Outcome(*outcome, OutcomeKind.FAIL) for outcome in outcomes])
    assert sorted(stale) == ["a", "unknown"]
    assert states(store, "unknown", "a", "b") == [None, State.ACTIVE, State.FAILED]


def test_a_job_has_one_outcome(store):
    token = start(store, job("a")).token
    first, second = (
        Outcome("a", token, OutcomeKind.COMPLETE, b"1"),
        Outcome("a", token, OutcomeKind.FAIL, b"2"),
    )
    assert store.settle([first, second]) == ["a"]
    assert store.settle([second]) == ["a"]
    assert (record(store, "a").result, store.count()) == (b"1", {"q": {State.COMPLETED: 1}})


def test_one_batch_carries_every_verdict(store):
    add(store, *(job(verdict.name) for verdict in OutcomeKind))
    assert (
        store.settle([Outcome(each.id, each.token, OutcomeKind[each.id], b"x") for each in claim(store)])
        == []
    )
    assert states(store, "COMPLETE", "FAIL", "CANCEL") == [State.COMPLETED, State.FAILED, State.CANCELLED]
    assert ids(claim(store)) == ["RELEASE", "LOSE", "RETRY"]


def test_a_lease_that_runs_out_is_a_loss(store):
    deadline = store.now() + TICK_LEASE * 1.5
    lost = start(store, job("a"), lease=TICK_LEASE * 1.5)
    start(store, job("held"))
    add(store, job("b"))
    wait_until_taken_back(store, "a")
    assert_not_before(store, deadline)
    assert store.renew({"a": lost.token}, LONG) == {"a": Notice.LOST}
    assert store.settle([Outcome("a", lost.token, OutcomeKind.FAIL)]) == ["a"]
    assert [(each.id, each.losses, each.retries) for each in claim(store)] == [("a", 1, 0), ("b", 0, 0)]
    assert [entry.kind for entry in store.read_log("job", "a")] == ["lost"]


def test_a_lease_that_ran_out_is_good_until_it_is_reaped(store):
    add(store, job("renewed"), job("settled"), job("dropped"))
    renewed, settled, _ = claim(store, lease=SHORT)
    wait_past(store, SHORT)
    assert store.renew({"renewed": renewed.token}, LONG) == {}
    settle(store, [settled])
    wait_until_taken_back(store, "dropped")
    assert states(store, "renewed", "settled") == [State.ACTIVE, State.COMPLETED]


def test_a_stale_token_renews_nothing(store):
    claimed = start(store, job("a"), lease=SHORT)
    notices = store.renew({"a": claimed.token + 1, "unknown": claimed.token}, LONG)
    assert notices == {"a": Notice.LOST, "unknown": Notice.LOST}
    wait_until_taken_back(store, "a")


def test_an_ended_job_has_no_lease(store):
    claimed = start(store, job("a"))
    settle(store, [claimed])
    assert store.renew({"a": claimed.token}, LONG) == {"a": Notice.LOST}


def test_after_its_own_silence_a_store_takes_nothing_back_for_a_lease(store):
    start(store, job("proof"), lease=SHORT)
    wait_until_taken_back(store, "proof")  # so that any wait of a new store is over
    start(store, job("a", queue="other"), lease=SHORT)
    wait_past(store, TICK_LEASE / 2)
    back_at = store.now()
    wait_until_taken_back(store, "a")
    assert_not_before(store, back_at + TICK_LEASE)


def test_other_upkeep_goes_on_after_a_silence(store):
    keep_up(store)
    run(store, job("expired", keep=SHORT))
    add(store, job("due", delay=SHORT))
    wait_past(store, TICK_LEASE / 2)
    keep_up(store)
    assert states(store, "expired", "due") == [None, State.WAITING]


def test_a_job_that_was_lost_is_claimed_only_for_a_free_slot(store):
    run(store, job("lost"), OutcomeKind.LOSE, result=None)
    add(store, job("ahead", priority=1), job("behind"))
    assert ids(store.claim(["q"], 10, LONG, free_slots=1).jobs) == ["ahead"]
    assert store.claim(["q"], 10, LONG, free_slots=0).jobs == []
    assert ids(store.claim(["q"], 10, LONG, free_slots=1).jobs) == ["lost", "behind"]


def test_an_unbuffered_job_stops_only_its_own_queue(store):
    add(store, *numbered("once", 3, name="once"), job("behind"), *numbered("other", 4, queue="other"))
    claimed = store.claim(["q", "other"], 10, LONG, free_slots=3, unbuffered={"once"})
    assert ids(claimed.jobs) == ["once0", "other0", "once1", "other1", "other2", "other3"]
    assert claimed.retry_in is None
    assert ids(store.claim(["q"], 10, LONG, unbuffered={"once"}).jobs) == ["once2", "behind"]
