"""What goes in comes out, and an id names one job at a time."""

import pytest

from chervil.store.records import (
    MAX_KEPT_PAYLOAD,
    Cancel,
    Edge,
    Entry,
    JobRecord,
    Outcome,
    OutcomeKind,
    Query,
    State,
    Unique,
    UniqueMode,
    When,
)
from tests.support.stores import (
    LONG,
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
)

EVERY_BYTE = bytes(range(256))


def test_a_new_job_is_read_back_whole(store):
    before = store.now()
    add(store, job("a", payload=EVERY_BYTE, options=EVERY_BYTE[::-1], priority=-7))
    found = record(store, "a")
    assert before - 0.002 <= found.created_at <= store.now() + 0.002
    assert found.state is State.WAITING
    assert found == JobRecord(
        id="a",
        queue="q",
        name="task",
        state=State.WAITING,
        payload=EVERY_BYTE,
        options=EVERY_BYTE[::-1],
        priority=-7,
        retries=0,
        losses=0,
        created_at=found.created_at,
    )


def test_a_claim_carries_all_that_a_worker_needs(store):
    run(store, job("parent"))
    new = job(
        "a",
        payload=EVERY_BYTE,
        options=b"\x00options",
        priority=3,
        parents=[Edge("parent", When.ALWAYS)],
        workflow="flow",
        group_key="key",
        unique=Unique("once", UniqueMode.THROTTLE, 1.5),
        tags=("red", "blue"),
    )
    claimed, found = start(store, new), record(store, "a")
    for field in ("id", "queue", "name", "payload", "options", "priority", "links"):
        assert getattr(claimed, field) == getattr(found, field) == getattr(new, field)
    assert (claimed.retries, claimed.losses) == (0, 0)
    assert claimed.created_at == pytest.approx(found.created_at, abs=0.002)
    assert (found.state, found.ended_at) == (State.ACTIVE, None)
    assert found.created_at <= found.started_at <= store.now() + 0.002


@pytest.mark.parametrize(
    ("verdict", "state"),
    [
        (OutcomeKind.COMPLETE, State.COMPLETED),
        (OutcomeKind.FAIL, State.FAILED),
        (OutcomeKind.CANCEL, State.CANCELLED),
    ],
)
def test_an_ending_is_recorded(store, verdict, state):
    run(store, job("a"), verdict, result=EVERY_BYTE)
    found = record(store, "a")
    assert (found.state, found.result, found.payload) == (state, EVERY_BYTE, b"payload")
    assert found.started_at <= found.ended_at <= store.now() + 0.002
    assert claim(store) == []


def test_empty_bytes_are_not_missing_bytes(store):
    run(store, job("a", payload=b""), result=b"")
    found = record(store, "a")
    assert (found.payload, found.result, found.meta) == (b"", b"", None)


def test_only_success_drops_a_long_payload(store):
    short, long = bytes(MAX_KEPT_PAYLOAD), bytes(MAX_KEPT_PAYLOAD + 1)
    run(store, job("short", payload=short))
    run(store, job("long", payload=long))
    run(store, job("failed", payload=long), OutcomeKind.FAIL)
    run(store, job("cancelled", payload=long), OutcomeKind.CANCEL)
    found = store.get(["short", "long", "failed", "cancelled"])
    assert [each.payload for each in found] == [short, None, long, long]


def test_get_answers_by_position(store):
    add(store, job("a"), job("b"))
    assert [found and found.id for found in store.get(["b", "gone", "a", "b"])] == ["b", None, "a", "b"]


def test_empty_calls_do_nothing(store):
    assert store.add([]) == {}
    assert store.get([]) == store.settle([]) == store.change([], Cancel()) == []
    assert store.renew({}, LONG) == {}
    assert store.claim([], 10, LONG).jobs == []
    assert store.count() == {}


@pytest.mark.parametrize(
    "text", ["a:b{c}|d*[e]?", "'; DROP TABLE x; -- \"%s %_ \\ $1", "é 漢 🌿\n\t,", "007"]
)
def test_text_stays_text(store, text):
    everywhere = {"queue": text, "name": text, "workflow": text, "group_key": text, "tags": (text,)}
    add(store, job(text, unique=Unique(text), **everywhere), job("child", parents=[text], **everywhere))
    assert store.add([job("repeat", unique=Unique(text), **everywhere)]) == {0: text}
    for query in (Query(queue=text), Query(name=text), Query(tag=text), Query(workflow=text)):
        assert set(ids(find_all(store, query))) == {text, "child"}
    assert drain(store, queues=[text]) == [text, "child"]
    assert store.count() == {text: {State.COMPLETED: 2}}


def test_the_id_of_a_live_job_is_taken(store):
    start(store, job("active"))
    add(store, job("waiting"), job("delayed", delay=LONG), job("blocked", parents=["active"]))
    taken = ["active", "waiting", "delayed", "blocked"]
    before = store.get(taken)
    repeats = [job(job_id, payload=b"other") for job_id in taken]
    assert store.add([*repeats, job("new")]) == dict(enumerate(taken))
    assert store.get(taken) == before
    assert ids(claim(store)) == ["waiting", "new"]


def test_the_first_of_two_jobs_with_one_id_wins(store):
    assert store.add([job("a", payload=b"first"), job("a", payload=b"second")]) == {1: "a"}
    assert [each.payload for each in claim(store)] == [b"first"]


@pytest.mark.parametrize("verdict", [OutcomeKind.COMPLETE, OutcomeKind.FAIL, OutcomeKind.CANCEL])
def test_a_rerun_leaves_no_trace_of_the_ended_job(store, verdict):
    settle(store, [start(store, job("a", queue="old", tags=("old",)))], OutcomeKind.RETRY)
    [first] = claim(store, queues=["old"])
    store.report("a", first.token, b"meta", [Entry("log")])
    settle(store, [first], verdict)

    second = start(store, job("a", payload=b"again"))
    found = record(store, "a")
    assert (second.payload, found.retries, found.result, found.meta) == (b"again", 0, None, None)
    assert store.read_log("job", "a") == find_all(store, Query(tag="old")) == []
    assert store.count() == {"q": {State.ACTIVE: 1}}
    assert store.settle([Outcome("a", first.token, OutcomeKind.FAIL)]) == ["a"]


def test_without_rerun_an_ended_job_keeps_its_id(store):
    run(store, job("a"))
    assert store.add([job("a", rerun=False)]) == {0: "a"}
    assert states(store, "a") == [State.COMPLETED]


def test_a_closed_store_opens_again(store):
    add(store, job("a"))
    store.close()
    assert ids(claim(store)) == ["a"]


def test_a_healthy_store_has_no_fatal_risk(store):
    assert [risk.message for risk in store.check() if risk.is_fatal] == []


def test_get_small_gives_only_short_completed_records_with_no_report(store):
    run(store, job("short"))
    run(store, job("failed"), OutcomeKind.FAIL)
    reported = start(store, job("reported"))
    store.report("reported", reported.token, bytes(5_000))
    settle(store, [reported])
    run(store, job("long"), result=bytes(5_000))
    add(store, job("waiting"))
    asked = ["unknown", "waiting", "failed", "reported", "short", "long"]
    assert store.get_small(asked, 1_000) == store.get(["short"])
    assert store.get_small(["long"], 6_000) == store.get(["long"])
