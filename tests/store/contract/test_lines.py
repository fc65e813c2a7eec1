"""A group key or a limited task lets out a few jobs, and the rest wait outside the ready index."""

import pytest

from chervil.store.records import (
    MAX_BATCH_JOBS,
    Cancel,
    Delete,
    Limits,
    OutcomeKind,
    Reschedule,
    Rewrite,
    Scope,
    State,
)
from tests.support.stores import (
    LONG,
    SHORT,
    add,
    claim,
    drain,
    ids,
    job,
    keep_up,
    numbered,
    record,
    settle,
    states,
    tick_until,
    wait_past,
)

EVERY_KEY = Scope("group", "q")
TASK = Scope("task", "task")


def keyed(key, count, **fields):
    return numbered(key, count, group_key=key, **fields)


def test_a_group_runs_one_job_at_a_time_in_the_order_joined(store):
    add(
        store,
        job("z", group_key="k"),
        job("y", group_key="k", priority=9),
        job("x", group_key="k", lifo=True),
    )
    assert states(store, "z", "y", "x") == [State.WAITING, State.BLOCKED, State.BLOCKED]
    for expected, verdict in [
        ("z", OutcomeKind.FAIL),
        ("y", OutcomeKind.CANCEL),
        ("x", OutcomeKind.COMPLETE),
    ]:
        claimed = claim(store)
        assert ids(claimed) == [expected]
        settle(store, claimed, verdict)


def test_keys_belong_to_their_queue_and_block_nothing_else(store):
    add(store, *keyed("a", 2), *keyed("b", 2), job("plain"), job("other", queue="other", group_key="a"))
    assert ids(claim(store)) == ["a0", "b0", "plain"]
    assert ids(claim(store, queues=["other"])) == ["other"]


@pytest.mark.parametrize("verdict", [OutcomeKind.RETRY, OutcomeKind.RELEASE, OutcomeKind.LOSE])
def test_a_job_keeps_its_place_in_its_group_until_it_ends(store, verdict):
    add(store, *keyed("k", 2))
    settle(store, claim(store), verdict)
    assert ids(claim(store)) == ["k0"]


def test_a_group_waits_out_the_backoff_of_its_head(store):
    add(store, *keyed("k", 2))
    settle(store, claim(store), OutcomeKind.RETRY, delay=SHORT)
    assert ids(tick_until(store, lambda: claim(store))) == ["k0"]


def test_a_job_joins_its_group_only_when_nothing_else_holds_it(store):
    add(store, job("parent", queue="other"), job("child", group_key="k", parents=["parent"]))
    add(store, job("delayed", group_key="k", delay=LONG), *keyed("k", 2))
    drain(store, queues=["other"])
    assert drain(store) == ["k0", "k1", "child"]


def test_a_job_that_comes_due_goes_to_the_back_of_its_group(store):
    add(store, *keyed("k", 2), job("due", group_key="k", delay=SHORT))
    wait_past(store, SHORT)
    keep_up(store)
    assert states(store, "due") == [State.BLOCKED]
    assert drain(store) == ["k0", "k1", "due"]


@pytest.mark.parametrize("change", [Cancel(), Delete()])
@pytest.mark.parametrize("removed", [["k0"], ["k1"], ["k0", "k1"], ["k1", "k0"]], ids="+".join)
def test_a_group_closes_up_around_jobs_that_are_taken_out(store, change, removed):
    jobs = keyed("k", 4)
    add(store, *jobs)
    assert store.change(removed, change) == removed
    assert store.count()["q"][State.WAITING] == 1
    assert drain(store) == [job_id for job_id in ids(jobs) if job_id not in removed]


def test_the_limits_of_one_key_replace_those_of_every_key(store):
    store.set_limits(EVERY_KEY, Limits(concurrency=2))
    store.set_limits(Scope("group", "q", "b"), Limits(concurrency=3))
    add(store, *keyed("a", 5), *keyed("b", 5))
    claimed = claim(store)
    assert ids(claimed) == ["a0", "a1", "b0", "b1", "b2"]
    settle(store, claimed[1:2])
    assert ids(claim(store)) == ["a2"]


@pytest.mark.parametrize("scope", [EVERY_KEY, Scope("group", "q", "k"), TASK], ids=["keys", "key", "task"])
def test_a_line_follows_its_limits_as_they_change(store, scope):
    store.set_limits(scope, Limits(concurrency=1))
    add(store, *numbered("j", 8, **({} if scope == TASK else {"group_key": "k"})))
    first = claim(store)
    store.set_limits(scope, Limits(concurrency=3))
    widened = claim(store)
    assert (ids(first), ids(widened)) == (["j0"], ["j1", "j2"])

    store.set_limits(scope, Limits(concurrency=2))
    settle(store, first)
    assert claim(store) == []
    settle(store, widened)
    assert ids(claim(store)) == ["j3", "j4"]


def test_a_key_whose_limits_are_removed_falls_back_on_those_of_every_key(store):
    store.set_limits(EVERY_KEY, Limits(concurrency=3))
    store.set_limits(Scope("group", "q", "k"), Limits(concurrency=1))
    add(store, *keyed("k", 5))
    store.set_limits(Scope("group", "q", "k"), None)
    assert ids(claim(store)) == ["k0", "k1", "k2"]


def test_widening_reaches_more_lines_than_one_call_may_touch(store):
    keys = MAX_BATCH_JOBS + 100
    add(store, *(each for key in range(keys) for each in keyed(f"{key}-", 2)))
    store.set_limits(EVERY_KEY, Limits(concurrency=2))
    keep_up(store)
    assert store.count() == {"q": {State.WAITING: keys * 2}}


def test_a_group_with_no_concurrency_limit_runs_all_at_once(store):
    store.set_limits(EVERY_KEY, Limits())
    jobs = keyed("k", 60)
    add(store, *jobs)
    assert ids(claim(store)) == ids(jobs)


@pytest.mark.parametrize("limits", [None, Limits()], ids=["one at a time", "fair turns only"])
def test_a_busy_key_does_not_starve_another(store, limits):
    store.set_limits(EVERY_KEY, limits)
    add(store, *keyed("a", 1_000))
    add(store, *keyed("b", 10))
    started = []
    for _ in range(25):
        claimed = claim(store, 1)
        settle(store, claimed)
        started += ids(claimed)
    assert [job_id for job_id in started if job_id.startswith("b")] == ids(keyed("b", 10))


def test_a_task_limit_holds_for_stored_jobs_across_queues_and_blocks_no_other(store):
    add(store, *numbered("a", 3), job("free", name="free"), *numbered("b", 2, queue="other"))
    store.set_limits(TASK, Limits(concurrency=2))
    claimed = claim(store)
    assert ids(claimed) == ["a0", "a1", "free"]
    assert claim(store, queues=["other"]) == []
    assert states(store, "a2", "b0", "b1") == [State.BLOCKED] * 3
    settle(store, claimed)
    assert ids(claim(store, queues=["q", "other"])) == ["a2", "b0"]


@pytest.mark.parametrize(
    "outcome",
    [
        {"verdict": OutcomeKind.FAIL},
        {"verdict": OutcomeKind.RETRY, "delay": LONG},
        {"verdict": OutcomeKind.RELEASE, "delay": LONG},
        {"verdict": OutcomeKind.RELEASE, "rewrite": Rewrite(name="other", queue="other")},
    ],
    ids=["failed", "retried", "released", "rewritten"],
)
def test_a_job_leaves_its_tasks_line_when_it_stops_being_active(store, outcome):
    store.set_limits(TASK, Limits(concurrency=1))
    add(store, *numbered("j", 3))
    settle(store, claim(store), **outcome)
    assert ids(claim(store)) == ["j1"]


def test_a_lost_lease_frees_its_place_in_the_tasks_line(store):
    store.set_limits(TASK, Limits(concurrency=1))
    add(store, *numbered("j", 2))
    claim(store, lease=SHORT)
    tick_until(store, lambda: record(store, "j0").losses)
    assert sorted(drain(store)) == ["j0", "j1"]


def test_cancelling_a_job_that_a_task_let_out_lets_out_the_next(store):
    store.set_limits(TASK, Limits(concurrency=1))
    add(store, *numbered("j", 4))
    settle(store, claim(store))
    store.change(["j1", "j2"], Cancel())
    assert ids(claim(store)) == ["j3"]


def test_removing_a_tasks_limits_frees_its_whole_line(store):
    store.set_limits(TASK, Limits(concurrency=1))
    jobs = numbered("j", MAX_BATCH_JOBS * 2 + 100)
    add(store, *jobs, job("behind", name="free"))
    assert ids(claim(store)) == ["j0", "behind"]
    store.set_limits(TASK, None)
    keep_up(store)
    assert ids(claim(store, len(jobs))) == ids(jobs[1:])


def test_a_tasks_limit_holds_for_jobs_that_were_let_out_while_it_was_missing(store):
    store.set_limits(TASK, Limits(concurrency=2))
    add(store, *numbered("j", 9))
    running = claim(store)
    store.set_limits(TASK, None)  # as a 0.1.0 worker does at its start
    store.set_limits(TASK, Limits(concurrency=2))
    assert claim(store) == []
    ran = []
    while running:
        assert len(running) <= 2
        ran += ids(running)
        settle(store, running)
        running = claim(store)
    assert ran == ids(numbered("j", 9))


def test_a_job_held_by_its_task_keeps_its_place_in_its_group(store):
    store.set_limits(TASK, Limits(concurrency=1))
    add(store, job("plain"), job("k0", group_key="k"), job("k1", group_key="k", name="free"))
    claimed = claim(store)
    assert ids(claimed) == ["plain"]
    settle(store, claimed)
    assert ids(claim(store)) == ["k0"]


def test_a_job_held_by_its_group_takes_no_place_in_its_task(store):
    store.set_limits(TASK, Limits(concurrency=2))
    add(store, *keyed("k", 3), job("plain"))
    assert ids(claim(store)) == ["k0", "plain"]


def test_a_job_that_is_put_off_gives_up_its_place_in_its_task(store):
    store.set_limits(TASK, Limits(concurrency=1))
    add(store, *numbered("j", 3))
    settle(store, claim(store))
    store.change(["j1"], Reschedule(LONG))
    assert ids(claim(store)) == ["j2"]
