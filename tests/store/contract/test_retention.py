"""Ended jobs are kept for a while, workflows as a unit, and then nothing is left of them."""

import pytest

from chervil.store.records import (
    FOREVER,
    MAX_BATCH_JOBS,
    Cancel,
    Delete,
    Entry,
    OutcomeKind,
    Query,
    Revive,
    State,
)
from tests.support.stores import (
    LONG,
    SHORT,
    TICK_LEASE,
    add,
    assert_not_before,
    claim,
    drain,
    find_all,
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

BRIEF_FLOW = {"workflow": "flow", "keep": SHORT}


def outlast_short_keeps(store):
    wait_past(store, SHORT)
    keep_up(store)


@pytest.mark.parametrize(
    ("verdict", "field"),
    [(OutcomeKind.COMPLETE, "keep"), (OutcomeKind.CANCEL, "keep"), (OutcomeKind.FAIL, "keep_dead")],
)
def test_a_record_and_its_log_go_that_long_after_the_ending(store, verdict, field):
    run(store, job("kept", **{"keep": SHORT, "keep_dead": SHORT, field: FOREVER}), verdict)
    claimed = start(store, job("a", tags=("tag",), **{field: SHORT}))
    store.report("a", claimed.token, None, [Entry("log")])
    outlast_short_keeps(store)
    ended = store.now()
    settle(store, [claimed], verdict)
    tick_until(store, lambda: record(store, "a") is None)
    assert_not_before(store, ended + SHORT)
    assert store.read_log("job", "a") == find_all(store, Query(tag="tag")) == []
    assert store.count() == {"q": {record(store, "kept").state: 1}}


def test_success_with_nothing_to_keep_removes_the_record_at_once(store):
    run(store, job("no keep", keep=0))
    run(store, job("no result"), result=None)
    run(store, job("failed", keep=0), OutcomeKind.FAIL, result=None)
    assert states(store, "no keep", "no result", "failed") == [None, None, State.FAILED]


def test_a_job_that_lives_again_does_not_expire_with_its_old_ending(store):
    run(store, job("revived", keep_dead=SHORT), OutcomeKind.FAIL)
    run(store, job("rerun", keep=SHORT))
    store.change(["revived"], Revive())
    add(store, job("rerun"))
    outlast_short_keeps(store)
    assert drain(store) == ["revived", "rerun"]


def test_a_workflow_is_kept_whole_until_its_last_job_has_ended(store):
    add(store, job("a", **BRIEF_FLOW), job("b", parents=["a"], **BRIEF_FLOW))
    settle(store, claim(store), result=None)
    outlast_short_keeps(store)
    assert states(store, "a", "b") == [State.COMPLETED, State.WAITING]

    ended = store.now()
    drain(store)
    tick_until(store, lambda: states(store, "a", "b") != [State.COMPLETED] * 2)
    assert_not_before(store, ended + SHORT)
    assert states(store, "a", "b") == [None, None]


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_parent_is_kept_until_its_last_dependant_has_ended(store, has_ended):
    add(store, job("alone", keep=SHORT), job("step", **BRIEF_FLOW), job("beside", **BRIEF_FLOW))
    if has_ended:
        drain(store)
    parents = {"parents": ["alone", "step"], "keep": SHORT}
    add(store, job("slow", delay=LONG, **parents), job("quick", **parents))
    drain(store)
    tick_until(store, lambda: states(store, "quick") == [None])
    assert states(store, "alone", "step", "beside") == [State.COMPLETED] * 3
    store.change(["slow"], Cancel())
    tick_until(store, lambda: store.count() == {})


def test_a_dead_letter_keeps_its_workflow_until_it_is_mended(store):
    run(store, job("dead", **BRIEF_FLOW), OutcomeKind.FAIL)
    run(store, job("last", **BRIEF_FLOW))
    outlast_short_keeps(store)
    assert states(store, "dead", "last") == [State.FAILED, State.COMPLETED]
    store.change(["dead"], Revive())
    drain(store)
    tick_until(store, lambda: store.count() == {})


def test_a_workflow_with_a_dead_letter_goes_after_keep_dead(store):
    flow = {"workflow": "flow", "keep": LONG, "keep_dead": SHORT}
    add(store, job("dead", **flow), job("last", **flow))
    dead, last = claim(store)
    settle(store, [dead], OutcomeKind.FAIL)
    outlast_short_keeps(store)
    assert states(store, "dead") == [State.FAILED]
    settle(store, [last])
    tick_until(store, lambda: store.count() == {})


@pytest.mark.parametrize("how", ["joined", "revived"])
def test_a_workflow_that_comes_back_to_life_is_kept_again(store, how):
    run(store, job("done", **BRIEF_FLOW))
    if how == "joined":
        add(store, job("live", **BRIEF_FLOW))
    else:
        run(store, job("live", **BRIEF_FLOW), OutcomeKind.CANCEL)
        store.change(["live"], Revive())
    outlast_short_keeps(store)
    assert states(store, "done", "live") == [State.COMPLETED, State.WAITING]


@pytest.mark.parametrize("change", [Cancel(), Delete()])
def test_a_workflow_expires_when_its_last_job_is_ended_from_outside(store, change):
    add(store, job("done", **BRIEF_FLOW), job("delayed", delay=LONG, **BRIEF_FLOW))
    drain(store)
    store.change(["delayed"], change)
    tick_until(store, lambda: store.count() == {})


@pytest.mark.parametrize("workflow", [None, "flow"])
def test_a_tick_removes_a_bounded_number_and_says_that_more_is_left(store, workflow):
    add(store, *numbered("j", MAX_BATCH_JOBS * 2 + 500, keep=SHORT, workflow=workflow))
    drain(store)
    wait_past(store, SHORT)
    assert store.tick(TICK_LEASE) is True
    assert store.count()["q"][State.COMPLETED] >= MAX_BATCH_JOBS + 500
    keep_up(store)
    assert store.count() == {}
