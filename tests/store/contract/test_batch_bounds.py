"""No call carries more than a bounded number of jobs and bytes, but always one job at least."""

import pytest

from chervil.store.records import (
    MAX_BATCH_BYTES,
    MAX_BATCH_JOBS,
    PARENT_BYTES,
    Cancel,
    Delete,
    Entry,
    Limits,
    OutcomeKind,
    Query,
    Revive,
    Scope,
    State,
    Unique,
)
from tests.support.stores import (
    LONG,
    SHORT,
    TICK_LEASE,
    add,
    claim,
    find_all,
    ids,
    job,
    keep_up,
    numbered,
    record,
    settle,
    start,
    tick_until,
    wait_past,
)

A_THIRD = bytes(MAX_BATCH_BYTES // 3 + 1)
TOO_MUCH = bytes(MAX_BATCH_BYTES + 1)


def test_every_call_takes_a_full_batch_of_jobs_with_every_link(store):
    jobs = [
        job(key, parents=["parent"], workflow="flow", group_key=key, unique=Unique(key), tags=("a", "b", key))
        for key in map(str, range(MAX_BATCH_JOBS))
    ]
    settle(store, [start(store, job("parent"))])
    assert store.add(jobs) == {}
    claimed = claim(store)
    assert ids(claimed) == ids(store.get(ids(jobs), watch=True)) == ids(jobs)
    assert store.renew({each.id: each.token for each in claimed}, LONG) == {}
    settle(store, claimed, OutcomeKind.RETRY)
    for change in (Cancel(), Revive(), Delete()):
        assert store.change(ids(jobs), change) == ids(jobs)
    assert store.count() == {"q": {State.COMPLETED: 1}}


def test_a_claim_stops_at_its_bound_on_jobs_and_says_so(store):
    add(store, *numbered("j", MAX_BATCH_JOBS + 1))
    claimed = store.claim(["q"], MAX_BATCH_JOBS * 2, LONG)
    assert (len(claimed.jobs), claimed.retry_in) == (MAX_BATCH_JOBS, 0)


@pytest.mark.parametrize("is_limited", [False, True])
def test_a_huge_job_does_not_shrink_the_next_claim(store, is_limited):
    if is_limited:
        store.set_limits(Scope("queue", "q"), Limits(concurrency=1_000))
    small = numbered("small", 100)
    add(store, job("huge", payload=TOO_MUCH), *small)
    assert [ids(store.claim(["q"], 200, LONG).jobs) for _ in range(2)] == [["huge"], ids(small)]


def test_a_claim_stops_at_its_bound_on_bytes_and_says_so(store):
    jobs = [*numbered("j", 3, payload=A_THIRD), job("huge", payload=TOO_MUCH), job("small")]
    add(store, *jobs)
    claims = [store.claim(["q"], 10, LONG) for _ in range(4)]
    assert [ids(claimed.jobs) for claimed in claims] == [["j0", "j1"], ["j2"], ["huge"], ["small"]]
    assert [claimed.retry_in for claimed in claims] == [0, 0, 0, None]
    settle(store, claims[2].jobs, result=TOO_MUCH)
    assert record(store, "huge").result == TOO_MUCH


def test_parents_count_towards_the_bound_of_a_claim_and_none_is_left_out(store):
    parents = numbered("p", MAX_BATCH_JOBS)
    add(store, *parents)
    settle(store, claim(store))
    fitting = MAX_BATCH_BYTES // (PARENT_BYTES * len(parents))
    children = numbered("c", fitting + 1, parents=ids(parents))
    for child in children:
        add(store, child)
    claims = [store.claim(["q"], 10, LONG) for _ in range(2)]
    assert [(len(claimed.jobs), claimed.retry_in) for claimed in claims] == [(fitting, 0), (1, None)]
    for each in (*claims[0].jobs, *claims[1].jobs, *store.get(ids(children))):
        assert [edge.parent for edge in each.links.parents] == ids(parents)


def test_a_page_of_jobs_stops_at_the_bound_on_bytes(store):
    jobs = [*numbered("j", 3, payload=A_THIRD), job("huge", payload=TOO_MUCH)]
    add(store, *jobs)
    query = Query(queue="q", state=State.WAITING)
    assert ids(store.find(query).jobs) == ["j0", "j1"]
    assert ids(find_all(store, query)) == ids(jobs)


def test_a_page_of_a_log_stops_at_the_bound_on_bytes(store):
    claimed = start(store, job("a"))
    for data in (A_THIRD, A_THIRD, TOO_MUCH):
        store.report("a", claimed.token, None, [Entry("chunk", data)])
    first_page = store.read_log("job", "a")
    assert [len(entry.data) for entry in first_page] == [len(A_THIRD)] * 2
    assert [len(entry.data) for entry in store.read_log("job", "a", first_page[-1].id)] == [len(TOO_MUCH)]


def test_a_tick_makes_a_bounded_number_of_jobs_ready(store):
    total = MAX_BATCH_JOBS * 2 + 500
    add(store, *numbered("j", total, delay=SHORT))
    wait_past(store, SHORT)
    assert store.tick(TICK_LEASE) is True
    assert store.count()["q"][State.WAITING] <= MAX_BATCH_JOBS
    keep_up(store)
    assert store.count() == {"q": {State.WAITING: total}}


def test_any_number_of_leases_is_taken_back(store):
    jobs = numbered("j", MAX_BATCH_JOBS + 200)
    add(store, *jobs)
    claim(store, len(jobs), lease=SHORT)
    tick_until(store, lambda: store.count() == {"q": {State.WAITING: len(jobs)}})
    assert ids(claim(store, len(jobs))) == ids(jobs)
