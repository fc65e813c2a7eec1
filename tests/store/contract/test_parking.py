"""A parked job is delayed and holds no place, and the entry that it awaits wakes it."""

import pytest

from chervil.store.records import (
    MAX_OVERSLEEP,
    MAX_SIGNALS,
    Append,
    Cancel,
    Limits,
    OutcomeKind,
    Reschedule,
    Rewrite,
    SavedJob,
    Scope,
    Unique,
    UniqueMode,
)
from tests.support.stores import LONG, add, claim, drain, ids, job, record, run, settle, start, states

YES = Append("signal:approval", b"\x00yes")


def park(store, claimed, seen=0, delay=LONG, deadline=None):
    settle(
        store,
        [claimed],
        OutcomeKind.RELEASE,
        None,
        delay=delay,
        rewrite=Rewrite(awaits=(YES.kind,), seen=seen, deadline=deadline),
    )


def test_only_the_awaited_kind_wakes_it(store):
    park(store, start(store, job("a")))
    assert store.append(["a", "unknown"], Append("signal:other")) == ["a"]
    assert store.change(["a"], Reschedule(0)) == []
    assert (record(store, "a").state, record(store, "a").awaits) == ("delayed", (YES.kind,))
    store.append(["a"], YES)
    assert record(store, "a").awaits == ()
    [woken] = claim(store)
    assert (woken.retries, woken.losses, woken.has_log) == (0, 0, True)
    assert [each.data for each in store.read_log("job", "a")] == [b"", YES.data]


def test_a_signal_that_its_attempt_has_not_seen_keeps_it_from_parking(store):
    claimed = start(store, job("a"))
    store.append(["a"], YES)
    park(store, claimed)
    [again] = claim(store)
    park(store, again, seen=store.read_log("job", "a")[-1].id)
    assert states(store, "a") == ["delayed"]


def test_its_delay_is_cut_to_just_past_its_deadline(store):
    began = store.now()
    for name, left in (("past", -LONG), ("sooner", LONG / 2), ("later", 2 * LONG)):
        park(store, start(store, job(name)), deadline=began + left)
    took = store.now() - began
    for name, delay in (("past", MAX_OVERSLEEP), ("sooner", LONG / 2 + MAX_OVERSLEEP), ("later", LONG)):
        assert -0.01 <= record(store, name).due_at - began - delay <= took + 0.01


def test_a_signal_does_not_cut_a_backoff_short(store):
    park(store, start(store, job("a")))
    store.append(["a"], YES)
    settle(store, claim(store), OutcomeKind.RETRY, delay=LONG)
    store.append(["a"], YES)
    assert (record(store, "a").state, record(store, "a").awaits) == ("delayed", ())


def test_it_holds_no_concurrency_and_rejoins_its_group_at_the_back(store):
    for scope in (Scope("queue", "q"), Scope("task", "task")):
        store.set_limits(scope, Limits(concurrency=1))
    add(store, *(job(name, group_key="k") for name in "abc"))
    park(store, *claim(store))
    assert states(store, "a", "b") == ["delayed", "waiting"]
    store.append(["a"], YES)
    assert drain(store) == ["b", "c", "a"]


@pytest.mark.parametrize("mode", UniqueMode)
def test_a_repeat_never_changes_its_arguments(store, mode):
    unique = Unique("u", mode, LONG if mode is UniqueMode.THROTTLE else None)
    park(store, start(store, job("a", payload=b"first", unique=unique)))
    refused = store.add([job("b", payload=b"second", unique=unique)])
    assert refused == ({} if mode in (UniqueMode.DEBOUNCE, UniqueMode.RERUN) else {0: "a"})
    assert (record(store, "a").payload, record(store, "a").awaits) == (b"first", (YES.kind,))


def test_it_can_be_cancelled_before_and_after_it_parks(store):
    park(store, start(store, job("a")))
    running = start(store, job("b"))
    assert store.change(["a", "b"], Cancel()) == ["a", "b"]
    park(store, running)
    assert states(store, "a", "b") == ["cancelled"] * 2


def test_which_jobs_an_entry_fits(store):
    run(store, job("done"))
    run(store, job("dead"), OutcomeKind.FAIL)
    add(store, job("a"), job("b"))
    everyone, once = ["done", "dead", "a", "b"], Append(YES.kind, is_exclusive=True)
    assert [store.append(everyone, once) for _ in range(3)] == [["a"], ["b"], []]
    assert store.append(everyone, YES) == ["a", "b"]
    assert store.append(everyone, Append("rewind:x", is_for_dead=True)) == ["dead"]


def test_a_numbered_signal_is_safe_to_repeat(store):
    add(store, job("a"), job("b"))
    first, second = (Append(YES.kind, bytes([number]), is_exclusive=True, number=number) for number in (1, 2))
    assert [store.append(["a", "b"], each) for each in (first, first, second, second)] == [
        ["a"],
        ["a"],
        ["b"],
        ["b"],
    ]
    for number in (3, 4, 3, 4):
        assert store.append(["a", "b"], Append(YES.kind, bytes([number]), number=number)) == ["a", "b"]
    assert [[each.data[0] for each in store.read_log("job", name)] for name in "ab"] == [[1, 3, 4], [2, 3, 4]]
    saved = SavedJob(record(store, "a"), store.terms(["a"])[0], [])
    saved.record.id = "c"
    store.restore([saved])
    assert store.append(["c"], Append(YES.kind, number=4)) == ["c"]
    assert store.read_log("job", "c") == []


def test_a_restored_job_is_still_parked_and_its_signals_still_count(store):
    park(store, start(store, job("a")))
    store.append(["a"], Append("signal:other"))
    saved = SavedJob(record(store, "a"), store.terms(["a"])[0], store.read_log("job", "a"))
    assert saved.terms.signals == 1
    saved.record.id, saved.terms.signals = "b", MAX_SIGNALS - 1
    store.restore([saved])
    assert record(store, "b").awaits == (YES.kind,)
    assert [store.append(["b"], YES) for _ in range(2)] == [["b"], []]
    assert ids(claim(store)) == ["b"]
