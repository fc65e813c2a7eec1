"""`terms` and `restore`, from each store into each other one."""

from contextlib import closing

import pytest
from msgspec.structs import asdict

from chervil.store import open_store
from chervil.store.records import (
    Cancel,
    Edge,
    Entry,
    OutcomeKind,
    Query,
    Revive,
    SavedJob,
    State,
    Unique,
    UniqueMode,
    When,
)
from tests.support.stores import (
    LONG,
    SHORT,
    add,
    claim,
    drain,
    find_all,
    ids,
    job,
    record,
    run,
    settle,
    start,
    states,
    tick_until,
)

NEXT = {"sqlite": "redis", "redis": "postgres", "postgres": "sqlite", "memory": "redis"}


@pytest.fixture
def other(store_kind, new_store_url):
    with closing(open_store(new_store_url(NEXT.get(store_kind, "sqlite")))) as other:
        yield other


def saved(store, *job_ids):
    return [
        SavedJob(found, terms, store.read_log("job", found.id))
        for found, terms in zip(store.get(job_ids), store.terms(job_ids), strict=True)
    ]


def move(store, other, *job_ids):
    assert other.restore(saved(store, *job_ids)) == list(job_ids)
    for before, after in zip(saved(store, *job_ids), saved(other, *job_ids), strict=True):
        assert comparable(after) == comparable(before)


def comparable(job):
    fields = asdict(job.record) | asdict(job.terms) | {"line_place": job.terms.line_place is not None}
    fields["log"] = [(each.kind, each.data, each.attempt, round(each.at, 1)) for each in job.log]
    return {
        name: pytest.approx(value, abs=0.001) if isinstance(value, float) else value
        for name, value in fields.items()
    }


def test_a_missing_job_has_no_terms(store):
    add(store, job("a", keep=5, keep_dead=7))
    missing, terms = store.terms(["nobody", "a"])
    assert (missing, terms.keep, terms.keep_dead) == (None, 5, 7)


def test_ended_jobs_come_back_as_they_were(store, other):
    run(store, job("done", payload=b"x" * 5_000, tags=("t",)), result=b"\xff\x00")
    claimed = start(store, job("dead", payload=bytes(range(256)) * 20, priority=-3))
    store.report("dead", claimed.token, b"meta", [Entry("log", b"line")])
    settle(store, [claimed], OutcomeKind.RETRY, b"first")
    [claimed] = claim(store)
    store.report("dead", claimed.token, b"later")
    settle(store, [claimed], OutcomeKind.FAIL, b"second")
    add(store, job("orphan", parents=["dead"]), job("averted", parents=[Edge("done", When.FAILURE)]))

    move(store, other, "done", "dead", "orphan", "averted")

    assert ids(find_all(other, Query(tag="t"))) == ["done"]
    assert ids(find_all(other, Query(cause="dead"))) == ["orphan"]
    other.change(["dead", "orphan"], Revive())
    assert drain(other) == ["dead", "orphan"]


def test_retention_counts_from_the_ending(store, other):
    run(store, job("old", keep=LONG))
    run(store, job("new", keep=LONG))
    old, new = saved(store, "old", "new")
    old.record.ended_at -= LONG
    other.restore([old, new])
    tick_until(other, lambda: states(other, "old", "new") == [None, State.COMPLETED])


def test_a_workflow_goes_on_and_expires_as_a_unit(store, other):
    flow = {"workflow": "w", "keep": SHORT}
    add(store, job("a", **flow), job("b", **flow), job("c", parents=["a", "b"], delay=SHORT, **flow))
    add(store, job("late", parents=["b"], eta=store.now() + LONG, lifo=True))
    settle(store, claim(store, 1))

    move(store, other, "a", "b", "c", "late")

    settle(other, claim(other))
    assert record(other, "late").state == State.DELAYED
    settle(other, tick_until(other, lambda: claim(other)))
    other.change(["late"], Cancel())
    tick_until(other, lambda: states(other, "a", "b", "c") == [None] * 3)


def test_a_job_that_waits_for_its_retry_keeps_its_place_in_its_group(store, other):
    add(store, *(job(name, group_key="g") for name in "abc"))
    settle(store, claim(store), OutcomeKind.RETRY, delay=LONG)
    assert store.terms(["b"])[0].line_place < store.terms(["c"])[0].line_place

    move(store, other, "a", "b", "c")

    assert claim(other) == []
    other.change(["a"], Cancel())
    assert drain(other) == ["b", "c"]


def test_unique_keys_are_still_held(store, other):
    throttle = Unique("t", UniqueMode.THROTTLE, LONG)
    run(store, job("freed", unique=Unique("f")))
    run(store, job("throttling", unique=throttle))
    add(store, job("holder", unique=Unique("k")))

    move(store, other, "freed", "throttling", "holder")

    repeats = [job("1", unique=Unique("f")), job("2", unique=throttle), job("3", unique=Unique("k"))]
    assert other.add(repeats) == {1: "throttling", 2: "holder"}


def test_a_taken_id_is_left_alone(store, other):
    add(store, job("a", payload=b"x" * 5_000), job("b"))
    add(other, job("a", payload=b"own"))
    assert other.restore(saved(store, "a", "b", "b")) == ["b"]
    assert record(other, "a").payload == b"own"
