"""A job that completes can stop its dependants, which then end as cancelled in the same step."""

from chervil.store.records import MAX_BATCH_JOBS, Edge, OutcomeKind, Revive, State, When
from tests.support.stores import add, job, numbered, record, run, settle, start, states


def test_stopping_all_spreads_and_spares_only_what_always_runs(store):
    parent = start(store, job("a"))
    add(store, *(job(when.name, parents=[Edge("a", when)]) for when in When))
    add(store, *(job(f"then {when.name}", parents=[Edge("SUCCESS", when)]) for when in When))
    settle(store, [parent], stops=("a",))

    expected = [State.CANCELLED, State.CANCELLED, State.WAITING]
    assert states(store, "a") == [State.COMPLETED]
    assert states(store, *(when.name for when in When)) == expected
    assert states(store, *(f"then {when.name}" for when in When)) == expected
    assert record(store, "then SUCCESS").cause == "a"


def test_a_dependant_that_comes_later_is_stopped_too(store):
    run(store, job("a"), stops=("a",))
    add(store, job("b", parents=[Edge("a")]))
    assert states(store, "b") == [State.CANCELLED]


def test_only_those_named_are_stopped_and_they_can_be_revived(store):
    parent = start(store, job("a"))
    add(store, job("b", parents=[Edge("a")]), job("c", parents=[Edge("a")]))
    assert sorted(store.dependants("a")) == ["b", "c"]
    settle(store, [parent], stops=("b",))
    assert states(store, "b", "c") == [State.CANCELLED, State.WAITING]
    store.change(["b"], Revive())
    assert states(store, "b") == [State.WAITING]


def test_another_parents_failure_still_reaches_an_errback(store):
    first, second = start(store, job("a")), start(store, job("b"))
    add(
        store,
        job("body", parents=[Edge("a"), Edge("b")]),
        job("errback", parents=[Edge("body", When.FAILURE)]),
    )
    settle(store, [first], stops=("a",))
    settle(store, [second], OutcomeKind.FAIL)
    assert states(store, "body", "errback") == [State.FAILED, State.WAITING]


def test_more_dependants_than_one_call_holds_are_listed(store):
    add(store, job("a"))
    add(store, *numbered("b", MAX_BATCH_JOBS, parents=[Edge("a")]))
    add(store, job("c", parents=[Edge("a")]))
    assert len(store.dependants("a")) == MAX_BATCH_JOBS + 1
