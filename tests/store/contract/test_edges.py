"""A job waits for its parents, and their endings release or end it in the same step."""

from itertools import pairwise

import pytest

from chervil.exceptions import UnknownParent
from chervil.store.records import MAX_BATCH_JOBS, Cancel, Edge, OutcomeKind, Query, Rewrite, State, Swap, When
from tests.support.stores import (
    LONG,
    SHORT,
    add,
    claim,
    drain,
    find_all,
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

# What becomes of a child on success, on failure and always.
CHILDREN_AFTER = {
    OutcomeKind.COMPLETE: [State.WAITING, State.CANCELLED, State.WAITING],
    OutcomeKind.FAIL: [State.FAILED, State.WAITING, State.WAITING],
    OutcomeKind.CANCEL: [State.FAILED, State.WAITING, State.WAITING],
}


def one_child_of_each_kind(parent):
    return [job(when.name, parents=[Edge(parent, when)]) for when in When]


@pytest.mark.parametrize("verdict", CHILDREN_AFTER)
@pytest.mark.parametrize("has_ended", [False, True], ids=["parent live", "parent ended"])
def test_an_ending_decides_each_kind_of_edge(store, verdict, has_ended):
    parent, children = start(store, job("parent")), one_child_of_each_kind("parent")
    if has_ended:
        settle(store, [parent], verdict)
    add(store, *children)
    if not has_ended:
        assert states(store, *ids(children)) == [State.BLOCKED] * 3
        settle(store, [parent], verdict)
    found = store.get(ids(children))
    assert [each.state for each in found] == CHILDREN_AFTER[verdict]
    for each in found:
        assert each.cause == (None if each.state == State.WAITING else "parent")
        assert (each.ended_at is None) == (each.state == State.WAITING)


@pytest.mark.parametrize("verdict", [OutcomeKind.RETRY, OutcomeKind.RELEASE, OutcomeKind.LOSE])
def test_a_parent_that_will_run_again_fires_nothing(store, verdict):
    parent = start(store, job("parent"))
    add(store, *one_child_of_each_kind("parent"))
    settle(store, [parent], verdict)
    assert store.count() == {"q": {State.WAITING: 1, State.BLOCKED: 3}}


def test_a_job_waits_for_all_its_parents(store):
    run(store, job("done"))
    add(store, job("a"), job("b"), job("c"), job("body", queue="other", parents=["done", "a", "b", "c"]))
    a, b, c = claim(store)
    assert record(store, "body").pending == 3
    settle(store, [b])
    assert (record(store, "body").pending, claim(store, queues=["other"])) == (2, [])
    settle(store, [c, a])
    assert (record(store, "body").pending, ids(claim(store, queues=["other"]))) == (0, ["body"])


def test_children_are_released_in_the_order_added(store):
    children = numbered("child", 12, parents=["parent"])[::-1]
    add(store, job("parent"), *children)
    assert drain(store) == ["parent", *ids(children)]


def test_a_parent_that_leaves_no_record_still_releases_its_children(store):
    add(store, job("parent"), job("child", parents=["parent"]))
    settle(store, claim(store), result=None)
    assert states(store, "parent", "child") == [None, State.WAITING]


def test_a_delay_counts_from_the_last_parent(store):
    add(store, job("parent"), job("child", parents=["parent"], delay=LONG))
    assert states(store, "child") == [State.BLOCKED]
    wait_past(store, SHORT)
    drain(store)
    parent, child = store.get(["parent", "child"])
    assert child.state == State.DELAYED
    assert child.due_at == pytest.approx(parent.ended_at + LONG, abs=0.002)


def test_an_eta_outlasts_the_wait_for_parents(store):
    eta = store.now() + LONG
    add(store, job("parent"), job("child", parents=["parent"], eta=eta))
    assert drain(store) == ["parent"]
    assert record(store, "child").due_at == pytest.approx(eta, abs=0.002)


def test_a_failure_runs_down_a_chain_and_names_where_it_began(store):
    add(store, job("a"), job("b", parents=["a"]), job("c", parents=["b"]))
    add(store, job("errback", parents=[Edge("c", When.FAILURE)]))
    settle(store, claim(store), OutcomeKind.FAIL)
    add(store, job("late", parents=["c"]))
    found = store.get(["a", "b", "c", "late"])
    assert [(each.state, each.cause) for each in found] == [(State.FAILED, None)] + [(State.FAILED, "a")] * 3
    assert set(ids(find_all(store, Query(cause="a")))) == {"b", "c", "late"}
    assert ids(claim(store)) == ["errback"]


@pytest.mark.parametrize("has_ended", [False, True], ids=["parent live", "parent ended"])
def test_an_errback_that_is_not_needed_cancels_all_that_depends_on_it(store, has_ended):
    add(store, job("parent"), job("errback", parents=[Edge("parent", When.FAILURE)]))
    if has_ended:
        drain(store)
    dependants = [*one_child_of_each_kind("errback"), job("further", parents=[Edge("ALWAYS", When.ALWAYS)])]
    add(store, *dependants)
    drain(store)
    assert {(each.state, each.cause) for each in store.get(ids(dependants))} == {(State.CANCELLED, "parent")}


def test_the_first_bad_ending_decides_and_later_ones_change_nothing(store):
    add(store, job("a"), job("b"), job("c"), job("body", parents=["a", "b", "c"]))
    a, b, c = claim(store)
    settle(store, [b], OutcomeKind.FAIL)
    ended = record(store, "body")
    assert (ended.state, ended.cause, ended.pending) == (State.FAILED, "b", 0)
    settle(store, [a], OutcomeKind.FAIL)
    settle(store, [c])
    assert record(store, "body") == ended


def test_a_job_that_ends_early_drops_its_edges(store):
    add(store, job("old"), job("new"), job("child", parents=["old"]))
    old, new = claim(store)
    store.change(["child"], Cancel())
    add(store, job("child", parents=["new"]))
    settle(store, [old])
    assert states(store, "child") == [State.BLOCKED]
    settle(store, [new])
    assert states(store, "child") == [State.WAITING]


@pytest.mark.parametrize("parent", ["missing", "later", "child", "unkept", "unkept here"])
def test_a_parent_that_cannot_be_relied_on_refuses_the_whole_call(store, parent):
    add(store, job("unkept", keep=0))
    jobs = [job("unkept here", keep=0), job("child", parents=[parent]), job("later")]
    with pytest.raises(UnknownParent, match=parent):
        store.add(jobs, [Swap("space", "key", b"value")])
    assert (store.count(), store.entries("space")) == ({"q": {State.WAITING: 1}}, {})


def test_in_a_workflow_a_parent_needs_no_keep(store):
    add(store, job("parent", keep=0, workflow="flow"), job("child", parents=["parent"], workflow="flow"))
    assert drain(store) == ["parent", "child"]


def test_a_rewrite_makes_a_job_wait_for_new_parents(store):
    add(store, job("old"), job("a", parents=["old"]), job("child", parents=["a"]))
    settle(store, claim(store))
    replaced = claim(store)
    add(store, job("new"))
    parents = (Edge("new"),)
    settle(store, replaced, OutcomeKind.RELEASE, None, rewrite=Rewrite(name="collect", parents=parents))
    found = record(store, "a")
    assert (found.state, found.pending, found.links.parents) == (State.BLOCKED, 1, parents)
    assert drain(store) == ["new", "a", "child"]


def test_a_rewrite_onto_a_failed_parent_fails_the_job(store):
    run(store, job("failed"), OutcomeKind.FAIL)
    run(store, job("a"), OutcomeKind.RELEASE, rewrite=Rewrite(parents=(Edge("failed"),)))
    found = record(store, "a")
    assert (found.state, found.cause) == (State.FAILED, "failed")


def test_a_wide_fan_out_is_worked_off_by_ticks(store):
    width = MAX_BATCH_JOBS * 2 + 500
    parent = start(store, job("parent"))
    add(store, *numbered("child", width, parents=["parent"]))
    settle(store, [parent])
    assert states(store, "parent") == [State.COMPLETED]
    assert store.count()["q"].get(State.WAITING, 0) <= MAX_BATCH_JOBS
    assert store.add([job("parent")]) == {0: "parent"}
    keep_up(store)
    assert store.count() == {"q": {State.COMPLETED: 1, State.WAITING: width}}
    assert store.add([job("parent")]) == {}


def test_a_wide_fan_out_outlives_the_record_of_its_parent(store):
    add(store, job("parent"), *numbered("child", MAX_BATCH_JOBS + 200, parents=["parent"]))
    settle(store, claim(store), result=None)
    keep_up(store)
    assert store.count() == {"q": {State.WAITING: MAX_BATCH_JOBS + 200}}


def test_a_wide_fan_in_releases_its_body_once(store):
    members = numbered("member", MAX_BATCH_JOBS + 200)
    add(store, *members, job("body", parents=ids(members)))
    assert drain(store) == [*ids(members), "body"]


def test_a_failure_reaches_the_end_of_a_chain_of_thousands(store):
    steps = [f"step{number}" for number in range(3_000)]
    add(store, job(steps[0]), *(job(step, parents=[previous]) for previous, step in pairwise(steps)))
    settle(store, claim(store), OutcomeKind.FAIL)
    assert states(store, steps[-1]) == [State.BLOCKED]
    keep_up(store)
    assert store.count() == {"q": {State.FAILED: len(steps)}}
    assert record(store, steps[-1]).cause == steps[0]


def test_a_job_that_ends_as_it_is_added_is_not_replaced_by_the_same_call(store):
    run(store, job("failed"), OutcomeKind.FAIL)
    assert store.add([job("a", parents=["failed"]), job("a")]) == {1: "a"}
