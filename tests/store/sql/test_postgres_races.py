"""PostgreSQL runs writers side by side. Each race here is between real connections."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from chervil.store.records import Cancel, Limits, Outcome, OutcomeKind, Scope, State, Unique
from tests.support.stores import add, claim, drain, ids, job, numbered, settle, start, states

ROUNDS = 60


@pytest.fixture(params=["postgres", "pgbouncer"])
def store_kind(request):
    return request.param


@pytest.fixture
def race():
    """Starts calls at the same moment, and returns what each gives."""

    def race(*calls):
        gate = threading.Barrier(len(calls))
        return list(threads.map(lambda call: (gate.wait(), call())[1], calls))

    with ThreadPoolExecutor(20) as threads:
        yield race


def test_an_edge_added_as_its_parent_ends_still_fires(store, race):
    for number in range(ROUNDS):
        parent = start(store, job(f"parent{number}"))
        child = job(f"child{number}", parents=[parent.id])
        race(lambda child=child: add(store, child), lambda parent=parent: settle(store, [parent]))
        assert drain(store) == [child.id]


def test_a_job_that_joins_a_line_as_it_is_released_is_let_out(store, race):
    running = start(store, job("first", group_key="k"))
    for joining in numbered("job", ROUNDS, group_key="k"):
        race(lambda joining=joining: add(store, joining), lambda running=running: settle(store, [running]))
        [running] = claim(store)
        assert running.id == joining.id


def test_twenty_producers_of_one_key_make_one_job(store, race):
    jobs = numbered("job", 20, unique=Unique("key"))
    refusals = race(*(lambda each=each: store.add([each]) for each in jobs))
    [winner] = drain(store)
    assert sorted(refusals, key=len) == [{}] + [{0: winner}] * 19


def test_producers_of_one_id_make_one_job(store, race):
    for each in numbered("job", ROUNDS // 3):
        refusals = race(*[lambda each=each: store.add([each])] * 4)
        assert sorted(refusals, key=len) == [{}] + [{0: each.id}] * 3


def test_a_key_that_is_freed_as_it_is_asked_for_has_one_answer(store, race):
    for number in range(ROUNDS):
        holder = start(store, job(f"holder{number}", unique=Unique("key")))
        repeat = job(f"repeat{number}", unique=Unique("key"))
        refused, _ = race(
            lambda repeat=repeat: store.add([repeat]), lambda holder=holder: settle(store, [holder])
        )
        assert (refused, drain(store)) in [({0: holder.id}, []), ({}, [repeat.id])]


def test_a_job_is_either_claimed_or_cancelled(store, race):
    for each in numbered("job", ROUNDS):
        add(store, each)
        claimed, _ = race(lambda: claim(store), lambda each=each: store.change([each.id], Cancel()))
        assert states(store, each.id) == [State.ACTIVE if claimed else State.CANCELLED]
        assert store.settle([Outcome(one.id, one.token, OutcomeKind.RELEASE) for one in claimed]) == []
        assert states(store, each.id) == [State.CANCELLED]


def test_workers_never_share_a_job_or_a_group(store, race):
    jobs = [job(f"{n % 5}:{n:03}", group_key=str(n % 5)) if n % 2 else job(f"plain{n}") for n in range(400)]
    add(store, *jobs)
    started = []

    def work():
        while len(started) < len(jobs):
            claimed = claim(store, 7)
            started.extend(ids(claimed))
            settle(store, claimed)

    race(work, work, work, work)
    assert sorted(started) == sorted(ids(jobs))
    for key in "01234":
        in_group = [job_id for job_id in started if job_id.startswith(key)]
        assert in_group == sorted(in_group)


@pytest.mark.parametrize("is_limited", [False, True])
def test_a_caller_who_begins_to_wait_does_not_disturb_the_order(store, race, is_limited):
    if is_limited:
        store.set_limits(Scope("queue", "q"), Limits(concurrency=10_000))
    for number in range(20):
        awaited = numbered(f"awaited{number}-", 200)
        add(store, *awaited, job(f"last{number}"))
        order = [*ids(awaited), f"last{number}"]
        _, first = race(lambda order=order: store.get(order[:-1], watch=True), lambda: claim(store, 5))
        assert ids(first) == order[:5]
        drain(store)
