"""One job at a time holds a unique key, and the mode says what becomes of a repeat."""

import pytest

from chervil.store.records import Cancel, Delete, Edge, OutcomeKind, Rewrite, State, Unique, UniqueMode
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
    record,
    run,
    settle,
    start,
    states,
    tick_until,
    wait_past,
)
from tests.support.waiting import wait_until

UNTIL_ENDED = Unique("key")
THROTTLE = Unique("key", UniqueMode.THROTTLE, LONG)
DEBOUNCE = Unique("key", UniqueMode.DEBOUNCE, LONG)
RERUN = Unique("key", UniqueMode.RERUN)


def holder_of(store, unique):
    """Adds a job called "repeat", and returns the id of the job in its way, if any."""
    return store.add([job("repeat", unique=unique, payload=b"newer", options=b"newer too")]).get(0)


@pytest.mark.parametrize("unique", [UNTIL_ENDED, THROTTLE, DEBOUNCE, RERUN], ids=lambda key: key.mode.name)
def test_repeats_within_one_call_meet_the_first(store, unique):
    jobs = [job(job_id, unique=unique, payload=job_id.encode()) for job_id in "abc"]
    assert store.add(jobs) == {1: "a", 2: "a"}
    assert record(store, "a").payload == (b"c" if unique in (DEBOUNCE, RERUN) else b"a")
    assert states(store, "b", "c") == [None, None]


def test_a_key_belongs_to_its_queue_and_name(store):
    scopes = [("a", "b", "c"), ("x", "b", "c"), ("a", "x", "c"), ("a", "b", "x")]
    scopes += [("a:b", "c", "d"), ("a", "b:c", "d"), ("a", "b", "c:d")]
    jobs = [
        job(f"{queue} {name} {key}", queue=queue, name=name, unique=Unique(key))
        for queue, name, key in scopes
    ]
    assert store.add(jobs) == {}


def test_a_taken_id_is_reported_before_a_taken_key_and_takes_no_key(store):
    add(store, job("a"), job("holder", unique=Unique("held")))
    assert store.add([job("a", unique=Unique("held")), job("a", unique=UNTIL_ENDED)]) == {0: "a", 1: "a"}
    assert holder_of(store, UNTIL_ENDED) is None


def test_a_key_is_held_through_claims_and_retries(store):
    claimed = start(store, job("a", unique=UNTIL_ENDED))
    assert holder_of(store, UNTIL_ENDED) == "a"
    settle(store, [claimed], OutcomeKind.RETRY, delay=LONG)
    assert holder_of(store, UNTIL_ENDED) == "a"
    assert record(store, "a").payload == b"payload"


@pytest.mark.parametrize("verdict", [OutcomeKind.COMPLETE, OutcomeKind.FAIL, OutcomeKind.CANCEL])
def test_an_ending_frees_the_key(store, verdict):
    run(store, job("a", unique=UNTIL_ENDED), verdict, result=None)
    assert holder_of(store, UNTIL_ENDED) is None


@pytest.mark.parametrize("change", [Cancel(), Delete()])
@pytest.mark.parametrize("unique", [UNTIL_ENDED, DEBOUNCE, RERUN], ids=lambda key: key.mode.name)
def test_an_ending_from_outside_frees_the_key(store, unique, change):
    add(store, job("a", unique=unique))
    store.change(["a"], change)
    assert holder_of(store, unique) is None


def test_a_parents_failure_frees_the_key(store):
    add(store, job("parent"), job("a", unique=UNTIL_ENDED, parents=["parent"]))
    settle(store, claim(store), OutcomeKind.FAIL)
    assert holder_of(store, UNTIL_ENDED) is None


@pytest.mark.parametrize("mode", [UniqueMode.UNTIL_ENDED, UniqueMode.THROTTLE])
def test_a_window_frees_the_key_of_a_live_job_whose_ending_then_frees_nothing(store, mode):
    window_end = store.now() + SHORT
    first = start(store, job("a", unique=Unique("key", mode, SHORT)))
    successor = Unique("key", mode, LONG)
    wait_until(lambda: store.add([job("b", unique=successor)]) == {})
    assert_not_before(store, window_end)
    settle(store, [first])
    keep_up(store)
    assert holder_of(store, successor) == "b"


def test_a_throttle_outlasts_its_holder(store):
    run(store, job("a", unique=THROTTLE), result=None)
    keep_up(store)
    assert (states(store, "a"), holder_of(store, THROTTLE)) == ([None], "a")


def test_a_debounced_job_is_due_a_window_after_the_last_repeat(store):
    add(store, job("a", unique=DEBOUNCE))
    first = record(store, "a")
    assert first.due_at == pytest.approx(first.created_at + LONG, abs=0.002)
    wait_past(store, SHORT)
    assert holder_of(store, DEBOUNCE) == "a"
    found = record(store, "a")
    assert (found.state, found.payload, found.options) == (State.DELAYED, b"newer", b"newer too")
    assert found.due_at >= first.due_at + SHORT


def test_a_repeat_puts_a_waiting_debounced_job_off_again(store):
    add(store, job("a", unique=Unique("key", UniqueMode.DEBOUNCE, SHORT)))
    tick_until(store, lambda: states(store, "a") == [State.WAITING])
    assert holder_of(store, DEBOUNCE) == "a"
    assert (claim(store), store.count()) == ([], {"q": {State.DELAYED: 1}})


def test_once_a_debounced_job_is_active_a_repeat_is_the_new_holder(store):
    add(store, job("a", unique=Unique("key", UniqueMode.DEBOUNCE, SHORT)))
    claimed = wait_until(lambda: claim(store))
    add(store, job("b", unique=DEBOUNCE))
    settle(store, claimed)
    assert (states(store, "b"), holder_of(store, DEBOUNCE)) == ([State.DELAYED], "b")


@pytest.mark.parametrize("verdict", [OutcomeKind.COMPLETE, OutcomeKind.FAIL, OutcomeKind.CANCEL])
def test_repeats_of_an_active_job_make_one_rerun_with_the_newest_data(store, verdict):
    claimed = start(store, job("a", unique=RERUN, keep=0))
    add(store, job("b", unique=RERUN))
    assert holder_of(store, RERUN) == "b"
    assert (states(store, "b"), record(store, "a").payload) == ([State.BLOCKED], b"payload")
    settle(store, [claimed], verdict, None)
    assert holder_of(store, RERUN) == "b"
    assert [(each.id, each.payload, each.options) for each in claim(store)] == [("b", b"newer", b"newer too")]


def test_a_rerun_waits_through_the_retries_of_the_job_before_it(store):
    claimed = start(store, job("a", unique=RERUN))
    add(store, job("b", unique=RERUN))
    settle(store, [claimed], OutcomeKind.RETRY)
    claimed = claim(store)
    assert ids(claimed) == ["a"]
    settle(store, claimed)
    assert drain(store) == ["b"]
    assert holder_of(store, RERUN) is None


@pytest.mark.parametrize(("unique", "state"), [(RERUN, State.BLOCKED), (DEBOUNCE, State.DELAYED)])
def test_a_holder_that_was_replaced_counts_as_running(store, unique, state):
    claimed = start(store, job("a", unique=RERUN))
    add(store, job("step"))
    rewrite = Rewrite(name="collect", payload=b"forward", parents=(Edge("step"),))
    settle(store, [claimed], OutcomeKind.RELEASE, None, rewrite=rewrite)
    add(store, job("b", unique=unique))
    assert (record(store, "a").payload, states(store, "b")) == (b"forward", [state])
    assert drain(store) == ["step", "a", *(["b"] if unique is RERUN else [])]


def test_one_taken_key_in_a_batch_leaves_the_others_their_keys_and_order(store):
    add(store, job("holder", unique=Unique("7")))
    jobs = [job(str(number), unique=Unique(str(number))) for number in range(20)]
    assert store.add([job("plain"), *jobs]) == {8: "holder"}
    assert holder_of(store, Unique("19")) == "19"
    assert drain(store) == ["holder", "plain", *ids(jobs[:7] + jobs[8:])]


def test_a_batch_of_free_keys_keeps_each_jobs_own_terms(store):
    keyed = [job(str(number), unique=Unique(str(number))) for number in range(8)]
    late, long = job("late", unique=UNTIL_ENDED, delay=LONG), bytes(5_000)
    add(store, job("plain"), *keyed, late, job("urgent", unique=Unique("u"), priority=1, payload=long))
    assert (record(store, "plain").links, record(store, "late").links) == (None, late.links)
    assert record(store, "urgent").payload == long
    assert drain(store) == ["urgent", "plain", *ids(keyed)]
    assert (holder_of(store, UNTIL_ENDED), holder_of(store, Unique("3"))) == ("late", None)
